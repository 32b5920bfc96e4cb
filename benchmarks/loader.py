"""MixtureLoader over open_domains: speed beside a plain StreamingDataset, downloads under a cache limit, start-up.

Usage: python benchmarks/loader.py [speed] [downloads] [eviction] [startup]
"""

import itertools
import json
import os
import statistics
import sys
import tempfile
import time
import tracemalloc
from pathlib import Path
from unittest import mock

import numpy as np
import streaming
import torch
from torch.utils.data import DataLoader

from domainloss import MixtureLoader
from domainloss.adapters.streaming import open_domains

SKEWED = {"cc": 0.67, "c4": 0.15, "github": 0.045, "wiki": 0.045, "book": 0.045, "arxiv": 0.025, "stack": 0.02}
SHARDS = dict(zip(SKEWED, [26, 14, 8, 8, 8, 8, 8], strict=True))
BATCH = 32


class PlainDataset(streaming.StreamingDataset):
    """Decodes to the same samples as open_domains."""

    def __getitem__(self, index):
        ids = np.frombuffer(super().__getitem__(index)["tokens"], np.uint16).astype(np.int64)
        return {"input_ids": torch.from_numpy(ids), "labels": torch.from_numpy(ids.copy())}


def write(root, shards, rows, tokens):
    """Each domain's shards are links to its first, so that any size of corpus fits. Returns a shard's bytes."""
    generator = np.random.default_rng(0)
    for name, count in shards.items():
        folder = root / name
        with streaming.MDSWriter(out=str(folder), columns={"tokens": "bytes", "set": "str"}, size_limit=1 << 28) as out:
            for _ in range(rows):
                out.write({"tokens": generator.integers(32000, size=tokens, dtype=np.uint16).tobytes(), "set": name})
        index = json.loads((folder / "index.json").read_text())
        (first,) = index["shards"]
        for number in range(1, count):
            basename = f"shard.{number:05}.mds"
            os.link(folder / first["raw_data"]["basename"], folder / basename)
            index["shards"].append(first | {"raw_data": first["raw_data"] | {"basename": basename}})
        (folder / "index.json").write_text(json.dumps(index))
    return max(path.stat().st_size for path in root.glob("*/shard.00000.mds"))


def rate(loader):
    """From the first batch to the last, which leaves out the start and the end of the workers."""
    arrivals = [(time.perf_counter(), len(batch["labels"])) for batch in loader]
    return sum(rows for _, rows in arrivals[1:]) / (arrivals[-1][0] - arrivals[0][0])


def speed(root, batches=200):
    write(root, SHARDS, rows=512, tokens=4096)

    def ours(workers):
        return MixtureLoader(open_domains(root, SKEWED), SKEWED, BATCH, num_workers=workers, epoch_batches=batches)

    def theirs(workers):
        streams = [streaming.Stream(local=str(root / name), proportion=share) for name, share in SKEWED.items()]
        options = {"shuffle": True, "batch_size": BATCH, "num_canonical_nodes": 1, "epoch_size": batches * BATCH}
        return DataLoader(PlainDataset(streams=streams, **options), batch_size=BATCH, num_workers=workers)

    for workers in (0, 2):
        pairs = [(rate(ours(workers)), rate(theirs(workers))) for _ in range(5)]
        a, b = (statistics.median(rates) for rates in zip(*pairs, strict=True))
        print(f"speed, {workers} workers: {a:,.0f} samples/s, StreamingDataset {b:,.0f}, ratio {a / b:.2f}")


def downloads(root, rows=512, batches=600):
    shard_bytes = write(root / "remote", SHARDS, rows, tokens=128)
    prepare = streaming.Stream.prepare_shard
    for (label, shares), workers in itertools.product({"skewed": SKEWED, "equal": [1] * 7}.items(), (0, 2)):
        log = root / f"{label}{workers}.log"

        def counted(stream, shard, log=log):
            with log.open("a") as file:
                file.write(".")
            time.sleep(0.005)  # a store is slower than a copy
            return prepare(stream, shard)

        data = open_domains(root / f"{label}{workers}", SKEWED, remote=root / "remote", cache_limit=20 * shard_bytes)
        loader = MixtureLoader(data, shares, BATCH, num_workers=workers, epoch_batches=batches)
        with mock.patch.object(streaming.Stream, "prepare_shard", counted):
            for _ in loader:
                time.sleep(0.005)  # a training step
            time.sleep(0.5)  # downloads ahead count too
        used = sum(2 * -(-drawn // (2 * rows)) for drawn in loader.state_dict()["drawn"])
        count = log.stat().st_size
        print(f"downloads, {label}, {workers} workers: {count} for {used} shards used, ratio {count / used:.2f}")


def eviction(root, count=100):
    """CPU time of a download into a full cache of 20 shards, as the index grows."""
    seconds = {}
    for shards in (140, 140_000):
        folder = root / str(shards)
        shard_bytes = write(folder / "remote", {"cc": 20 + count}, rows=1, tokens=8)
        path = folder / "remote" / "cc" / "index.json"
        index = json.loads(path.read_text())
        first = index["shards"][0]
        for number in range(20 + count, shards):  # named in the index, and never read
            index["shards"].append(first | {"raw_data": first["raw_data"] | {"basename": f"shard.{number:05}.mds"}})
        path.write_text(json.dumps(index))
        data = open_domains(folder / "local", ["cc"], remote=folder / "remote", cache_limit=20 * shard_bytes)["cc"]
        times = []
        for row in range(20 + count):
            start = time.process_time()
            data[row]
            times.append(time.process_time() - start)
        seconds[shards] = statistics.median(times[20:])
        print(
            f"eviction, {shards:,} shards: {seconds[shards] * 1e3:.1f} ms, ratio {seconds[shards] / seconds[140]:.2f}"
        )


def startup(root, rows=16384):
    def first_batch(folder):
        next(iter(MixtureLoader(open_domains(folder, SKEWED), SKEWED, BATCH)))

    for per_domain, shard_rows in ((9, rows), (873, rows // 100), (873, rows)):
        folder = root / f"{per_domain}x{shard_rows}"
        write(folder, dict.fromkeys(SKEWED, per_domain), shard_rows, tokens=8)
        seconds = []
        for _ in range(5):
            start = time.perf_counter()
            first_batch(folder)
            seconds.append(time.perf_counter() - start)
        tracemalloc.start()
        first_batch(folder)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        print(
            f"start-up, {7 * per_domain * shard_rows:,} samples in {7 * per_domain:,} shards: "
            f"{statistics.median(seconds) * 1e3:.0f} ms, {peak / 1e6:.1f} MB"
        )


if __name__ == "__main__":
    torch.set_num_threads(1)
    print(f"streaming {streaming.__version__}, torch {torch.__version__}, {os.cpu_count()} CPUs")
    parts = {part.__name__: part for part in (speed, downloads, eviction, startup)}
    for name in sys.argv[1:] or parts:
        with tempfile.TemporaryDirectory() as scratch:
            parts[name](Path(scratch))
