"""Checks of a series of steps, in constant memory."""

from collections.abc import Iterable
from dataclasses import replace

from domainloss._checks import as_float, as_integer
from domainloss.health.finding import Finding
from domainloss.health.jumps import Jumps
from domainloss.health.losses import Level, NonFinite, Run, Zero
from domainloss.health.step import Step
from domainloss.health.updates import Gradients, Skips


class Series:
    def __init__(self, run: Run) -> None:
        self.run = run
        self.jumps = Jumps()
        self._checks = (NonFinite(), Zero(), Level(run), Gradients(), Skips())

    def add(self, step: Step) -> None:
        self.jumps.add(step)
        for check in self._checks:
            check.add(step)

    def findings(self) -> list[Finding]:
        """All but ``jumpy_loss``, which costs a regression."""
        found = [finding for check in self._checks for finding in check.findings(self.run)]
        hidden = any(finding.code == "hidden_nan" for finding in found)
        return [finding for finding in found if not (hidden and finding.code == "huge_loss")]


def check_steps(
    steps: Iterable[Step | float],
    *,
    logged: bool = False,
    interval: int | None = None,
    accumulation: int | None = None,
    vocab_size: int | None = None,
    pretrained: bool = False,
) -> list[Finding]:
    """Findings about a run, from its ``Step``s or from its losses alone.

    Args:
        steps: In order. Those without a number count from ``interval``, or from 1.
        logged: Whether these are lines of the transformers Trainer's log, which hides NaN, and not raw losses.
        interval: The steps per logged line.
        accumulation: The gradient accumulation steps.
        vocab_size: The number of logits per token.
        pretrained: Whether the model should already be good at the first step.

    Example:
        >>> print(check_steps([2.0, float("nan"), float("nan"), float("nan")])[0].message)
        The loss is NaN or infinite: 3 of 4, first at step 2.
    """
    for name, value in {"interval": interval, "accumulation": accumulation, "vocab_size": vocab_size}.items():
        if value is not None:
            as_integer(value, f"`{name}`", minimum=1)
    series = Series(Run(logged, interval, accumulation, vocab_size, pretrained))
    for number, item in enumerate(steps, 1):
        step = item if isinstance(item, Step) else Step(as_float(item, "each of `steps`, if not a Step,"))
        series.add(replace(step, step=number * (interval or 1)) if step.step is None else step)
    return [*series.findings(), *series.jumps.findings(least_jump=0.25)]
