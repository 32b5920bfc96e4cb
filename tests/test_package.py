import doctest
import importlib
import re
import subprocess
import sys
from pathlib import Path

import pytest


def test_the_core_imports_no_trainer_or_compiler():
    # torchmetrics imports transformers, and through it Triton, wherever they are installed.
    code = """
import sys, torchmetrics
before = set(sys.modules)
from domainloss import *
print(sorted({name.split(".")[0] for name in set(sys.modules) - before} - sys.stdlib_module_names - {"torch", "numpy"}))
sys.modules["composer"] = None
try:
    import domainloss.adapters.composer
except ImportError as error:
    print(error)
"""
    out = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.splitlines()
    assert out[0] == "['domainloss']"
    assert out[1].endswith('pip install ".[composer]"')


@pytest.mark.parametrize(
    "name",
    [
        "kernels.functional",
        "metrics.cross_entropy",
        "mixing.mixer",
        "mixing.rules",
        "mixing.targets",
        "data.mixture_loader",
    ],
)
def test_docstring_examples_run(name):
    result = doctest.testmod(importlib.import_module(f"domainloss.{name}"))
    assert result.attempted > 0
    assert result.failed == 0


def test_imports_run_one_way():
    layers = {"cli": 4, "adapters": 3, "mixing": 2, "data": 2, "health": 2, "metrics": 1, "kernels": 0}
    for layer, height in layers.items():
        for file in (Path(__file__).parents[1] / "domainloss" / layer).rglob("*.py"):
            imported = set(re.findall(r"^\s*(?:from|import) domainloss\.([a-z]+)", file.read_text("utf-8"), re.M))
            assert all(layers[other] < height for other in imported - {layer}), file
