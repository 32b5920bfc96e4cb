"""Every name in the first release's docs/api.md imports from its module, and takes the arguments that it took."""

import ast
import importlib
import inspect
import math

import pytest
import torch

import domainloss
from tests.compatibility.interface import parameters
from tests.compatibility.stored import COMMON, read

pytestmark = pytest.mark.filterwarnings("ignore")

API = read(COMMON / "api.json")
NEEDS = {
    "composer": ("composer", None),
    "shearing": ("composer", None),
    "streaming": ("streaming", None),
    "transformers": ("transformers", "4.57"),
}
POSITIONAL, KEYWORD = "POSITIONAL_OR_KEYWORD", "KEYWORD_ONLY"

LOGITS, LABELS = torch.zeros(2, 3, 4), torch.tensor([[1, 2, 3], [3, 2, 1]])
SHARES, LOSSES = {"web": 0.75, "code": 0.25}, {"web": 2.0, "code": 1.0}
NAMES = list(SHARES)


def imported(path):
    module, _, name = path.rpartition(".")
    if needs := NEEDS.get(module.rpartition(".")[2]):
        pytest.importorskip(needs[0], minversion=needs[1])
    return getattr(importlib.import_module(module), name)


def report():
    metric = domainloss.DomainCrossEntropy(NAMES)
    metric.update(LOGITS, LABELS, NAMES)
    return metric.report()


def values_for(name, instance, folder):
    """For each parameter that has no default, or whose default will not do."""
    values = {"logits": LOGITS, "output": LOGITS, "labels": LABELS, "target": LABELS, "input_ids": LABELS}
    values |= {"domains": NAMES, "domain_ids": NAMES, "set_names": NAMES, "name": "web", "selected_sets": LABELS[:, 0]}
    values |= {"proportions": SHARES, "losses": LOSSES, "target_loss": LOSSES, "rule": domainloss.ExcessLoss(LOSSES)}
    values |= {"report": report(), "stored": report().to_dict(), "status": "ok", "held": {}, "limited": {}}
    values |= {"datasets": {name: [{"labels": LABELS[0]}] for name in NAMES}, "batch_size": 2}
    values |= {"code": "zero_loss", "severity": "fatal", "message": "Zero.", "check": "Look.", "evidence": {}}
    values |= {"model": torch.nn.Linear(2, 2), "steps": [2.0, math.nan], "findings": []}
    if name == "load_state_dict":
        values["state"] = values["state_dict"] = instance.state_dict()
    if name == "track_domains":
        from tests.compatibility import trainer_runs

        values["trainer"] = trainer_runs.build(folder)
    return values | {
        "update_losses": {"losses": torch.ones(2, 3)},
        "fit_target_loss": {"sizes": [1e6, 1e7, 1e8], "losses": {"web": [4.0, 3.25, 2.875]}, "target_size": 3e7},
        "DynamicLoadingCallback": {"target_loss": [2.0, 1.0]},
        "update_proportion": {"current_prop": [0.5, 0.5], "losses": [2.5, 1.0]},
        "open_domains": {"local": folder, "domains": ["plain"], "remote": COMMON / "mds" / "remote"},
    }.get(name, {})


def call(function, released, values, by_keyword):
    """Passes every parameter of the release, by position wherever it allowed that, or else all by keyword."""
    args, kwargs = [], {}
    for name, kind, default in released:
        if kind in (POSITIONAL, KEYWORD):
            value = values[name] if name in values else ast.literal_eval(default)
            if kind == POSITIONAL and not by_keyword:
                args.append(value)
            else:
                kwargs[name] = value
    return function(*args, **kwargs)


def assert_takes(function, released):
    today = [each for each in parameters(function) if each[0] != "self"]
    positional = [each for each in released if each[1] == POSITIONAL]
    assert [each[:2] for each in today[: len(positional)]] == [each[:2] for each in positional], function
    defaults = {name: default for name, kind, default in today if kind in (POSITIONAL, KEYWORD)}
    for name, kind, default in released:
        if kind in (POSITIONAL, KEYWORD):
            assert name in defaults, (function, name)
            assert default in (defaults.pop(name), None), (function, name)  # a required one may gain a default
        else:
            assert kind in [each[1] for each in today], (function, name)
    assert None not in defaults.values(), f"{function} has a new parameter without a default"


@pytest.mark.parametrize("path", API)
def test_a_name_keeps_its_parameters_defaults_methods_and_properties(path):
    value, released = imported(path), API[path]
    if released["parameters"] is not None:
        assert_takes(value, released["parameters"])
    for name, method in released["methods"].items():
        assert_takes(getattr(value, name), method)
    for name in released["properties"]:
        assert not inspect.isroutine(inspect.getattr_static(value, name, None)), name


@pytest.mark.parametrize("by_keyword", [False, True])
@pytest.mark.parametrize("path", [path for path in API if API[path]["parameters"] is not None])
def test_a_name_and_its_methods_can_be_called_as_in_the_release(path, by_keyword, tmp_path):
    released, name = API[path], path.rpartition(".")[2]
    value = imported(path)
    made = call(value, released["parameters"], values_for(name, None, tmp_path), by_keyword)
    assert isinstance(made, value) if isinstance(value, type) else made is not None
    for method, taken in released["methods"].items():
        # A trainer calls the events, in the tests of its checkpoints. `forward` takes the arguments of `update`.
        if "logger" not in (names := [each[0] for each in taken]) and "control" not in names:
            taken = released["methods"]["update"] if method == "forward" else taken
            call(getattr(made, method), taken, values_for(method, made, tmp_path), by_keyword)
    for attribute in released["properties"]:
        assert hasattr(made, attribute), attribute


def test_the_names_that_users_do_not_construct_keep_their_meaning():
    assert issubclass(domainloss.DomainLossWarning, UserWarning)
    assert domainloss.Report.from_dict(stored=report().to_dict()) == report()
    assert (report() + report())["web"].tokens == 6

    class Uniform(domainloss.Rule):
        def propose(self, proportions, losses):
            return dict.fromkeys(proportions, 1.0)

    assert domainloss.Mixer(SHARES, Uniform()).update(LOSSES).proportions == pytest.approx({"web": 0.5, "code": 0.5})


def test_the_documented_attributes_of_the_composer_adapter_remain():
    def composer(name):
        return imported(f"domainloss.adapters.composer.{name}")

    assert composer("DomainLossMonitor")(NAMES).reports == {}
    assert composer("DynamicMixing")(domainloss.ExcessLoss(LOSSES)).last_decision is None
    assert composer("LanguageCrossEntropy")().compute() is composer("NO_DATA")


def test_track_domains_returns_a_tracker_with_reports(tmp_path):
    tracker_class = imported("domainloss.adapters.transformers.DomainTracker")
    trainer = values_for("track_domains", None, tmp_path)["trainer"]
    tracker = imported("domainloss.adapters.transformers.track_domains")(trainer, NAMES)
    loss = trainer.evaluate()["eval_web_loss"]
    assert isinstance(tracker, tracker_class)
    assert tracker.reports["eval"]["web"].loss == loss
