"""Which domains may move, and how far."""

import bisect
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from domainloss._checks import as_finite, as_float, as_integer, listed
from domainloss._warnings import warn
from domainloss.domains import normalised
from domainloss.metrics import DomainResult

Vector = NDArray[np.float64]

TOLERANCE = 1e-13


@dataclass(frozen=True)
class Hold:
    cause: str
    reason: str
    remedy: str


@dataclass(frozen=True)
class Guard:
    """Holds the domains whose loss cannot be trusted, and limits the steps of the others.

    Args:
        min_tokens: A domain with fewer scored tokens keeps its share.
        max_stderr: A domain with a wider standard error, or with none, keeps its share.
        floor: The least share of any domain.
        cap: The greatest share of any domain.
        max_ratio: The most that one update multiplies or divides a share by. ``None`` sets no limit.
    """

    min_tokens: int = 1
    max_stderr: float | None = None
    floor: float = 0.0
    cap: float = 1.0
    max_ratio: float | None = 4.0

    def __post_init__(self) -> None:
        as_integer(self.min_tokens, "`min_tokens`", minimum=0)
        if self.max_stderr is not None:
            as_finite(self.max_stderr, "`max_stderr`", low=0)
        as_finite(self.cap, "`cap`", low=0, high=1)
        as_finite(self.floor, "`floor`", low=0, high=self.cap)
        if self.max_ratio is not None:
            as_finite(as_float(self.max_ratio, "`max_ratio`"), "`max_ratio` (None for no limit)", low=1)


def within_bounds(guard: Guard, proportions: Mapping[str, float], what: str) -> dict[str, float]:
    """Raise for a share outside floor and cap. One that is outside by rounding alone is put on the bound."""
    for name, share in proportions.items():
        if not guard.floor - TOLERANCE <= share <= guard.cap + TOLERANCE:
            raise ValueError(
                f"Expected {what}[{name!r}] to be between the guard's floor {guard.floor} and cap {guard.cap}, but "
                f"it is {share} of the total."
            )
    return {name: float(min(max(share, guard.floor), guard.cap)) for name, share in proportions.items()}


def moved_inside(guard: Guard, proportions: Mapping[str, float]) -> dict[str, float]:
    """For a resume under a tighter guard: the nearest proportions within floor and cap, with a warning if any moved."""
    shares = normalised(proportions)
    if all(guard.floor - TOLERANCE <= share <= guard.cap + TOLERANCE for share in shares.values()):
        return shares
    wanted = {name: max(share, 1e-300) for name, share in shares.items()}  # so that a share of 0 can grow
    moved, limited = limit(replace(guard, max_ratio=None), shares, wanted)
    changes = [f"{name} from {shares[name]:.4g} to {moved[name]:.4g}" for name in limited]
    warn(f"The run resumes with shares outside the guard's floor and cap, so they move: {listed(changes)}.")
    return moved


def hold(guard: Guard, result: DomainResult) -> Hold | None:
    """Why a domain has to keep its share, if it does."""
    if result.status == "no_data":
        remedy = "Check the names in the eval set, and that the eval is not cut short."
        return Hold("no_data", "no data", remedy)
    if result.status == "non_finite":
        return Hold("non_finite", "non-finite loss", "Check the weights, the precision and the eval samples.")
    if result.tokens < guard.min_tokens:
        reason = f"too few tokens: {result.tokens}, and min_tokens is {guard.min_tokens}"
        return Hold("min_tokens", reason, "Use more eval data, or lower `min_tokens`.")
    if guard.max_stderr is not None and (result.stderr is None or result.stderr > guard.max_stderr):
        error = "none, from a single sequence" if result.stderr is None else f"{result.stderr:.3g}"
        reason = f"standard error is {error}, and max_stderr is {guard.max_stderr}"
        return Hold("max_stderr", reason, "Use more eval sequences, or raise `max_stderr`.")
    return None


def limit(
    guard: Guard, proportions: Mapping[str, float], proposal: Mapping[str, float]
) -> tuple[dict[str, float], dict[str, str]]:
    """The new shares of the domains in ``proportions``, with the same total, and why any stopped at a bound."""
    current = np.array(list(proportions.values()))
    wanted = np.array([proposal[name] for name in proportions])
    share = math.fsum(current)
    low, high = np.full_like(current, guard.floor), np.full_like(current, guard.cap)
    if guard.max_ratio is not None:
        low, high = np.maximum(low, current / guard.max_ratio), np.minimum(high, current * guard.max_ratio)

    shares = _fill(wanted, low, high, share)
    if (zero := wanted == 0).any() and math.fsum([*high[~zero], *low[zero]]) < share:
        shares[zero] = _fill(current[zero], low[zero], high[zero], share - math.fsum(high[~zero]))

    relative = wanted / wanted.max()
    limited = {}
    for name, new, free, least, most in zip(
        proportions, shares, share * relative / relative.sum(), low, high, strict=True
    ):
        if new in (least, most) and not math.isclose(new, free, rel_tol=1e-9):
            setting = "cap" if new == guard.cap else "floor" if 0 < new == guard.floor else "max_ratio"
            if getattr(guard, setting) is not None:
                limited[name] = f"{setting} is {getattr(guard, setting)}; the rule proposed {free:.2%}"
    return dict(zip(proportions, shares.tolist(), strict=True)), limited


def _fill(weights: Vector, low: Vector, high: Vector, total: float) -> Vector:
    """``clip(factor * weights, low, high)`` at the factor where it sums to ``total``, or as near as any factor gets.

    The sum is piecewise linear in the factor, so find the piece and solve it. Factors are logarithms here, because a
    weight can be as small as 1e-320.
    """
    shares = low.copy()
    movable = (weights > 0) & (high > low)
    if not movable.any():
        return shares
    total -= math.fsum(low[~movable])
    weights, low, high = weights[movable], low[movable], high[movable]
    with np.errstate(divide="ignore", over="ignore"):
        logs = np.log(weights)
        leaves_low, reaches_high = np.log(low) - logs, np.log(high) - logs
        corners = np.unique(np.concatenate([leaves_low, reaches_high]))
        after = bisect.bisect_right(corners, total, key=lambda at: np.clip(np.exp(at + logs), low, high).sum())
    start = corners[after - 1] if after else -np.inf
    filled = np.where(reaches_high <= start, high, low)
    if (free := (leaves_low <= start) & (reaches_high > start)).any():
        relative = weights[free] / weights[free].max()
        filled[free] = (total - math.fsum(filled[~free])) * (relative / math.fsum(relative))
    shares[movable] = np.clip(filled, low, high)
    return shares
