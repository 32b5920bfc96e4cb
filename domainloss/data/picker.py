"""Which domain each sample comes from: the one furthest behind its share, in integers, so that all ranks agree."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

ONE_SAMPLE = 1 << 52
_NEVER = -(1 << 62)


@dataclass(frozen=True)
class Position:
    """Per domain: the samples drawn, and how far it is behind its share, in units of 1 / ``ONE_SAMPLE``."""

    drawn: tuple[int, ...]
    deficits: tuple[int, ...]


@dataclass(frozen=True)
class Draws:
    """Sample i is number ``numbers[i]`` of domain ``domains[i]``."""

    domains: list[int]
    numbers: list[int]
    end: Position


class ExhaustedError(RuntimeError):
    """The loader has no samples left to give."""


class DomainPicker:
    def __init__(self, proportions: Mapping[str, float], sizes: Sequence[int], on_exhausted: str) -> None:
        self._proportions, self._sizes, self._on_exhausted = proportions, sizes, on_exhausted
        self._weights: dict[tuple[int, ...], NDArray[np.int64]] = {}

    def draw(self, start: Position, count: int) -> Draws:
        """The next ``count`` samples, or as many as there are."""
        drawn, deficits = list(start.drawn), np.array(start.deficits, dtype=np.int64)
        domains: list[int] = []
        numbers: list[int] = []
        while len(domains) < count:
            weights = self._live_weights(drawn)
            if not weights.any():
                break
            # A domain without a share keeps its deficit for later, and cannot be the furthest behind meanwhile.
            behind = np.where(weights > 0, deficits, _NEVER)
            while len(domains) < count:
                behind += weights
                domain = int(behind.argmax())
                if self._on_exhausted == "raise" and drawn[domain] >= self._sizes[domain]:
                    raise ExhaustedError(
                        f"Domain {list(self._proportions)[domain]!r} is exhausted: all its {drawn[domain]} samples "
                        "are used. Lower its share, or set `on_exhausted` to 'repeat' or 'drop'."
                    )
                behind[domain] -= ONE_SAMPLE
                domains.append(domain)
                numbers.append(drawn[domain])
                drawn[domain] += 1
                if self._on_exhausted == "drop" and drawn[domain] == self._sizes[domain]:
                    break
            deficits = np.where(weights > 0, behind, deficits)
        return Draws(domains, numbers, Position(tuple(drawn), tuple(deficits.tolist())))

    def _live_weights(self, drawn: Sequence[int]) -> NDArray[np.int64]:
        """Integer shares that sum to ``ONE_SAMPLE``, or all zero when no domain is left."""
        dropped = tuple(i for i, size in enumerate(self._sizes) if self._on_exhausted == "drop" and drawn[i] >= size)
        if dropped not in self._weights:
            shares = np.array(list(self._proportions.values()))
            shares[list(dropped)] = 0
            weights = np.zeros(len(shares), dtype=np.int64)
            if total := math.fsum(shares):
                weights = np.rint(shares / total * ONE_SAMPLE).astype(np.int64)
                weights[weights.argmax()] += ONE_SAMPLE - weights.sum()
            self._weights = {dropped: weights}
        return self._weights[dropped]
