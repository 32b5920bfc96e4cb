"""The metric that the monitor adds to a Trainer: fed like ``LanguageCrossEntropy``, it sorts tokens into domains."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from composer.metrics import nlp
from torch import Tensor

from domainloss.adapters.composer.language import logits_and_labels
from domainloss.metrics import DomainCrossEntropy, Report
from domainloss.metrics.base import SumMetric
from domainloss.metrics.overwritten import check_not_overwritten


@dataclass(frozen=True)
class Microbatch:
    """What the monitor saw before the forward pass. ``length`` is that of a row of inputs, where the batch shows it."""

    domain_ids: Tensor | Sequence[str] | Sequence[int]
    length: int | None
    model_shifts: bool


class DomainTokens(SumMetric, nlp.LanguageCrossEntropy):
    """Its value, which the Trainer logs whatever it is, is the number of scored tokens.

    It is a ``LanguageCrossEntropy`` so that a model which dispatches with ``isinstance`` feeds it.
    """

    _sum_states = ()

    def __init__(self, domains: Sequence[str], ignore_index: int, backend: str) -> None:
        super().__init__(ignore_index=ignore_index)
        self.metric = DomainCrossEntropy(domains, ignore_index=ignore_index, backend=backend)
        self.microbatch: Microbatch | None = None
        self._report: Report | None = None
        self._logits_checked = False

    def update(self, output: Mapping[str, Any] | Tensor, target: Tensor) -> None:
        if self.microbatch is None:
            raise RuntimeError(
                "DomainTokens was fed outside a Trainer with a DomainLossMonitor, which gives it the ids."
            )
        logits, labels = logits_and_labels(output, target)
        if not self._logits_checked:
            self._logits_checked = check_not_overwritten(logits, labels, self.ignore_index)
        ids, length = self.microbatch.domain_ids, self.microbatch.length
        rows = len(ids)
        if labels.ndim == 1 and len(labels) % rows == 0:
            logits, labels = logits.unflatten(0, (rows, -1)), labels.unflatten(0, (rows, -1))
        elif labels.ndim > 1 and target.ndim > 1 and target.shape != labels.shape:
            raise ValueError(f"Got logits of shape {tuple(logits.shape)} with labels of shape {tuple(target.shape)}.")
        per_token = isinstance(ids, Tensor) and ids.ndim == 2 and ids.shape[1] > 1
        if per_token and isinstance(ids, Tensor):
            length = ids.shape[1]
        # Rows of another length may be fine, but flattened ones may be a selection of tokens that only happens to divide.
        must_fit = length is not None and (per_token or target.ndim == 1)
        if (
            labels.ndim != 2
            or len(labels) != rows
            or (must_fit and length not in (labels.shape[1], labels.shape[1] + 1))
        ):
            raise ValueError(
                f"Cannot tell the domains of labels of shape {tuple(target.shape)}: the batch has ids for {rows} rows"
                f"{f' of {length} tokens' if length else ''}. The model's `update_metric` has to pass every position "
                "of every row, with `ignore_index` for those that do not count."
            )
        if per_token and isinstance(ids, Tensor) and (self.microbatch.model_shifts or length != labels.shape[1]):
            # A token takes the domain of its target.
            ids = torch.cat([ids[:, 1:], ids[:, -1:]], dim=1)[:, : labels.shape[1]]
        self._report = None
        self.metric.update(logits, labels, ids)

    def report(self) -> Report:
        """One collective per step or eval: the Trainer resets this on all ranks together, so they cache alike."""
        if self._report is None:
            self._report = self.metric.report()
        return self._report

    def compute(self) -> Tensor:
        return torch.tensor(self.report().overall.tokens)

    def reset(self) -> None:
        super().reset()
        self.metric.reset()
        self._report = None
