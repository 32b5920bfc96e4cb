"""Keeps a loader's proportions and a mixer in step: one update per eval, and one state for a checkpoint."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

from domainloss.domains import normalised
from domainloss.metrics import Report
from domainloss.mixing import Decision, Guard, Mixer, Rule
from domainloss.mixing.guard import moved_inside
from domainloss.mixing.mixer import check_rule_and_guard
from domainloss.mixing.rules import targets_of
from domainloss.training import log_keys


class Loader(Protocol):
    @property
    def proportions(self) -> dict[str, float]: ...

    def set_proportions(self, proportions: Mapping[str, float], /) -> None: ...


class Controller:
    """The adapter says which evals count. Of those, only the first at each step updates the proportions."""

    def __init__(self, rule: Rule, guard: Guard | None = None) -> None:
        self.rule, self.guard = rule, check_rule_and_guard(rule, guard)
        self.last_decision: Decision | None = None
        self.loader: Loader | None = None
        self.mixer: Mixer | None = None
        self._loaded: Mapping[str, Any] | None = None  # a mixer's state, until there is a loader to give it to
        self._updated_at: int | None = None

    def start(self, loader: Loader, step: int, mixer: Mixer | None = None, *, restore: bool = True) -> None:
        """Call on every rank before each stretch of training, once a checkpoint is loaded. ``step`` is 0 at first.

        Without ``restore``, the loader's proportions win over the checkpoint's.
        """
        if mixer is None and loader is self.loader:
            mixer = self.mixer
        if mixer is None:
            mixer = Mixer(dict.fromkeys(loader.proportions, 1.0), self.rule, self.guard)
        self.loader, self.mixer = loader, mixer
        if self._loaded is not None:
            mixer.load_state_dict(self._loaded)
        if self._loaded is None or not restore:
            mixer.proportions = moved_inside(self.guard, loader.proportions) if step else loader.proportions
        self._loaded = None
        if self._updated_at is not None and self._updated_at > step:
            self._updated_at = None  # the trainer's clock was reset
        if mixer.proportions != normalised(loader.proportions):
            loader.set_proportions(mixer.proportions)

    def update(self, report: Report, step: int) -> dict[str, float]:
        """Follow an eval, on every rank. Returns the values to log, if there was an update."""

        def decide(proportions: dict[str, float]) -> Mapping[str, float]:
            assert self.mixer is not None
            self.mixer.proportions = proportions  # someone else may have set the loader's meanwhile
            self.last_decision = self.mixer.update(report, step=step)
            return self.last_decision.proportions

        return self.log_values() if self.update_with(decide, step) else {}

    def update_with(self, decide: Callable[[dict[str, float]], Mapping[str, float]], step: int) -> bool:
        """As ``update``, for an adapter whose users can replace the decision."""
        if self.loader is None or step == self._updated_at:
            return False
        self.loader.set_proportions(decide(self.loader.proportions))
        self._updated_at = step
        return True

    def log_values(self) -> dict[str, float]:
        return {} if self.last_decision is None else log_keys.mixing_values(self.last_decision, targets_of(self.rule))

    def state_dict(self) -> dict[str, Any]:
        """For an adapter to store under its own format version."""
        mixer = self._loaded
        if mixer is None and self.mixer is not None:
            mixer = self.mixer._state_with(self.loader.proportions if self.loader else self.mixer.proportions)
        return {"updated_at": self._updated_at, "mixer": mixer}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._updated_at, self._loaded = state["updated_at"], state["mixer"]
