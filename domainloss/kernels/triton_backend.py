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
_FAULTS = tl.constexpr(len(Fault))
_BAD_LABEL = tl.constexpr(Fault.LABEL.value)
_BAD_DOMAIN_ID = tl.constexpr(Fault.DOMAIN_ID.value)
_BAD_NUM_BYTES = tl.constexpr(Fault.NUM_BYTES.value)

_SWEEP_PROGRAMS = 1024  # about eight for each multiprocessor of a large chip
_PART_BYTES = 8192  # one turn of the sweep's loop
_MAX_PARTS = tl.constexpr(32)
_SCRATCH = tl.constexpr(2 + 2 * _MAX_PARTS.value)  # floats for each token: a counter of 64 bits, and two for each part
_COUNTING = tl.constexpr(0x7FF5_A3C9_FFB6_1D00)  # see _arrives_last; a NaN as one float64 and as two float32

_SUMS_PROGRAMS = 128  # few enough to run all at once
_SLOTS = tl.constexpr(8)  # the most domains that one program adds up
_COMPILER_OPTIONS = {"enable_fp_fusion": True}  # the default, but Triton 3.9 warns unless it is spelled out


def token_losses(logits: Tensor, labels: Tensor, out: Tensor, ignore_index: int, shift_labels: bool) -> None:
    """Fill ``out`` in one launch."""
    tokens, row_bytes = labels.numel(), logits.shape[2] * logits.element_size()
    parts = max(1, min(-(-_SWEEP_PROGRAMS // tokens), row_bytes // _PART_BYTES, _MAX_PARTS.value))
    with _on(logits.device):
        losses_kernel[(tokens, parts)](
            logits,
            labels,
            out,
            out if parts == 1 else _scratch(out),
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
    domains = len(sums) - 1
    span = min(domains // _SUMS_PROGRAMS + 1, _SLOTS.value)
    with _on(sums.device):
        sums_kernel[(-(-domains // span) + 1,)](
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
            domains,
            span,
            2**63 - 1 if vocab_size is None else vocab_size - 1,
            ignore_index,
            **_COMPILER_OPTIONS,
            **sums_options(labels.shape[1], num_bytes is not None),
        )


def losses_options(logits: Tensor) -> dict[str, Any]:
    """The variant of ``losses_kernel`` for these logits."""
    warps = 4
    lanes = warps * (64 if torch.version.hip else 32)
    return {"DENSE": logits.stride(2) == 1, "LANES": lanes, "WIDTH": 16 // logits.element_size(), "num_warps": warps}


def sums_options(length: int, has_bytes: bool) -> dict[str, Any]:
    """The variant of ``sums_kernel`` for rows of this length."""
    rows, times = (16, 32) if length < 256 else (1, 1024)
    # Left to itself, ptxas spills registers to fit more programs on a multiprocessor, which has only one to run.
    registers = {} if torch.version.hip else {"maxnreg": 255}
    return {"HAS_BYTES": has_bytes, "ROWS": rows, "TIMES": times, "num_warps": 8, **registers}


def is_interpreted() -> bool:
    """Whether the kernels run in Triton's interpreter, which alone takes CPU tensors."""
    return not isinstance(losses_kernel, triton.JITFunction)


def _scratch(out: Tensor) -> Tensor:
    # New for each call, so that no two streams or graphs share it.
    return out.new_empty(out.numel(), _SCRATCH.value)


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
    for first in range(tl.program_id(1) * 4 * LANES, vectors, tl.num_programs(1) * 4 * LANES):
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
def _part(row, stride, vocab_size, label, picked, DENSE: tl.constexpr, LANES: tl.constexpr, WIDTH: tl.constexpr):
    """The maximum of this program's part of a row, and its sum of exponentials without the label's."""
    # The head is what lies before the first address that is a multiple of 16 bytes.
    head = (-(row.to(tl.int64) // (16 // WIDTH)) & (WIDTH - 1)).to(tl.int32) if DENSE else 0
    body = row + head
    if DENSE:
        body = tl.multiple_of(body, 16)
    vectors = tl.maximum(vocab_size - head, 0) // WIDTH
    # The label is left out of the sum, where its term of 1 would round away a small loss. To spare the loop a
    # test on every logit, its whole vector is skipped there, and read here with the head and the tail.
    skipped = (label - head + WIDTH) // WIDTH - 1
    edge = tl.arange(0, 4 * WIDTH) // WIDTH
    vector = tl.where(edge == 0, -1, tl.where(edge == 1, vectors, skipped))
    index = head + vector * WIDTH + tl.arange(0, 4 * WIDTH) % WIDTH
    wanted = (edge < 2) | ((edge == 2) & (vector >= 0) & (vector < vectors))
    end = tl.where(tl.program_id(1) == 0, vocab_size, 0)  # the first part alone takes them
    wanted = wanted & (index >= 0) & (index < end) & (index != label)
    edges = tl.load(row + index.to(tl.int64) * stride, mask=wanted, other=-float("inf")).to(tl.float32)

    # A finite start keeps a leading run of -inf from giving inf - inf.
    start = tl.maximum(picked, -3.4028234663852886e38)
    peaks, totals = _sweep(body, stride, vectors, skipped, start, DENSE, LANES, WIDTH)
    peak = tl.maximum(tl.max(peaks, 0), tl.max(edges, 0))
    return peak, tl.sum(totals * _exp(peaks - peak), 0) + tl.sum(_exp(edges - peak), 0)


@triton.jit
def _arrives_last(counter):
    """Count this program among those of its token. None waits for another.

    Zeroing the counter would take a launch, so it starts as whatever the memory held. Its upper 56 bits say whether
    it is counting, the first program to find that it is not starts it, and the last wipes it for the next call.
    """
    # Not a plain load, which each thread would make for itself at a time of its own.
    seen = tl.atomic_or(counter, 0, sem="relaxed")
    counting = tl.full([], _COUNTING, tl.int64)
    # A counter that is counting cannot be 0 before this program has arrived, so then the swap does nothing.
    tl.atomic_cas(counter, tl.where((seen >> 8) == (counting >> 8), 0, seen), counting, sem="relaxed")
    last = tl.atomic_add(counter, 1, sem="acq_rel") == counting + (tl.num_programs(1) - 1)
    tl.store(counter, 0, mask=last)
    return last


@triton.jit
def _join_parts(scratch, peak, others):
    """Publish one part. The last program to do so gets those of the whole row, joined in a fixed order."""
    peaks, totals = scratch + 2, scratch + 2 + _MAX_PARTS
    tl.store(peaks + tl.program_id(1), peak)
    tl.store(totals + tl.program_id(1), others)
    # One thread releases and acquires for all, so the others must stay on their side of it.
    tl.debug_barrier()
    last = _arrives_last(scratch.to(tl.pointer_type(tl.int64)))
    tl.debug_barrier()
    if last:
        part = tl.arange(0, _MAX_PARTS)
        written = part < tl.num_programs(1)
        part_peaks = tl.load(peaks + part, mask=written, other=-float("inf"), volatile=True)
        part_totals = tl.load(totals + part, mask=written, other=0.0, volatile=True)
        peak = tl.max(part_peaks, 0)
        others = tl.sum(part_totals * _exp(part_peaks - peak), 0)
    return last, peak, others


@triton.jit
def _loss(picked, peak, others):
    excess = others + (_exp(picked - peak) - 1.0)
    # log1p, which Triton has only in libdevice: the quotient undoes the rounding of 1 + excess.
    rounded = 1.0 + excess
    return tl.where(rounded == 1.0, excess, tl.log(rounded) * (excess / (rounded - 1.0))) + (peak - picked)


@_kernel
def losses_kernel(
    logits,
    labels,
    out,
    scratch,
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
    """One program for each part of each token's row. The arguments named after a dimension are strides."""
    row, time = (tl.program_id(0) // length).to(tl.int64), (tl.program_id(0) % length).to(tl.int64)
    has_target = time + shift < length
    label = tl.load(labels + row * labels_row + (time + shift) * labels_time, mask=has_target, other=0).to(tl.int64)
    scored = has_target & (label != ignore_index)
    loss = tl.where(scored, float("nan"), 0.0)
    writes = tl.program_id(1) == 0
    if scored & (label >= 0) & (label < vocab_size):
        start = logits + row * logits_row + time * logits_time
        picked = tl.load(start + label * logits_entry).to(tl.float32)
        peak, others = _part(start, logits_entry, vocab_size, label.to(tl.int32), picked, DENSE, LANES, WIDTH)
        if tl.num_programs(1) > 1:
            writes, peak, others = _join_parts(scratch + tl.program_id(0) * _SCRATCH, peak, others)
        loss = _loss(picked, peak, others)
    tl.store(out + row * out_row + time * out_time, loss, mask=writes)


@triton.jit
def _lowest(values):
    return tl.min(tl.min(values, 1), 0)


@triton.jit
def _by_row(values, chosen):
    return tl.sum(tl.where(chosen, values, 0), 1)[:, None]


@triton.jit
def _add_to(entries, values, mask):
    total = tl.load(entries, mask=mask) + values
    # Several warps hold each entry, and none may load what another has already stored.
    tl.debug_barrier()
    tl.store(entries, total, mask=mask)


@triton.jit
def _in_column(column: tl.constexpr, values):
    """From [rows, slots] to [slots, 16], with zeros in every other column."""
    return tl.where(tl.arange(0, 16)[None, :] == column, tl.sum(values, 0)[:, None], 0.0)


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
    domains,
    span,
    last_label,
    ignore_index,
    HAS_BYTES: tl.constexpr,
    ROWS: tl.constexpr,
    TIMES: tl.constexpr,
):
    """Each program alone writes ``span`` rows of ``sums``, and the last one the faults: no atomics, and a fixed order.

    A program reads every id, but the rest only for its own tokens, and adds up only the domains that a tile holds.
    """
    counts_faults = tl.program_id(0) == tl.num_programs(0) - 1
    first = tl.where(counts_faults, domains, tl.program_id(0) * span).to(tl.int64)
    end = tl.where(counts_faults, domains + 1, tl.minimum(first + span, domains))
    slots = tl.arange(0, _SLOTS)[None, :]
    zeros = tl.zeros([ROWS, _SLOTS], tl.float64)
    loss, tokens, sequences, non_finite, size = zeros, zeros, zeros, zeros, zeros
    loss_squared, loss_by_tokens, tokens_squared = zeros, zeros, zeros
    for first_row in range(0, rows, ROWS):
        row = (first_row + tl.arange(0, ROWS)).to(tl.int64)[:, None]
        # With one id for each row, rows of other domains are passed over whole.
        first_id = tl.load(ids + row * ids_row, mask=row < rows, other=0).to(tl.int64)
        if counts_faults | (ids_time != 0) | (_lowest(tl.where((first_id >= first) & (first_id < end), 0, 1)) == 0):
            row_loss, row_tokens = zeros, zeros
            for first_time in range(0, length, TIMES):
                time = (first_time + tl.arange(0, TIMES)).to(tl.int64)[None, :]
                mine = (row < rows) & (time < length)
                owner = tl.load(ids + row * ids_row + time * ids_time, mask=mine, other=0).to(tl.int64)
                target = tl.where(counts_faults, first, owner)
                mine = mine & (target >= first) & (target < end)
                label = tl.load(labels + row * labels_row + time * labels_time, mask=mine, other=0).to(tl.int64)
                value = tl.load(losses + row * losses_row + time * losses_time, mask=mine, other=0.0)
                if losses.dtype.element_ty != tl.float64:
                    value = value.to(tl.float32)
                fault = tl.full([ROWS, TIMES], _SLOTS, tl.int32)
                if HAS_BYTES:
                    count = tl.load(sizes + row * sizes_row + time * sizes_time, mask=mine, other=0).to(tl.int64)
                    fault = tl.where(count < 0, _BAD_NUM_BYTES, fault)
                fault = tl.where((owner < 0) | (owner >= domains), _BAD_DOMAIN_ID, fault)
                fault = tl.where((label < 0) | (label > last_label), _BAD_LABEL, fault)
                # A token's slot is its domain or, in the last program, its fault. _SLOTS stands for none.
                slot = tl.where(counts_faults, fault, tl.where(fault == _SLOTS, (owner - first).to(tl.int32), _SLOTS))
                slot = tl.where(mine & (label != ignore_index), slot, _SLOTS)
                finite = tl.abs(value) < float("inf")
                value = tl.where(finite, value, 0.0).to(tl.float64)
                current = _lowest(slot)
                while current < _SLOTS:
                    chosen, here = slot == current, slots == current
                    row_loss += tl.where(here, _by_row(value, chosen), 0.0)
                    # A tile has fewer than 2**15 tokens, so one reduction makes both counts.
                    counts = tl.where(here, _by_row(tl.where(finite, 1, 1 + 2**16), chosen), 0)
                    row_tokens += (counts & 0xFFFF).to(tl.float64)
                    non_finite += (counts >> 16).to(tl.float64)
                    if HAS_BYTES:
                        size += tl.where(here, _by_row(count.to(tl.float64), chosen), 0.0)
                    slot = tl.where(chosen, _SLOTS, slot)
                    current = _lowest(slot)
            loss += row_loss
            tokens += row_tokens
            sequences += tl.minimum(row_tokens, 1.0)
            loss_squared += row_loss * row_loss
            loss_by_tokens += row_loss * row_tokens
            tokens_squared += row_tokens * row_tokens
    if counts_faults:
        kind = tl.arange(0, _SLOTS)
        _add_to(sums + first * _COLUMNS + kind, tl.sum(tokens, 0), kind < _FAULTS)
    else:
        totals = _in_column(_LOSS, loss) + _in_column(_TOKENS, tokens) + _in_column(_SEQUENCES, sequences)
        totals += _in_column(_NON_FINITE_TOKENS, non_finite) + _in_column(_LOSS_SQUARED, loss_squared)
        totals += _in_column(_LOSS_BY_TOKENS, loss_by_tokens) + _in_column(_TOKENS_SQUARED, tokens_squared)
        if HAS_BYTES:
            totals += _in_column(_BYTES, size) + _in_column(_TOKENS_WITH_BYTES, tokens)
        domain, column = first + tl.arange(0, _SLOTS)[:, None], tl.arange(0, 16)[None, :]
        _add_to(sums + domain * _COLUMNS + column, totals, (domain < end) & (column < _COLUMNS))
