"""Per-domain losses in a ``Trainer``'s logs."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from accelerate.data_loader import DataLoaderDispatcher
from torch import Tensor, nn
from transformers import Trainer

from domainloss._checks import listed
from domainloss._warnings import Backoff
from domainloss.adapters.transformers.collator import IDS_KEY, SAMPLES_KEY, DomainCollator
from domainloss.adapters.transformers.models import shifts_labels
from domainloss.adapters.transformers.patching import wrap
from domainloss.adapters.transformers.scoring import Scorer, infer_shift, targets_of
from domainloss.metrics import DomainCrossEntropy, Report
from domainloss.metrics.domains import Domains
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
        shift_labels: Whether position t predicts ``labels[t + 1]``. Needed only where the model's class does not tell.
    """
    if not isinstance(trainer, Trainer):
        raise TypeError(f"Expected `trainer` to be a transformers Trainer, but got {type(trainer).__name__}.")
    if hasattr(trainer, ATTRIBUTE):
        raise ValueError("track_domains has already been called on this trainer.")
    names = Domains(domains)
    _check_names(trainer, names)
    _check_set_up(trainer, names, domain_key)
    tracker = DomainTracker(trainer, names, domain_key, shift_labels)
    setattr(trainer, ATTRIBUTE, tracker)
    return tracker


class DomainTracker:
    """What ``track_domains`` returns.

    Attributes:
        reports: The latest ``Report`` under ``"train"``, for the last logging interval, and under each eval prefix.
    """

    def __init__(self, trainer: Any, domains: Domains, domain_key: str, shift_labels: bool | None) -> None:
        self.reports: dict[str, Report] = {}
        self._trainer, self._domains, self._key, self._shifts = trainer, domains, domain_key, shift_labels
        self._train, self._eval = DomainCrossEntropy(domains.names), DomainCrossEntropy(domains.names)
        self._sums_at_last_step: Tensor | None = None
        self._scorer, self._backoff = Scorer(), Backoff()
        self._batch: tuple[DomainCrossEntropy, Tensor, Tensor | None] | None = None
        self._eval_loader: Any = None
        self._predicting = False

        collator = trainer.data_collator
        # Where columns are not removed, a user's own collator may read this one. The stock ones cannot batch a name.
        library = getattr(collator, "__module__", "").partition(".")[0] in ("transformers", "trl")
        pass_column = not trainer.args.remove_unused_columns and not library
        trainer.data_collator = DomainCollator(collator, domains, domain_key, pass_column)
        trainer._set_signature_columns_if_needed()
        trainer._signature_columns = [*trainer._signature_columns, domain_key]
        vars(trainer).pop("_eval_dataloaders", None)  # kept with persistent workers, and with the old collator
        for name in ("train", "training_step", "prediction_step", "compute_loss", "evaluation_loop", "log"):
            wrap(trainer, name, getattr(self, f"_on_{name}"))

    def _on_train(self, original: Method, *args: Any, **kwargs: Any) -> Any:
        self._reset_window()
        return original(*args, **kwargs)

    def _on_training_step(self, original: Method, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        with self._scoring(self._train, inputs, None) as rest:
            return original(model, rest, *args, **kwargs)

    def _on_prediction_step(self, original: Method, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if self._eval_loader is None or (self._predicting and not (IDS_KEY in inputs and "labels" in inputs)):
            return original(model, _without_ids(inputs), *args, **kwargs)
        with self._scoring(self._eval, inputs, self._real_samples(inputs)) as rest:
            return original(model, rest, *args, **kwargs)

    @contextlib.contextmanager
    def _scoring(self, metric: DomainCrossEntropy, inputs: Any, real: Tensor | None) -> Iterator[dict[str, Any]]:
        if IDS_KEY not in inputs:
            raise ValueError(
                f"track_domains found no domains in a batch. Every sample needs the column {self._key!r}, and the "
                "batches have to come from the `data_collator` that the trainer had when track_domains was called."
            )
        if not isinstance(inputs.get("labels"), Tensor) or inputs["labels"].ndim != 2:
            raise ValueError(f"track_domains needs 'labels' with one per token, but the batch has {listed(inputs)}.")
        self._batch = metric, inputs[IDS_KEY], real
        try:
            yield _without_ids(inputs)
            if self._batch is not None:
                raise RuntimeError(
                    "track_domains got neither logits nor per-token values for every position of a batch. It needs "
                    "`compute_loss` to call the model once on the whole batch. Turn off a fused head that returns no "
                    "logits (Liger: `use_liger_kernel=False`); prompt tuning and generation are not supported."
                )
        finally:
            self._batch = None

    def _on_compute_loss(self, original: Method, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if self._batch is None:
            return original(model, _without_ids(inputs), *args, **kwargs)
        metric, ids, real = self._batch
        batch = dict(inputs)  # the Trainer may take the labels out

        def on_forward(_module: nn.Module, positional: tuple[Any, ...], given: dict[str, Any], outputs: Any) -> None:
            seen, expected = given.get("input_ids", next(iter(positional), None)), batch.get("input_ids")
            if self._batch is None or not _same(seen, expected):
                return
            if self._shifts is None:
                self._shifts = infer_shift(batch, shifts_labels(model), own_loss="labels" not in given)
            if self._scorer.score(metric, outputs, targets_of(batch, ids, real, self._shifts)):
                self._batch = None

        with model.register_forward_hook(on_forward, with_kwargs=True):
            return original(model, inputs, *args, **kwargs)

    def _real_samples(self, inputs: Any) -> Tensor | None:
        """Accelerate fills the last batch with repeats, which ``gather_for_metrics`` would cut off the same way."""
        accelerator, loader = self._trainer.accelerator, self._eval_loader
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
        self._eval.reset()
        self._eval_loader, self._predicting = dataloader, description == "Prediction"
        try:
            output = original(dataloader, description, *args, **kwargs)
        finally:
            self._eval_loader = None
        prefix = kwargs.get("metric_key_prefix", args[2] if len(args) > 2 else "eval")
        self._add_losses(output.metrics, self._eval, prefix, f"{prefix}_")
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


def _without_ids(inputs: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in inputs.items() if key not in (IDS_KEY, SAMPLES_KEY)}


def _same(seen: Any, expected: Any) -> bool:
    """Whether a forward pass is over the batch, and not over something else that a custom loss made."""
    if seen is expected or not isinstance(seen, Tensor) or not isinstance(expected, Tensor):
        return True
    return torch.equal(seen, expected.to(seen.device))


def _check_names(trainer: Trainer, domains: Domains) -> None:
    reserved = {"train", "eval", "test", *["aux"] * bool(getattr(trainer, "aux_loss_enabled", False))}
    for name in domains.names:
        if name in reserved or name.startswith(("eval_", "test_")):
            raise ValueError(f"The key '{name}_loss' would be taken for one of the Trainer's own. Rename {name!r}.")


def _check_set_up(trainer: Any, domains: Domains, domain_key: str) -> None:
    layout = getattr(trainer.accelerator, "parallelism_config", None)
    if any(getattr(layout, f"{kind}_size", 1) > 1 for kind in ("tp", "cp", "sp")):
        raise ValueError(
            "track_domains needs each rank to have whole samples of its own: no tensor or context parallelism."
        )
    evals = trainer.eval_dataset.values() if isinstance(trainer.eval_dataset, dict) else [trainer.eval_dataset]
    for dataset in [trainer.train_dataset, *evals]:
        columns = getattr(dataset, "column_names", None)
        if columns is not None and domain_key not in columns:
            packed = " Packing drops it, and mixes domains in a row: set `packing=False`, and `padding_free=True`."
            raise ValueError(
                f"track_domains needs the column {domain_key!r}, but a dataset has only {listed(columns)}."
                + (
                    packed
                    if getattr(trainer.args, "packing", False)
                    else " Keep it when tokenizing, or set `domain_key`."
                )
            )
        features = getattr(dataset, "features", None)
        labelled = getattr(features.get(domain_key), "names", None) if isinstance(features, Mapping) else None
        if labelled is not None and tuple(labelled) != domains.names[: len(labelled)]:
            raise ValueError(
                f"The column {domain_key!r} numbers its domains as {listed(labelled)}. Pass that as `domains`."
            )
