"""Makes tests/fixtures/7edf7d8 with the code of that commit, which it takes from git.

Run `python -m tests.compatibility.make_fixtures` from the repository's root, in the stack `current` and then in
`shearing`. It only adds the folders that are missing: a fixture stands for files that users have, so it is never
written again. The stack `newest` reads those of `current`.
"""

import contextlib
import importlib
import inspect
import io
import itertools
import json
import math
import os
import pickle
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch

RELEASE = "7edf7d8"
HERE = Path()  # Checkpoints record their own paths, so each is written under a relative one.


def make_common(release):
    from domainloss import DomainCrossEntropy
    from tests.cli.run import domainloss
    from tests.compatibility import core_runs
    from tests.compatibility.stored import assert_same, read, write

    for name, run in core_runs.JSON_RUNS.items():
        unbroken, resumed = run.start(), run.new()
        write(HERE / f"{name}.json", unbroken.state_dict())
        resumed.load_state_dict(read(HERE / f"{name}.json"))
        write(HERE / f"{name}.expected.json", expected := run.go_on(resumed))
        assert_same(run.go_on(unbroken), expected)

    run = core_runs.MetricRun()
    write(HERE / "report.json", run.start().report().to_dict())
    write(HERE / "metric.expected.json", run.go_on(run.start()))

    for size, losses in {"1M": [4.0, 3.0], "10M": [3.25, 2.125], "100M": [2.875, 1.75]}.items():
        metric = DomainCrossEntropy(["web", "code"])
        metric.update_losses(torch.tensor(losses)[:, None], torch.zeros(2, 1, dtype=torch.long), ["web", "code"])
        write(HERE / f"report_{size}.json", metric.report().to_dict())
    reports = ["report_1M.json", "report_10M.json", "report_100M.json"]
    done = domainloss("targets", *reports, "--sizes", "1M,10M,100M", "--target-size", "30M", "--json")
    Path("targets.json").write_text(done.out)

    steps = [(2.5 - step / 16, 1.0) if step < 6 else (0.0, math.nan) for step in range(12)]
    lines = [{"step": step, "loss": loss, "grad_norm": norm} for step, (loss, norm) in enumerate(steps, 1)]
    Path("broken_run.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    Path("diagnose.json").write_text(domainloss("diagnose", "broken_run.jsonl", "--json").out)

    make_cache(HERE / "mds")
    make_interface(release)


def make_cache(folder):
    from streaming import MDSWriter

    from tests.compatibility import cache_runs
    from tests.compatibility.stored import read, write

    for first, name, options in [(1000, "plain", {}), (2000, "zipped", {"compression": "zstd", "hashes": ["sha1"]})]:
        columns = {"tokens": "bytes", "set": "str"}
        with MDSWriter(out=str(folder / "remote" / name), columns=columns, size_limit=400, **options) as out:
            for row in range(16):
                out.write({"tokens": np.array([first + row, 31000, 31001, 31002], "uint16").tobytes(), "set": name})
    for dataset in cache_runs.datasets(folder).values():
        dataset[0]  # the cache holds the first shard alone
    records = {path: read(path) for path in folder.rglob("origin.json")}
    cache_runs.readdress(folder, folder.resolve())
    assert records == {path: read(path) for path in records}

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        copy = shutil.copytree(folder, Path(scratch).resolve() / "mds")
        cache_runs.readdress(copy, copy)
        rows, batches = cache_runs.rows(copy), iter(loader := cache_runs.loader(copy))
        list(itertools.islice(batches, 3))
        write(folder / "loader.json", loader.state_dict())
        following = [batch["input_ids"].tolist() for batch in itertools.islice(batches, 8)]
        write(folder / "expected.json", {"rows": rows, "batches": following})


def make_interface(release):
    from tests.compatibility.interface import options, parameters
    from tests.compatibility.stored import write

    api = {}
    for section in (release / "docs" / "api.md").read_text("utf-8").split("\n## `")[1:]:
        module = section.partition("`")[0]
        for name in re.findall(r"^\| `(\w+)`", section, re.M):
            value = getattr(importlib.import_module(module), name)
            # Users are handed a Report or a DomainTracker, and the other three have no arguments of their own.
            made_by_users = name not in ("Report", "DomainTracker", "Rule", "NO_DATA", "DomainLossWarning")
            entry = {"parameters": parameters(value) if made_by_users else None, "methods": {}, "properties": []}
            for member, inner in inspect.getmembers(value) if isinstance(value, type) else ():
                code = inner.fget if isinstance(inner, property) else inner
                if not member.startswith("_") and getattr(code, "__module__", "").startswith("domainloss"):
                    if isinstance(inner, property):
                        entry["properties"].append(member)
                    else:
                        entry["methods"][member] = [each for each in parameters(inner) if each[0] != "self"]
            api[f"{module}.{name}"] = entry
    write(HERE / "api.json", api)
    write(HERE / "commands.json", {name: options(name) for name in ("demo", "diagnose", "eval", "plot", "targets")})


def make_torch(release):
    from tests.compatibility import core_runs
    from tests.compatibility.stored import write

    metric = core_runs.MetricRun().start()
    torch.save(metric.state_dict(), "metric.pt")
    Path("metric.pickle").write_bytes(pickle.dumps(metric))
    for name, run in core_runs.DISTRIBUTED_RUNS.items():
        core_runs.save_distributed(run.start(), HERE / name)
        write(HERE / f"{name}.expected.json", run.go_on(core_runs.load_distributed(run.new(), HERE / name)))


def make_composer(release):
    from tests.compatibility import composer_runs as runs
    from tests.compatibility.core_runs import load_distributed, save_distributed
    from tests.compatibility.stored import read, write

    for kind in runs.KINDS:
        callbacks = runs.callbacks_of(kind)
        expected = {"start": runs.fit_and_save(kind, "checkpoints", callbacks)}
        expected["resumed"] = runs.resume(kind, HERE / "checkpoints")
        write(HERE / f"{kind}.states.json", [callback.state_dict() for callback in callbacks])
        expected["from_states"] = runs.fit_from_states(kind, read(HERE / f"{kind}.states.json"))
        if kind in runs.DISTRIBUTED_KINDS:
            # The first callback is the monitor or the Shearing one. The release could not load DynamicMixing this way.
            save_distributed(callbacks[0], HERE / kind)
            fresh = runs.callbacks_of(kind)
            load_distributed(fresh[0], HERE / kind)
            expected["from_distributed"] = runs.fit(kind, fresh, steps=4)
        write(HERE / f"{kind}.expected.json", expected)


def make_transformers(release):
    from tests.cli.run import domainloss
    from tests.compatibility import trainer_runs
    from tests.compatibility.stored import assert_same, write

    unbroken = trainer_runs.train("output", save_strategy="steps", save_steps=4)
    shutil.move("output/checkpoint-4", "checkpoint-4")
    resumed = trainer_runs.train("output", "checkpoint-4")
    shutil.rmtree("output")
    assert_same(resumed, unbroken, rel=1e-5)
    write(HERE / "expected.json", resumed)
    Path("diagnose.json").write_text(domainloss("diagnose", "checkpoint-4", "--json").out)


def make_missing(release):
    import domainloss
    from tests.compatibility.stored import COMMON, FIXTURES, installed

    assert Path(domainloss.__file__).is_relative_to(release)
    makers = {COMMON: make_common}
    for library, make in {"torch": make_torch, "composer": make_composer, "transformers": make_transformers}.items():
        with contextlib.suppress(ImportError):
            makers[FIXTURES / "{}-{}.{}".format(library, *installed(library))] = make
    for folder, make in makers.items():
        if not folder.exists():
            (scratch := release / folder.name).mkdir()
            os.chdir(scratch)
            with contextlib.suppress(pytest.skip.Exception):  # a library too old for its adapter
                make(release)
                shutil.copytree(scratch, folder)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    archive = subprocess.run(["git", "archive", RELEASE, "domainloss", "docs"], capture_output=True, check=True).stdout
    with tempfile.TemporaryDirectory() as checkout, tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(checkout)
        sys.path.insert(0, checkout)
        make_missing(Path(checkout))
        os.chdir(Path(__file__).parent)
