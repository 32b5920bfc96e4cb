import ast
import doctest
import importlib.util
import subprocess
import sys
from pathlib import Path

import pytest

import domainloss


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
        "mixing.sizes",
        "data.schedule",
        "mixing.targets",
        "data.mixture_loader",
    ],
)
def test_docstring_examples_run(name):
    result = doctest.testmod(importlib.import_module(f"domainloss.{name}"))
    assert result.attempted > 0
    assert result.failed == 0


ROOT = Path(__file__).parents[1]
# Each may import only from the rows before its own. The helpers, whose names start with `_`, come before all.
LAYERS = [
    "domains",
    "kernels",
    "metrics",
    "mixing data health",
    "training",
    "adapters",
    "evaluation logs",
    "demo",
    "cli",
    "__main__",
]
HEIGHTS = {name: height for height, names in enumerate(LAYERS) for name in names.split()}


def layers_imported(source, package):
    """The parts of domainloss that this source imports. A name such as `domainloss.Mixer` counts as its part."""
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            names += [f"{module}.{alias.name}" for alias in node.names]
    parts = {name.split(".")[1] for name in names if name.startswith("domainloss.")}
    return {getattr(domainloss, p).__module__.split(".")[1] if p in domainloss.__all__ else p for p in parts}


def imports_under(folder):
    files = [file.relative_to(ROOT) for file in (ROOT / folder).rglob("*.py")]
    assert files
    return {file: layers_imported((ROOT / file).read_text("utf-8"), ".".join(file.parent.parts)) for file in files}


@pytest.mark.parametrize(
    "source",
    [
        "import os, domainloss.mixing.guard as guard",
        "def f():\n    from domainloss.mixing import Guard",
        "from domainloss import mixing",
        "from domainloss import Guard",
        "from ..mixing.guard import Guard",
        "from .. import mixing",
    ],
)
def test_every_form_of_import_is_seen(source):
    assert layers_imported(source, "domainloss.metrics") == {"mixing"}


def test_imports_run_one_way():
    for file, imported in imports_under("domainloss").items():
        own = Path(file.parts[1]).stem
        assert own in HEIGHTS or own.startswith("_"), f"{file} has no place in the layout"
        if own != "__init__":
            upwards = {other for other in imported & HEIGHTS.keys() - {own} if HEIGHTS[other] >= HEIGHTS.get(own, -1)}
            assert not upwards, file


@pytest.mark.parametrize("folder", ["benchmarks", "integrations"])
def test_scripts_import_nothing_from_the_command_line(folder):
    assert [file for file, imported in imports_under(folder).items() if "cli" in imported] == []
