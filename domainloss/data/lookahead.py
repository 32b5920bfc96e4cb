"""Tells datasets that have ``plan_shards`` which shards they will be asked for, so that they can download ahead."""

from collections.abc import Sequence
from typing import Any

from domainloss.data.order import SampleOrder, Window
from domainloss.data.picker import Position

_IN_FLIGHT = -1.0  # the due time of shards that only prefetched batches still need


class Lookahead:
    def __init__(self, datasets: Sequence[Any], orders: Sequence[SampleOrder], repeats: bool) -> None:
        self._datasets = {i: data for i, data in enumerate(datasets) if hasattr(data, "plan_shards") and len(data)}
        self._orders, self._repeats = orders, repeats
        self._proportions: Sequence[float] = ()
        self._windows: dict[int, tuple[Window, Window]] = {}

    def update(self, delivered: Position, planned: Position, proportions: Sequence[float]) -> None:
        """When any shard window changes, sends every dataset a new prefetch plan, so that due times compare."""
        spans = {i: (delivered.drawn[i], max(delivered.drawn[i], planned.drawn[i] - 1)) for i in self._datasets}
        if proportions == self._proportions and all(
            old.start <= spans[i][0] < old.end and new.start <= spans[i][1] < new.end
            for i, (old, new) in self._windows.items()
        ):
            return
        self._proportions = proportions
        for i, (first, last) in spans.items():
            order = self._orders[i]
            old, new = self._windows[i] = order.window_at(first), order.window_at(last)
            due = dict.fromkeys(old.shards, _IN_FLIGHT) if self._reads(i, old.start) else {}
            if self._reads(i, new.start):
                if self._reads(i, new.end):
                    due |= dict.fromkeys(order.window_at(new.end).shards, (new.end - last) / proportions[i])
                due |= dict.fromkeys(new.shards, 0.0)
            self._datasets[i].plan_shards(due)

    def _reads(self, domain: int, drawn: int) -> bool:
        return self._proportions[domain] > 0 and (self._repeats or drawn < self._orders[domain].size)
