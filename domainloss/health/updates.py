"""Gradients, the loss scale, and steps that change nothing."""

import statistics
from collections import deque
from collections.abc import Iterator

from domainloss.health.finding import Finding, Severity, causes
from domainloss.health.losses import Run
from domainloss.health.step import Step, Tally, broken


class Gradients:
    def __init__(self) -> None:
        self._non_finite = Tally()
        self._recent: deque[float] = deque(maxlen=50)
        self._largest = Step(grad_norm=0.0)
        self._typical_then: float | None = None

    def add(self, step: Step) -> None:
        if step.grad_norm is None:
            return
        # Overflow is how a loss scaler finds its level, and a NaN or zero loss has a finding of its own.
        explained = step.skipped or broken(step.loss) or step.loss == 0
        self._non_finite.add(broken(step.grad_norm) and not explained, step)
        if step.grad_norm > 0 and not broken(step.grad_norm):
            if step.grad_norm > (self._largest.grad_norm or 0):
                self._largest = step
                self._typical_then = statistics.median(self._recent) if len(self._recent) >= 5 else None
            self._recent.append(step.grad_norm)

    def findings(self, run: Run) -> Iterator[Finding]:
        tally = self._non_finite
        # A log does not show a loss scaler, whose first steps may overflow and be skipped without harm.
        sure = tally.first.skipped is False
        if tally.count and (sure or tally.longest >= 20 or tally.run >= (3 if tally.run == tally.seen else 5)):
            severity: Severity = "fatal" if sure or tally.longest >= 20 else "warning"
            message = f"The grad norm is NaN or infinite while the loss is finite: {tally}."
            possible = ("loss_scale_collapse", "untrained_embedding", "learning_rate_too_high")
            yield tally.finding("non_finite_gradients", severity, message, *possible)
        if len(self._recent) >= 3:
            norm, typical = self._largest.grad_norm or 0, self._typical_then or statistics.median(self._recent)
            # Only a log needs the second test: a live run has the embeddings themselves to look at.
            if norm > 25 * max(1, typical) or (run.logged and statistics.median(self._recent) > 300):
                message = f"The grad norm reached {norm:.4g}, with a median of {typical:.3g}."
                suspects = causes("untrained_embedding", "outlier_batch", "summed_loss", "learning_rate_too_high")
                evidence = {"grad_norm": norm, "median": typical}
                yield Finding("gradient_spike", "warning", message, evidence, suspects, self._largest.step)


class Skips:
    def __init__(self) -> None:
        self._at_zero_rate, self._skipped, self._collapsed = Tally(), Tally(), Tally()
        self._peak_scale = 0.0

    def add(self, step: Step) -> None:
        if step.learning_rate is not None and step.skipped is None:  # a sign of skips, where those are unknown
            self._at_zero_rate.add(step.learning_rate == 0, step)
        if step.skipped is not None:
            self._skipped.add(step.skipped, step)
        if step.loss_scale is not None:
            self._peak_scale = max(self._peak_scale, step.loss_scale)
            self._collapsed.add(step.loss_scale <= 1 and self._peak_scale >= 16 * step.loss_scale, step)

    def findings(self, run: Run) -> Iterator[Finding]:
        rate, skipped, collapsed = self._at_zero_rate, self._skipped, self._collapsed
        if collapsed.count:
            peak, scale = self._peak_scale, collapsed.first.loss_scale
            message = f"The loss scale fell from {peak:g} to {scale:g}: the gradients overflow even unscaled."
            yield collapsed.finding("loss_scale_collapse", "fatal", message, peak=peak, loss_scale=scale)
        possible = ("loss_scale_collapse", "non_finite_weights")
        # A scaler that starts at 2^32 needs some twenty steps to find its level.
        if skipped.longest >= 30:
            message = f"The optimizer skipped {skipped.longest} steps in a row. Skipped in all: {skipped}."
            yield skipped.finding("steps_skipped", "fatal", message, *possible, in_a_row=skipped.longest)
        elif rate.count == rate.seen >= 3:
            message = (
                f"The learning rate is 0 at all {rate.seen} points. A warm-up stays at 0 when every step is skipped "
                "for overflow."
            )
            yield rate.finding("steps_skipped", "fatal", message, *possible, "zero_learning_rate")
