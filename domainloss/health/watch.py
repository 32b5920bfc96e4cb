"""The checks of a live run, for any trainer: all ranks reach the same findings, and each is said once."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from domainloss._ranks import from_all_ranks, world
from domainloss._warnings import warn
from domainloss.health.batch import check_batch, check_embedding, untrained_rows, used_ids
from domainloss.health.finding import Finding, UnhealthyRunError
from domainloss.health.losses import Run
from domainloss.health.model import check_model, check_weights
from domainloss.health.series import Series
from domainloss.health.step import Step, broken
from domainloss.metrics import Report

_CHECKED_BATCHES = 8


@dataclass(frozen=True)
class _RankStep:
    loss: float
    rows: int
    tokens: int | None
    grad_norm: float | None
    domain_tokens: dict[str, int]
    broken_domains: list[str]
    findings: list[Finding]


class Watch:
    """Every rank makes the same calls, in the same order. ``should_stop`` then agrees on all of them."""

    def __init__(self, on_fatal: str, ignore_index: int = -100) -> None:
        if on_fatal not in ("warn", "stop", "raise"):
            raise ValueError(f"Expected `on_fatal` to be 'warn', 'stop' or 'raise', but got {on_fatal!r}.")
        self.on_fatal, self._ignore_index = on_fatal, ignore_index
        self.findings: list[Finding] = []
        self.should_stop = False
        self.vocab_size: int | None = None

    def start(
        self,
        model: nn.Module,
        optimizer: Any,
        vocab_size: int | None,
        shift_labels: bool | None,
        *,
        own_loss: bool = False,
    ) -> None:
        """``shift_labels`` is whether the model shifts the labels that it is given, or ``None`` if that is unknown.

        ``own_loss`` says that the user's code makes the loss, and may score fewer labels than a batch has.
        """
        self._own_loss = own_loss
        self._model, self._shift_labels, self.vocab_size = model, bool(shift_labels), vocab_size
        self._optimizer, self._untrained = optimizer, _untrained_rows(model)
        self.findings = []
        self._series: Series | None = None
        self._batches = self._rows_before_a_label = 0
        self._bad_steps = 0
        self._pending: list[Finding] = []
        self.should_stop = False
        self.begin_step()
        self._say_from_all_ranks(check_model(model, optimizer))

    def begin_step(self) -> None:
        self._losses: list[Tensor] = []
        self._tokens: list[Tensor] = []
        self._rows = 0
        self._batch_tokens: Tensor | None = None

    def see_batch(self, batch: object, step: int, *, share: bool) -> None:
        """With ``share``, findings in the first batches are said at once, before the forward pass can crash on them."""
        inputs = batch if isinstance(batch, Mapping) else {}
        labels, input_ids = inputs.get("labels"), inputs.get("input_ids")
        findings: list[Finding] = []
        self._batch_tokens = None
        if isinstance(labels, Tensor) and labels.ndim > 1 and not labels.is_floating_point():
            # transformers' models take `shift_labels`, where it is given, as it is.
            shifts = self._shift_labels and "shift_labels" not in inputs
            labels = inputs.get("shift_labels", labels)
            self._batch_tokens = (labels[..., shifts:] != self._ignore_index).sum()
            self._tokens.append(self._batch_tokens)
            self._rows += len(labels)
            if self._batches < _CHECKED_BATCHES:
                findings = check_batch(
                    input_ids, labels, vocab_size=self.vocab_size, shift_labels=shifts, ignore_index=self._ignore_index
                )
            if self._untrained and isinstance(input_ids, Tensor) and not self._said("untrained_embedding"):
                used = used_ids(input_ids, labels, inputs.get("attention_mask"), shifts, self._ignore_index)
                findings += check_embedding(used, self._untrained)
        for finding in findings:
            # One empty batch does no harm. Whether all are empty shows at the end of a step.
            severity = "warning" if finding.code == "no_supervised_tokens" else finding.severity
            self._pending.append(replace(finding, step=step, severity=severity))
        self._batches += 1
        if share and self._batches <= _CHECKED_BATCHES:
            pending, self._pending = self._pending, []
            self._say_from_all_ranks(pending)

    def see_loss(self, loss: Tensor) -> None:
        """The last batch's part of the step's loss. The 0/0 of a batch with no scored token is no data, not a fault."""
        loss = loss.detach().float().mean()
        if self._batch_tokens is not None:
            loss = torch.where(self._batch_tokens.to(loss.device) > 0, loss, torch.zeros_like(loss))
        self._losses.append(loss)

    def end_step(self, step: Step, report: Report | None, loss_weight: float = 1.0) -> None:
        """``step`` has what the trainer knows; the loss and the tokens are added here. One gather over the ranks."""
        results = {} if report is None else {name: report[name] for name in report._losses()}
        ranks = from_all_ranks(
            _RankStep(
                loss=float(sum(self._losses)) * loss_weight,
                rows=self._rows,
                tokens=int(sum(self._tokens)) if self._tokens else None,
                grad_norm=step.grad_norm,
                domain_tokens={name: result.tokens for name, result in results.items()},
                broken_domains=[name for name, result in results.items() if result.status == "non_finite"],
                findings=self._pending,
            )
        )
        self._pending = []
        self.begin_step()
        counts = [rank.tokens for rank in ranks if rank.tokens is not None]
        norms = [rank.grad_norm for rank in ranks if rank.grad_norm is not None]
        step = replace(
            step,
            loss=sum(rank.loss for rank in ranks) / len(ranks),
            tokens=sum(counts) if len(counts) == len(ranks) else None,
            grad_norm=sum(norms) / len(norms) if norms else None,
            learning_rate=_learning_rate(self._optimizer),
            domain_tokens=sum((Counter(rank.domain_tokens) for rank in ranks), Counter()),
        )
        findings = [finding for rank in ranks for finding in rank.findings]
        domains = list(dict.fromkeys(name for rank in ranks for name in rank.broken_domains))
        if self._own_loss and not domains and _may_be_an_empty_mean(step):
            message = "The loss is NaN but its gradients are finite, as when it averages over no scored label."
            evidence = {"grad_norm": step.grad_norm}
            findings.append(Finding("no_supervised_tokens", "warning", message, evidence, step=step.step))
            step = replace(step, loss=None, tokens=step.tokens if step.grad_norm else 0)
        self._series = self._series or Series(Run(vocab_size=self.vocab_size))
        self._series.add(step)
        findings += self._check_start_has_labels(step, sum(rank.rows for rank in ranks))
        for finding in self._series.findings():
            if finding.code in ("huge_loss", "uniform_predictions") and not (self.vocab_size or step.tokens):
                continue  # these compare with ln V, which means nothing for a regression
            if finding.code == "non_finite_loss" and finding.step == step.step and domains:
                finding = _with_domains(finding, domains, len(step.domain_tokens or ()))
            findings.append(finding)
        if (broken(step.loss) or broken(step.grad_norm)) and not self._said("non_finite_weights"):
            findings += self._check_weights_now_and_then(step)
        self._say(findings)

    def finish(self) -> None:
        # Small batches of different domains make a healthy loss jump by a third of its mean.
        if self._series:
            self._say(self._series.jumps.findings(least_jump=0.5))

    def _check_start_has_labels(self, step: Step, rows: int) -> list[Finding]:
        if step.tokens != 0 or self._rows_before_a_label < 0:
            self._rows_before_a_label = -1
            return []
        self._rows_before_a_label += rows
        if self._rows_before_a_label < 4:
            return []
        message = f"None of the first {self._rows_before_a_label} sequences has a scored label, so nothing is learnt."
        evidence = {"sequences": self._rows_before_a_label, "scored": 0}
        return [Finding("no_supervised_tokens", "fatal", message, evidence, step=step.step)]

    def _check_weights_now_and_then(self, step: Step) -> list[Finding]:
        """At the 1st, 2nd, 4th, ... bad step: it reads the whole model."""
        self._bad_steps += 1
        if self._bad_steps.bit_count() > 1:
            return []
        return [replace(f, step=step.step) for found in from_all_ranks(check_weights(self._model)) for f in found]

    def _said(self, code: str) -> Finding | None:
        return next((finding for finding in self.findings if finding.code == code), None)

    def _say_from_all_ranks(self, findings: list[Finding]) -> None:
        self._say(finding for found in from_all_ranks(findings) for finding in found)

    def _say(self, findings: Iterable[Finding]) -> None:
        fatal = []
        for finding in findings:
            earlier = self._said(finding.code)
            # A code comes again only to be raised from a warning to fatal, and then takes the first one's place.
            if earlier is None or (earlier.severity, finding.severity) == ("warning", "fatal"):
                if earlier is not None:
                    self.findings.remove(earlier)
                    finding = replace(finding, step=earlier.step, domain=earlier.domain)
                self.findings.append(finding)
                if world().rank == 0:
                    warn(str(finding))
            fatal += [finding] * (finding.severity == "fatal")
        if fatal and self.on_fatal == "raise":
            raise UnhealthyRunError([finding for finding in self.findings if finding.severity == "fatal"])
        self.should_stop |= bool(fatal) and self.on_fatal == "stop"


def _may_be_an_empty_mean(step: Step) -> bool:
    is_nan = step.loss is not None and math.isnan(step.loss)
    return is_nan and bool(step.tokens) and step.grad_norm is not None and not broken(step.grad_norm)


def _with_domains(finding: Finding, domains: list[str], present: int) -> Finding:
    message = f"{finding.message} In that step, {len(domains)} of {present} domains are affected: {domains[:10]}."
    evidence = {**finding.evidence, "domains": domains}
    return replace(finding, message=message, evidence=evidence, domain=domains[0] if len(domains) == 1 else None)


def _learning_rate(optimizer: Any) -> float | None:
    rates = [group.get("lr") for group in getattr(optimizer, "param_groups", ())]
    return max((float(rate) for rate in rates if rate is not None), default=None)


def _untrained_rows(model: nn.Module) -> dict[int, float]:
    """Of the token embedding, unless it is sharded. The padding row is zero on purpose."""
    owner: Any = next((module for module in model.modules() if hasattr(module, "get_input_embeddings")), None)
    tables = [module for module in model.modules() if isinstance(module, nn.Embedding)]
    try:
        table = owner.get_input_embeddings()
    except (AttributeError, NotImplementedError):
        table = next(iter(tables), None)
    weight = getattr(table, "weight", None)
    if type(weight) is not nn.Parameter or weight.ndim != 2 or not weight.numel() or weight.is_meta:
        return {}
    rows = untrained_rows(weight) if weight.is_floating_point() else {}
    return {token: norm for token, norm in rows.items() if token != getattr(table, "padding_idx", None)}
