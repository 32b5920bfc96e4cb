"""The ways to get token losses from hidden states and the weight of the head."""

import dataclasses
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.contestants import DEFAULT, TORCH, eager_losses, installed
from benchmarks.measuring import Call
from domainloss import linear_token_losses

PRODUCT, BUFFERED = "bare product", "bare product into an existing buffer"
CHUNKED, LIGER, CUT = "torch's chunked loss", "Liger", "Cut Cross-Entropy"
NEEDS = {CHUNKED: "`make bench STACK=newest`", LIGER: "liger-kernel", CUT: "cut-cross-entropy"}


@dataclasses.dataclass(frozen=True)
class HeadBatch:
    """Hidden states [tokens, width], weight [vocabulary, width] and labels [tokens]."""

    hidden: Tensor
    weight: Tensor
    labels: Tensor

    @classmethod
    def random(cls, tokens: int, width: int, vocab_size: int, dtype: torch.dtype, device: torch.device) -> "HeadBatch":
        torch.manual_seed(0)
        hidden = torch.randn(tokens, width, device=device)
        weight = torch.randn(vocab_size, width, device=device).mul_(3 / width**0.5)
        return cls(hidden.to(dtype), weight.to(dtype), torch.randint(vocab_size, (tokens,), device=device))

    def repeated(self, times: int) -> "HeadBatch":
        return HeadBatch(self.hidden.repeat(times, 1), self.weight, self.labels.repeat(times))

    def half_ignored(self) -> "HeadBatch":
        labels = self.labels.clone()
        labels[::2] = -100  # no contiguous slice holds the rest, so gathering them is timed too
        return dataclasses.replace(self, labels=labels)

    def __str__(self) -> str:
        (tokens, width), dtype = self.hidden.shape, str(self.hidden.dtype).removeprefix("torch.")
        return f"{tokens:,} x {width:,} x {len(self.weight):,} {dtype}"


def ours(batch: HeadBatch, backend: str = "auto") -> Call:
    return partial(linear_token_losses, batch.hidden, batch.weight, batch.labels, backend=backend)


def peers(batch: HeadBatch) -> dict[str, Call]:
    """The fused losses of others that can run here. No input requires a gradient, so none of them computes one."""
    hidden, weight, labels = batch.hidden, batch.weight, batch.labels
    found = {}
    if hasattr(torch.nn, "LinearCrossEntropyOptions"):
        chunked = partial(functional.linear_cross_entropy, options=torch.nn.LinearCrossEntropyOptions())
        found[CHUNKED] = partial(chunked, hidden, weight, labels, reduction="none")
    if hidden.is_cuda:
        if liger := installed("liger_kernel.transformers.fused_linear_cross_entropy"):
            found[LIGER] = partial(liger.LigerFusedLinearCrossEntropyLoss(reduction="none"), weight, hidden, labels)
        if cut := installed("cut_cross_entropy"):
            found[CUT] = partial(cut.linear_cross_entropy, hidden, weight, labels, reduction="none")
    return found


def everyone(batch: HeadBatch) -> dict[str, Call]:
    """Warm each one up, and refuse to time any whose token losses are not those of the whole product."""
    product = partial(torch.mm, batch.hidden, batch.weight.T)
    logits = product()
    expected = eager_losses(logits, batch.labels)
    calls = {DEFAULT: ours(batch), TORCH: ours(batch, "torch"), **peers(batch)}
    tolerance = 1e-3 if logits.dtype == torch.float32 else 0.25  # bfloat16 has steps of 0.125 from 16 upwards
    for name, call in calls.items():
        if not (gap := float((call() - expected).abs().max())) <= tolerance:
            raise RuntimeError(f"At {batch}, {name} and the {PRODUCT} disagree on a token loss by {gap:.3g}.")
    return {PRODUCT: product, BUFFERED: partial(product, out=logits), **calls}
