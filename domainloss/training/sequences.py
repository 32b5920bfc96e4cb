"""Reads from a batch where the documents of a packed row begin."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor


def sequence_ids(batch: Mapping[str, Any], samples: Tensor | None = None) -> Tensor | None:
    """An id for each token of the batch's unshifted rows, or ``None`` if it shows no boundaries. No host sync.

    ``samples`` says which sample each token came from, where a collator joined several into a row.
    """
    tokens = batch.get("labels", batch.get("input_ids"))
    if not isinstance(tokens, Tensor) or tokens.ndim != 2:
        return None
    rows, length = tokens.shape

    def per_token(values: Any) -> Tensor | None:
        # Positions in three dimensions are an image's coordinates, and restart inside one document.
        fits = isinstance(values, Tensor) and values.shape in ((rows, length), (1, length))
        return values.to(tokens.device).expand(rows, length) if fits else None

    given = map(per_token, (samples, batch.get("sequence_id"), batch.get("seq_idx")))
    signs = [ids != ids.roll(1, dims=1) for ids in given if ids is not None]
    if (positions := per_token(batch.get("position_ids"))) is not None:
        signs.append(positions == 0)
    offsets = batch.get("cu_seq_lens_q")
    if isinstance(offsets, Tensor) and offsets.numel() and offsets.shape[:-1] in ((), (1,), (rows,)):
        signs.append(_starts_at(torch.atleast_2d(offsets).to(tokens.device, torch.int64), rows, length))
    if not signs:
        return None
    starts = torch.stack(signs).any(dim=0)
    if (mask := per_token(batch.get("attention_mask"))) is not None:
        # Padding has arbitrary positions and ids, and some runs score it. It stays with the document beside it.
        real = mask != 0
        starts = starts & real & (real.cumsum(dim=1) > 1)
    return starts.cumsum(dim=1)


def _starts_at(offsets: Tensor, rows: int, length: int) -> Tensor:
    """From cumulative lengths: a list for each row, or one for all rows laid end to end."""
    width = rows * length // len(offsets)
    end = offsets.amax(dim=1, keepdim=True)
    # Offsets that span several rows and fall short of their end count the tokens with the padding taken out.
    usable = (offsets < end) & ((end == width) | (width == length))
    starts = torch.zeros(len(offsets), width + 1, dtype=torch.bool, device=offsets.device)
    return starts.scatter_(1, (offsets * usable).clamp(0, width), True)[:, :width].reshape(rows, length)
