"""What stands between a Trainer's logger and its destinations."""

import re
from typing import Any

from composer import Logger, State
from composer.loggers import ConsoleLogger, MLFlowLogger

from domainloss.metrics.no_data import NO_DATA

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
    """``c++`` becomes ``c_2B_2B``. Only metrics' keys change, so that two domains never share one."""
    return _REFUSED_BY_MLFLOW.sub(lambda match: f"_{ord(match[0]):X}", key) if key.startswith("metrics/") else key


def drop_no_data(state: State, logger: Logger) -> None:
    """Keep ``NO_DATA`` from every destination of this logger."""
    logger.log_metrics = _LogMetrics(state, logger)  # type: ignore[method-assign]
