"""Carries each sample's domain past the user's collator, into the rows or tokens that it became."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from domainloss._checks import as_integer
from domainloss.metrics.domains import Domains

IDS_KEY = "domainloss_ids"
SAMPLES_KEY = "domainloss_samples"

_ADVICE = "Use a collator that gives one row per sample, or that joins whole samples in order."


class DomainCollator:
    """Adds, per row or per token, the domain id and the sample's place in the batch."""

    def __init__(self, collator: Callable[..., Any], domains: Domains, domain_key: str, pass_column: bool) -> None:
        self._collator, self._domains, self._key, self._pass_column = collator, domains, domain_key, pass_column

    def __getattr__(self, name: str) -> Any:
        # The Trainer saves `data_collator.tokenizer` with the model.
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._collator, name)

    def __call__(self, features: Sequence[Any]) -> Any:
        if not all(isinstance(feature, Mapping) and self._key in feature for feature in features):
            return self._collator(features)  # fine for `predict`; training and evaluation raise
        ids = torch.tensor([self._id(feature[self._key]) for feature in features])
        tokens = [_as_list(feature.get("input_ids")) for feature in features]
        batch = self._collator([{k: v for k, v in f.items() if self._pass_column or k != self._key} for f in features])
        if not isinstance(batch, Mapping):
            raise TypeError(f"track_domains expected the collator to return a dict, but got {type(batch).__name__}.")
        rows = batch.get("input_ids", batch.get("labels"))
        if not isinstance(rows, Tensor):
            raise TypeError("track_domains expected the collator to give a tensor under 'input_ids' or 'labels'.")
        samples = _samples_of(rows, tokens, ids.tolist())
        return {**batch, IDS_KEY: ids[samples], SAMPLES_KEY: samples}

    def _id(self, value: Any) -> int:
        what = f"The column {self._key!r}"
        if isinstance(value, str):
            return self._domains.id_of(value, what)
        if isinstance(value, Sequence) or getattr(value, "ndim", 0) > 0:
            raise TypeError(f"{what} has several values for one sample, but track_domains takes one name or id each.")
        number = as_integer(value, f"each value of the column {self._key!r}, if not a name,")
        if not 0 <= number < len(self._domains.names):
            raise ValueError(
                f"{what} has the id {number}, but `domains` has ids from 0 to {len(self._domains.names) - 1}."
            )
        return number


def _as_list(tokens: Any) -> list[int]:
    return [] if tokens is None else tokens.tolist() if hasattr(tokens, "tolist") else list(tokens)


def _samples_of(rows: Tensor, tokens: list[list[int]], ids: list[int]) -> Tensor:
    """The sample that each row came from, or each token where the samples were joined into one row."""
    if len(rows) == len(tokens):
        return torch.tensor(_match_rows(rows.tolist(), tokens, ids))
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

    def overlap(row: list[int], sample: list[int]) -> int:
        length = min(len(row), len(sample))
        return length if length and (row[:length] == sample[:length] or row[-length:] == sample[-length:]) else 0

    in_order = list(range(len(rows)))
    if all(map(overlap, rows, tokens)):
        return in_order
    overlaps = [[overlap(row, sample) for sample in tokens] for row in rows]
    if all(each[index] == max(each) for index, each in enumerate(overlaps)):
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
