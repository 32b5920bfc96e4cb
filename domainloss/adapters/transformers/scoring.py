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


@dataclass(frozen=True)
class Pass:
    """Each position's loss, with the label and the domain that it was scored against."""

    losses: Tensor
    labels: Tensor
    domain_ids: Tensor
    source: "weakref.ref[Tensor]"
    with_gradient: bool


class Scorer:
    def __init__(self, shifts: bool | None) -> None:
        self._shifts, self._logits_checked = shifts, False

    def score(self, inputs: Mapping[str, Any], outputs: Any, ids: Tensor, real: Tensor | None) -> Pass | None:
        """``None`` if the outputs have neither logits nor per-token values for these labels.

        ``real``, shaped as ``ids``, is false for the samples that only even out the ranks.
        """
        if (source := _source(outputs)) is None:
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
        return Pass(losses, labels, ids, weakref.ref(source), source.requires_grad)

    def _targets(self, inputs: Mapping[str, Any], ids: Tensor, real: Tensor | None) -> tuple[Tensor, Tensor]:
        labels = inputs["labels"]
        if self._shifts is None and bool((labels != -100).any()):
            _check_labels_are_the_inputs(inputs)
            self._shifts = True
        ids = ids.to(labels.device).reshape(len(labels), -1)
        keep = None if real is None else real.to(labels.device).reshape(len(labels), -1)
        if self._shifts:
            given = inputs.get("shift_labels")
            labels = given if given is not None else torch.nn.functional.pad(labels[:, 1:], (0, 1), value=-100)
            ids, keep = at_targets(ids), None if keep is None else at_targets(keep)
        return labels.clone() if keep is None else labels.masked_fill(~keep.to(labels.device), -100), ids


def main_pass(passes: list[Pass], returned: Any) -> Pass:
    """The pass that made the loss, where ``compute_loss`` also ran a reference, such as with adapters off."""
    source = _source(returned[1]) if isinstance(returned, tuple) else None
    found = [each for each in passes if source is not None and each.source() is source]
    found = found or [each for each in passes if each.with_gradient] or passes
    if len(found) > 1:
        raise RuntimeError(
            f"track_domains cannot tell which of {len(found)} forward passes over a batch made the loss. Run the "
            "others under `torch.no_grad()`, and have `compute_loss` return the outputs of the main one."
        )
    return found[0]


def _check_labels_are_the_inputs(inputs: Mapping[str, Any]) -> None:
    """Any loss has to shift such labels. With others, a guess could give a wrong number."""
    tokens, labels = inputs.get("input_ids"), inputs["labels"]
    if tokens is None or tokens.shape != labels.shape or bool(((labels != tokens) & (labels != -100)).any()):
        raise ValueError(
            "track_domains cannot tell whether the loss shifts these labels. Pass `shift_labels=True` if position t "
            "predicts `labels[t + 1]`, or `shift_labels=False` if it predicts `labels[t]`."
        )


def _source(outputs: Any) -> Tensor | None:
    """The logits, or else the labels' log-probabilities."""
    values = (outputs,) if isinstance(outputs, Tensor) else outputs if isinstance(outputs, tuple) else ()
    for value, ndim in [(_field(outputs, "logits"), 3), *((v, 3) for v in values), (_field(outputs, "log_probs"), 2)]:
        if isinstance(value, Tensor) and value.ndim == ndim:
            return value
    return None


def _field(outputs: Any, name: str) -> Any:
    return outputs.get(name) if isinstance(outputs, Mapping) else getattr(outputs, name, None)
