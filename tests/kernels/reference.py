"""The right values, in float64 and by plain loops. Nothing here is shared with the package."""

import math
from collections import defaultdict
from itertools import groupby

import torch


def reference_losses(logits, labels, ignore_index=-100, shift_labels=False):
    logits, labels = logits.detach().cpu().double(), labels.cpu().long()
    if shift_labels:
        labels = torch.cat([labels[..., 1:], torch.full_like(labels[..., :1], ignore_index)], -1)
    losses = []
    for row, label in zip(logits.reshape(-1, logits.shape[-1]), labels.flatten().tolist(), strict=True):
        if label == ignore_index:
            losses.append(0.0)
        else:
            losses.append(-row.log_softmax(0)[label].item() if 0 <= label < len(row) else math.nan)
    return torch.tensor(losses, dtype=torch.float64, device="cpu").view(labels.shape)


def reference_logits(hidden, weight, bias=None, scale=1.0, softcap=None):
    logits = hidden.detach().cpu().double() @ weight.detach().cpu().double().T
    logits = scale * (logits if bias is None else logits + bias.detach().cpu().double())
    return logits if softcap is None else softcap * (logits / softcap).tanh()


def reference_sums(
    domains, losses, labels, ids, num_bytes, vocab_size, ignore_index=-100, shift_labels=False, sequence_ids=None
):
    sums = [[0.0] * 9 for _ in range(domains + 1)]
    sequences = defaultdict(list)
    for row in range(labels.shape[0]):
        sizes = [0] * labels.shape[1] if num_bytes is None else num_bytes[row].tolist()
        marks = [0] * labels.shape[1] if sequence_ids is None else sequence_ids[row].tolist()
        runs = [number for number, (_, run) in enumerate(groupby(marks)) for _ in run]
        targets = list(zip(labels[row].tolist(), ids[row].tolist(), sizes, runs, strict=True))[int(shift_labels) :]
        for loss, (label, domain, size, run) in zip(losses[row].tolist(), targets, strict=False):
            if label == ignore_index:
                continue
            faults = [not 0 <= label < (vocab_size or math.inf), not 0 <= domain < domains, size < 0]
            if any(faults):
                sums[domains][faults.index(True)] += 1
            else:
                sequences[row, run, domain].append((loss, size))
    for (*_, domain), tokens in sequences.items():
        finite = [loss for loss, _ in tokens if math.isfinite(loss)]
        s, n, size = math.fsum(finite), len(tokens), sum(size for _, size in tokens)
        for column, value in enumerate(
            [s, n, 1, n - len(finite), s * s, s * n, n * n, size, n * (num_bytes is not None)]
        ):
            sums[domain][column] += value
    return torch.tensor(sums, dtype=torch.float64, device="cpu")
