"""The GPU backend: one launch that sweeps each row of logits once, and one that adds the losses up by domain."""

# Triton reads annotations as the types of a kernel's arguments, so only the constants have them.
# mypy: allow-untyped-decorators, allow-untyped-defs, allow-incomplete-defs

import contextlib
import inspect
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from domainloss.kernels.layout import Column, Fault

_COLUMNS = tl.constexpr(len(Column))
_LOSS = tl.constexpr(Column.LOSS.value)
_TOKENS = tl.constexpr(Column.TOKENS.value)
_SEQUENCES = tl.constexpr(Column.SEQUENCES.value)
_NON_FINITE_TOKENS = tl.constexpr(Column.NON_FINITE_TOKENS.value)
_LOSS_SQUARED = tl.constexpr(Column.LOSS_SQUARED.value)
_LOSS_BY_TOKENS = tl.constexpr(Column.LOSS_BY_TOKENS.value)
_TOKENS_SQUARED = tl.constexpr(Column.TOKENS_SQUARED.value)
_BYTES = tl.constexpr(Column.BYTES.value)
_TOKENS_WITH_BYTES = tl.constexpr(Column.TOKENS_WITH_BYTES.value)
_BAD_LABEL = tl.constexpr(Fault.LABEL.value)
_BAD_DOMAIN_ID = tl.constexpr(Fault.DOMAIN_ID.value)
_BAD_NUM_BYTES = tl.constexpr(Fault.NUM_BYTES.value)

_FEW_TOKENS = 1024  # below this, programs of the usual size leave a large chip idle
_TILE = 1024
_COMPILER_OPTIONS = {"enable_fp_fusion": True}  # the default, but Triton 3.9 warns unless it is spelled out


def token_losses(logits: Tensor, labels: Tensor, out: Tensor, ignore_index: int, shift_labels: bool) -> None:
    """Fill ``out`` in one launch."""
    with _on(logits.device):
        losses_kernel[(labels.numel(),)](
            logits,
            labels,
            out,
            *logits.stride(),
            *labels.stride(),
            *out.stride(),
            *logits.shape[1:],
            ignore_index,
            int(shift_labels),
            **_COMPILER_OPTIONS,
            **losses_options(logits),
        )


def accumulate(
    sums: Tensor,
    losses: Tensor,
    labels: Tensor,
    domain_ids: Tensor,
    num_bytes: Tensor | None,
    vocab_size: int | None,
    ignore_index: int,
) -> None:
    """Add to ``sums`` in one launch."""
    if losses.element_size() == 1:  # not every GPU can convert float8
        losses = losses.float()
    sizes = labels if num_bytes is None else num_bytes
    with _on(sums.device):
        sums_kernel[(len(sums),)](
            sums,
            losses,
            labels,
            domain_ids,
            sizes,
            *losses.stride(),
            *labels.stride(),
            *domain_ids.stride(),
            *sizes.stride(),
            *labels.shape,
            2**63 - 1 if vocab_size is None else vocab_size - 1,
            ignore_index,
            **_COMPILER_OPTIONS,
            **sums_options(labels.shape[1], num_bytes is not None),
        )


def losses_options(logits: Tensor) -> dict[str, Any]:
    """The variant of ``losses_kernel`` for these logits."""
    rows, length, vocab_size = logits.shape
    warps = 16 if rows * length < _FEW_TOKENS and vocab_size >= 2**14 else 4
    lanes = warps * (64 if torch.version.hip else 32)
    return {"DENSE": logits.stride(2) == 1, "LANES": lanes, "WIDTH": 16 // logits.element_size(), "num_warps": warps}


def sums_options(length: int, has_bytes: bool) -> dict[str, Any]:
    """The variant of ``sums_kernel`` for rows of this length."""
    times = 32 if length < 256 else _TILE
    return {"HAS_BYTES": has_bytes, "ROWS": _TILE // times, "TIMES": times, "num_warps": 8}


def is_interpreted() -> bool:
    """Whether the kernels run in Triton's interpreter, which alone takes CPU tensors."""
    return not isinstance(losses_kernel, triton.JITFunction)


def _on(device: torch.device) -> Any:
    # Triton launches on the current device, wherever the tensors are.
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


def _kernel(function: Any) -> Any:
    # Triton would otherwise compile again, in mid-run, whenever a size or an address is newly a multiple of 16.
    names = [name for name in inspect.signature(function).parameters if not name.isupper()]
    return triton.jit(function, do_not_specialize=names)


@triton.jit
def _exp(x):
    return tl.exp2(x * 1.4426950408889634)


@triton.jit
def _load_vectors(body, stride, vector, vectors, skipped, DENSE: tl.constexpr, WIDTH: tl.constexpr):
    """One vector of 128 bits for each thread. The mask is the same along a vector, which keeps the load whole."""
    offsets = vector[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :]
    if not DENSE:
        offsets = offsets.to(tl.int64) * stride
    wanted = (vector < vectors) & (vector != skipped)
    return tl.load(body + offsets, mask=wanted[:, None], other=-float("inf")).to(tl.float32)


@triton.jit
def _sweep(body, stride, vectors, skipped, start, DENSE: tl.constexpr, LANES: tl.constexpr, WIDTH: tl.constexpr):
    """The maximum and the sum of exponentials of each thread's own logits, so that the loop has no barrier."""
    peak = tl.zeros([LANES], tl.float32) + start
    total = tl.zeros([LANES], tl.float32)
    for first in range(0, vectors, 4 * LANES):
        # Four loads are in flight, and share the one exponential that rescales the total.
        vector = first + tl.arange(0, LANES)
        a = _load_vectors(body, stride, vector, vectors, skipped, DENSE, WIDTH)
        b = _load_vectors(body, stride, vector + LANES, vectors, skipped, DENSE, WIDTH)
        c = _load_vectors(body, stride, vector + 2 * LANES, vectors, skipped, DENSE, WIDTH)
        d = _load_vectors(body, stride, vector + 3 * LANES, vectors, skipped, DENSE, WIDTH)
        top = tl.maximum(peak, tl.max(tl.maximum(tl.maximum(a, b), tl.maximum(c, d)), 1))
        shift = top[:, None]
        terms = (_exp(a - shift) + _exp(b - shift)) + (_exp(c - shift) + _exp(d - shift))
        total = total * _exp(peak - top) + tl.sum(terms, 1)
        peak = top
    return peak, total


@triton.jit
def _row_loss(row, stride, vocab_size, label, DENSE: tl.constexpr, LANES: tl.constexpr, WIDTH: tl.constexpr):
    picked = tl.load(row + label.to(tl.int64) * stride).to(tl.float32)
    # The head is what lies before the first address that is a multiple of 16 bytes.
    head = (-(row.to(tl.int64) // (16 // WIDTH)) & (WIDTH - 1)).to(tl.int32) if DENSE else 0
    body = row + head
    if DENSE:
        body = tl.multiple_of(body, 16)
    vectors = tl.maximum(vocab_size - head, 0) // WIDTH
    # The label is left out of the sum, where its term of 1 would round away a small loss. To spare the loop a
    # test on every logit, its whole vector is skipped there, and read here with the head and the tail.
    skipped = (label - head + WIDTH) // WIDTH - 1
    part = tl.arange(0, 4 * WIDTH) // WIDTH
    vector = tl.where(part == 0, -1, tl.where(part == 1, vectors, skipped))
    index = head + vector * WIDTH + tl.arange(0, 4 * WIDTH) % WIDTH
    wanted = (part < 2) | ((part == 2) & (vector >= 0) & (vector < vectors))
    wanted = wanted & (index >= 0) & (index < vocab_size) & (index != label)
    edges = tl.load(row + index.to(tl.int64) * stride, mask=wanted, other=-float("inf")).to(tl.float32)

    # A finite start keeps a leading run of -inf from giving inf - inf.
    start = tl.maximum(picked, -3.4028234663852886e38)
    peaks, totals = _sweep(body, stride, vectors, skipped, start, DENSE, LANES, WIDTH)
    peak = tl.maximum(tl.max(peaks, 0), tl.max(edges, 0))
    others = tl.sum(totals * _exp(peaks - peak), 0) + tl.sum(_exp(edges - peak), 0)
    excess = others + (_exp(picked - peak) - 1.0)
    # log1p, which Triton has only in libdevice: the quotient undoes the rounding of 1 + excess.
    rounded = 1.0 + excess
    return tl.where(rounded == 1.0, excess, tl.log(rounded) * (excess / (rounded - 1.0))) + (peak - picked)


@_kernel
def losses_kernel(
    logits,
    labels,
    out,
    logits_row,
    logits_time,
    logits_entry,
    labels_row,
    labels_time,
    out_row,
    out_time,
    length,
    vocab_size,
    ignore_index,
    shift,
    DENSE: tl.constexpr,
    LANES: tl.constexpr,
    WIDTH: tl.constexpr,
):
    """One program for each token. The arguments named after a dimension are strides."""
    row, time = (tl.program_id(0) // length).to(tl.int64), (tl.program_id(0) % length).to(tl.int64)
    has_target = time + shift < length
    label = tl.load(labels + row * labels_row + (time + shift) * labels_time, mask=has_target, other=0).to(tl.int64)
    scored = has_target & (label != ignore_index)
    loss = tl.where(scored, float("nan"), 0.0)
    if scored & (label >= 0) & (label < vocab_size):
        start = logits + row * logits_row + time * logits_time
        loss = _row_loss(start, logits_entry, vocab_size, label.to(tl.int32), DENSE, LANES, WIDTH)
    tl.store(out + row * out_row + time * out_time, loss)


@triton.jit
def _put(totals, column: tl.constexpr, values):
    """Add one value for each row of the tile to a column of ``totals``."""
    return totals + tl.where(tl.arange(0, 16) == column, tl.sum(values.to(tl.float64), 0), 0.0)


@_kernel
def sums_kernel(
    sums,
    losses,
    labels,
    ids,
    sizes,
    losses_row,
    losses_time,
    labels_row,
    labels_time,
    ids_row,
    ids_time,
    sizes_row,
    sizes_time,
    rows,
    length,
    last_label,
    ignore_index,
    HAS_BYTES: tl.constexpr,
    ROWS: tl.constexpr,
    TIMES: tl.constexpr,
):
    """One program for each row of ``sums``, which it alone writes: no atomics, no scratch, and a fixed order."""
    domain, domains = tl.program_id(0), tl.num_programs(0) - 1
    counts_faults = domain == domains
    totals = tl.zeros([16], tl.float64)
    for first_row in range(0, rows, ROWS):
        row = (first_row + tl.arange(0, ROWS)).to(tl.int64)[:, None]
        # With one id for each row, rows of other domains are passed over whole.
        first_id = tl.load(ids + row * ids_row, mask=row < rows, other=0).to(tl.int64)
        if counts_faults | (ids_time != 0) | (tl.max(tl.max((first_id == domain).to(tl.int32), 1), 0) > 0):
            loss = tl.zeros([ROWS, TIMES], tl.float64)
            size = tl.zeros([ROWS, TIMES], tl.float64)
            tokens = tl.zeros([ROWS, TIMES], tl.int32)
            non_finite = tl.zeros([ROWS, TIMES], tl.int32)
            bad_labels = tl.zeros([ROWS, TIMES], tl.int32)
            bad_ids = tl.zeros([ROWS, TIMES], tl.int32)
            bad_sizes = tl.zeros([ROWS, TIMES], tl.int32)
            for first_time in range(0, length, TIMES):
                time = (first_time + tl.arange(0, TIMES)).to(tl.int64)[None, :]
                mine = (row < rows) & (time < length)
                owner = tl.load(ids + row * ids_row + time * ids_time, mask=mine, other=0).to(tl.int64)
                mine = mine & (tl.where(counts_faults, domain, owner) == domain)
                label = tl.load(labels + row * labels_row + time * labels_time, mask=mine, other=0).to(tl.int64)
                mine = mine & (label != ignore_index)
                fine = mine & (label >= 0) & (label <= last_label)
                bad_labels += (mine != fine).to(tl.int32)
                mine = fine & (owner >= 0) & (owner < domains)
                bad_ids += (mine != fine).to(tl.int32)
                if HAS_BYTES:
                    count = tl.load(sizes + row * sizes_row + time * sizes_time, mask=mine, other=0).to(tl.int64)
                    bad_sizes += (count < 0).to(tl.int32)
                    mine = mine & (count >= 0)
                    size += tl.maximum(count, 0).to(tl.float64)
                value = tl.load(losses + row * losses_row + time * losses_time, mask=mine, other=0.0)
                if losses.dtype.element_ty != tl.float64:
                    value = value.to(tl.float32)
                finite = tl.abs(value) < float("inf")
                loss += tl.where(finite, value, 0.0).to(tl.float64)
                tokens += mine.to(tl.int32)
                non_finite += tl.where(finite, 0, 1)
            if counts_faults:
                totals = _put(totals, _BAD_LABEL, tl.sum(bad_labels, 1))
                totals = _put(totals, _BAD_DOMAIN_ID, tl.sum(bad_ids, 1))
                totals = _put(totals, _BAD_NUM_BYTES, tl.sum(bad_sizes, 1))
            else:
                row_loss, row_tokens = tl.sum(loss, 1), tl.sum(tokens, 1).to(tl.float64)
                totals = _put(totals, _LOSS, row_loss)
                totals = _put(totals, _TOKENS, row_tokens)
                totals = _put(totals, _SEQUENCES, tl.minimum(row_tokens, 1.0))
                totals = _put(totals, _NON_FINITE_TOKENS, tl.sum(non_finite, 1))
                totals = _put(totals, _LOSS_SQUARED, row_loss * row_loss)
                totals = _put(totals, _LOSS_BY_TOKENS, row_loss * row_tokens)
                totals = _put(totals, _TOKENS_SQUARED, row_tokens * row_tokens)
                if HAS_BYTES:
                    totals = _put(totals, _BYTES, tl.sum(size, 1))
                    totals = _put(totals, _TOKENS_WITH_BYTES, row_tokens)
    column = tl.arange(0, 16)
    entries = sums + domain * _COLUMNS + column
    tl.store(entries, tl.load(entries, mask=column < _COLUMNS) + totals, mask=column < _COLUMNS)
