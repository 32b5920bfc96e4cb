"""From the forward passes over one batch to its token losses."""

import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from domainloss.kernels import token_losses
from domainloss.metrics.inputs import at_targets
from domainloss.metrics.overwritten import check_not_overwritten
from domainloss.training.sequences import sequence_ids


@dataclass(frozen=True)
class Pass:
    """Each position's loss, with the label, the domain and the sequence that it was scored against.

    ``batch_labels`` is a copy of the batch's labels at the time, where a custom loss may go on to mask them.
    """

    losses: Tensor
    labels: Tensor
    domain_ids: Tensor
    sequence_ids: Tensor | None
    source: "weakref.ref[Tensor]"
    with_gradient: bool
    batch_labels: Tensor | None = None


class Scorer:
    def __init__(self, shifts: bool | None) -> None:
        self._shifts, self._logits_checked = shifts, False

    def score(
        self, inputs: Mapping[str, Any], outputs: Any, ids: Tensor, real: Tensor | None, samples: Tensor | None
    ) -> Pass | None:
        """``None`` if the outputs have neither logits nor per-token values for these labels.

        ``real``, shaped as ``ids``, is false for the samples that only even out the ranks. ``samples`` has each
        token's sample, where the collator joined them.
        """
        if (source := source_in(outputs)) is None:
            return None
        labels, ids = self._targets(inputs, ids, real)
        labels = labels.to(source.device)
        if source.shape[:-1] == labels.shape:
            self._logits_checked = self._logits_checked or check_not_overwritten(source, labels, -100)
            losses = token_losses(source, labels)
        elif source.shape in (labels.shape, labels[:, :-1].shape):
            # TRL's fused head, which leaves out the last position unless it was given shifted labels.
            losses, labels, ids = -source.detach(), labels[:, : source.shape[1]], ids[:, : source.shape[1]]
        else:
            return None
        if (sequences := sequence_ids(inputs, samples)) is not None:
            sequences = (at_targets(sequences) if self._shifts else sequences)[:, : labels.shape[1]]
        return Pass(losses, labels, ids, sequences, weakref.ref(source), _has_gradient(outputs))

    def masked_later(self, scored: Pass, inputs: Mapping[str, Any]) -> Tensor:
        """The pass's labels, less those that were masked in ``inputs`` after it."""
        before, after = scored.batch_labels, inputs.get("labels")
        if before is None or not isinstance(after, Tensor) or after.shape != before.shape or "shift_labels" in inputs:
            return scored.labels
        changed = after != before.to(after.device)
        masked = changed & (~changed | (after == -100)).all()  # any other change, such as a shift, is no mask
        masked = _shifted(masked, False) if self._shifts else masked
        masked = masked[:, : scored.labels.shape[1]].to(scored.labels.device)
        return scored.labels.masked_fill(masked, -100) if masked.shape == scored.labels.shape else scored.labels

    def _targets(self, inputs: Mapping[str, Any], ids: Tensor, real: Tensor | None) -> tuple[Tensor, Tensor]:
        labels = inputs["labels"]
        if self._shifts is None and bool((labels != -100).any()):
            _check_labels_are_the_inputs(inputs)
            self._shifts = True
        ids = ids.to(labels.device).reshape(len(labels), -1)
        keep = None if real is None else real.to(labels.device).reshape(len(labels), -1)
        if self._shifts:
            given = inputs.get("shift_labels")
            labels = given if given is not None else _shifted(labels, -100)
            ids, keep = at_targets(ids), None if keep is None else at_targets(keep)
        return labels.clone() if keep is None else labels.masked_fill(~keep.to(labels.device), -100), ids


def _shifted(values: Tensor, last: int) -> Tensor:
    return torch.nn.functional.pad(values[:, 1:], (0, 1), value=last)


def _check_labels_are_the_inputs(inputs: Mapping[str, Any]) -> None:
    """Any loss has to shift such labels. With others, a guess could give a wrong number."""
    tokens, labels = inputs.get("input_ids"), inputs["labels"]
    if tokens is None or tokens.shape != labels.shape or bool(((labels != tokens) & (labels != -100)).any()):
        raise ValueError(
            "track_domains cannot tell whether the loss shifts these labels. Pass `shift_labels=True` if position t "
            "predicts `labels[t + 1]`, or `shift_labels=False` if it predicts `labels[t]`."
        )


def source_in(outputs: Any) -> Tensor | None:
    """The logits, or else the labels' log-probabilities."""
    values = (outputs,) if isinstance(outputs, Tensor) else outputs if isinstance(outputs, tuple) else ()
    for value, ndim in [(_field(outputs, "logits"), 3), *((v, 3) for v in values), (_field(outputs, "log_probs"), 2)]:
        if isinstance(value, Tensor) and value.ndim == ndim:
            return value
    return None


def _has_gradient(outputs: Any) -> bool:
    """A model may return its logits detached, beside its loss."""
    values = outputs if isinstance(outputs, tuple) else (source_in(outputs), _field(outputs, "loss"))
    return any(isinstance(value, Tensor) and value.requires_grad for value in values)


def _field(outputs: Any, name: str) -> Any:
    return outputs.get(name) if isinstance(outputs, Mapping) else getattr(outputs, name, None)
