"""Triton kernels that read each token's logits once, with one program for each token."""

# Triton reads annotations as the types of a kernel's arguments, so tensors have none.
# mypy: allow-untyped-decorators, allow-untyped-defs, allow-incomplete-defs

from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from domainloss.kernels.layout import IGNORED, Partial
from domainloss.kernels.triton_launch import Kernel

_IGNORED = tl.constexpr(IGNORED)
_PICKED, _PEAK, _OTHERS = (tl.constexpr(plane.value) for plane in Partial)

_WARPS = 4
_LANES = _WARPS * (64 if torch.version.hip else 32)


def token_losses(logits: Tensor, labels: Tensor, out: Tensor, ignore_index: int, shift_labels: bool) -> None:
    """Fill the contiguous ``out`` in one launch."""
    rows, length, vocab_size = logits.shape
    integers = (*logits.stride(), *labels.stride(), length, vocab_size, ignore_index, int(shift_labels))
    losses_kernel.launch(rows * length, (logits, labels, out), integers, _constants(logits))


def partial_sums(logits: Tensor, targets: Tensor, out: Tensor, first: int) -> None:
    """Fill the planes of ``out`` in one launch, for the slice of the vocabulary that starts at ``first``."""
    rows, length, width = logits.shape
    integers = (*logits.stride(), length, width, first)
    partial_sums_kernel.launch(rows * length, (logits, targets, out), integers, _constants(logits))


def _constants(logits: Tensor) -> tuple[bool, int, int]:
    return logits.stride()[2] == 1, _LANES, 16 // logits.element_size()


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
def _reduce(row, stride, vocab_size, label, DENSE: tl.constexpr, LANES: tl.constexpr, WIDTH: tl.constexpr):
    """The label's logit, the row's maximum, and its sum of exponentials without the label's. A label of -1 is none."""
    picked = tl.load(row + label * stride, mask=label >= 0, other=-float("inf")).to(tl.float32)
    vocab_size, label = vocab_size.to(tl.int32), label.to(tl.int32)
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
    wanted = wanted & (index >= 0) & (index < vocab_size) & (index != label)
    edges = tl.load(row + index.to(tl.int64) * stride, mask=wanted, other=-float("inf")).to(tl.float32)

    # A finite start keeps a leading run of -inf from giving inf - inf.
    start = tl.maximum(picked, -3.4028234663852886e38)
    peaks, totals = _sweep(body, stride, vectors, skipped, start, DENSE, LANES, WIDTH)
    peak = tl.maximum(tl.max(peaks, 0), tl.max(edges, 0))
    return picked, peak, tl.sum(totals * _exp(peaks - peak), 0) + tl.sum(_exp(edges - peak), 0)


@triton.jit
def _loss(picked, peak, others):
    excess = others + (_exp(picked - peak) - 1.0)
    # log1p, which Triton has only in libdevice: the quotient undoes the rounding of 1 + excess.
    rounded = 1.0 + excess
    return tl.where(rounded == 1.0, excess, tl.log(rounded) * (excess / (rounded - 1.0))) + (peak - picked)


@triton.jit
def _position(length):
    # Dividing in 64 bits is a subroutine, and no grid is that large.
    token, length = tl.program_id(0), length.to(tl.int32)
    return (token // length).to(tl.int64), (token % length).to(tl.int64)


@partial(Kernel, num_warps=_WARPS)
def losses_kernel(
    logits,
    labels,
    out,
    logits_row: tl.int64,
    logits_time: tl.int64,
    logits_entry: tl.int64,
    labels_row: tl.int64,
    labels_time: tl.int64,
    length: tl.int64,
    vocab_size: tl.int64,
    ignore_index: tl.int64,
    shift: tl.int64,
    DENSE: tl.constexpr,
    LANES: tl.constexpr,
    WIDTH: tl.constexpr,
):
    """The arguments named after a dimension are strides."""
    row, time = _position(length)
    has_target = time + shift < length
    label = tl.load(labels + row * labels_row + (time + shift) * labels_time, mask=has_target, other=0).to(tl.int64)
    scored = has_target & (label != ignore_index)
    loss = tl.where(scored, float("nan"), 0.0)
    if scored & (label >= 0) & (label < vocab_size):
        start = logits + row * logits_row + time * logits_time
        picked, peak, others = _reduce(start, logits_entry, vocab_size, label, DENSE, LANES, WIDTH)
        loss = _loss(picked, peak, others)
    tl.store(out + tl.program_id(0), loss)


@partial(Kernel, num_warps=_WARPS)
def partial_sums_kernel(
    logits,
    targets,
    out,
    logits_row: tl.int64,
    logits_time: tl.int64,
    logits_entry: tl.int64,
    length: tl.int64,
    width: tl.int64,
    first: tl.int64,
    DENSE: tl.constexpr,
    LANES: tl.constexpr,
    WIDTH: tl.constexpr,
):
    row, time = _position(length)
    target = tl.load(targets + tl.program_id(0))
    picked, peak, others = 0.0, 0.0, 0.0
    if target != _IGNORED:
        label = tl.where((target >= first) & (target - first < width), target - first, -1)
        start = logits + row * logits_row + time * logits_time
        picked, peak, others = _reduce(start, logits_entry, width, label, DENSE, LANES, WIDTH)
        picked = tl.where(label >= 0, picked, 0.0)
    out += tl.program_id(0)
    plane = tl.num_programs(0).to(tl.int64)
    tl.store(out + _PICKED * plane, picked)
    tl.store(out + _PEAK * plane, peak)
    tl.store(out + _OTHERS * plane, others)
