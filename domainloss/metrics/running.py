"""A token-weighted loss over the last steps, which a rare domain needs to be readable."""

import base64
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from domainloss._checks import VERSION_KEY, as_integer, check_stored
from domainloss.domains import Domains
from domainloss.kernels.layout import Column
from domainloss.metrics.report import Report

# One domain's sums in one step. The latest step has age 0. This layout is part of the stored state.
_ENTRY = np.dtype([("age", "<i8"), ("domain", "<i8"), ("sums", "<f8", len(Column))])
_PACKED_COLUMNS = np.array([Column.LOSS, Column.TOKENS, Column.NON_FINITE_TOKENS])
_NEVER = -1


class RunningLoss:
    """The sum of the last ``window`` reports, or of all of them with ``window=None``."""

    def __init__(self, window: int | None = 100) -> None:
        self.window = None if window is None else as_integer(window, "`window`", minimum=1)
        self._domains: Domains | None = None
        # The arrays are replaced, never written to, so a shallow copy is a snapshot.
        self._entries: NDArray[Any] = np.zeros(0, _ENTRY)
        self._steps_since: NDArray[np.int64] = np.zeros(0, np.int64)

    def add(self, report: Report) -> None:
        """Add one step's report."""
        if not isinstance(report, Report):
            raise TypeError(f"Expected `report` to be a Report, as from metric.report(), but got {report!r}.")
        if report._domains is None:
            raise ValueError("Expected `report` to have domains, but it is the report of an empty window.")
        if self._domains is None:
            self._domains, self._steps_since = report._domains, np.full(len(report), _NEVER)
        report = Report(self._domains, report._sums_in_order_of(self._domains.names))
        self._steps_since = self._steps_since + (self._steps_since != _NEVER)
        self._steps_since[report._ids_with_data()] = 0
        added = report if self.window else self.report() + report
        ids, kept = added._ids_with_data(), self._entries[self._entries["age"] < (self.window or 1) - 1]
        kept["age"] += 1
        new = np.zeros(len(ids), _ENTRY)
        new["domain"], new["sums"] = ids, added._sums[ids]
        self._entries = np.concatenate([kept, new])

    def report(self) -> Report:
        # Summed anew each time: subtracting the step that leaves would keep its rounding error for ever.
        sums = np.zeros((len(self._steps_since), len(Column)))
        for column in Column:
            sums[:, column] = np.bincount(self._entries["domain"], self._entries["sums"][:, column], len(sums))
        return Report(self._domains, sums)

    def steps_since(self, name: str) -> int | None:
        """How many reports have come since the last with data for ``name``: 0 for the latest, ``None`` for never."""
        members = self._steps_since[self._domains.members(name) if self._domains else []]
        return min(members[members != _NEVER].tolist(), default=None)

    def state_dict(self) -> dict[str, Any]:
        """The whole window, exactly, as strict JSON."""
        # The keys are version 1's, and hold lists, which torch.distributed.checkpoint stores whole.
        reports = [list(self._domains.names if self._domains else ()), base64.b64encode(self._entries.data).decode()]
        return {VERSION_KEY: 2, "window": self.window, "reports": reports, "steps_since": self._steps_since.tolist()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if isinstance(state, Mapping) and state.get(VERSION_KEY) == 1:
            state = _from_version_1(state)
        check_stored(state, "a RunningLoss state", "window", "reports", "steps_since", version=2)
        if state["window"] != self.window:
            raise ValueError(f"The RunningLoss state has window {state['window']}, but this one has {self.window}.")
        names, encoded = state["reports"]
        domains, entries = Domains(names) if names else None, np.frombuffer(base64.b64decode(encoded), _ENTRY)
        self._domains, self._entries, self._steps_since = domains, entries, np.array(state["steps_since"], np.int64)


def _from_version_1(state: Mapping[str, Any]) -> dict[str, Any]:
    check_stored(state, "a RunningLoss state", "window", "reports", "steps_since")
    running = RunningLoss(state["window"])
    for report in state["reports"]:
        running.add(Report.from_dict(report))
    since = [state["steps_since"][name] for name in running.report()]
    return running.state_dict() | {"steps_since": [_NEVER if steps is None else steps for steps in since]}


def pack_losses(running: RunningLoss) -> dict[str, Any]:
    """What a checkpoint needs to go on with the running *loss*: compressed float32, a few kilobytes for 100 steps."""
    domains, entries = running.report().domains, running._entries
    sums = np.zeros((entries["age"].max(initial=0) + 1, len(_PACKED_COLUMNS), len(domains)), dtype="<f4")
    sums[-1 - entries["age"], :, entries["domain"]] = entries["sums"][:, _PACKED_COLUMNS]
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
