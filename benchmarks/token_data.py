"""Measures `open_tokens`, `pack` and batched reads against plain PyTorch: `python -m benchmarks.token_data`."""

import argparse
import functools
import importlib.util
import json
import struct
import tempfile
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, DataLoader, Dataset, RandomSampler

from benchmarks.measuring import peak_megabytes
from domainloss import MixtureLoader, open_tokens, pack

CPU = torch.device("cpu")
LENGTH, EOS, MEAN_DOCUMENT = 2048, 50256, 1000
SHARES = {"web": 0.6, "code": 0.3, "wiki": 0.1}


@dataclass(frozen=True)
class Figure:
    name: str
    value: float
    at_least: float = -np.inf
    at_most: float = np.inf

    def __str__(self) -> str:
        bar = f"at least {self.at_least:g}" if self.at_least > -np.inf else f"at most {self.at_most:g}"
        holds = self.at_least <= self.value <= self.at_most
        return f"| {self.name} | {self.value:.3g} | {bar} | {'yes' if holds else 'NO'} |"


class BareMemmap(Dataset[dict[str, torch.Tensor]]):
    """What a training script would write for itself. It knows nothing of documents."""

    def __init__(self, path: Path) -> None:
        self.tokens = np.memmap(path, np.uint16, "r")

    def __len__(self) -> int:
        return len(self.tokens) // LENGTH

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        row = torch.from_numpy(self.tokens[index * LENGTH : (index + 1) * LENGTH].astype(np.int64))
        return {"input_ids": row, "labels": row}


class Unreadable:
    """Documents that fail the benchmark if one is read."""

    def __init__(self, size: int) -> None:
        self.size = size

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: int) -> None:
        raise AssertionError(f"Document {index} was read at the start.")


def relative_rate(ours: dict[str, Any], plain: Any, options: argparse.Namespace) -> float:
    """Rows a second of a `MixtureLoader` over those of a plain, shuffled `DataLoader`."""
    shared = {"batch_size": options.batch_size, "num_workers": options.workers}
    loaders: dict[str, Iterable[Any]] = {
        "ours": MixtureLoader(ours, SHARES, **shared),
        "plain": DataLoader(plain, sampler=RandomSampler(plain, num_samples=10**12), **shared),
    }
    # Enough batches for a turn to include the shuffling, and to outlast what workers prefetched in between.
    batches = max(options.rows // options.batch_size, 1)
    iterators, times = {name: iter(loader) for name, loader in loaders.items()}, dict.fromkeys(loaders, np.inf)
    clock = time.perf_counter if options.workers else time.thread_time  # CPU time leaves out other processes
    for name in list(loaders) * options.rounds:
        start = clock()
        for _ in range(batches):
            next(iterators[name])
        times[name] = min(times[name], clock() - start)
    return times["plain"] / times["ours"]


def write_tokens(path: Path, rows: int, indexed: bool) -> Path:
    rng = np.random.default_rng(0)
    sizes = rng.geometric(1 / MEAN_DOCUMENT, rows * LENGTH // MEAN_DOCUMENT)
    tokens, ends = rng.integers(EOS, size=sizes.sum(), dtype=np.uint16), sizes.cumsum()
    tokens[ends - 1] = EOS
    tokens.tofile(path)
    if indexed:
        header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, len(sizes), len(sizes) + 1)
        arrays = sizes.astype("<i4"), 2 * (ends - sizes), np.arange(len(sizes) + 1)
        path.with_suffix(".idx").write_bytes(header + b"".join(array.tobytes() for array in arrays))
    return path


def file_rates(folder: Path, options: argparse.Namespace) -> Iterator[Figure]:
    for kind, eos_id, indexed in [("no documents", None, False), ("eos_id", EOS, False), (".idx", None, True)]:
        files = {name: write_tokens(folder / f"{name}.bin", options.rows, indexed) for name in SHARES}
        plain = ConcatDataset(map(BareMemmap, files.values()))
        rate = relative_rate(open_tokens(files, LENGTH, eos_id=eos_id), plain, options)
        yield Figure(f"open_tokens ({kind}): rate over a bare memmap's", rate, at_least=0.8)


def hugging_face_rates(options: argparse.Namespace) -> Iterator[Figure]:
    import datasets

    rows = np.random.default_rng(0).integers(EOS, size=(options.rows, LENGTH), dtype=np.int32)
    data = {name: datasets.Dataset.from_dict({"input_ids": rows}).with_format("torch") for name in SHARES}
    rate = relative_rate(data, datasets.concatenate_datasets(list(data.values())), options)
    yield Figure("Hugging Face datasets: rate over their plain one", rate, at_least=0.8)


def sparse_file(folder: Path) -> Iterator[Figure]:
    with (path := folder / "sparse.bin").open("wb") as file:
        file.truncate(2 * 10**11)
    for eos_id in (None, EOS):

        def first_batch(eos_id: int | None = eos_id) -> None:
            next(iter(MixtureLoader(open_tokens({"web": path}, LENGTH, eos_id=eos_id), [1], 8)))

        start = time.perf_counter()
        megabytes, name = peak_megabytes(first_batch, CPU), f"100 billion tokens, {eos_id=}, up to the first batch"
        yield Figure(f"{name}: seconds", time.perf_counter() - start, at_most=1)
        yield Figure(f"{name}: MB", megabytes, at_most=50)


def pack_growth(options: argparse.Namespace) -> Iterator[Figure]:
    calls = {}
    for name, size in {"few": options.documents, "many": 10 * options.documents}.items():
        lengths = np.random.default_rng(0).geometric(1 / MEAN_DOCUMENT, size)
        calls[name] = lambda lengths=lengths: pack(Unreadable(len(lengths)), LENGTH, lengths=lengths)
    times, memory = dict.fromkeys(calls, np.inf), {}

    def timed(name: str) -> None:
        start = time.process_time()
        calls[name]()
        times[name] = min(times[name], time.process_time() - start)

    # Each in fresh memory, as at the start of a run. A repeated small call would find its pages and the cache warm.
    for name in list(calls) * options.rounds:
        memory[name] = peak_megabytes(functools.partial(timed, name), CPU)
    what = f"pack, {10 * options.documents:,} documents over {options.documents:,}"
    yield Figure(f"{what}: time ({times['many']:.2g} s)", times["many"] / times["few"], at_most=10)
    yield Figure(f"{what}: memory ({memory['many']:.0f} MB)", memory["many"] / max(memory["few"], 1e-3), at_most=10)


def state_size(folder: Path) -> Figure:
    data = open_tokens({f"domain{number}": folder / "sparse.bin" for number in range(7)}, LENGTH)
    loader = MixtureLoader(data, range(1, 8), 8)
    next(iter(loader))
    return Figure("loader state at seven domains: KB", len(json.dumps(loader.state_dict())) / 1000, at_most=10)


def main(arguments: list[str] | None = None) -> list[Figure]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--workers", type=int, default=0)
    parser.add_argument("--rows", type=int, default=2048, help="in each domain, and in each timed turn")
    parser.add_argument("--documents", type=int, default=10**6, help="pack gets this many, then ten times as many")
    parser.add_argument("--rounds", type=int, default=25)
    options = parser.parse_args(arguments)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        figures = [*file_rates(folder, options), *sparse_file(folder), state_size(folder), *pack_growth(options)]
    if importlib.util.find_spec("datasets"):
        figures += hugging_face_rates(options)
    else:
        print("Hugging Face datasets are not measured: `datasets` is not installed.\n")
    print("| what | measured | bar | holds |", "|---|---|---|---|", *figures, sep="\n")
    return figures


if __name__ == "__main__":
    torch.set_num_threads(1)
    main()
