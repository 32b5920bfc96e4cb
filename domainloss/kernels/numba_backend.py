"""The CPU backend: hands rows of logits to threads, and adds the losses up by domain."""

# mypy: allow-untyped-decorators

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from domainloss.kernels import threads
from domainloss.kernels.layout import IGNORED, Batch, Column, Fault
from domainloss.kernels.numba_rows import FORMATS, fill_results, kernel

_LOGITS_PER_THREAD = 2**19  # less work than this does not pay for waking a thread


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
    sizes = (rows, length, width, FORMATS[logits.dtype], len(tokens), partial)
    job = np.array([0, *layout, *sizes, *(array.ctypes.data for array in (tokens, columns, results))], np.int64)
    count = min(torch.get_num_threads(), len(tokens) * width // _LOGITS_PER_THREAD)
    threads.run(fill_results.ctypes, job.ctypes.data, count, owners=(job, logits, tokens, columns, results))
    out.numpy()[...] = results


def accumulate(sums: Tensor, batch: Batch) -> None:
    """Add to ``sums``, in one thread: there is next to no work, and the order must be fixed."""
    added, losses = np.zeros(sums.shape), _array(batch.losses.detach(), torch.float64)
    # Zeros stand in for what is not given: no bytes, and one sequence to a row.
    integers = [
        np.zeros(losses.shape, np.int64) if each is None else _array(each, torch.int64)
        for each in (batch.labels, batch.domain_ids, batch.num_bytes, batch.sequence_ids)
    ]
    has_bytes = batch.num_bytes is not None
    _add_batch(added, losses, *integers, has_bytes, batch.last_label, batch.ignore_index, int(batch.shift_labels))
    sums.numpy()[...] += added


def _array(tensor: Tensor, dtype: torch.dtype) -> Any:
    # A copy, since numpy() would forbid the caller to resize their tensor ever after.
    return tensor.to(dtype, copy=True, memory_format=torch.contiguous_format).numpy()


@kernel(f"void(float64[:, ::1], float64[:, ::1], {'int64[:, ::1], ' * 4}boolean, int64, int64, int64)")
def _add_batch(
    sums: Any,
    losses: Any,
    labels: Any,
    domain_ids: Any,
    num_bytes: Any,
    sequence_ids: Any,
    has_bytes: bool,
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
            elif num_bytes[row, time] < 0:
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
            if time == length - 1 or sequence_ids[row, time + 1] != sequence_ids[row, time]:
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
