"""The ways to get a loss per domain from one batch of logits."""

import dataclasses
import sys
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from domainloss import DomainCrossEntropy

DEFAULT, TORCH, DROP_INS = "default backend", "`torch` backend", "seven Shearing drop-ins"
COMPILED, ONE_PASS, NINE_PASSES = "`torch.compile` peer", "one eager pass", "nine passes"
ROWS = 16

TokenLosses = Callable[[Tensor, Tensor], Tensor]


@dataclasses.dataclass(frozen=True)
class Batch:
    """Logits [rows, length, vocabulary], labels [rows, length], and ids [rows, 1] or [rows, length]."""

    logits: Tensor
    labels: Tensor
    ids: Tensor
    domains: int = 7
    sequence_ids: Tensor | None = None

    @classmethod
    def random(cls, tokens: int, vocab_size: int, dtype: torch.dtype, device: torch.device) -> "Batch":
        torch.manual_seed(0)
        row = 3 * torch.randn(tokens // ROWS, vocab_size, device=device)
        labels = torch.randint(vocab_size, (ROWS, len(row)), device=device)
        return cls(row.to(dtype).repeat(ROWS, 1, 1), labels, torch.arange(ROWS, device=device)[:, None] % 7)

    def repeated(self, times: int) -> "Batch":
        return Batch(self.logits.repeat(times, 1, 1), self.labels.repeat(times, 1), self.ids.repeat(times, 1))

    def with_ids(self, domains: int, *, per_token: bool) -> "Batch":
        shape = self.labels.shape if per_token else self.ids.shape
        return dataclasses.replace(self, ids=torch.randint(domains, shape, device=self.ids.device), domains=domains)

    def packed(self, mean_length: int) -> "Batch":
        starts = torch.rand(self.labels.shape, device=self.labels.device) < 1 / mean_length
        return dataclasses.replace(self, sequence_ids=starts.cumsum(1))

    def half_ignored(self) -> "Batch":
        labels = self.labels.clone()
        labels[:, : labels.shape[1] // 2] = -100
        return dataclasses.replace(self, labels=labels)

    def without_last_position(self) -> "Batch":
        return dataclasses.replace(self, logits=self.logits[:, :-1], labels=self.labels[:, 1:])

    def masked_labels(self) -> list[Tensor]:
        return [torch.where(self.ids == domain, self.labels, -100) for domain in range(self.domains)]

    @property
    def bytes(self) -> int:
        return self.logits.numel() * self.logits.element_size()

    def __str__(self) -> str:
        return f"{self.labels.numel():,} x {self.logits.shape[-1]:,} {str(self.logits.dtype).removeprefix('torch.')}"


@dataclasses.dataclass(frozen=True)
class Contestant:
    """``update`` is what is timed. After the first, ``loss`` gives the loss of domain 0, to show that it is right."""

    update: Callable[[], object]
    loss: Callable[[], float]


def ours(batch: Batch, backend: str = "auto") -> Contestant:
    metric = DomainCrossEntropy([f"d{index}" for index in range(batch.domains)], backend=backend)
    return Contestant(
        lambda: metric.update(batch.logits, batch.labels, batch.ids, sequence_ids=batch.sequence_ids),
        lambda: float(metric.compute()["d0"]),
    )


def drop_ins(batch: Batch) -> Contestant:
    from domainloss.adapters.shearing import DomainLanguageCrossEntropy

    fed = [(DomainLanguageCrossEntropy(), labels) for labels in batch.masked_labels()]
    return Contestant(
        lambda: [metric.update(batch.logits, labels) for metric, labels in fed], lambda: float(fed[0][0].compute())
    )


def nine_passes(batch: Batch) -> Contestant:
    """LLM-Shearing's method: a pass over all the logits for each domain, and for each of two global metrics."""
    logits = batch.logits.flatten(0, 1)
    targets = [labels.flatten() for labels in (*batch.masked_labels(), batch.labels, batch.labels)]
    sums = torch.zeros(len(targets), 2, device=logits.device)

    def update() -> None:
        for row, labels in zip(sums, targets, strict=True):
            row[0] += cross_entropy(logits.float(), labels, reduction="sum")
            row[1] += (labels != -100).sum()

    return Contestant(update, lambda: float(sums[0, 0] / sums[0, 1]))


def unreduced(batch: Batch, token_losses: TokenLosses) -> Contestant:
    """Any kernel's token losses, and ``index_add_``. The tokens are counted outside the timing."""
    logits, labels = batch.logits.flatten(0, 1), batch.labels.flatten()
    ids = batch.ids.expand_as(batch.labels).flatten()
    sums = torch.zeros(batch.domains, device=logits.device)
    return Contestant(
        lambda: sums.index_add_(0, ids, token_losses(logits, labels).float()),
        lambda: float(sums[0] / ((ids == 0) & (labels != -100)).sum()),
    )


def eager_losses(logits: Tensor, labels: Tensor) -> Tensor:
    # In float32, as under autocast. A loss in bfloat16 has only two or three digits.
    return cross_entropy(logits.float(), labels, reduction="none")


def peers(batch: Batch) -> dict[str, Contestant]:
    """The one-pass kernels of others that can run here."""
    # A kernel built for this very shape is the peer at its best, and too many shapes would make it fall back to eager.
    import_module("torch._dynamo").reset()
    found = {COMPILED: unreduced(batch, torch.compile(eager_losses, dynamic=False, fullgraph=True))}
    if batch.logits.is_cuda:
        if liger := installed("liger_kernel.transformers.cross_entropy"):
            own = dataclasses.replace(batch, logits=batch.logits.clone())  # some releases always overwrite the logits
            found["Liger"] = unreduced(own, liger.LigerCrossEntropyLoss(reduction="none"))
        if flash := installed("flash_attn.ops.triton.cross_entropy"):
            found["flash-attn"] = unreduced(batch, lambda *tensors: flash.cross_entropy_loss(*tensors)[0])
    return found


def everyone(batch: Batch) -> dict[str, Contestant]:
    found = {DEFAULT: ours(batch), TORCH: ours(batch, "torch")}
    if find_spec("composer"):
        found[DROP_INS] = drop_ins(batch)
    return found | peers(batch) | {ONE_PASS: unreduced(batch, eager_losses), NINE_PASSES: nine_passes(batch)}


def installed(module: str) -> ModuleType | None:
    if find_spec(module.partition(".")[0]) is None:
        return None
    try:
        return import_module(module)
    except ImportError as error:
        print(f"Leaving out {module}, which does not import: {error}", file=sys.stderr)
        return None
