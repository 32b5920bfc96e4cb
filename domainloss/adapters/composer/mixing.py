"""A guarded update of the train loader's proportions after each eval."""

from dataclasses import dataclass
from typing import Any

from composer import Logger, State

from domainloss._checks import VERSION_KEY, check_stored, listed
from domainloss.adapters.composer.base import DomainCallback
from domainloss.adapters.composer.logs import log_decision
from domainloss.adapters.composer.monitor import DomainLossMonitor
from domainloss.mixing import Decision, Guard, Mixer, Rule
from domainloss.mixing.mixer import check_rule_and_guard


@dataclass(frozen=True)
class _Run:
    """What is only known once a fit starts."""

    loader: Any
    monitor: DomainLossMonitor
    mixer: Mixer


class DynamicMixing(DomainCallback):
    """Moves the proportions of a ``MixtureLoader`` once per scheduled eval, by a ``DomainLossMonitor``'s report.

    Args:
        rule: Proposes the new proportions, such as ``ExcessLoss(target_loss)``.
        guard: Holds and limits them. By default, ``Guard()``.
        evaluator: The label of the evaluator to follow.

    Attributes:
        last_decision: The latest ``Decision``, or ``None`` before the first in this process.
    """

    def __init__(self, rule: Rule, guard: Guard | None = None, evaluator: str = "eval") -> None:
        super().__init__()
        self.rule, self.guard, self.evaluator = rule, check_rule_and_guard(rule, guard), evaluator
        self.last_decision: Decision | None = None
        self._run: _Run | None = None
        self._loaded: dict[str, Any] | None = None

    def fit_start(self, state: State, logger: Logger) -> None:
        super().fit_start(state, logger)
        self._require_evaluator(state, self.evaluator)
        loader: Any = state.train_dataloader
        if not (hasattr(loader, "proportions") and hasattr(loader, "set_proportions")):
            raise TypeError(
                f"DynamicMixing cannot change the proportions of a {type(loader).__name__}. Train on a MixtureLoader."
            )
        monitor = next((each for each in state.callbacks if isinstance(each, DomainLossMonitor)), None)
        if monitor is None or not monitor._watches(self.evaluator):
            raise ValueError(f"DynamicMixing needs a DomainLossMonitor in `callbacks` that watches {self.evaluator!r}.")
        if unknown := [name for name in loader.proportions if name not in monitor.domains]:
            raise ValueError(f"The train loader has the domains {listed(unknown)}: add them to DomainLossMonitor's.")
        if self._run is None or self._run.loader is not loader or self._run.monitor is not monitor:
            self._run = _Run(loader, monitor, Mixer(loader.proportions, self.rule, self.guard))
        if self._loaded is not None:
            self._run.mixer.load_state_dict(self._loaded)
            loader.set_proportions(self._run.mixer.proportions)
            self._loaded = None

    def after_train_batch(self, state: State, logger: Logger) -> None:
        if self._run:
            logger.log_metrics({f"metrics/train/{name}_weight": p for name, p in self._run.loader.proportions.items()})

    def eval_end(self, state: State, logger: Logger) -> None:
        if self._run and self._in_scheduled_eval and state.dataloader_label == self.evaluator:
            run = self._run
            run.mixer.proportions = run.loader.proportions  # someone else may have set them meanwhile
            # From the metric, so that it does not matter which of the two callbacks comes first.
            self.last_decision = run.mixer.update(run.monitor._metric(state, self.evaluator).report())
            run.loader.set_proportions(self.last_decision.proportions)
            log_decision(state, logger, self.last_decision, self.rule)

    def state_dict(self) -> dict[str, Any]:
        mixer = self._loaded
        if mixer is None and self._run:
            mixer = self._run.mixer.state_dict() | {"proportions": self._run.loader.proportions}
        return {VERSION_KEY: 1, "mixer": mixer}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        check_stored(state, "a DynamicMixing state", "mixer")
        self._loaded = state["mixer"]
