"""Turns a guard's ``max_passes`` into caps on the shares, from what is left of the data and of the run."""

import math
from collections.abc import Mapping
from itertools import pairwise

import numpy as np

from domainloss._checks import listed
from domainloss._warnings import warn
from domainloss.data import Schedule
from domainloss.data.mixture import Mixture
from domainloss.data.resume import Shares
from domainloss.mixing.guard import Guard, Vector, bounds, fill, per_domain

_ROUNDS = 2000


class PassBudget:
    """The samples that each domain has left, and the steps left to fill. ``batch_size`` is that of a step."""

    def __init__(self, mixture: Mixture, guard: Guard, total_steps: int, batch_size: int) -> None:
        self._mixture, self._guard, self._total_steps = mixture, guard, total_steps
        self._names, self._batch_size = mixture.names, batch_size
        passes = per_domain(guard, "max_passes", self._names)
        # The small addend keeps 0.29 passes over 100 samples from rounding down to 28.
        self.limits = np.floor(
            [
                (most - source.earlier_passes) * source.size + 1e-6 if source.size else 0
                for most, source in zip(passes, self._mixture.sources.values(), strict=True)
            ]
        )

    def max_shares(self, proportions: Mapping[str, float], step: int) -> dict[str, float]:
        """The share at which each domain would just reach its limit at the run's end."""
        shares, lengths = np.array(list(proportions.values())), self._lengths()
        samples = max(self._total_steps - step, 0) * self._batch_size
        left, planned = self._left(), samples * _of_samples(shares, lengths)
        caps = left * lengths * (shares / lengths).sum() / max(samples, 1)
        # A share that was at its cap stays there, although whole samples run a little ahead or behind.
        at_cap = planned <= left + max(2, math.log(len(shares)))
        caps = np.where(at_cap, np.maximum(caps, shares), caps)
        return {name: cap for name, cap in zip(self._names, caps.tolist(), strict=True) if cap < 1}

    def cut(self, asked: Shares, step: int) -> Shares:
        """``asked``, under a ceiling for each domain that keeps it within its limit over the remaining steps."""
        schedule = asked if isinstance(asked, Schedule) else Schedule({0: asked})
        wanted = np.array([list(phase.values()) for phase in schedule.phases.values()])
        samples = _steps_by_phase(schedule, step, self._total_steps) * self._batch_size
        left, lengths, ceilings = self._left(), self._lengths(), np.ones(len(self._names))
        shares = wanted
        for _ in range(_ROUNDS):
            low, high = bounds(self._guard, self._names, dict(zip(self._names, ceilings.tolist(), strict=True)))
            # A domain without a share gets none: its place in the plan is the user's choice.
            shares = np.array([fill(w, low, high, 1.0) if n else w for w, n in zip(wanted, samples, strict=True)])
            used = samples @ _of_samples(shares, lengths)
            over = used > left * (1 + 1e-12)
            if not over.any() or (shares.sum(1) < 1 - 1e-9).any():
                break
            ceilings[over] = shares[samples > 0].max(0)[over] * left[over] / used[over]
        if (shares.sum(1) < 1 - 1e-9).any() or (used > left + 0.5).any():
            short = [name for name, ceiling in zip(self._names, ceilings, strict=True) if ceiling < 1]
            raise ValueError(
                f"Within the guard's `max_passes` and `cap`, the domains with a share cannot fill the remaining "
                f"{samples.sum():,.0f} samples of the run: {listed(short)} run out. Train less, raise those limits, or "
                "add data."
            )
        if not (cut := [f"{name} to {top:.4g}" for name, top in zip(self._names, ceilings, strict=True) if top < 1]):
            return asked
        warn(f"To stay within the guard's `max_passes`, these shares are cut: {listed(cut)}.")
        phases = [dict(zip(self._names, row, strict=True)) for row in shares.tolist()]
        if isinstance(asked, Schedule):
            return Schedule(dict(zip(asked.phases, phases, strict=True)), asked.ramp)
        return phases[0]

    def _left(self) -> Vector:
        left: Vector = np.maximum(self.limits - self._mixture.delivered.drawn, 0)
        return left

    def _lengths(self) -> Vector:
        return np.array(self._mixture.units_per_sample())


def _of_samples(shares: Vector, lengths: Vector) -> Vector:
    """From shares of tokens to shares of samples."""
    samples: Vector = shares / lengths
    return samples / np.maximum(samples.sum(-1, keepdims=True), 1e-300)


def _steps_by_phase(schedule: Schedule, step: int, total_steps: int) -> Vector:
    """How many of the remaining steps each phase accounts for. A step on a ramp is split between its two ends."""
    counts = np.zeros(len(schedule.phases) + 1)
    for index, (start, end) in enumerate(pairwise([*schedule.phases, math.inf])):
        first, last = max(start, step), min(end, total_steps) - 1
        if first <= last:
            later = ((first + last) / 2 - start) / (end - start) if schedule.ramp else 0.0
            counts[index : index + 2] += (last - first + 1) * np.array([1 - later, later])
    return counts[:-1]
