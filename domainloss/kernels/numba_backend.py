"""The CPU backend: SIMD loops, built by Numba and cached on disk.

The vector loops are written as LLVM IR, because the auto-vectoriser needs fast-math flags that would lose NaN and
infinity. They stay in this file because Numba's cache notices edits only to the file that defines a kernel.
"""

# mypy: allow-untyped-decorators

import math
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic
from numba.np.numpy_support import carray
from torch import Tensor

from domainloss.kernels import threads
from domainloss.kernels.layout import IGNORED, Column, Fault, Partial

_FLOAT32, _BFLOAT16, _FLOAT16 = range(3)
_FORMATS = {torch.float32: _FLOAT32, torch.bfloat16: _BFLOAT16, torch.float16: _FLOAT16}
_LANES = 64  # several registers wide, so that independent chains hide each other's latency
_CHUNK = 4096  # logits that are summed in float32, and that stay in the L1 cache in case they must be read again
_PREFETCH_BYTES = 8192
_CEILING = 64.0  # exponents are cut off here, where a chunk's sum cannot overflow
_TRUSTED = math.exp(_CEILING - 1)  # a sum up to this has no term that was cut off
_LOGITS_PER_CLAIM = 2**17
_LOGITS_PER_THREAD = 2**19  # less work than this does not pay for waking a thread
_LOWEST = float(np.finfo(np.float32).min)

_intrinsic: Any = intrinsic  # its annotations keep the first argument, which callers do not pass
_I8, _I16, _I32, _I64, _F32 = ir.IntType(8), ir.IntType(16), ir.IntType(32), ir.IntType(64), ir.FloatType()
_FLOATS, _INTS = ir.VectorType(_F32, _LANES), ir.VectorType(_I32, _LANES)


def token_losses(logits: Tensor, labels: Tensor, out: Tensor, ignore_index: int, shift_labels: bool) -> None:
    """Fill ``out``, on as many threads as torch uses."""
    targets = _array(labels, torch.int64)
    if shift_labels:
        targets[:, :-1], targets[:, -1] = targets[:, 1:].copy(), ignore_index
    _fill(logits, targets, out, ignore_index, 0, partial=False)


def partial_sums(logits: Tensor, targets: Tensor, out: Tensor, first: int) -> None:
    """Fill ``out``, ``[3, rows, length]``, from the slice of the vocabulary that starts at entry ``first``."""
    _fill(logits, _array(targets, torch.int64), out, IGNORED, first, partial=True)


def _fill(logits: Tensor, targets: Any, out: Tensor, ignored: int, first: int, *, partial: bool) -> None:
    rows, length, width = logits.shape
    # Threads share out the scored tokens alone, so ignored ones cost them nothing.
    tokens = (targets.ravel() != ignored).nonzero()[0].astype(np.int64, copy=False)
    columns, results = targets.take(tokens) - first, np.zeros(out.shape, np.float32)
    layout = (logits.data_ptr(), *(stride * logits.element_size() for stride in logits.stride()))
    sizes = (rows, length, width, _FORMATS[logits.dtype], len(tokens), partial)
    job = np.array([0, *layout, *sizes, *(array.ctypes.data for array in (tokens, columns, results))], np.int64)
    count = min(torch.get_num_threads(), len(tokens) * width // _LOGITS_PER_THREAD)
    threads.run(_fill_results.ctypes, job.ctypes.data, count, owners=(job, logits, tokens, columns, results))
    out.numpy()[...] = results


def accumulate(
    sums: Tensor,
    losses: Tensor,
    labels: Tensor,
    domain_ids: Tensor,
    num_bytes: Tensor | None,
    sequence_ids: Tensor | None,
    vocab_size: int | None,
    ignore_index: int,
    shift_labels: bool,
) -> None:
    """Add to ``sums``, in one thread: there is next to no work, and the order must be fixed."""
    targets, batch = _array(labels, torch.int64), np.zeros(sums.shape)
    _add_batch(
        batch,
        _array(losses.detach(), torch.float64),
        targets,
        _array(domain_ids, torch.int64),
        targets if num_bytes is None else _array(num_bytes, torch.int64),
        targets if sequence_ids is None else _array(sequence_ids, torch.int64),
        num_bytes is not None,
        sequence_ids is not None,
        2**63 - 1 if vocab_size is None else vocab_size - 1,
        ignore_index,
        int(shift_labels),
    )
    sums.numpy()[...] += batch


def _array(tensor: Tensor, dtype: torch.dtype) -> Any:
    # A copy, since numpy() would forbid the caller to resize their tensor ever after.
    return tensor.to(dtype, copy=True, memory_format=torch.contiguous_format).numpy()


def _floats(value: float) -> Any:
    return ir.Constant(_FLOATS, [float(np.float32(value))] * _LANES)


def _ints(value: int) -> Any:
    return ir.Constant(_INTS, [value] * _LANES)


def _splat(builder: Any, value: Any) -> Any:
    first = builder.insert_element(_floats(0), value, _I32(0))
    return builder.shuffle_vector(first, first, _ints(0))


def _call(builder: Any, name: str, returns: Any, *arguments: Any) -> Any:
    kind = ir.FunctionType(returns, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


def _fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return _call(builder, f"llvm.fmuladd.v{_LANES}f32", _FLOATS, a, b, c)


def _larger(builder: Any, a: Any, b: Any) -> Any:
    """The larger of the two, or ``b`` if either is NaN."""
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


def _load(context: Any, builder: Any, address: Any, form: int) -> Any:
    """One vector of logits, as float32, in any order."""
    stored = _FLOATS if form == _FLOAT32 else ir.VectorType(_I16, _LANES)
    raw = builder.load(builder.inttoptr(address, stored.as_pointer()), align=1)
    if form == _FLOAT32:
        return raw
    if form == _BFLOAT16:
        # Shifting and masking pairs takes half the instructions of widening each logit.
        pairs = builder.bitcast(raw, ir.VectorType(_I32, _LANES // 2))
        low = builder.shl(pairs, ir.Constant(pairs.type, [16] * (_LANES // 2)))
        high = builder.and_(pairs, ir.Constant(pairs.type, [~0xFFFF] * (_LANES // 2)))
        return builder.bitcast(builder.shuffle_vector(low, high, ir.Constant(_INTS, list(range(_LANES)))), _FLOATS)
    triple, _, features = context.codegen().magic_tuple()
    if "+f16c" in features or triple.startswith(("aarch64", "arm64")):
        return builder.fpext(builder.bitcast(raw, ir.VectorType(ir.HalfType(), _LANES)), _FLOATS)
    # Without an instruction for it, LLVM would call a routine that Numba does not link, and abort the process.
    bits = builder.shl(builder.sext(raw, _INTS), _ints(13))
    scaled = builder.fmul(builder.bitcast(builder.and_(bits, _ints(~0x70000000)), _FLOATS), _floats(2.0**112))
    special = builder.icmp_signed("==", builder.and_(bits, _ints(0x0F800000)), _ints(0x0F800000))
    return builder.select(special, builder.bitcast(builder.or_(bits, _ints(0x70000000)), _FLOATS), scaled)


def _add_exp(builder: Any, total: Any, x: Any) -> Any:
    """``total + exp(min(x, _CEILING))``. NaN comes through, and anything below -87.7 adds exactly 0."""
    x = _larger(builder, _floats(-88), x)
    x = builder.select(builder.fcmp_ordered("<", _floats(_CEILING), x), _floats(_CEILING), x)
    # Adding this rounds x / ln 2 to an integer n, and leaves the exponent field of 2^n in the low bits.
    magic, log2_e = _floats(1.5 * 2**23 + 127), _floats(math.log2(math.e))
    rounded = _fma(builder, x, log2_e, magic)
    fraction = _fma(builder, x, log2_e, builder.fsub(magic, rounded))
    # 2^f = 1 + f * q(f) for |f| <= 1/2, within 3e-7.
    nodes = np.cos(np.pi * (np.arange(32) + 0.5) / 32) / 2
    highest, *coefficients = np.polyfit(nodes, (2**nodes - 1) / nodes, 4, w=abs(nodes) / 2**nodes)
    power = _floats(highest)
    for coefficient in (*coefficients, 1):
        power = _fma(builder, power, fraction, _floats(coefficient))
    scale = builder.bitcast(builder.shl(builder.bitcast(rounded, _INTS), _ints(23)), _FLOATS)
    return _fma(builder, power, scale, total)


def _fold(context: Any, builder: Any, span: Any, initial: Any, step: Any, merge: Any, prefetch: bool = False) -> Any:
    """Emit, for each format, a loop of ``step`` over a span of whole vectors; then ``merge`` the lanes into one."""
    address, count, actual_form = span
    state = cgutils.alloca_once_value(builder, initial)
    for form in _FORMATS.values():
        width = 4 if form == _FLOAT32 else 2
        with (
            builder.if_then(builder.icmp_signed("==", actual_form, _I64(form))),
            cgutils.for_range(builder, builder.udiv(count, _I64(_LANES))) as loop,
        ):
            here = builder.add(address, builder.mul(loop.index, _I64(_LANES * width)))
            for line in range(0, _LANES * width if prefetch else 0, 64):
                ahead = builder.inttoptr(builder.add(here, _I64(_PREFETCH_BYTES + line)), _I8.as_pointer())
                _call(builder, "llvm.prefetch.p0", ir.VoidType(), ahead, _I32(0), _I32(3), _I32(1))
            builder.store(step(builder.load(state), _load(context, builder, here, form)), state)
    vector = builder.load(state)
    while (half := vector.type.count // 2) > 0:
        masks = (ir.Constant(ir.VectorType(_I32, half), list(range(start, start + half))) for start in (0, half))
        vector = merge(*(builder.shuffle_vector(vector, vector, mask) for mask in masks))
    return builder.extract_element(vector, _I32(0))


@_intrinsic
def _span_peak(typing_context: Any, address: Any, count: Any, form: Any, peak: Any) -> Any:
    """The largest of ``peak`` and the logits that are not NaN."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        def keep(best: Any, x: Any) -> Any:
            return _larger(builder, x, best)

        return _fold(context, builder, arguments[:3], _splat(builder, arguments[3]), keep, keep)

    return types.float32(types.int64, types.int64, types.int64, types.float32), generate


@_intrinsic
def _span_sum(typing_context: Any, address: Any, count: Any, form: Any, peak: Any) -> Any:
    """The sum of ``exp(logit - peak)``. It fetches the logits that come next meanwhile."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        peaks = _splat(builder, arguments[3])

        def step(total: Any, x: Any) -> Any:
            return _add_exp(builder, total, builder.fsub(x, peaks))

        return _fold(context, builder, arguments[:3], _floats(0), step, builder.fadd, prefetch=True)

    return types.float32(types.int64, types.int64, types.int64, types.float32), generate


@_intrinsic
def _gather(typing_context: Any, target: Any, source: Any, stride: Any, count: Any, width: Any) -> Any:
    """Copy ``count`` logits of ``width`` bytes, which lie ``stride`` bytes apart, next to each other."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        target, source, stride, count, width = arguments
        for size, kind in ((2, _I16), (4, _I32)):
            with builder.if_then(builder.icmp_signed("==", width, _I64(size))), cgutils.for_range(builder, count) as i:
                read = builder.inttoptr(builder.add(source, builder.mul(i.index, stride)), kind.as_pointer())
                write = builder.inttoptr(builder.add(target, builder.mul(i.index, _I64(size))), kind.as_pointer())
                builder.store(builder.load(read, align=1), write)
        return context.get_dummy_value()

    return types.void(*[types.int64] * 5), generate


@_intrinsic
def _claim(typing_context: Any, address: Any, count: Any) -> Any:
    """Advance the shared cursor at ``address``, and return where it was."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.atomic_rmw("add", builder.inttoptr(arguments[0], _I64.as_pointer()), arguments[1], "monotonic")

    return types.int64(types.int64, types.int64), generate


@_intrinsic
def _pointer(typing_context: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], cgutils.voidptr_t)

    return types.voidptr(types.int64), generate


@_intrinsic
def _stack_chunk(typing_context: Any) -> Any:
    """The address of room for one chunk, which lasts until the calling function returns."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.ptrtoint(cgutils.alloca_once(builder, _I32, size=_CHUNK), _I64)

    return types.int64(), generate


@_intrinsic
def _fill_absent(typing_context: Any, address: Any, count: Any, form: Any) -> Any:
    """Write ``count`` times -inf, which changes neither a maximum nor a sum of exponentials."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address, count, actual_form = arguments
        for form, bits in ((_FLOAT32, _I32(0xFF800000)), (_BFLOAT16, _I16(0xFF80)), (_FLOAT16, _I16(0xFC00))):
            first = builder.inttoptr(address, bits.type.as_pointer())
            matches = builder.icmp_signed("==", actual_form, _I64(form))
            with builder.if_then(matches), cgutils.for_range(builder, count) as loop:
                builder.store(bits, builder.gep(first, [loop.index]))
        return context.get_dummy_value()

    return types.void(*[types.int64] * 3), generate


def _kernel(signature: str, jit: Any = numba.njit) -> Callable[[Any], Any]:
    def build(function: Any) -> Any:
        options: dict[str, Any] = {"nogil": True, "error_model": "numpy"}
        try:
            return jit(signature, cache=True, **options)(function)
        except Exception:
            # A cache that is unwritable or damaged should only cost time. Any other error comes again.
            return jit(signature, **options)(function)

    return build


@_kernel("UniTuple(float64, 3)(int64, int64, int64, int64, int64)")
def _row_sums(row: int, stride: int, size: int, form: int, label: int) -> tuple[float, float, float]:
    """As ``Partial``, except that a logit may lie up to ``_CEILING`` above the peak."""
    width = 4 if form == _FLOAT32 else 2
    inside = 0 <= label < size
    scratch = _stack_chunk()
    _fill_absent(scratch, _LANES, form)
    _gather(scratch, row + (label if inside else 0) * stride, stride, 1, width)
    picked: Any = np.float64(_span_peak(scratch, _LANES, form, -np.inf))
    # A finite start keeps a leading run of -inf from giving inf - inf.
    peak, others = max(picked, _LOWEST), 0.0
    if math.isnan(_span_sum(scratch, _LANES, form, peak)):  # a maximum passes over NaN
        return math.nan, math.nan, math.nan
    if not inside:
        picked, label = 0.0, size
    for start, stop in ((0, label), (label + 1, size)):
        while start < stop:
            address, count = row + start * stride, min(stop - start, _CHUNK)
            if stride == width and count >= _LANES:
                count = padded = count - count % _LANES
            else:
                padded = count + -count % _LANES
                _gather(scratch, address, stride, count, width)
                _fill_absent(scratch + count * width, padded - count, form)
                address = scratch
            # The label's own logit nearly always serves as the peak, which spares a pass for the maximum.
            part = _span_sum(address, padded, form, peak)
            if part > _TRUSTED:
                top = _span_peak(address, padded, form, peak)
                peak, others = top, others * math.exp(peak - top)
                part = _span_sum(address, padded, form, peak)
            others += part
            start += count
    return picked, peak, others


@_kernel("void(int64)", numba.cfunc)
def _fill_results(job: int) -> None:
    """Work through the tokens of the job at this address. Its first field is the cursor that all threads share."""
    fields = carray(_pointer(job), 14, np.int64)
    address, row_stride, time_stride, stride, rows, length, size, form, scored, partial = fields[1:11]
    tokens = carray(_pointer(fields[11]), scored, np.int64)
    labels = carray(_pointer(fields[12]), scored, np.int64)
    out = carray(_pointer(fields[13]), (3 if partial else 1, rows * length), np.float32)
    count = max(1, _LOGITS_PER_CLAIM // size)
    while True:
        first = _claim(job, count)
        if first >= scored:
            return
        for index in range(first, min(first + count, scored)):
            token, label = tokens[index], labels[index]
            start = address + token // length * row_stride + token % length * time_stride
            picked, peak, others = _row_sums(start, stride, size, form, label)
            if partial:
                # A peak above every logit keeps the sum small, so that float32 can merge it with other slices'.
                top = np.float32(peak + math.log(max(others, 1.0)))
                out[Partial.PICKED.value, token], out[Partial.PEAK.value, token] = picked, top
                out[Partial.OTHERS.value, token] = others * math.exp(peak - top)
            else:
                margin = picked - peak
                out[0, token] = math.log1p(others + math.expm1(margin)) - margin if 0 <= label < size else math.nan


@_kernel(f"void(float64[:, ::1], float64[:, ::1], {'int64[:, ::1], ' * 4}boolean, boolean, int64, int64, int64)")
def _add_batch(
    sums: Any,
    losses: Any,
    labels: Any,
    domain_ids: Any,
    num_bytes: Any,
    sequence_ids: Any,
    has_bytes: bool,
    packed: bool,
    last_label: int,
    ignore_index: int,
    shift: int,
) -> None:
    domains, length = len(sums) - 1, labels.shape[1]
    open_loss, open_tokens, present = np.zeros(domains), np.zeros(domains), np.zeros(domains, np.int64)
    found = 0
    for row in range(labels.shape[0]):
        for time in range(shift, length):
            label, domain = labels[row, time], domain_ids[row, time]
            if label == ignore_index:
                pass
            elif not 0 <= label <= last_label:
                sums[domains, Fault.LABEL.value] += 1
            elif not 0 <= domain < domains:
                sums[domains, Fault.DOMAIN_ID.value] += 1
            elif has_bytes and num_bytes[row, time] < 0:
                sums[domains, Fault.NUM_BYTES.value] += 1
            else:
                if open_tokens[domain] == 0:
                    present[found] = domain
                    found += 1
                open_tokens[domain] += 1
                if math.isfinite(losses[row, time - shift]):
                    open_loss[domain] += losses[row, time - shift]
                else:
                    sums[domain, Column.NON_FINITE_TOKENS.value] += 1
                if has_bytes:
                    sums[domain, Column.BYTES.value] += num_bytes[row, time]
                    sums[domain, Column.TOKENS_WITH_BYTES.value] += 1
            if time == length - 1 or (packed and sequence_ids[row, time + 1] != sequence_ids[row, time]):
                for index in range(found):
                    domain = present[index]
                    loss, tokens = open_loss[domain], open_tokens[domain]
                    sums[domain, Column.LOSS.value] += loss
                    sums[domain, Column.TOKENS.value] += tokens
                    sums[domain, Column.SEQUENCES.value] += 1
                    sums[domain, Column.LOSS_SQUARED.value] += loss * loss
                    sums[domain, Column.LOSS_BY_TOKENS.value] += loss * tokens
                    sums[domain, Column.TOKENS_SQUARED.value] += tokens * tokens
                    open_loss[domain] = open_tokens[domain] = 0
                found = 0
