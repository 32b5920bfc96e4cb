"""Per-domain losses in a ``Trainer``'s logs."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from accelerate.data_loader import DataLoaderDispatcher
from torch import Tensor, nn
from transformers import Trainer

from domainloss._agreement import check_ranks_agree
from domainloss._checks import listed
from domainloss._warnings import Backoff
from domainloss.adapters.transformers.collator import IDS_KEY, SAMPLES_KEY, DomainCollator, without_ids
from domainloss.adapters.transformers.main_pass import MainPass
from domainloss.adapters.transformers.models import has_own_loss, is_stock, shifts_labels
from domainloss.adapters.transformers.patching import wrap
from domainloss.adapters.transformers.rows import samples_of
from domainloss.adapters.transformers.scoring import Pass, Scorer
from domainloss.adapters.transformers.set_up import check_set_up
from domainloss.domains import Domains
from domainloss.metrics import DomainCrossEntropy, Report
from domainloss.metrics.report import warn_non_finite

ATTRIBUTE = "_domainloss_tracker"

Method = Callable[..., Any]


def track_domains(
    trainer: Trainer, domains: Iterable[str], domain_key: str = "domain", *, shift_labels: bool | None = None
) -> "DomainTracker":
    """Make an existing ``Trainer`` or ``SFTTrainer`` log ``{domain}_loss`` and ``eval_{domain}_loss``.

    Args:
        trainer: Changed in place. Call this after replacing its ``data_collator``, if you do.
        domains: The names. Ids in the column index this list.
        domain_key: The column that holds each sample's domain, as a name or an id.
        shift_labels: Whether position t predicts ``labels[t + 1]``. Needed only if an error asks for it.
    """
    if not isinstance(trainer, Trainer):
        raise TypeError(f"Expected `trainer` to be a transformers Trainer, but got {type(trainer).__name__}.")
    if hasattr(trainer, ATTRIBUTE):
        raise ValueError("track_domains has already been called on this trainer.")
    names = Domains(domains)
    check_set_up(trainer, names, domain_key)
    tracker = DomainTracker(trainer, names, domain_key, shift_labels)
    setattr(trainer, ATTRIBUTE, tracker)
    return tracker


@dataclass(frozen=True)
class _EvalLoop:
    metric: DomainCrossEntropy
    loader: Any
    predicting: bool


@dataclass(frozen=True)
class _Batch:
    """As a step was given it. ``real`` is false for the samples that only even out the ranks."""

    metric: DomainCrossEntropy
    tokens: Any
    ids: Tensor
    real: Tensor | None
    joined_samples: Tensor | None

    def aligned_with(self, tokens: Any) -> tuple[Tensor, Tensor | None]:
        """``ids`` and ``real``, following any rows that a subclass moved on the way to ``compute_loss``."""
        if self.ids.ndim > 1 or _same(tokens, self.tokens):
            return self.ids, self.real
        order = samples_of(tokens, self.tokens.tolist(), self.ids.tolist())
        return self.ids[order], None if self.real is None else self.real[order]


class DomainTracker:
    """What ``track_domains`` returns.

    Attributes:
        reports: The latest ``Report`` under ``"train"``, for the last logging interval, and under each eval prefix.
    """

    def __init__(self, trainer: Any, domains: Domains, domain_key: str, shift_labels: bool | None) -> None:
        self.reports: dict[str, Report] = {}
        self._trainer, self._domains, self._key = trainer, domains, domain_key
        self._train = DomainCrossEntropy(domains.names)
        self._sums_at_last_step: Tensor | None = None
        self._shift_labels = shifts_labels(trainer) if shift_labels is None else shift_labels
        self._scorer = Scorer(self._shift_labels)
        self._main_pass = MainPass(is_stock(trainer.compute_loss))
        self._may_mask = has_own_loss(trainer)
        self._backoff = Backoff()
        self._batch: _Batch | None = None
        self._loop: _EvalLoop | None = None

        collator = trainer.data_collator
        trainer._set_signature_columns_if_needed()
        # The column goes on to any code that may read it. The stock collators can batch an id, but not a name.
        for_model = domain_key in trainer._signature_columns
        kept = for_model or not trainer.args.remove_unused_columns
        stock = is_stock(collator)
        passed = kept and not stock, kept and (not stock or for_model or has_own_loss(trainer))
        trainer.data_collator = DomainCollator(collator, domains, domain_key, passed)
        trainer._signature_columns = [*trainer._signature_columns, domain_key]
        vars(trainer).pop("_eval_dataloaders", None)  # kept with persistent workers, and with the old collator
        for name in ("training_step", "prediction_step", "compute_loss", "evaluation_loop", "log"):
            wrap(trainer, name, getattr(self, f"_on_{name}"))
        # Not `train`, within which `auto_find_batch_size` starts the run again.
        wrap(trainer.callback_handler, "on_train_begin", self._on_train_begin)

    def _on_train_begin(self, original: Method, *args: Any, **kwargs: Any) -> Any:
        self._check_ranks()
        self._reset_window()
        return original(*args, **kwargs)

    def _check_ranks(self) -> None:
        # Not in `track_domains`, which ranks may call in turn, as under `main_process_first`.
        check_ranks_agree("track_domains", {"domains": self._domains.names})

    def _on_training_step(self, original: Method, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        with self._scoring(self._train, inputs, None) as rest:
            return original(model, rest, *args, **kwargs)

    def _on_prediction_step(self, original: Method, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        loop = self._loop
        if loop is None or (loop.predicting and not (IDS_KEY in inputs and "labels" in inputs)):
            return original(model, without_ids(inputs), *args, **kwargs)
        with self._scoring(loop.metric, inputs, self._real_samples(inputs, loop.loader)) as rest:
            return original(model, rest, *args, **kwargs)

    @contextlib.contextmanager
    def _scoring(self, metric: DomainCrossEntropy, inputs: Any, real: Tensor | None) -> Iterator[Any]:
        if IDS_KEY not in inputs:
            raise ValueError(
                f"track_domains found no domains in a batch. Every sample needs the column {self._key!r}, and the "
                "batches have to come from the `data_collator` that the trainer had when track_domains was called."
            )
        if not isinstance(inputs.get("labels"), Tensor) or inputs["labels"].ndim != 2:
            raise ValueError(f"track_domains needs 'labels' with one per token, but the batch has {listed(inputs)}.")
        joined_samples = inputs.get(SAMPLES_KEY) if inputs[IDS_KEY].ndim > 1 else None
        self._batch = _Batch(metric, inputs.get("input_ids"), inputs[IDS_KEY], real, joined_samples)
        try:
            yield without_ids(inputs)
            if self._batch is not None:
                raise RuntimeError(
                    "track_domains got neither logits nor per-token values for every position of a batch. It needs "
                    "`compute_loss` to call the model on the whole batch as it is, with gradients in training. Turn "
                    "off a fused head that returns no logits (Liger: `use_liger_kernel=False`); prompt tuning and "
                    "generation are not supported."
                )
        finally:
            self._batch = None

    def _on_compute_loss(self, original: Method, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if self._batch is None:
            return original(model, without_ids(inputs), *args, **kwargs)
        metric, (ids, real) = self._batch.metric, self._batch.aligned_with(inputs.get("input_ids"))
        samples = self._batch.joined_samples
        batch = dict(inputs)  # the Trainer may take the labels out
        passes: list[Pass] = []

        def on_forward(_module: nn.Module, positional: tuple[Any, ...], given: dict[str, Any], outputs: Any) -> None:
            seen, expected = given.get("input_ids", next(iter(positional), None)), batch.get("input_ids")
            # A subclass may have masked more labels since.
            latest = {key: value for key, value in [*inputs.items(), *given.items()] if isinstance(value, Tensor)}
            if _same(seen, expected) and (found := self._scorer.score(batch | latest, outputs, ids, real, samples)):
                if self._may_mask and isinstance(inputs.get("labels"), Tensor):
                    found = replace(found, batch_labels=inputs["labels"].clone())
                passes.append(found)

        with model.register_forward_hook(on_forward, with_kwargs=True):
            returned = original(model, inputs, *args, **kwargs)
        if main := self._main_pass.among(passes, returned, training=metric is self._train):
            labels = self._scorer.masked_later(main, inputs)
            metric.update_losses(main.losses, labels, main.domain_ids, sequence_ids=main.sequence_ids)
            self._batch = None
        return returned

    def _real_samples(self, inputs: Any, loader: Any) -> Tensor | None:
        """Accelerate fills the last batch with repeats, which ``gather_for_metrics`` would cut off the same way."""
        accelerator = self._trainer.accelerator
        if (
            accelerator.num_processes == 1
            or SAMPLES_KEY not in inputs
            or not getattr(loader, "end_of_dataloader", False)
        ):
            return None
        dispatched = isinstance(loader, DataLoaderDispatcher)
        if loader.remainder < 0 and not dispatched and not self._trainer.args.dataloader_drop_last:
            raise ValueError(
                "track_domains cannot tell repeated rows from real ones in an eval dataset with no length. Give it a "
                "length, or leave `dispatch_batches` at its default."
            )
        if loader.remainder <= 0 or not (dispatched or accelerator.even_batches):
            return None
        samples: Tensor = torch.arange(len(inputs[SAMPLES_KEY])) if dispatched else inputs[SAMPLES_KEY]
        real: Tensor = accelerator.process_index * (samples.max() + 1) + samples < loader.remainder
        return real

    def _on_evaluation_loop(
        self, original: Method, dataloader: Any, description: str, *args: Any, **kwargs: Any
    ) -> Any:
        self._check_ranks()
        outer = self._loop  # `compute_metrics` may run a loop of its own
        metric = DomainCrossEntropy(self._domains.names)
        self._loop = _EvalLoop(metric, dataloader, description == "Prediction")
        try:
            output = original(dataloader, description, *args, **kwargs)
        finally:
            self._loop = outer
        prefix = kwargs.get("metric_key_prefix", args[2] if len(args) > 2 else "eval")
        self._add_losses(output.metrics, metric, prefix, f"{prefix}_")
        return output

    def _on_log(self, original: Method, logs: dict[str, float], *args: Any, **kwargs: Any) -> Any:
        # The Trainer's own line, which every rank logs. A user's call may come from one rank alone.
        if "loss" in logs and "learning_rate" in logs and self._train.update_count:
            self._add_losses(logs, self._train, "train", "")
            self._reset_window()
        return original(logs, *args, **kwargs)

    def _add_losses(self, logs: dict[str, float], metric: DomainCrossEntropy, label: str, prefix: str) -> None:
        report = self.reports[label] = metric.report()
        warn_non_finite(report, self._backoff, f" in {label!r} at step {self._trainer.state.global_step}")
        losses = {f"{prefix}{name}_loss": loss for name, loss in report._losses().items()}
        if taken := losses.keys() & logs.keys():
            raise ValueError(f"The trainer already logs {listed(sorted(taken))}. Rename the domain, or that metric.")
        logs.update(losses)

    def _reset_window(self) -> None:
        self._train.reset()
        self._sums_at_last_step = None

    def _step_report(self) -> Report:
        """This rank's batches since the last call, with no collective."""
        sums, before = self._train.sums.clone(), self._sums_at_last_step
        self._sums_at_last_step = sums
        return self._train._report(sums if before is None else sums - before.to(sums.device), check=False)


def _same(seen: Any, expected: Any) -> bool:
    """Whether a forward pass is over the batch, and not over something else that a custom loss made."""
    if seen is expected or not isinstance(seen, Tensor) or not isinstance(expected, Tensor):
        return True
    return torch.equal(seen, expected.to(seen.device))
