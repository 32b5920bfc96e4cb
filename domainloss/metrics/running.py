"""A token-weighted loss over the last steps, which a rare domain needs to be readable."""

import base64
import copy
import zlib
from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np

from domainloss._checks import VERSION_KEY, as_integer, check_stored
from domainloss.domains import Domains
from domainloss.kernels.layout import Column
from domainloss.metrics.report import Report

_EMPTY = Report(None, np.zeros((0, len(Column))))
_PACKED_COLUMNS = np.array([Column.LOSS, Column.TOKENS, Column.NON_FINITE_TOKENS])


class RunningLoss:
    """The sum of the last ``window`` reports, or of all of them with ``window=None``."""

    def __init__(self, window: int | None = 100) -> None:
        self.window = None if window is None else as_integer(window, "`window`", minimum=1)
        self._reports: deque[Report] = deque(maxlen=self.window or 1)
        self._steps_since = np.zeros(0)

    def add(self, report: Report) -> None:
        """Add one step's report."""
        if not isinstance(report, Report):
            raise TypeError(f"Expected `report` to be a Report, as from metric.report(), but got {report!r}.")
        if not report.domains:
            raise ValueError("Expected `report` to have domains, but it is the report of an empty window.")
        if self._reports:
            last = self._reports[-1]
            report = Report(last._domains, report._sums_in_order_of(last))
        else:
            last, self._steps_since = _EMPTY, np.full(len(report), np.inf)
        self._steps_since = np.where(report._sums[:, Column.TOKENS] > 0, 0, self._steps_since + 1)
        self._reports.append(report if self.window else last + report)

    def report(self) -> Report:
        # Summed anew each time: subtracting the step that leaves would keep its rounding error for ever.
        return sum(self._reports, _EMPTY)

    def steps_since(self, name: str) -> int | None:
        """How many reports have come since the last with data for ``name``: 0 for the latest, ``None`` for never."""
        domains = self._reports[-1]._domains if self._reports else None
        steps = self._steps_since[domains.members(name)].min() if domains else np.inf
        return int(steps) if np.isfinite(steps) else None

    def state_dict(self) -> dict[str, Any]:
        """The whole window, exactly, as strict JSON."""
        since = [int(steps) if np.isfinite(steps) else None for steps in self._steps_since]
        reports = [report.to_dict() for report in self._reports]
        by_name = dict(zip(self.report().domains, since, strict=True))
        return {VERSION_KEY: 1, "window": self.window, "reports": reports, "steps_since": by_name}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        check_stored(state, "a RunningLoss state", "window", "reports", "steps_since")
        if state["window"] != self.window:
            raise ValueError(f"The RunningLoss state has window {state['window']}, but this one has {self.window}.")
        self._reports = deque(map(Report.from_dict, state["reports"]), maxlen=self._reports.maxlen)
        since = [state["steps_since"][name] for name in self.report().domains]
        self._steps_since = np.array([np.inf if steps is None else steps for steps in since])

    def __copy__(self) -> "RunningLoss":
        twin = RunningLoss(self.window)
        twin._reports, twin._steps_since = copy.copy(self._reports), self._steps_since
        return twin


def pack_losses(running: RunningLoss) -> dict[str, Any]:
    """What a checkpoint needs to go on with the running *loss*: compressed float32, a few kilobytes for 100 steps."""
    domains = running.report().domains
    sums = np.array([report._sums[:, _PACKED_COLUMNS].T for report in running._reports], dtype="<f4")
    return {"domains": list(domains), "sums": base64.b64encode(zlib.compress(sums.tobytes())).decode()}


def unpack_losses(packed: Mapping[str, Any], domains: Domains, window: int | None) -> RunningLoss:
    """The window from ``pack_losses``, matched by name. Its losses and token counts are right; nothing else is kept."""
    running = RunningLoss(window)
    if names := packed["domains"]:
        kept = [index for index, name in enumerate(names) if name in domains.ids]
        ids = np.array([domains.ids[names[index]] for index in kept], dtype=np.int64)
        steps = np.frombuffer(zlib.decompress(base64.b64decode(packed["sums"])), dtype="<f4")
        for step in steps.reshape(-1, len(_PACKED_COLUMNS), len(names)):
            sums = np.zeros((len(domains.names), len(Column)))
            sums[np.ix_(ids, _PACKED_COLUMNS)] = step.T[kept]
            running.add(Report(domains, sums))
    return running
