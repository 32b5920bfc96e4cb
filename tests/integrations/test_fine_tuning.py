import csv
import inspect
import json
import math
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch

from tests import reference
from tests.cli.run import diagnosed
from tests.ranks import free_port

FOLDER = Path(__file__).parents[2] / "integrations"


def run(script, *arguments):
    address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    command = [sys.executable, FOLDER / script, *arguments]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | address, timeout=500)
    assert done.returncode == 0, done.stderr


def test_trl_with_lora_logs_each_domain_and_is_healthy(tmp_path):
    pytest.importorskip("trl")
    run("sft_with_lora.py", "--steps", "6", "--evals", "2", "--length", "64", "--output", tmp_path)
    history = json.loads((tmp_path / "trainer_state.json").read_text())["log_history"]
    evals = [line for line in history if "eval_loss" in line]
    assert len(evals) == 2
    for line in evals:
        low, high = sorted([line["eval_prose_loss"], line["eval_code_loss"]])
        assert 1 < low < line["eval_loss"] < high < 7
    shares = [line["mixing/code_proportion"] for line in history if "mixing/code_proportion" in line]
    assert shares[0] == 0.5
    code, prose = (evals[0][f"eval_{name}_loss"] / evals[1][f"eval_{name}_loss"] for name in ("code", "prose"))
    assert (shares[-1] - 0.5) * (code - prose) > 0  # the domain whose loss fell faster gains
    assert diagnosed(tmp_path) == {}


def test_lightning_logs_gaps_and_right_values_on_two_ranks(tmp_path):
    pytest.importorskip("lightning")
    run("lit_module.py", "--devices", "2", "--steps", "10", "--output", tmp_path)
    with next(tmp_path.rglob("metrics.csv")).open() as file:
        lines = list(csv.DictReader(file))
    logs = {key: [float(line[key]) for line in lines if line[key]] for key in lines[0]}
    assert (len(logs["train/prose_loss"]), len(logs["train/code_loss"])) == (10, 4)
    assert all(math.isfinite(value) for values in logs.values() for value in values)
    table = torch.load(next(tmp_path.rglob("*.ckpt")), weights_only=True)["state_dict"]["table.weight"]
    ids = torch.tensor(list(inspect.getsource(textwrap).encode()[: 9 * 32])).view(9, 32)
    expected = reference.loss(reference.sequences(table[ids], ids, ids[:, 0] * 0, shift=True)[0])
    assert logs["val/code_loss"][-1] == pytest.approx(expected, rel=1e-5)
