"""Rules that need no target losses."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from domainloss._checks import VERSION_KEY, as_finite, check_same_names, check_stored
from domainloss.domains import normalised
from domainloss.metrics import DomainResult, Report

_POINTS = 32


@dataclass(kw_only=True)
class _TowardsWeights:
    prior: Mapping[str, float] | None = None
    rate: float = 0.5

    def __post_init__(self) -> None:
        self.rate = as_finite(self.rate, "`rate`", low=0, high=1)
        if self.prior is not None:
            self.prior = normalised(self.prior, "`prior`")

    def _check_domains(self, names: Sequence[str]) -> None:
        if self.prior is not None:
            check_same_names(self.prior, names, "`prior`")

    def _move(self, proportions: Mapping[str, float], weights: Mapping[str, float]) -> dict[str, float]:
        weights = {name: weight * (self.prior[name] if self.prior else 1) for name, weight in weights.items()}
        if not any(weights.values()):
            return dict(proportions)
        share = math.fsum(proportions[name] for name in weights)
        moved = {n: (1 - self.rate) * proportions[n] + self.rate * share * w for n, w in normalised(weights).items()}
        return {**proportions, **moved}


@dataclass(kw_only=True)
class ByPerplexity(_TowardsWeights):
    """Samples more from the domains with the highest perplexity."""

    def propose(self, proportions: Mapping[str, float], losses: Mapping[str, float]) -> dict[str, float]:
        top = max(losses.values())
        return self._move(proportions, {name: math.exp(loss - top) for name, loss in losses.items()})


@dataclass(kw_only=True)
class ByProgress(_TowardsWeights):
    """Samples more from the domains whose eval loss still falls fastest against ln(step)."""

    _curves: dict[str, list[tuple[int, float]]] = field(default_factory=dict, init=False, repr=False)

    def observe(self, report: Report | Mapping[str, DomainResult], step: int) -> None:
        for name in report:
            if step and report[name].status == "ok" and (loss := report[name].loss) is not None:
                earlier = [point for point in self._curves.get(name, []) if point[0] < step]
                self._curves[name] = [*earlier, (step, min(loss, 1e6))][-_POINTS:]

    def propose(self, proportions: Mapping[str, float], losses: Mapping[str, float]) -> dict[str, float]:
        slopes = {}
        for name in losses:
            if len(curve := self._curves.get(name, [])) > 1:
                (first, before), (last, after) = curve[(len(curve) - 1) // 2], curve[-1]
                slopes[name] = max(before - after, 0) / math.log(last / first)
        return self._move(proportions, slopes)

    def state_dict(self) -> dict[str, Any]:
        return {VERSION_KEY: 1, "curves": dict(self._curves)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        check_stored(state, "a state of ByProgress", "curves")
        self._curves = dict(state["curves"])
