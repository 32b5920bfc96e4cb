"""Tells from the tokens which sample each row of a collated batch came from."""

from array import array
from collections import Counter

import torch
from torch import Tensor

_ADVICE = "Use a collator that gives one row per sample, or that joins whole samples in order."
_SPECIAL_TOKENS = 3  # BOS, EOS and padding
_RUN = 4
_TOKEN = 8  # bytes


def samples_of(rows: Tensor, tokens: list[list[int]], ids: list[int]) -> Tensor:
    """The sample that each row came from, or each token where the samples were joined into one row."""
    if len(rows) == len(tokens):
        listed = rows.tolist()
        order = _match_rows(listed, tokens, ids)
        _check_unmixed(listed, [tokens[index] for index in order], [ids[index] for index in order])
        return torch.tensor(order)
    joined = [token for sample in tokens for token in sample]
    if len(rows) != 1 or not joined or rows[0, : len(joined)].tolist() != joined:
        raise ValueError(
            f"track_domains cannot tell the domains of {len(rows)} rows made from {len(tokens)} samples. {_ADVICE}"
        )
    lengths = [len(sample) for sample in tokens]
    lengths[-1] += rows.shape[1] - len(joined)  # padding
    return torch.arange(len(tokens)).repeat_interleave(torch.tensor(lengths))[None]


def _match_rows(rows: list[list[int]], tokens: list[list[int]], ids: list[int]) -> list[int]:
    """Rows are in the samples' order unless their tokens show otherwise, as when a collator sorts by length."""
    in_order = list(range(len(rows)))
    # As bytes, which are quick to search: each row may have to be compared with each sample.
    made, given = ([array("d", each).tobytes() for each in lists] for lists in (rows, tokens))
    if all(map(_overlap, made, given)):
        return in_order
    overlaps = [[_overlap(row, sample) for sample in given] for row in made]
    own = [each[index] for index, each in enumerate(overlaps)]
    # A sample that fits its own row as well, such as a lone BOS, is no sign of another order.
    if all(overlaps[row][sample] <= max(own[row], own[sample]) for row in in_order for sample in in_order):
        return in_order  # the collator changed or made the tokens, as for masked language modelling
    unused, order = set(in_order), []
    for each in overlaps:
        best = [index for index in sorted(unused) if each[index] == max(each) > 0]
        if len({ids[index] for index in best}) != 1:
            raise ValueError(
                f"track_domains cannot tell which sample each row is: the collator reorders them. {_ADVICE}"
            )
        unused.remove(best[0])
        order.append(best[0])
    return order


def _overlap(row: bytes, sample: bytes) -> int:
    """The bytes that they share, if the sample starts the row, follows its BOS, or ends it, perhaps truncated.

    One that is too long to be there by chance may stand anywhere in the row.
    """
    length = min(len(row), len(sample))
    shared = row[:length] == sample[:length] or row[-length:] == sample[-length:] or row.startswith(sample, _TOKEN)
    shared = shared or (len(sample) >= 2 * _RUN * _TOKEN and sample in row)
    return length if shared else 0


def _check_unmixed(rows: list[list[int]], tokens: list[list[int]], ids: list[int]) -> None:
    """A collator that joins samples and cuts them anew may happen to give as many rows."""
    owners: dict[tuple[int, ...], set[int]] = {}
    for row, sample, domain in zip(rows, tokens, ids, strict=True):
        if not sample or len(Counter(row) - Counter(sample)) <= _SPECIAL_TOKENS:
            continue
        if not owners:
            for other, owner in zip(tokens, ids, strict=True):
                for run in _runs(other):
                    owners.setdefault(run, set()).add(owner)
        runs = _runs(row)
        known = [owners[run] for run in runs if run in owners]
        # A prompt that all samples share may be most of the row.
        if sum(domain not in each for each in known) > max(2, min(len(runs) // 4, known.count({domain}))):
            raise ValueError(f"track_domains cannot tell the domains: a row has another sample's tokens. {_ADVICE}")


def _runs(tokens: list[int]) -> set[tuple[int, ...]]:
    return set(zip(*(tokens[start:] for start in range(_RUN)), strict=False))
