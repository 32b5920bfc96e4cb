"""What stands between a Trainer's logger and its destinations."""

import re
from typing import Any

from composer import Logger, State
from composer.loggers import ConsoleLogger, MLFlowLogger

from domainloss.metrics.no_data import NO_DATA
from domainloss.mixing import Decision, ExcessLoss, Rule

_REFUSED_BY_MLFLOW = re.compile(r"[^\w\-. /]")


class _LogMetrics:
    """Takes the place of ``Logger.log_metrics``: the Trainer logs every metric's value, and offers no hook before."""

    def __init__(self, state: State, logger: Logger) -> None:
        self._state, self._logger = state, logger

    def __call__(self, metrics: dict[str, Any], step: int | None = None) -> None:
        step = self._state.timestamp.batch.value if step is None else step
        present = {key: value for key, value in metrics.items() if value is not NO_DATA}
        for destination in self._logger.destinations:
            if isinstance(destination, ConsoleLogger):
                # It collects values between prints, and would show an earlier step's loss as this one's.
                for key in metrics.keys() - present.keys():
                    destination.logged_metrics.pop(key, None)
            if isinstance(destination, MLFlowLogger):
                destination.log_metrics({_mlflow_key(key): value for key, value in present.items()}, step)
            else:
                destination.log_metrics(present, step)


def _mlflow_key(key: str) -> str:
    """``c++`` becomes ``c_2B_2B``. Only keys that may hold a domain's name change, and two names never share one."""
    named = key.startswith(("metrics/", "mixing/"))
    return _REFUSED_BY_MLFLOW.sub(lambda match: f"_{ord(match[0]):X}", key) if named else key


def log_decision(state: State, logger: Logger, decision: Decision, rule: Rule) -> None:
    values: dict[str, float] = {"mixing/batch": int(state.timestamp.batch)}
    for name, proportion in decision.proportions.items():
        values[f"mixing/{name}_proportion"] = proportion
        values[f"mixing/{name}_held"] = int(name in decision.held)
        values[f"mixing/{name}_limited"] = int(name in decision.limited)
        if isinstance(rule, ExcessLoss):
            values[f"mixing/{name}_target"] = rule.target_loss[name]
    logger.log_metrics(values)


def drop_no_data(state: State, logger: Logger) -> None:
    """Keep ``NO_DATA`` from every destination of this logger."""
    logger.log_metrics = _LogMetrics(state, logger)  # type: ignore[method-assign]
