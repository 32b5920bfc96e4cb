"""What the first release stored of the core objects opens whole, and goes on as it did there."""

import pickle

import pytest
import torch

from domainloss import Report
from tests.compatibility.core_runs import DISTRIBUTED_RUNS, JSON_RUNS, MetricRun, described, load_distributed
from tests.compatibility.stored import COMMON, assert_same, read, without_lost_climbs, written_with

pytestmark = pytest.mark.filterwarnings("ignore")

ROUNDING = 1e-12


@pytest.mark.parametrize("saved_again", [False, True])
@pytest.mark.parametrize("name", JSON_RUNS)
def test_a_stored_state_goes_on_as_in_the_release(name, saved_again):
    run = JSON_RUNS[name]
    resumed = run.new()
    resumed.load_state_dict(read(COMMON / f"{name}.json"))
    if saved_again:
        state, resumed = resumed.state_dict(), run.new()
        resumed.load_state_dict(state)
    expected = read(COMMON / f"{name}.expected.json")
    if name == "loader_that_drops":  # the release still reported a share for the dropped domain
        expected["proportions"] = {"web": 0.37 / 0.59, "code": 0.22 / 0.59, "rare": 0.0}
    assert_same(run.go_on(resumed), expected, ROUNDING)


def test_a_metric_state_goes_on_as_in_the_release():
    metric = MetricRun().new()
    metric.load_state_dict(torch.load(written_with("torch") / "metric.pt", weights_only=True))
    assert_same(MetricRun().go_on(metric), read(COMMON / "metric.expected.json"), ROUNDING)


def test_a_pickled_metric_goes_on_as_in_the_release():
    metric = pickle.loads((written_with("torch") / "metric.pickle").read_bytes())
    expected = read(COMMON / "metric.expected.json")
    assert_same(MetricRun().go_on(metric), expected, ROUNDING)
    assert metric.compute()["code"].item() == pytest.approx(expected[-1]["code"]["loss"])
    metric.reset()
    assert metric.report().overall.tokens == 0


@pytest.mark.parametrize("name", DISTRIBUTED_RUNS)
def test_a_distributed_checkpoint_goes_on_as_in_the_release(name):
    run, folder = DISTRIBUTED_RUNS[name], written_with("torch")
    expected = read(folder / f"{name}.expected.json")
    found = run.go_on(load_distributed(run.new(), folder / name))
    assert_same(found, without_lost_climbs(expected) if name == "mixer" else expected, ROUNDING)


def test_a_report_opens_whole():
    report = Report.from_dict(read(COMMON / "report.json"))
    assert_same(described(report), read(COMMON / "metric.expected.json")[0], ROUNDING)


def test_a_report_still_has_every_field_that_programs_read():
    stored = read(COMMON / "report.json")
    del stored["format_version"]
    assert_same(MetricRun().start().report().to_dict(), stored, ROUNDING)
