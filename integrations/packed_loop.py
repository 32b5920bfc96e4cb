"""Per-domain loss and guarded mixing on packed rows, scored from hidden states, in one process.

    python integrations/packed_loop.py CORPUS > run.log

The corpus is {train,eval}/{domain}/*.jsonl, with a "text" on each line. Each eval prints one line of JSON.
"""

import argparse
import json
import math
import sys
import zlib
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

from domainloss import (
    Decision,
    DomainCrossEntropy,
    EvalLoader,
    ExcessLoss,
    Guard,
    Mixer,
    MixtureLoader,
    Report,
    linear_token_losses,
)

VOCABULARY = 256
LENGTH = 128
DOCUMENT_LENGTH = 50  # longer texts are cut up, so that every row holds several documents
WIDTH, HEADS, LAYERS = 64, 4, 2
TOLERANCE = 1e-5

Batch = dict[str, Tensor]


def read(folder: Path) -> dict[str, list[bytes]]:
    texts: dict[str, list[bytes]] = {}
    for file in sorted(folder.glob("*/*.jsonl")):
        lines = filter(bytes.strip, file.read_bytes().splitlines())
        texts.setdefault(file.parent.name, []).extend(json.loads(line)["text"].encode() for line in lines)
    return texts


def pack(texts: list[bytes]) -> list[Batch]:
    """Full rows, with unshifted labels. A document that crosses a row's end goes on as a new one in the next."""
    tokens = torch.tensor(list(b"".join(texts)), dtype=torch.long)
    starts = torch.tensor([index % DOCUMENT_LENGTH == 0 for text in texts for index in range(len(text))])
    padding = (0, -len(tokens) % LENGTH)
    tokens = functional.pad(tokens, padding, value=-100).view(-1, LENGTH)
    starts = functional.pad(starts, padding, value=True).view(-1, LENGTH)  # so that padding has position 0
    starts[:, 0] = True
    columns = torch.arange(LENGTH)
    rows = {
        "input_ids": tokens.clamp(min=0),
        "labels": tokens.masked_fill(starts, -100),  # or the previous document would have to predict this token
        "position_ids": columns - (columns * starts).cummax(1).values,
        "sequence_id": starts.cumsum(1),
    }
    return [{key: values[index] for key, values in rows.items()} for index in range(len(tokens))]


def zlib_loss(texts: list[bytes]) -> float:
    """Nats per byte under zlib, which stands in for a reference model."""
    text = b"".join(texts)
    return math.log(256) * len(zlib.compress(text)) / len(text)


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.out = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, hidden: Tensor, visible: Tensor) -> Tensor:
        query, key, value = self.qkv(hidden).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(query, key, value, visible)
        hidden = hidden + self.out(attended.transpose(1, 2).flatten(2))
        return hidden + self.mlp(hidden)


class Model(nn.Module):
    """Returns hidden states, and leaves ``head`` to the caller."""

    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(DOCUMENT_LENGTH, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(LAYERS))
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY)

    def forward(self, batch: Batch) -> Tensor:
        ids = batch["sequence_id"]
        visible = (ids[:, None, :, None] == ids[:, None, None, :]).tril()
        hidden = self.tokens(batch["input_ids"]) + self.positions(batch["position_ids"])
        for block in self.blocks:
            hidden = block(hidden, visible)
        return self.norm(hidden)


class Scorer:
    def __init__(self, domains: tuple[str, ...], head: nn.Linear, backend: str) -> None:
        self.head, self.backend = head, backend
        self.metric = DomainCrossEntropy(domains, shift_labels=True, backend=backend)

    def update(self, hidden: Tensor, batch: Batch) -> None:
        losses = linear_token_losses(
            hidden, self.head.weight, batch["labels"], bias=self.head.bias, shift_labels=True, backend=self.backend
        )
        self.metric.update_losses(losses, batch["labels"], batch["domain"], sequence_ids=batch["sequence_id"])

    def report_and_reset(self) -> Report:
        report = self.metric.report()
        self.metric.reset()
        return report


class CheckedScorer(Scorer):
    """For --check only: works out every report again, in float64 from whole logits, one document at a time."""

    def __init__(self, domains: tuple[str, ...], head: nn.Linear, backend: str) -> None:
        super().__init__(domains, head, backend)
        self.documents: list[list[tuple[float, int]]] = [[] for _ in domains]
        self.differences: list[float] = []

    @torch.no_grad()
    def update(self, hidden: Tensor, batch: Batch) -> None:
        super().update(hidden, batch)
        logits = hidden.double() @ self.head.weight.double().T + self.head.bias.double()
        for row, domain in enumerate(batch["domain"].tolist()):
            starts = (batch["position_ids"][row] == 0).nonzero().flatten().tolist()
            for start, end in zip(starts, [*starts[1:], LENGTH], strict=True):
                labels = batch["labels"][row, start + 1 : end]
                if tokens := int((labels != -100).sum()):
                    total = functional.cross_entropy(logits[row, start : end - 1], labels, reduction="sum")
                    self.documents[domain].append((float(total), tokens))

    def report_and_reset(self) -> Report:
        report = super().report_and_reset()
        for name, documents in zip(report, self.documents, strict=True):
            sequences, tokens = len(documents), sum(count for _, count in documents)
            loss = sum(total for total, _ in documents) / tokens if tokens else None
            spread = sum((total - loss * count) ** 2 for total, count in documents)
            stderr = math.sqrt(sequences / (sequences - 1) * spread) / tokens if sequences > 1 else None
            for field, expected in {"loss": loss, "tokens": tokens, "sequences": sequences, "stderr": stderr}.items():
                actual = getattr(report[name], field)
                if None in (actual, expected):
                    self.differences.append(0.0 if actual == expected else math.inf)
                else:
                    self.differences.append(abs(actual - expected))
            documents.clear()
        return report

    def verify(self) -> None:
        largest = float(torch.tensor(self.differences).max())  # Python's max would skip a NaN
        print(f"The largest difference from float64 is {largest:.1e}.", file=sys.stderr)
        if not largest <= TOLERANCE:
            sys.exit(f"The check failed: the tolerance is {TOLERANCE}.")


def log_values(train: Report, held_out: Report, decision: Decision, targets: dict[str, float]) -> dict[str, float]:
    """Under the keys that `domainloss plot` reads."""
    values = {}
    for name, proportion in decision.proportions.items():
        values |= {
            f"{name}_loss": train[name].loss,
            f"eval_{name}_loss": held_out[name].loss,
            f"eval_{name}_stderr": held_out[name].stderr,
            f"mixing/{name}_proportion": proportion,
            f"mixing/{name}_target": targets[name],
            f"mixing/{name}_held": int(name in decision.held),
            f"mixing/{name}_limited": int(name in decision.limited),
        }
    return {key: value for key, value in values.items() if value is not None}


def train(options: argparse.Namespace, texts: dict[str, list[bytes]], eval_texts: dict[str, list[bytes]]) -> None:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    torch.manual_seed(0)
    model = Model().to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
    proportions = dict.fromkeys(texts, 1 / len(texts))
    targets = {name: zlib_loss(eval_texts[name]) for name in texts}
    loader = MixtureLoader({name: pack(texts[name]) for name in texts}, proportions, options.batch_size)
    eval_rows = {name: pack(eval_texts[name]) for name in texts}
    # Spread over the whole set, since its first rows may all come from one text.
    eval_rows = {name: rows[:: math.ceil(len(rows) / options.eval_rows)] for name, rows in eval_rows.items()}
    eval_loader = EvalLoader(eval_rows, options.batch_size)
    guard = Guard(max_stderr=options.max_stderr, floor=0.2 / len(texts), max_ratio=1.5)
    mixer = Mixer(proportions, ExcessLoss(targets, step_size=0.2), guard)
    scorer = (CheckedScorer if options.check else Scorer)(loader.domains, model.head, options.backend)

    for step, batch in zip(range(1, options.steps + 1), loader, strict=False):
        batch = {key: value.to(device) for key, value in batch.items()}
        hidden = model(batch)
        scorer.update(hidden, batch)  # before the optimizer changes the head
        functional.cross_entropy(model.head(hidden[:, :-1]).flatten(0, 1), batch["labels"][:, 1:].flatten()).backward()
        optimizer.step()
        optimizer.zero_grad()

        if step % options.eval_interval == 0 or step == options.steps:
            train_report = scorer.report_and_reset()
            with torch.no_grad():
                for batch in eval_loader:
                    batch = {key: value.to(device) for key, value in batch.items()}
                    scorer.update(model(batch), batch)
            eval_report = scorer.report_and_reset()
            decision = mixer.update(eval_report)
            loader.set_proportions(decision.proportions)
            print(json.dumps({"step": step} | log_values(train_report, eval_report, decision, targets)), flush=True)

    if isinstance(scorer, CheckedScorer):
        scorer.verify()


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--backend", choices=["auto", "triton", "numba", "torch"], default="auto")
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--eval-interval", type=int, default=50)
    parser.add_argument("--eval-rows", type=int, default=64, help="the most per domain")
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--max-stderr", type=float, default=0.1, help="a domain with a wider one keeps its share")
    parser.add_argument("--check", action="store_true", help=f"fail if a report is off by more than {TOLERANCE}")
    options = parser.parse_args(arguments)
    if min(options.steps, options.eval_interval, options.eval_rows) < 1:
        parser.error("--steps, --eval-interval and --eval-rows must be at least 1")
    texts, eval_texts = read(options.corpus / "train"), read(options.corpus / "eval")
    if not texts:
        parser.error(f"no file matches {options.corpus}/train/*/*.jsonl")
    if lacking := [name for name in texts if not (any(texts[name]) and any(eval_texts.get(name, ())))]:
        parser.error(f"every domain needs text under both train and eval, and these lack it: {', '.join(lacking)}")
    train(options, texts, eval_texts)


if __name__ == "__main__":
    main()
