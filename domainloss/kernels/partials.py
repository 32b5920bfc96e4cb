"""From the partial sums of slices of the vocabulary, be they tiles of a product or ranks' shards, to token losses."""

import torch
from torch import Tensor

from domainloss.kernels.layout import IGNORED

LOWEST = torch.finfo(torch.float32).min


def targets_of(labels: Tensor, ignore_index: int, shift_labels: bool) -> Tensor:
    """What each position predicts, as contiguous int64: ``IGNORED`` for nothing, and -1 for any negative label."""
    labels = labels.long()
    targets = labels.clamp(min=-1).masked_fill_(labels == ignore_index, IGNORED)
    if shift_labels:
        targets = targets.roll(-1, -1)
        targets[..., -1:].fill_(IGNORED)
    return targets.contiguous()


def merged(slices: Tensor) -> Tensor:
    """From ``[slices, 3, ...]`` to the ``[3, ...]`` of all those slices together."""
    picked, peaks, others = slices.unbind(1)
    peak = peaks.amax(0)
    return torch.stack([picked.sum(0), peak, (others * (peaks - peak).exp()).sum(0)])


def losses(sums: Tensor, targets: Tensor, vocab_size: int | Tensor) -> Tensor:
    """From the partial sums of the whole vocabulary: 0 where ignored, and NaN for a target out of range."""
    picked, peak, others = sums
    margin = picked - peak
    values = torch.where((targets >= 0) & (targets < vocab_size), (others + margin.expm1()).log1p() - margin, torch.nan)
    return values.masked_fill_(targets == IGNORED, 0.0)
