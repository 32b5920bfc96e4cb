"""Runs llm-foundry's own command on train.yaml, and checks the per-stream losses that it logs. See `make foundry`."""

import math
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from pytest import approx
from streaming import MDSWriter
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from transformers import PreTrainedTokenizerFast

CONFIG = Path(__file__).with_name("train.yaml").resolve()
PAD, EOS, VOCABULARY = 0, 1, 64
# Streams differ in length and in eval rows, so that a token count under the wrong name shows.
LENGTHS = {"web": 32, "code": 24, "wiki": 12}
EVAL_ROWS = {"web": 7, "code": 5, "wiki": 3}
WORDS = {"web": range(2, 40), "code": range(40, 44), "wiki": range(44, 64)}
STEPS, EVALS = range(20), [10, 20]


def write_inputs(folder):
    words = Tokenizer(WordLevel({f"w{token}": token for token in range(VOCABULARY)}, unk_token="w2"))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, pad_token=f"w{PAD}", eos_token=f"w{EOS}")
    tokenizer.save_pretrained(folder / "tokenizer")
    random = np.random.default_rng(0)
    for name, length in LENGTHS.items():
        for split, rows in {"train": 100, "val": EVAL_ROWS[name]}.items():
            with MDSWriter(out=str(folder / "data" / name / split), columns={"tokens": "ndarray:int32"}) as out:
                for row in random.choice(WORDS[name], (rows, length)).astype(np.int32):
                    row[random.integers(length)] = EOS
                    out.write({"tokens": row})


def train(folder, label, *overrides):
    """What the run logged: key -> step -> value."""
    command = [Path(sys.executable).with_name("llmfoundry"), "train", CONFIG, f"loggers.tensorboard.log_dir={label}"]
    done = subprocess.run([*command, f"save_folder={label}", *overrides], cwd=folder, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    events = EventAccumulator(str(folder / label / "streams")).Reload()
    keys = [key for key in events.Tags()["scalars"] if key.startswith(("loss/", "metrics/"))]
    return {key: {event.step: event.value for event in events.Scalars(key)} for key in keys}


def weighted_mean(logs, label, step):
    tokens = {name: logs[f"metrics/{label}/{name}_tokens"][step] for name in LENGTHS}
    sums = [
        count * logs[f"metrics/{label}/{name}_LanguageCrossEntropy"][step] for name, count in tokens.items() if count
    ]
    return math.fsum(sums) / sum(tokens.values())


def main():
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_inputs(folder)
        logs = train(folder, "whole")
        resumed = train(folder, "resumed", "load_path=whole/10.pt")
        plain = train(folder, "plain", "train_loader.name=text", "eval_loader.name=text", "callbacks=null")

    for name, length in LENGTHS.items():
        assert logs[f"metrics/eval/{name}_tokens"] == dict.fromkeys(EVALS, EVAL_ROWS[name] * (length - 1)), name
        assert all(count % (length - 1) == 0 for count in logs[f"metrics/train/{name}_tokens"].values()), name
        print(f"{name}: eval loss {logs[f'metrics/eval/{name}_LanguageCrossEntropy'][EVALS[-1]]:.4f}")
    for label, key, steps in [
        ("train", "loss/train/total", STEPS),
        ("train", "metrics/train/LanguageCrossEntropy", STEPS),
        ("eval", "metrics/eval/LanguageCrossEntropy", EVALS),
    ]:
        gaps = [abs(weighted_mean(logs, label, step) - logs[key][step]) for step in steps]
        assert all(gap < 1e-5 for gap in gaps), (key, gaps)
        print(f"The token-weighted mean is within {max(gaps):.1e} of {key} at {len(gaps)} steps.")
    assert plain["loss/train/total"]
    assert plain == {key: logs[key] for key in plain}
    print("llm-foundry's own losses and metrics equal those of a run with its `text` loader and no monitor.")
    later = {
        key: {s: value for s, value in points.items() if s >= 10 + ("/eval/" in key)} for key, points in logs.items()
    }
    # A checkpoint keeps the running loss in float32.
    assert resumed == {key: approx(at, rel=3e-7) if "running" in key else at for key, at in later.items() if at}
    print(f"A resume at step 10 logs the same {sum(map(len, resumed.values()))} values.")


if __name__ == "__main__":
    main()
