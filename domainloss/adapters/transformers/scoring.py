"""From one forward pass's outputs to the metric."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from domainloss.health import check_batch
from domainloss.metrics import DomainCrossEntropy
from domainloss.metrics.overwritten import check_not_overwritten


@dataclass(frozen=True)
class Targets:
    """The label and the domain that each position's logits are scored against."""

    labels: Tensor
    domain_ids: Tensor


def targets_of(inputs: Mapping[str, Any], domain_ids: Tensor, real: Tensor | None, shifts: bool) -> Targets:
    """``real``, shaped as ``domain_ids``, is false for the samples that only even out the ranks."""
    labels = inputs["labels"]
    domain_ids = domain_ids.to(labels.device).reshape(len(labels), -1)
    keep = None if real is None else real.to(labels.device).reshape(len(labels), -1)
    if shifts:
        given = inputs.get("shift_labels")
        labels = given if given is not None else torch.nn.functional.pad(labels[:, 1:], (0, 1), value=-100)
        domain_ids, keep = _next(domain_ids), None if keep is None else _next(keep)
    return Targets(labels.clone() if keep is None else labels.masked_fill(~keep, -100), domain_ids)


def _next(values: Tensor) -> Tensor:
    return values if values.shape[1] == 1 else torch.cat([values[:, 1:], values[:, -1:]], dim=1)


def infer_shift(inputs: Mapping[str, Any], by_class: bool | None, own_loss: bool) -> bool:
    """Whether the labels are to be shifted. It raises where a guess could give a wrong number."""
    input_ids, labels = inputs.get("input_ids"), inputs["labels"]
    if by_class is None:
        aligned = input_ids is not None and input_ids.shape == labels.shape
        if aligned and bool(((labels == input_ids) | (labels == -100)).all()):
            return True
    elif not (
        by_class and own_loss and any(f.code == "labels_already_shifted" for f in check_batch(input_ids, labels))
    ):
        return by_class
    raise ValueError(
        "track_domains cannot tell whether the loss shifts these labels. Pass `shift_labels=True` if position t "
        "predicts `labels[t + 1]`, or `shift_labels=False` if it predicts `labels[t]`."
    )


class Scorer:
    def __init__(self) -> None:
        self._logits_checked = False

    def score(self, metric: DomainCrossEntropy, outputs: Any, targets: Targets) -> bool:
        """Returns whether the outputs had logits or per-token values for these targets."""
        labels, ids = targets.labels, targets.domain_ids
        values = [outputs] if isinstance(outputs, Tensor) else outputs if isinstance(outputs, tuple) else []
        logits = _field(outputs, "logits")
        if logits is None:
            logits = next((value for value in values if isinstance(value, Tensor) and value.ndim == 3), None)
        if logits is not None and logits.shape[:-1] == labels.shape:
            labels = labels.to(logits.device)
            self._logits_checked = self._logits_checked or check_not_overwritten(logits, labels, -100)
            metric.update(logits, labels, ids)
            return True
        # TRL's fused head, which leaves out the last position unless it was given shifted labels.
        log_probs = _field(outputs, "log_probs")
        if log_probs is not None and log_probs.shape in (labels.shape, labels[:, :-1].shape):
            length = log_probs.shape[1]
            metric.update_losses(-log_probs.detach(), labels[:, :length], ids[:, :length])
            return True
        return False


def _field(outputs: Any, name: str) -> Tensor | None:
    value = outputs.get(name) if isinstance(outputs, Mapping) else getattr(outputs, name, None)
    return value if isinstance(value, Tensor) else None
