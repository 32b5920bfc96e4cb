"""Carries each sample's domain past the user's collator, into the rows or tokens that it became."""

import contextlib
import copy
from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any

import torch
from torch import Tensor

from domainloss._checks import as_integer
from domainloss._warnings import Backoff
from domainloss.adapters.transformers import rows
from domainloss.adapters.transformers.models import is_stock
from domainloss.adapters.transformers.probing import keep_state
from domainloss.domains import Domains

IDS_KEY = "domainloss_ids"
SAMPLES_KEY = "domainloss_samples"


class DomainCollator:
    """Adds, per row or per token, the domain id and the sample's place in the batch.

    ``passed`` says whether the user's collator is given the column, if that holds names and if it holds ids.
    """

    def __init__(self, collator: Any, domains: Domains, key: str, passed: tuple[bool, bool], keeps_order: bool) -> None:
        vars(self).update(_collator=collator, _domains=domains, _key=key, _passed=passed, _backoff=Backoff())
        vars(self).update(_keeps_order=keeps_order or is_stock(collator))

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
        ids = [self._id(feature[self._key]) for feature in features]
        tokens = [rows.as_bytes(feature.get("input_ids", ())) for feature in features]
        passed = self._passed[not isinstance(features[0][self._key], str)]
        features = [{k: v for k, v in feature.items() if passed or k != self._key} for feature in features]
        batch = self._collator([dict(feature) for feature in features])
        made = batch.get("input_ids", batch.get("labels")) if isinstance(batch, Mapping) else None
        if not isinstance(made, Tensor):
            raise TypeError("track_domains expected the collator to return a dict with tensor 'input_ids' or 'labels'.")
        exact = (lambda: self._match_alone(batch, features), lambda: self._match_column(batch, ids))
        samples = rows.samples_of(made, tokens, ids, self._keeps_order, self._backoff, *exact)
        batch = without_ids(batch)
        batch.update({IDS_KEY: torch.tensor(ids)[samples], SAMPLES_KEY: samples})
        return batch

    def _match_alone(self, batch: Mapping[str, Any], features: list[dict[str, Any]]) -> Tensor | None:
        """Matches each row to the sample that gives the same row when it is collated alone."""
        keys = [key for key in ("input_ids", "labels") if getattr(batch.get(key), "ndim", 0) == 2]
        alone = []
        # A collator may refuse a batch of one, or change its samples in place.
        with keep_state(self._collator, variables=True), contextlib.suppress(Exception):
            for feature in features:
                sample = {k: v.clone() if isinstance(v, Tensor) else copy.deepcopy(v) for k, v in feature.items()}
                single = self._collator([sample])
                alone.append([single[key] for key in keys])
        return rows.match_alone([batch[key] for key in keys], alone) if keys and len(alone) == len(features) else None

    def _match_column(self, batch: Mapping[str, Any], ids: list[int]) -> Tensor | None:
        """Matches by the domains that the collator returned, one per row."""
        column = batch.get(self._key)
        if not isinstance(column, Tensor) or column.shape != (len(ids),):
            return None
        return rows.match(column.tolist(), ids, lambda row, sample: row == sample, [0] * len(ids))

    def _id(self, value: Any) -> int:
        what = f"The column {self._key!r}"
        if isinstance(value, str):
            return int(self._domains.id_of(value, what))
        if isinstance(value, Sequence) or getattr(value, "ndim", 0) > 0:
            raise TypeError(f"{what} has several values for one sample, but track_domains takes one name or id each.")
        number = as_integer(value, f"each value of the column {self._key!r}, if not a name,")
        if not 0 <= number < (count := len(self._domains.names)):
            raise ValueError(f"{what} has the id {number}, but `domains` has ids from 0 to {count - 1}.")
        return number


def without_ids(batch: Mapping[str, Any]) -> Any:
    """A copy of the same type, since the user's code may read a ``BatchEncoding``'s attributes."""
    batch = copy.copy(batch) if isinstance(batch, MutableMapping) else dict(batch)
    for key in (IDS_KEY, SAMPLES_KEY):
        batch.pop(key, None)
    return batch
