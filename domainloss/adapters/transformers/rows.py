"""Finds the sample that each row of a batch came from."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from domainloss._warnings import Backoff

_TOKEN = 8  # bytes
_ADVICE = "Use a collator that gives one row per sample, or that joins whole samples in order."


def as_bytes(tokens: Any) -> bytes:
    """Bytes are quick to compare, and each row may have to be compared with each sample."""
    return np.asarray(tokens.cpu() if isinstance(tokens, Tensor) else tokens, dtype=np.float64).tobytes()


def samples_of(rows: Tensor, tokens: list[bytes], ids: list[int], in_order: bool, backoff: Backoff, *more: Any) -> Any:
    """Each row's sample, or each token's if samples were joined. ``more`` has functions that may find the order."""
    if len(rows) != len(tokens):
        return _split_joined(rows, tokens)
    if in_order or len(rows) == 1:
        return torch.arange(len(rows))
    made, sizes = [as_bytes(row) for row in rows], [len(sample) for sample in tokens]
    telling = all(tokens) and len(set(tokens)) == len(set(zip(tokens, ids, strict=True)))  # none is in two domains
    for find in (
        lambda: match(made, tokens, _equal_but_for_padding, sizes) if telling else None,
        *more,
        lambda: match(made, tokens, bytes.__contains__, sizes) if telling else None,
    ):
        if (order := find()) is not None:
            return order
    if len(set(ids)) > 1:
        backoff.warn(
            "order",
            "track_domains cannot tell which sample each row of a batch came from, and assumes that their order is "
            "kept. If it is, pass `keeps_order=True`. If not, the losses go to the wrong domains: have the collator "
            "return each row's domain id under `domain_key`.",
        )
    return torch.arange(len(rows))


def match(rows: list[Any], samples: list[Any], fits: Callable[[Any, Any], bool], sizes: list[int]) -> Tensor | None:
    """Each row's sample, or ``None`` unless every sample ``fits`` a row of its own."""
    free, order = list(range(len(rows))), [0] * len(rows)
    # Longest first, since a short sample may also fit the row of a longer one that starts with it.
    for index in sorted(free, key=lambda index: -sizes[index]):
        row = next((row for row in [index] * (index in free) + free if fits(rows[row], samples[index])), None)
        if row is None:
            return None
        free.remove(row)
        order[row] = index
    return torch.tensor(order)


def match_alone(batch: list[Tensor], alone: list[list[Tensor]]) -> Tensor | None:
    """``batch`` has the inputs and the labels, and ``alone`` has the same for each sample collated by itself."""
    if any(len(fields[0]) != 1 for fields in alone):
        raise ValueError(f"The collator cuts samples anew, so a row may have another sample's tokens. {_ADVICE}")
    rows, samples = ([[*map(as_bytes, fields)] for fields in each] for each in (zip(*batch, strict=True), alone))
    sizes = [sum(map(len, sample)) for sample in samples]
    return match(rows, samples, lambda row, sample: all(map(_equal_but_for_padding, row, sample)), sizes)


def _equal_but_for_padding(row: bytes, sample: bytes) -> bool:
    """Whether the row is the sample, padded or truncated at one end."""
    if len(row) <= len(sample):
        return sample.startswith(row) or sample.endswith(row)
    paddings = row.removeprefix(sample), row.removesuffix(sample)
    return any(len(padding) < len(row) and padding[_TOKEN:] == padding[:-_TOKEN] for padding in paddings)


def _split_joined(rows: Tensor, tokens: list[bytes]) -> Tensor:
    if len(rows) != 1 or not any(tokens) or not as_bytes(rows).startswith(b"".join(tokens)):
        raise ValueError(
            f"track_domains cannot tell the domains of {len(rows)} rows from {len(tokens)} samples. {_ADVICE}"
        )
    lengths = [len(sample) // _TOKEN for sample in tokens]
    lengths[-1] += rows.shape[1] - sum(lengths)  # padding
    return torch.arange(len(tokens)).repeat_interleave(torch.tensor(lengths))[None]
