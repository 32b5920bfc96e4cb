"""Health checks in a ``Trainer`` run."""

import inspect
import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from domainloss._checks import VERSION_KEY
from domainloss.adapters.transformers.models import shifts_labels, vocab_size
from domainloss.adapters.transformers.patching import wrap
from domainloss.adapters.transformers.tracking import ATTRIBUTE
from domainloss.health import Finding, Step
from domainloss.health.watch import Watch


class HealthCallback(TrainerCallback):
    """Says why a loss is 0.0, NaN or huge, as early as the evidence allows.

    It checks the weights, their precision and the first batches, then watches the loss before the Trainer's NaN
    filter, the grad norm, the loss scale and skipped steps.

    Args:
        on_fatal: After a fatal finding, ``warn`` goes on, ``stop`` ends training after that step without saving it,
            and ``raise`` raises ``UnhealthyRunError``. All ranks act together.
    """

    def __init__(self, on_fatal: str = "warn") -> None:
        self._watch = Watch(on_fatal)
        self._trainer: Any = None
        self._wrapped: weakref.WeakSet[Trainer] = weakref.WeakSet()
        self._step_is_open = False

    @property
    def findings(self) -> list[Finding]:
        """Of the latest run: each code once, in the order found. The same on every rank."""
        return self._watch.findings

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        trainer = self._trainer = _calling_trainer(self)
        if trainer not in self._wrapped:
            self._wrapped.add(trainer)
            wrap(trainer, "training_step", self._on_training_step)
            # The one place that is given each step's grad norm. It also comes before the checkpoint is saved.
            wrap(trainer, "_maybe_log_save_evaluate", self._after_step)
        known, tracker = shifts_labels(trainer), getattr(trainer, ATTRIBUTE, None)
        shifts = tracker._shift_labels if tracker else known
        self._watch.start(trainer.model, trainer.optimizer, vocab_size(trainer.model), shifts, own_loss=known is None)
        self._step_is_open = False

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._watch.finish()
        self._record(state)

    def _on_training_step(
        self, original: Callable[..., Tensor], model: nn.Module, inputs: Any, *args: Any, **kwargs: Any
    ) -> Tensor:
        if not self._is_registered():
            return original(model, inputs, *args, **kwargs)
        self._step_is_open = True
        self._watch.see_batch(inputs, self._trainer.state.global_step + 1, share=True)
        loss = original(model, inputs, *args, **kwargs)
        self._watch.see_loss(loss)
        return loss

    def _after_step(
        self, original: Callable[..., None], tr_loss: Tensor, grad_norm: Any, *args: Any, **kwargs: Any
    ) -> None:
        trainer = self._trainer
        if self._step_is_open:  # it is also called at the end of an epoch
            self._step_is_open = False
            step = Step(
                step=trainer.state.global_step,
                grad_norm=None if grad_norm is None else float(grad_norm),
                loss_scale=_loss_scale(trainer),
                skipped=bool(trainer.accelerator.optimizer_step_was_skipped),
            )
            tracker = getattr(trainer, ATTRIBUTE, None)
            self._watch.end_step(step, tracker and tracker._step_report())
            self._record(trainer.state)
        if self._watch.should_stop and self._is_registered():
            # A broken checkpoint could push a good one out of `save_total_limit`.
            control = trainer.control
            control.should_training_stop, control.should_save, control.should_evaluate = True, False, False
        original(tr_loss, grad_norm, *args, **kwargs)

    def _is_registered(self) -> bool:
        return self in self._trainer.callback_handler.callbacks

    def _record(self, state: TrainerState) -> None:
        """Into trainer_state.json, where ``domainloss diagnose`` finds what losses alone cannot show."""
        stored: Any = state.stateful_callbacks
        if self.findings:
            stored["domainloss"] = {
                VERSION_KEY: 1,
                "findings": [str(finding).partition("\n")[0] for finding in self.findings],
            }
        else:
            stored.pop("domainloss", None)


def _calling_trainer(callback: TrainerCallback) -> Any:
    """Callbacks are not given their trainer, but it is on the stack."""
    frame = inspect.currentframe()
    while frame is not None:
        owner = frame.f_locals.get("self")
        if isinstance(owner, Trainer) and callback in owner.callback_handler.callbacks:
            return owner
        frame = frame.f_back
    raise RuntimeError("HealthCallback has to be in a Trainer's `callbacks`. Elsewhere, use `domainloss.health`.")


def _loss_scale(trainer: Any) -> float | None:
    if trainer.is_deepspeed_enabled:
        engine = trainer.model_wrapped
        return float(engine.optimizer.loss_scale) if engine.fp16_enabled() else None
    scaler = trainer.accelerator.scaler
    return float(scaler.get_scale()) if scaler is not None and scaler.is_enabled() else None
