import json
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from domainloss import DomainCrossEntropy, Report, RunningLoss
from domainloss.metrics.overwritten import check_not_overwritten
from tests.reference import LN2, LN4, tokens


def report_of(rows, domains=("code/c", "code/python", "wiki")):
    metric = DomainCrossEntropy(domains)
    for name, row in rows.items():
        metric.update(*tokens(row), name)
    return metric.report()


def test_roll_ups_are_weighted_by_tokens_and_left_out_of_summaries():
    report = report_of({"code/c": "A", "code/python": "BBB"})
    assert report["code"].loss == approx(0.866434, abs=1e-6)
    assert (report.macro, report.worst, report["code/c"].perplexity) == (approx(1.039721), "code/c", approx(4))
    with pytest.raises(KeyError, match="unknown domain 'cod'"):
        report["cod"]


def test_the_table_tells_the_three_states_apart():
    lines = str(report_of({"code/c": "A", "code/python": "N"})).splitlines()
    assert [line.split()[:2] for line in lines[1:5]] == [
        ["code/c", "1.3863"],
        ["code/python", "NaN"],
        ["wiki", "no"],
        ["code", "NaN"],
    ]
    assert "no data" in lines[3]


def test_json_is_strict_and_keeps_what_addition_needs():
    report = report_of({"code/c": "AB", "code/python": "N"})
    loaded = Report.from_dict(json.loads(json.dumps(report.to_dict(), allow_nan=False)))
    assert loaded == report
    assert (loaded + report)["code/c"].sequences == 2
    assert loaded["code/python"].status == "non_finite"


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda d: d.update(format_version=2), "Upgrade"),
        (lambda d: d.update(format_version="1"), "not a number"),
        (lambda d: d.pop("format_version"), "not a report"),
        (lambda d: d["domains"]["wiki"].pop("sums"), "'wiki'"),
        (lambda d: d["domains"]["wiki"]["sums"].update(tokens=-1), "a count"),
    ],
)
def test_a_damaged_report_is_refused(damage, message):
    stored = report_of({}).to_dict()
    damage(stored)
    with pytest.raises(ValueError, match=message):
        Report.from_dict(stored)


def test_reports_add_by_name():
    total = sum([report_of({"a": "A"}, ["a", "b"]), report_of({"a": "BBB"}, ["b", "a"])])
    assert (total["a"].loss, total["b"].status) == (approx(0.866434, abs=1e-6), "no_data")
    with pytest.raises(ValueError, match="unknown \\['c'\\]"):
        total + report_of({}, ["a", "c"])


@given(st.floats(0, 2.0**100, width=32, allow_subnormal=False) | st.just(900.0), st.integers(2, 9))
def test_equal_sequences_and_huge_losses_read_without_error(loss, rows):
    metric = DomainCrossEntropy(["a"])
    metric.update_losses(torch.full((rows, 3), loss), torch.zeros(rows, 3, dtype=torch.long), "a")
    result = metric.report()["a"]
    assert 0 <= result.stderr <= 1e-7 * loss
    assert result.perplexity == (math.inf if loss > 710 else approx(math.exp(loss)))


@pytest.mark.parametrize(("window", "tokens_left"), [(2, 0), (3, 1), (None, 1)])
def test_the_window_forgets_old_steps_and_survives_a_checkpoint(window, tokens_left):
    running = RunningLoss(window)
    assert (running.report()["wiki"].status, running.steps_since("wiki")) == ("no_data", None)
    for rows in [{"wiki": "A"}, {"code/c": "A"}, {"code/c": "BBB"}]:
        running.add(report_of(rows))
        stored, running = json.dumps(running.state_dict(), sort_keys=True, allow_nan=False), RunningLoss(window)
        running.load_state_dict(json.loads(stored))
    assert running.report()["wiki"].tokens == tokens_left
    assert running.report()["code/c"].loss == approx((LN4 + 3 * LN2) / 4)
    assert [running.steps_since(name) for name in ("wiki", "code", "code/python")] == [2, 0, None]


def test_a_nan_leaves_the_window_with_its_step():
    running = RunningLoss(2)
    statuses = []
    for row in "NAA":
        running.add(report_of({"wiki": row}))
        statuses.append(running.report()["wiki"].status)
    assert statuses == ["non_finite", "non_finite", "ok"]


@pytest.mark.parametrize("vocab_size", [4, 256, 32_000])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("scale", [0.0, 0.02, 3.0])
def test_gradients_are_told_from_logits_however_small(vocab_size, dtype, scale):
    generator = torch.Generator().manual_seed(0)
    logits = scale * torch.randn(2, 9, vocab_size, generator=generator)
    logits = (logits - logits.mean(-1, keepdim=True)).requires_grad_()
    labels = torch.randint(vocab_size, (2, 9), generator=generator)
    labels[0, :4] = -100
    torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten()).backward()
    assert check_not_overwritten(logits.to(dtype), labels, -100)
    with pytest.raises(ValueError, match="overwritten"):
        check_not_overwritten(logits.grad.to(dtype), labels, -100)
