"""Per-domain loss in plain Python floats. It shares nothing with the package."""

import math
from collections import defaultdict

import torch

LN4, LN2 = math.log(4), math.log(2)


def tokens(*rows):
    """Logits and labels from rows such as "AB-". A has loss ln 4, B has ln 2, N is NaN; - and n are A and N ignored."""
    logits = {"A": [0.0] * 4, "B": [math.log(3), 0, 0, 0], "N": [math.nan] * 4, "-": [0.0] * 4, "n": [math.nan] * 4}
    labels = [[-100 if token in "-n" else 0 for token in row] for row in rows]
    return torch.tensor([[logits[token] for token in row] for row in rows]), torch.tensor(labels)


def sequences(logits, labels, ids, shift=False):
    """For each domain id, the token losses of each of its sequences."""
    found = defaultdict(list)
    ids = ids if ids.ndim == 2 else ids[:, None].expand_as(labels)
    for row_logits, row_labels, row_ids in zip(logits.double().tolist(), labels.tolist(), ids.tolist(), strict=True):
        in_row = defaultdict(list)
        for scores, label, domain in zip(row_logits, row_labels[shift:], row_ids[shift:], strict=False):
            if label != -100:
                top = max(scores)
                in_row[domain].append(top + math.log(math.fsum(math.exp(s - top) for s in scores)) - scores[label])
        for domain, losses in in_row.items():
            found[domain].append(losses)
    return dict(found)


def count(seqs):
    return sum(map(len, seqs))


def loss(seqs):
    return math.fsum(map(math.fsum, seqs)) / count(seqs)


def stderr(seqs):
    if len(seqs) < 2:
        return None
    spread = math.fsum((math.fsum(seq) - loss(seqs) * len(seq)) ** 2 for seq in seqs)
    return math.sqrt(len(seqs) / (len(seqs) - 1) * spread) / count(seqs)
