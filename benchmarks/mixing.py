"""Does dynamic mixing bring each domain closer to its target than static proportions do?

    python benchmarks/mixing.py CORPUS

CORPUS holds train/ and eval/, each with one folder for each of LLM-Shearing's seven domains. Every other eval document
steers the mixer. The rest are held out, and give the scores. Each run's figures go to stderr, and the table to stdout.
"""

import argparse
import itertools
import math
import statistics
import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch

from domainloss import DomainCrossEntropy, DomainLossWarning, EvalLoader, ExcessLoss, Mixer, MixtureLoader
from domainloss.demo.model import ByteTransformer
from domainloss.demo.text import SEQUENCE_BYTES, first_bytes
from domainloss.evaluation import InputError, find_domains

START = {
    "cc": 0.67,
    "github": 0.045,
    "book": 0.045,
    "stackexchange": 0.02,
    "wiki": 0.045,
    "arxiv": 0.025,
    "c4-rp": 0.15,
}
UPDATES = 12
BATCH_SIZE = 16
STEERING_SEQUENCES = 64  # per domain
REFERENCE_SEED = 1000  # apart from the compared runs, so that none of them shares its luck with the targets


class ByteSequences(torch.utils.data.Dataset[dict[str, torch.Tensor]]):
    """Rows of bytes, each giving inputs and the labels one place to their right."""

    def __init__(self, rows: torch.Tensor) -> None:
        self.rows = rows

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        row = self.rows[index].long()
        return {"input_ids": row[:-1], "labels": row[1:]}


def byte_rows(text: bytes) -> torch.Tensor:
    """Rows that overlap by one byte, so that every byte but the first is a label once."""
    return torch.frombuffer(bytearray(text), dtype=torch.uint8).unfold(0, SEQUENCE_BYTES + 1, SEQUENCE_BYTES)


class Model(ByteTransformer):
    def targets(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        return batch["labels"]  # these rows have them shifted already


Datasets = Mapping[str, ByteSequences]


@dataclass(frozen=True)
class Corpus:
    train: Datasets
    steering: Datasets
    held_out: Datasets


@dataclass(frozen=True)
class Run:
    """The final losses on both halves of the eval text, and the final proportions."""

    steering: dict[str, float]
    held_out: dict[str, float]
    proportions: dict[str, float]


def read_corpus(root: Path) -> Corpus:
    folders = {part: find_domains(root / part) for part in ("train", "eval")}
    for part, found in folders.items():
        if set(found) != set(START):
            raise InputError(root / part, f"has the domains {sorted(found)}; expected {sorted(START)}")

    def sequences(part: str, name: str, first: int, stride: int, most: int = sys.maxsize) -> ByteSequences:
        text = first_bytes(itertools.islice(folders[part][name].documents(), first, None, stride))
        if len(text) <= SEQUENCE_BYTES:
            cause = f"has too little text; expected documents of over {SEQUENCE_BYTES} bytes, and two or more in eval"
            raise InputError(folders[part][name].path, cause)
        rows = byte_rows(text)
        count = min(most, len(rows))
        return ByteSequences(rows[torch.arange(count) * len(rows) // count])

    return Corpus(
        train={name: sequences("train", name, 0, 1) for name in START},
        steering={name: sequences("eval", name, 0, 2, STEERING_SEQUENCES) for name in START},
        held_out={name: sequences("eval", name, 1, 2) for name in START},
    )


@torch.no_grad()
def evaluate(model: ByteTransformer, datasets: Datasets) -> dict[str, float]:
    metric = DomainCrossEntropy(list(datasets), backend="torch")
    for batch in EvalLoader(datasets, batch_size=32):
        metric.update(model(batch), batch["labels"], batch["domain"])
    return {name: float(loss) for name, loss in metric.compute().items()}


def train(
    corpus: Corpus,
    start: Mapping[str, float],
    steps: int,
    seed: int,
    targets: Mapping[str, float] | None = None,
    missing: str | None = None,
) -> Run:
    """Static without ``targets``. Every third eval lacks the domain ``missing``."""
    torch.manual_seed(seed)
    model = Model()
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3, betas=(0.9, 0.95))
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) * 20 / steps, 1) * (0.55 + 0.45 * math.cos(math.pi * step / steps))
    )
    loader = MixtureLoader(corpus.train, start, BATCH_SIZE, seed=seed, epoch_batches=steps)
    mixer = None if targets is None else Mixer(start, ExcessLoss(targets))
    updates = {steps * number // (UPDATES + 1): number for number in range(1, UPDATES + 1)}
    for step, batch in enumerate(loader, 1):
        model.loss(model(batch), batch).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        if mixer and step in updates:
            absent = missing if updates[step] % 3 == 0 else None
            losses = evaluate(model, {name: data for name, data in corpus.steering.items() if name != absent})
            loader.set_proportions(mixer.update(losses).proportions)
    return Run(evaluate(model, corpus.steering), evaluate(model, corpus.held_out), loader.proportions)


def compare(corpus: Corpus, steps: int, seeds: int) -> Iterator[str]:
    """The table's rows. A seed gives each kind of mixing the same weights to start from."""
    references = {
        "longer run": train(corpus, START, 2 * steps, REFERENCE_SEED),
        "equal shares": train(corpus, dict.fromkeys(START, 1.0), steps, REFERENCE_SEED),
    }
    static = [train(corpus, START, steps, seed) for seed in range(seeds)]
    for label, reference in references.items():
        targets = reference.steering
        # The hardest domain to lose is the one that most needs a larger share.
        missing = max(START, key=lambda name: sum(run.steering[name] - targets[name] for run in static))
        yield row(label, "static", static, reference)
        for mixing, absent in {"dynamic": None, f"dynamic, {missing} missing": missing}.items():
            runs = [train(corpus, START, steps, seed, targets, absent) for seed in range(seeds)]
            yield row(label, mixing, runs, reference)


def row(label: str, mixing: str, runs: list[Run], reference: Run) -> str:
    scores = []
    for seed, run in enumerate(runs):
        excess = {name: run.held_out[name] - reference.held_out[name] for name in START}
        worst, best = max(excess.values()), min(excess.values())
        weighted = sum(START[name] * excess[name] for name in START)
        scores.append((worst, worst - best, statistics.mean(excess.values()), weighted))
        details = ", ".join(f"{name} {excess[name]:+.3f} at {run.proportions[name]:.1%}" for name in START)
        print(f"{label}; {mixing}; seed {seed}: {details}", file=sys.stderr)
    return table_line([label, mixing, *map(mean_and_range, zip(*scores, strict=True))])


def mean_and_range(values: tuple[float, ...]) -> str:
    return f"{statistics.mean(values):.3f} ({min(values):.3f} to {max(values):.3f})"


def table_line(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--steps", type=int, default=390)
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args(arguments)
    if options.steps <= UPDATES or options.seeds < 1:
        parser.error(f"expected --steps above {UPDATES}, the number of updates, and --seeds above 0")
    try:
        corpus = read_corpus(options.corpus)
    except InputError as error:
        parser.error(str(error))
    print(
        table_line(["targets", "mixing", "worst", "spread", "mean", "mean at starting shares"]),
        "|---" * 6 + "|",
        sep="\n",
    )
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"This update holds the share of \S+ \(no data\)", DomainLossWarning)
        for line in compare(corpus, options.steps, options.seeds):
            print(line, flush=True)


if __name__ == "__main__":
    main()
