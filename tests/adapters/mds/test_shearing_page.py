"""The code of step 2 in docs/shearing.md, on folders and settings laid out as LLM-Shearing's are."""

import re
from pathlib import Path

import pytest
import torch
from pytest import approx

from tests.adapters.composer_run import DOMAINS, VOCAB, Evaluator, logged, trainer
from tests.adapters.mds.folders import write

pytest.importorskip("streaming")

from domainloss.adapters.shearing import DynamicLoadingCallback
from integrations.mds_pipeline.model import PerDomainModel

pytestmark = pytest.mark.filterwarnings("ignore")

PAGE = Path(__file__).parents[3] / "docs" / "shearing.md"
SIZES = {"web": 12, "code": 6, "rare": 2}
DYNAMIC = {"dynamic": True, "proportion": [0.2, 0.3, 0.5]}
STATIC = {"dynamic": False, "proportion": None}


class Gated(PerDomainModel):
    """Draws random numbers in every training step, as pruning's gates do."""

    def forward(self, batch):
        ids = batch["input_ids"]
        return super().forward(batch | {"input_ids": ids * (torch.rand(ids.shape) < 0.8) if self.training else ids})


@pytest.fixture
def data(tmp_path):
    def folder(path, sizes):
        labels = [name for name, size in sizes.items() for _ in range(size)]
        rows = torch.randint(1, VOCAB, (len(labels), 8), generator=torch.Generator().manual_seed(0)).tolist()
        write(tmp_path / path, rows, per_shard=32, dtype="int64", labels=labels)

    for name, size in SIZES.items():
        folder(f"for_prune/{name}", {name: size})
        folder(f"eval/{name}", {name: 2})
    folder("for_prune/train_merge", SIZES)
    folder("eval/eval_merge", {"web": 2, "code": 2})
    return tmp_path / "for_prune"


def follow_page(data, loading, train_split, eval_split, **options):
    from omegaconf import OmegaConf

    def loader(split):
        return {"dataset": {"local": str(data), "split": split, "max_seq_len": 8}, "num_workers": 0}

    cfg = {"train_loader": loader(train_split), "eval_loader": loader(eval_split), "seed": 0}
    cfg |= {"device_train_batch_size": 4, "device_eval_batch_size": 4}
    cfg |= {"callbacks": {"data_loading": loading | {"set_names": DOMAINS}}}
    names = {"cfg": OmegaConf.create(cfg), "Evaluator": Evaluator}
    exec("".join(re.findall(r"```python\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.DOTALL)), names)
    if loading["dynamic"]:
        names["callbacks"].append(DynamicLoadingCallback([3.0, 2.5, 1.0], loading["proportion"], DOMAINS))
    torch.manual_seed(0)
    model = Gated(DOMAINS if loading["dynamic"] else [], VOCAB, 8)
    loaders = {"train_dataloader": names["train_loader"], "eval_dataloader": names["evaluators"]}
    run = trainer(model, callbacks=names["callbacks"], **loaders, **options)
    run.fit()
    run.close()
    return {key: points for key, points in logged(run).items() if key.startswith(("loss/", "metrics/"))}, run


@pytest.mark.parametrize(
    ("loading", "train_split", "eval_split", "evaluated"),
    [
        (DYNAMIC, "unused", "../eval", DOMAINS),
        (DYNAMIC, "unused", "../eval/eval_merge", ["web", "code"]),
        (STATIC, None, "../eval", DOMAINS),
        (STATIC, "train_merge", "../eval/eval_merge", ["web", "code"]),
    ],
)
def test_it_runs_and_a_resume_logs_the_same(data, loading, train_split, eval_split, evaluated):
    saving = {"save_folder": str(data.parent), "save_interval": "4ba", "save_filename": "{batch}.pt"}
    logs, run = follow_page(data, loading, train_split, eval_split, **saving)
    assert [name for name in DOMAINS if f"metrics/eval/{name}_LanguageCrossEntropy" in logs] == evaluated
    shares = run.state.train_dataloader.proportions
    if loading["dynamic"]:
        assert shares["web"] != approx(0.2)
        assert (shares["rare"] == 0.5) == ("rare" not in evaluated)
    else:
        assert shares == approx({"web": 0.6, "code": 0.3, "rare": 0.1})

    resumed, _ = follow_page(data, loading, train_split, eval_split, load_path=str(data.parent / "4.pt"))
    later = {key: {step: value for step, value in points.items() if step >= 4} for key, points in logs.items()}
    # A checkpoint keeps the running loss in float32.
    assert resumed == {key: approx(at, rel=2e-7) if "running" in key else at for key, at in later.items() if at}
