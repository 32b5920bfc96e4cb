import math

import pytest
import torch

pytest.importorskip("composer")

from composer import Callback
from composer.loggers import FileLogger

from domainloss import MixtureLoader
from domainloss.adapters.composer import DomainLossMonitor, HealthCallback
from domainloss.health import UnhealthyRunError
from tests.adapters.composer_run import DOMAINS, Bigram, corpus, hugging_face_model, trainer
from tests.cli.run import diagnosed
from tests.ranks import run_on_ranks

pytestmark = pytest.mark.filterwarnings("ignore")


class BreaksCode(Callback):
    def batch_start(self, state, logger):
        if int(state.timestamp.batch) == 2:
            next(state.model.parameters()).data[8:16] = math.nan


def relabelled(change):
    return MixtureLoader({"web": [row | {"labels": change(row["input_ids"])} for row in corpus(web=9)["web"]]}, [1], 4)


@pytest.mark.parametrize("model", [Bigram, hugging_face_model])
def test_a_healthy_run_has_no_findings(model):
    health = HealthCallback("raise")
    trainer(model(), callbacks=[health, DomainLossMonitor(DOMAINS)], max_duration="20ba").fit()
    assert health.findings == []


@pytest.mark.parametrize(
    ("model", "change", "code"),
    [
        (Bigram, lambda ids: torch.full_like(ids, -100), "no_supervised_tokens"),
        (Bigram, lambda ids: ids + 24, "label_out_of_range"),
        (hugging_face_model, lambda ids: ids + 24, "label_out_of_range"),
        (hugging_face_model, lambda ids: ids.roll(-1), "labels_already_shifted"),
    ],
)
def test_bad_labels_are_named_in_the_first_step(model, change, code):
    run = trainer(model(), train_dataloader=relabelled(change), callbacks=[HealthCallback("raise")])
    with pytest.raises(UnhealthyRunError) as error:
        run.fit()
    assert [(finding.code, finding.step) for finding in error.value.findings] == [(code, 1)]


def _stops(rank):
    health = HealthCallback("stop")
    run = trainer(callbacks=[BreaksCode(), health, DomainLossMonitor(DOMAINS)])
    run.fit()
    return int(run.state.timestamp.batch), [(finding.code, finding.step, finding.domain) for finding in health.findings]


def test_all_ranks_stop_at_the_first_bad_step_and_name_its_domain():
    expected = (3, [("non_finite_loss", 3, "code"), ("non_finite_weights", 3, None)])
    assert run_on_ranks(2, _stops) == [expected] * 2


def test_diagnose_reads_the_console_and_the_file_logger(tmp_path, capsys):
    options = {"log_to_console": True, "console_stream": "stdout"}
    run = trainer(
        callbacks=[BreaksCode()], loggers=[FileLogger(str(tmp_path / "file.txt"), capture_stdout=False)], **options
    )
    run.fit()
    run.close()
    (tmp_path / "console.txt").write_text(capsys.readouterr().out)
    # The console counts steps from 1, and the file logger from 0.
    for name, step in {"console.txt": 3, "file.txt": 2}.items():
        finding = diagnosed(tmp_path / name)["non_finite_loss"]
        assert (finding["step"], finding["evidence"]) == (step, {"count": 4, "total": 6})
