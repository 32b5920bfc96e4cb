"""The backend in plain torch, which runs on any device.

Like the other backends, it takes logits ``[rows, length, vocabulary]`` and everything else as ``[rows, length]``.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from domainloss.kernels.layout import Column, Fault

# Logits per block. On a CPU the float32 scratch should stay in the cache; elsewhere it should outlast a launch.
_CPU_BLOCK = 2**19
_DEVICE_BLOCK = 2**22


def token_losses(logits: Tensor, labels: Tensor, out: Tensor, ignore_index: int, shift_labels: bool) -> None:
    """Fill ``out``. Off the CPU this reads ignored rows too, since finding them would wait for the device."""
    if shift_labels:
        out[:, -1] = 0
        logits, labels, out = logits[:, :-1], labels[:, 1:], out[:, :-1]
    if logits.device.type == "cpu":
        scored_losses(logits, labels, out, ignore_index)
    else:
        all_losses(logits, labels, out, ignore_index)


def all_losses(logits: Tensor, labels: Tensor, out: Tensor, ignore_index: int) -> None:
    """Fill ``out`` by reading every row, with no host sync."""
    if labels.numel() == 0:
        return
    labels = labels.long()
    rows, length = labels.shape
    step = _block_size(logits)
    row_step = max(1, step // length)
    blocks = (logits[r : r + row_step, t : t + step] for r in range(0, rows, row_step) for t in range(0, length, step))
    losses = _losses(logits, blocks, labels.flatten()).view(rows, length)
    out.copy_(torch.where(labels == ignore_index, 0.0, losses))


def scored_losses(logits: Tensor, labels: Tensor, out: Tensor, ignore_index: int) -> None:
    """Fill ``out`` by reading the scored rows alone, at the cost of one host sync."""
    labels = labels.long()
    out.zero_()
    rows, times = (labels != ignore_index).nonzero(as_tuple=True)
    if len(rows):
        out[rows, times] = _losses(logits, _selected_blocks(logits, rows, times), labels[rows, times])


def _block_size(logits: Tensor) -> int:
    return max(1, (_CPU_BLOCK if logits.device.type == "cpu" else _DEVICE_BLOCK) // logits.shape[-1])


def _selected_blocks(logits: Tensor, rows: Tensor, times: Tensor) -> Iterator[Tensor]:
    step = _block_size(logits)
    for row, time in zip(rows.split(step), times.split(step), strict=True):
        if logits.device.type == "cpu" and int(row[0]) == int(row[-1]):
            # Several times as fast as indexing by two tensors.
            sequence, first, last = logits[int(row[0])], int(time[0]), int(time[-1])
            yield sequence[first : last + 1] if last - first + 1 == len(time) else sequence.index_select(0, time)
        else:
            yield logits[row, time]


def _losses(logits: Tensor, blocks: Iterator[Tensor], labels: Tensor) -> Tensor:
    """The losses of the rows in ``blocks``, which together have one row for each of the flat ``labels``."""
    vocab_size = logits.shape[-1]
    index = labels.clamp(0, vocab_size - 1)[:, None]
    size = min(len(labels), _block_size(logits))
    scratch = torch.empty(size, vocab_size, dtype=torch.float32, device=logits.device)
    margin, others = torch.empty(2, len(labels), dtype=torch.float32, device=logits.device)
    stop = 0
    for block in blocks:
        start, stop = stop, stop + block.numel() // vocab_size
        work = scratch[: stop - start]
        work.view(block.shape).copy_(block)
        work.sub_(work.amax(1, keepdim=True))
        margin[start:stop] = work.gather(1, index[start:stop])[:, 0]
        # Left in the sum, the label's term of 1 would round away a small loss.
        others[start:stop] = work.exp_().scatter_(1, index[start:stop], 0.0).sum(1)
    return torch.where(labels == index[:, 0], (others + margin.expm1()).log1p() - margin, torch.nan)


def accumulate(
    sums: Tensor,
    losses: Tensor,
    labels: Tensor,
    domain_ids: Tensor,
    num_bytes: Tensor | None,
    vocab_size: int | None,
    ignore_index: int,
) -> None:
    """Add to ``sums``. No shape depends on a value, so there is no host sync."""
    domains, rows, device = len(sums) - 1, len(labels), sums.device
    labels, domain_ids = labels.long(), domain_ids.long()
    sizes = torch.zeros_like(labels) if num_bytes is None else num_bytes.long()
    faults = {
        Fault.LABEL: labels < 0 if vocab_size is None else (labels < 0) | (labels >= vocab_size),
        Fault.DOMAIN_ID: (domain_ids < 0) | (domain_ids >= domains),
        Fault.NUM_BYTES: sizes < 0,
    }
    counted = labels != ignore_index
    for fault, found in faults.items():
        sums[domains, fault].add_((counted & found).sum())
        counted = counted & ~found

    # Tokens that do not count go to one more domain, which is then dropped.
    keys = torch.where(counted, domain_ids, domains) * rows + torch.arange(rows, device=device)[:, None]
    keys, order = keys.flatten().sort(stable=True)
    sequence = (keys != torch.cat([keys[:1], keys[:-1]])).cumsum(0)
    losses = losses.double()
    finite = losses.isfinite()
    tokens = torch.stack([torch.where(finite, losses, 0.0), torch.ones_like(losses), ~finite, sizes.double()], -1)
    loss, count, non_finite, size = _sum_by(sequence, tokens.flatten(0, 1)[order], len(keys)).unbind(1)
    columns = {
        Column.LOSS: loss,
        Column.TOKENS: count,
        Column.SEQUENCES: count.sign(),
        Column.NON_FINITE_TOKENS: non_finite,
        Column.LOSS_SQUARED: loss * loss,
        Column.LOSS_BY_TOKENS: loss * count,
        Column.TOKENS_SQUARED: count * count,
        Column.BYTES: size,
        Column.TOKENS_WITH_BYTES: torch.zeros_like(count) if num_bytes is None else count,
    }
    owner = torch.full_like(keys, domains).scatter_(0, sequence, keys // rows)
    sums[:domains].add_(_sum_by(owner, torch.stack([columns[column] for column in Column], 1), domains + 1)[:domains])


def _sum_by(groups: Tensor, values: Tensor, size: int) -> Tensor:
    """Sum the rows of ``values`` by their sorted ``groups``, in a fixed order."""
    if values.device.type == "cpu":
        return values.new_zeros(size, values.shape[1]).index_add_(0, groups, values)
    return _sum_by_scan(groups, values, size)


def _sum_by_scan(groups: Tensor, values: Tensor, size: int) -> Tensor:
    # On a GPU index_add_ uses atomics, and differences of one cumsum would let a huge loss spoil other domains.
    for power in range((len(groups) - 1).bit_length()):
        reach = 2**power
        values[reach:].add_(torch.where((groups[reach:] == groups[:-reach])[:, None], values[:-reach], 0.0))
    wanted = torch.arange(size, device=groups.device)
    last = (torch.searchsorted(groups, wanted, right=True) - 1).clamp(min=0)
    return torch.where((groups[last] == wanted)[:, None], values[last], 0.0)
