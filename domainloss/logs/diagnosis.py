"""Run the health checks on a log's records."""

import json
import re
from dataclasses import replace
from pathlib import Path

from domainloss._errors import InputError
from domainloss.health import Finding, Step
from domainloss.health.finding import REMEDIES, Severity
from domainloss.health.losses import Run
from domainloss.health.series import Series
from domainloss.health.step import Tally, broken
from domainloss.logs import Record, read_log
from domainloss.training.log_keys import LOSS, WEIGHT

_COMPOSER_LOSS = "loss/train/total"
_LOSS = ("loss", "train/loss", _COMPOSER_LOSS)
_EVAL_LOSS = ("eval_loss", "eval/loss", f"metrics/eval/{LOSS}")
_PROPORTION = re.compile(f"metrics/train/.*_{WEIGHT}")
_NOTE = re.compile(r"(\w+) \[(fatal|warning)(?:, step (\d+))?(?:, domain \\?['\"](.*)\\?['\"])?\]: (.*)")


def diagnose_log(path: Path, run: Run) -> tuple[list[Finding], int]:
    """The findings, fatal ones first, and how many training losses they rest on."""
    series, losses = Series(run), 0
    evals, proportions = Tally(), Tally()
    recorded: dict[str, Finding] = {}
    for record in read_log(path):
        values = record.values
        # The Trainer's closing summary has a `train_loss` too, which is the mean of the whole run.
        loss = _first(record, *_LOSS, *["train_loss"] * ("train_runtime" not in values))
        losses += loss is not None
        number = losses * run.interval if record.step is None and run.interval and losses else record.step
        step = Step(
            loss=loss,
            step=number,
            grad_norm=_first(record, "grad_norm", "train/grad_norm", "l2_norm/grad/global"),
            learning_rate=_first(record, "learning_rate", "train/learning_rate", "lr"),
            loss_scale=_first(record, "loss_scale"),
        )
        series.add(step)
        if _COMPOSER_LOSS in values and series.run.logged:
            series.run = replace(run, logged=False)  # unlike the transformers Trainer, Composer logs a NaN
        if (eval_loss := _first(record, *_EVAL_LOSS)) is not None:
            evals.add(broken(eval_loss), step)
        if weights := [value for key, value in values.items() if _PROPORTION.fullmatch(key)]:
            proportions.add(any(map(broken, weights)), step)
        recorded.update((finding.code, finding) for finding in map(_from_note, record.notes) if finding)
    if not losses and not recorded:
        raise InputError(path, "has no training losses in it, so nothing can be said about the run")

    found = series.findings()
    if evals.count:
        message = f"The eval loss is NaN or infinite: {evals}."
        possible = ("no_supervised_tokens", "non_finite_weights", "loss_scale_collapse")
        found.append(evals.finding("non_finite_loss", "warning", message, *possible))
    if proportions.count:
        found.append(proportions.finding("non_finite_proportions", "fatal", f"Proportions are NaN: {proportions}."))
    # What the callback saw in the run itself is better evidence than the log.
    for finding in found:
        recorded.setdefault(finding.code, finding)
    return sorted(recorded.values(), key=lambda finding: finding.severity != "fatal"), losses


def vocab_size_beside(log: Path) -> int | None:
    """From the config.json that the transformers Trainer saves beside its state."""
    try:
        size = json.loads(log.with_name("config.json").read_bytes())["vocab_size"]
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        return None
    return size if isinstance(size, int) and size > 1 else None


def _first(record: Record, *keys: str) -> float | None:
    return next((value for key in keys if (value := record.values.get(key)) is not None), None)


def _from_note(note: str) -> Finding | None:
    match = _NOTE.match(note)
    if not match or match[1] not in REMEDIES:
        return None
    step = int(match[3]) if match[3] else None
    severity: Severity = "fatal" if match[2] == "fatal" else "warning"
    return Finding(match[1], severity, match[5], {"recorded_by": "HealthCallback"}, step=step, domain=match[4])
