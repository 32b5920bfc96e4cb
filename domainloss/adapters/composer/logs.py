"""What stands between a Trainer's logger and its destinations."""

import re
from collections.abc import Callable
from typing import Any

from composer import Logger, State
from composer.loggers import ConsoleLogger, MLFlowLogger

from domainloss.metrics.no_data import NO_DATA

_REFUSED_BY_MLFLOW = re.compile(r"[^\w\-. /]")


class LogMetrics:
    """Takes the place of ``Logger.log_metrics``: the Trainer logs every metric's value, and offers no hook before."""

    def __init__(self, state: State, logger: Logger, after_step: Callable[[], None]) -> None:
        self._state, self._logger, self._after_step = state, logger, after_step

    def __call__(self, metrics: dict[str, Any], step: int | None = None) -> None:
        if metrics is self._state.total_loss_dict:
            self._after_step()  # the Trainer's first call after a step that no rank will retry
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
