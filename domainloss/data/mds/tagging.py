"""Makes a ``StreamingDataset`` add each sample's stream to it, by giving it a subclass of its own class."""

import bisect
import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor


class BareTokens(dict[str, Any]):
    """A sample that was one tensor before it was tagged. The tensor is under ``input_ids``."""


@dataclass(frozen=True)
class StreamTags:
    """``starts`` has the index of each stream's first sample."""

    domains: tuple[str, ...]
    domain_key: str
    starts: tuple[int, ...]

    def tag(self, sample: Any, index: int) -> dict[str, Any]:
        stream = bisect.bisect_right(self.starts, index) - 1
        name, key = self.domains[stream], self.domain_key
        if isinstance(sample, Tensor):
            return BareTokens({"input_ids": sample, key: stream})
        if not isinstance(sample, Mapping):
            raise TypeError(
                f"Expected the samples of {name!r} to be dicts or tensors, but got {type(sample).__name__}."
            )
        if not isinstance(own := sample.get(key, name), str) or own != name:
            raise ValueError(
                f"A sample of the stream {name!r} already has {own!r} under {key!r}. Give `with_domains` and whatever "
                "reads the ids another `domain_key`."
            )
        return {**sample, key: stream}

    def untag(self, sample: Mapping[str, Any]) -> Any:
        if isinstance(sample, BareTokens):
            return sample["input_ids"]
        return {key: value for key, value in sample.items() if key != self.domain_key}


def tag_streams(dataset: Any, tags: StreamTags) -> None:
    """In place: a copy would share the dataset's shared memory, and release it when either is collected."""
    if stream_tags(dataset) is None:
        dataset.__class__ = _tagged_class(dataset.__class__)
    dataset._domainloss_tags = tags


def stream_tags(dataset: object) -> StreamTags | None:
    return getattr(dataset, "_domainloss_tags", None)


@functools.cache
def _tagged_class(original: Any) -> type:
    # Iteration goes through `__getitem__`. Overriding `get_item` is too early: subclasses build a new sample after it.
    def getitem(self: Any, at: Any) -> Any:
        if isinstance(at, int | np.integer):
            return self._domainloss_tags.tag(original.__getitem__(self, at), at % self.size)
        return [self[index] for index in (range(self.size)[at] if isinstance(at, slice) else at)]

    # Spawned workers cannot import this class by name.
    def reduce_ex(self: Any, protocol: int) -> tuple[Any, ...]:
        return _new_tagged, (original,), *object.__reduce_ex__(self, 2)[2:]

    return type(original.__name__, (original,), {"__getitem__": getitem, "__reduce_ex__": reduce_ex})


def _new_tagged(original: Any) -> object:
    return object.__new__(_tagged_class(original))
