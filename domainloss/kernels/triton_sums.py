"""The Triton kernel that adds token losses up by domain and sequence."""

# Triton reads annotations as the types of a kernel's arguments, so tensors have none.
# mypy: allow-untyped-decorators, allow-untyped-defs, allow-incomplete-defs

from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from domainloss.kernels.layout import Batch, Column, Fault
from domainloss.kernels.triton_launch import Kernel

# A kernel can read only globals that are constexpr. These are the members of Column and Fault, in their order.
_LOSS, _TOKENS, _SEQUENCES, _NON_FINITE, _LOSS_SQUARED, _LOSS_BY_TOKENS, _TOKENS_SQUARED, _BYTES, _TOKENS_WITH_BYTES = (
    tl.constexpr(column.value) for column in Column
)
_BAD_LABEL, _BAD_DOMAIN_ID, _BAD_NUM_BYTES = (tl.constexpr(fault.value) for fault in Fault)
_COLUMNS, _FAULTS = tl.constexpr(len(Column)), tl.constexpr(len(Fault))

_PROGRAMS = 128  # few enough to run all at once
_SLOTS = tl.constexpr(8)  # the most domains that one program adds up
# Left to itself, ptxas spills registers to fit more programs on a multiprocessor, which has only one to run.
_REGISTERS = {} if torch.version.hip else {"maxnreg": 255}


def accumulate(sums: Tensor, batch: Batch) -> None:
    """Add to ``sums`` in one launch."""
    losses = batch.losses.float() if batch.losses.element_size() == 1 else batch.losses  # some GPUs lack float8
    tensors = losses, batch.labels, batch.domain_ids, batch.num_bytes, batch.sequence_ids
    strides = [stride for each in tensors for stride in ((0, 0) if each is None else each.stride())]
    rows, length = losses.shape
    domains = sums.shape[0] - 1
    span = min(domains // _PROGRAMS + 1, _SLOTS.value)
    integers = (*strides, rows, length, domains, span, batch.last_label, batch.ignore_index, int(batch.shift_labels))
    sums_kernel.launch(-(-domains // span) + 1, (sums, *tensors), integers, (16, 32) if length < 256 else (1, 1024))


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


@partial(Kernel, num_warps=8, **_REGISTERS)
def sums_kernel(
    sums,
    losses,
    labels,
    ids,
    sizes,
    runs,
    losses_row: tl.int64,
    losses_time: tl.int64,
    labels_row: tl.int64,
    labels_time: tl.int64,
    ids_row: tl.int64,
    ids_time: tl.int64,
    sizes_row: tl.int64,
    sizes_time: tl.int64,
    runs_row: tl.int64,
    runs_time: tl.int64,
    rows: tl.int64,
    length: tl.int64,
    domains: tl.int64,
    span: tl.int64,
    last_label: tl.int64,
    ignore_index: tl.int64,
    shift: tl.int64,
    ROWS: tl.constexpr,
    TIMES: tl.constexpr,
):
    """Each program alone writes ``span`` rows of ``sums``, and the last one the faults: no atomics, and a fixed order.

    A program reads every id, but the rest only for its own tokens, and adds up only the domains that a tile holds.
    ``sizes`` and ``runs``, the sequence ids, may be None. The arguments named after a dimension are strides.
    """
    length -= shift
    counts_faults = tl.program_id(0) == tl.num_programs(0) - 1
    first = tl.where(counts_faults, domains, tl.program_id(0) * span).to(tl.int64)
    end = tl.where(counts_faults, domains + 1, tl.minimum(first + span, domains))
    slots = tl.arange(0, _SLOTS)[None, :]
    place = tl.arange(0, TIMES)[None, :]
    zeros = tl.zeros([ROWS, _SLOTS], tl.float64)
    loss, tokens, sequences, non_finite, size = zeros, zeros, zeros, zeros, zeros
    loss_squared, loss_by_tokens, tokens_squared = zeros, zeros, zeros
    for first_row in range(0, rows, ROWS):
        row = (first_row + tl.arange(0, ROWS)).to(tl.int64)[:, None]
        # With one id for each row, rows of other domains are passed over whole.
        first_id = tl.load(ids + row * ids_row, mask=row < rows, other=0).to(tl.int64)
        if counts_faults | (ids_time != 0) | (_lowest(tl.where((first_id >= first) & (first_id < end), 0, 1)) == 0):
            open_loss, open_tokens = zeros, zeros
            for first_time in range(0, length, TIMES):
                time = (first_time + place).to(tl.int64) + shift
                mine = (row < rows) & (first_time + place < length)
                if runs is not None:
                    run = runs + row * runs_row + time * runs_time
                    inner = (row < rows) & (first_time + place < length - 1)
                    goes_on = tl.load(run, mask=inner, other=0) == tl.load(run + runs_time, mask=inner, other=1)
                    # Places past the end of a row end a run too, which is empty and adds nothing.
                    ends = tl.where(goes_on, TIMES, place)
                owner = tl.load(ids + row * ids_row + time * ids_time, mask=mine, other=0).to(tl.int64)
                target = tl.where(counts_faults, first, owner)
                mine = mine & (target >= first) & (target < end)
                label = tl.load(labels + row * labels_row + time * labels_time, mask=mine, other=0).to(tl.int64)
                value = tl.load(losses + row * losses_row + (time - shift) * losses_time, mask=mine, other=0.0)
                if losses.dtype.element_ty != tl.float64:
                    value = value.to(tl.float32)
                fault = tl.full([ROWS, TIMES], _SLOTS, tl.int32)
                if sizes is not None:
                    count = tl.load(sizes + row * sizes_row + time * sizes_time, mask=mine, other=0).to(tl.int64)
                    fault = tl.where(count < 0, _BAD_NUM_BYTES, fault)
                fault = tl.where((owner < 0) | (owner >= domains), _BAD_DOMAIN_ID, fault)
                fault = tl.where((label < 0) | (label > last_label), _BAD_LABEL, fault)
                # A token's slot is its domain or, in the last program, its fault. _SLOTS stands for none.
                slot = tl.where(counts_faults, fault, tl.where(fault == _SLOTS, (owner - first).to(tl.int32), _SLOTS))
                slot = tl.where(mine & (label != ignore_index), slot, _SLOTS)
                finite = tl.abs(value) < float("inf")
                value = tl.where(finite, value, 0.0).to(tl.float64)
                # A turn takes one run of each row. The first takes the run that the last tile left open, and each later
                # one that of the first token still waiting, so the runs of other programs' domains cost nothing.
                begin = 0
                while begin < TIMES:
                    if runs is None:
                        taken, closes = slot, first_time + TIMES >= length
                        begin += TIMES  # Triton 3.3 crashes on a loop variable that only the condition reads
                    else:
                        stop = tl.min(tl.where(place >= begin, ends, TIMES), 1)[:, None]
                        taken, closes = tl.where(place <= stop, slot, _SLOTS), stop < TIMES
                        slot = tl.where(place <= stop, _SLOTS, slot)
                        begin = _lowest(tl.where(slot < _SLOTS, place, TIMES))
                    current = _lowest(taken)
                    while current < _SLOTS:
                        chosen, here = taken == current, slots == current
                        open_loss += tl.where(here, _by_row(value, chosen), 0.0)
                        # A tile has fewer than 2**15 tokens, so one reduction makes both counts.
                        counts = tl.where(here, _by_row(tl.where(finite, 1, 1 + 2**16), chosen), 0)
                        open_tokens += (counts & 0xFFFF).to(tl.float64)
                        non_finite += (counts >> 16).to(tl.float64)
                        if sizes is not None:
                            size += tl.where(here, _by_row(count.to(tl.float64), chosen), 0.0)
                        taken = tl.where(chosen, _SLOTS, taken)
                        current = _lowest(taken)
                    run_loss, run_tokens = tl.where(closes, open_loss, 0.0), tl.where(closes, open_tokens, 0.0)
                    open_loss, open_tokens = tl.where(closes, 0.0, open_loss), tl.where(closes, 0.0, open_tokens)
                    loss += run_loss
                    tokens += run_tokens
                    sequences += tl.minimum(run_tokens, 1.0)
                    loss_squared += run_loss * run_loss
                    loss_by_tokens += run_loss * run_tokens
                    tokens_squared += run_tokens * run_tokens
    if counts_faults:
        kind = tl.arange(0, _SLOTS)
        _add_to(sums + first * _COLUMNS + kind, tl.sum(tokens, 0), kind < _FAULTS)
    else:
        totals = _in_column(_LOSS, loss) + _in_column(_TOKENS, tokens) + _in_column(_SEQUENCES, sequences)
        totals += _in_column(_NON_FINITE, non_finite) + _in_column(_LOSS_SQUARED, loss_squared)
        totals += _in_column(_LOSS_BY_TOKENS, loss_by_tokens) + _in_column(_TOKENS_SQUARED, tokens_squared)
        if sizes is not None:
            totals += _in_column(_BYTES, size) + _in_column(_TOKENS_WITH_BYTES, tokens)
        domain, column = first + tl.arange(0, _SLOTS)[:, None], tl.arange(0, 16)[None, :]
        _add_to(sums + domain * _COLUMNS + column, totals, (domain < end) & (column < _COLUMNS))
