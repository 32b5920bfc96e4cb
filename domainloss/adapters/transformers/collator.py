"""Carries each sample's domain past the user's collator, into the rows or tokens that it became."""

import copy
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any

import torch
from torch import Tensor

from domainloss._checks import as_integer
from domainloss.adapters.transformers.rows import samples_of
from domainloss.domains import Domains

IDS_KEY = "domainloss_ids"
SAMPLES_KEY = "domainloss_samples"


class DomainCollator:
    """Adds, per row or per token, the domain id and the sample's place in the batch.

    ``passed`` says whether the user's collator is given the column, if that holds names and if it holds ids.
    """

    _domains: Domains

    def __init__(self, collator: Callable[..., Any], domains: Domains, key: str, passed: tuple[bool, bool]) -> None:
        vars(self).update(_collator=collator, _domains=domains, _key=key, _passed=passed)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._collator, name, value)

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
        passed = self._passed[not isinstance(features[0][self._key], str)]
        batch = self._collator([{k: v for k, v in f.items() if passed or k != self._key} for f in features])
        if not isinstance(batch, Mapping):
            raise TypeError(f"track_domains expected the collator to return a dict, but got {type(batch).__name__}.")
        rows = batch.get("input_ids", batch.get("labels"))
        if not isinstance(rows, Tensor):
            raise TypeError("track_domains expected the collator to give a tensor under 'input_ids' or 'labels'.")
        samples, batch = samples_of(rows, tokens, ids.tolist()), _copy(batch)
        batch.update({IDS_KEY: ids[samples], SAMPLES_KEY: samples})
        return batch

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
    found = [] if tokens is None else tokens.tolist() if hasattr(tokens, "tolist") else list(tokens)
    # A tokenizer's `return_tensors` gives each sample as a batch of one.
    return [token for row in found for token in row] if found and isinstance(found[0], list) else found


def without_ids(batch: Mapping[str, Any]) -> Any:
    batch = _copy(batch)
    for key in (IDS_KEY, SAMPLES_KEY):
        batch.pop(key, None)
    return batch


def _copy(batch: Mapping[str, Any]) -> Any:
    """Of the same type: the user's code may read a ``BatchEncoding``'s attributes."""
    return copy.copy(batch) if isinstance(batch, MutableMapping) else dict(batch)
