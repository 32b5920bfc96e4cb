"""The backend in plain torch, which runs on any device.

Like the other backends, it takes logits ``[rows, length, vocabulary]`` and everything else as ``[rows, length]``.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from domainloss.kernels import partials
from domainloss.kernels.layout import IGNORED, Batch, Column, Fault, Partial

# Logits per block. On a CPU the float32 scratch should stay in the cache; elsewhere it should outlast a launch.
_CPU_BLOCK = 2**19
_DEVICE_BLOCK = 2**22


def token_losses(
    logits: Tensor, labels: Tensor, out: Tensor, ignore_index: int, shift_labels: bool, *, scored_only: bool = False
) -> None:
    """Fill ``out``. Off the CPU this reads ignored rows too, unless ``scored_only`` allows a host sync to find them."""
    targets = partials.targets_of(labels, ignore_index, shift_labels)
    out.copy_(partials.losses(_partial_sums(logits, targets, 0, scored_only), targets, logits.shape[-1]))


def partial_sums(logits: Tensor, targets: Tensor, out: Tensor, first: int) -> None:
    """Fill ``out``, ``[3, rows, length]``, from the slice of the vocabulary that starts at entry ``first``."""
    out.copy_(_partial_sums(logits, targets, first))


def _partial_sums(logits: Tensor, targets: Tensor, first: int, scored_only: bool = False) -> Tensor:
    logits, scored = logits.detach(), targets != IGNORED
    if scored_only or _finds_scored_rows(logits):
        sums = torch.zeros(len(Partial), *targets.shape, dtype=torch.float32, device=logits.device)
        rows, times = scored.nonzero(as_tuple=True)
        if len(rows):
            sums[:, rows, times] = _reduce(logits, _selected_blocks(logits, rows, times), targets[rows, times] - first)
        return sums
    (count, length), step = targets.shape, _block_size(logits)
    row_step = max(1, step // length)
    blocks = (logits[r : r + row_step, t : t + step] for r in range(0, count, row_step) for t in range(0, length, step))
    return torch.where(scored, _reduce(logits, blocks, targets.flatten() - first).view(-1, count, length), 0.0)


def _finds_scored_rows(logits: Tensor) -> bool:
    return logits.device.type == "cpu"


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


def _reduce(logits: Tensor, blocks: Iterator[Tensor], columns: Tensor) -> Tensor:
    """The partial sums of the rows in ``blocks``. ``columns`` has each row's label, which may lie outside the row."""
    width = logits.shape[-1]
    index = columns.clamp(0, width - 1)[:, None]
    inside = index == columns[:, None]
    scratch = torch.empty(min(len(columns), _block_size(logits)), width, dtype=torch.float32, device=logits.device)
    sums = torch.empty(len(Partial), len(columns), 1, dtype=torch.float32, device=logits.device)
    picked, peak, others = sums
    stop = 0
    for block in blocks:
        start, stop = stop, stop + block.numel() // width
        work, here = scratch[: stop - start], slice(start, stop)
        work.view(block.shape).copy_(block)
        picked[here] = work.gather(1, index[here])
        peak[here] = work.amax(1, keepdim=True).clamp_(min=partials.LOWEST)
        others[here] = work.sub_(peak[here]).exp_().scatter_(1, index[here], 0.0).sum(1, keepdim=True)
    # Where the label lies outside, an ordinary logit was left out in its place.
    others.add_(torch.where(inside, 0.0, (picked - peak).exp()))
    picked.masked_fill_(~inside, 0.0)
    return sums[..., 0]


@torch.inference_mode()  # only this mode may write both to ordinary sums and to sums that were made under it
def accumulate(sums: Tensor, batch: Batch) -> None:
    """Add to ``sums``. No shape depends on a value, so there is no host sync."""
    losses, labels, domain_ids, num_bytes, sequence_ids, last_label, ignore_index, shift_labels = batch
    if shift_labels:
        losses, labels, domain_ids = losses[:, :-1], labels[:, 1:], domain_ids[:, 1:]
        num_bytes, sequence_ids = (None if each is None else each[:, 1:] for each in (num_bytes, sequence_ids))
        if labels.numel() == 0:
            return
    domains = len(sums) - 1
    labels, domain_ids = labels.long(), domain_ids.long()
    sizes = torch.zeros_like(labels) if num_bytes is None else num_bytes.long()
    faults = {
        Fault.LABEL: (labels < 0) | (labels > last_label),
        Fault.DOMAIN_ID: (domain_ids < 0) | (domain_ids >= domains),
        Fault.NUM_BYTES: sizes < 0,
    }
    counted = labels != ignore_index
    for fault, found in faults.items():
        sums[domains, fault].add_((counted & found).sum())
        counted = counted & ~found

    starts = torch.zeros(labels.shape, dtype=torch.bool, device=sums.device)
    starts[:, 0].fill_(True)
    if sequence_ids is not None:
        starts[:, 1:] = sequence_ids[:, 1:] != sequence_ids[:, :-1]
    # Tokens that do not count go to one more domain, which is then dropped.
    keys = torch.where(counted, domain_ids, domains).flatten() * starts.numel() + starts.flatten().cumsum(0) - 1
    keys, order = keys.sort(stable=True)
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
    owner = torch.full_like(keys, domains).scatter_(0, sequence, keys // len(keys))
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
