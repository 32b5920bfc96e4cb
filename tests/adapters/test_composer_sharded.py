"""What large Composer runs do: sharded checkpoints, tensor parallelism, retries and random gates."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from pytest import approx

pytest.importorskip("composer")

from composer import Callback

from domainloss import DomainLossWarning, ExcessLoss, Guard
from domainloss.adapters.composer import DomainLossMonitor, DynamicMixing, LanguageCrossEntropy
from domainloss.adapters.shearing import DynamicLoadingCallback
from tests.adapters.composer_run import DOMAINS, TARGETS, VOCAB, Bigram, logged, mixing_callbacks, train_loader, trainer
from tests.adapters.test_composer_resume import Journal, read, saving
from tests.adapters.test_shearing import PROPORTION, TARGET
from tests.ranks import run_on_ranks

pytestmark = pytest.mark.filterwarnings("ignore")
needs_mesh = pytest.mark.skipif(
    torch.__version__ < "2.4", reason="Composer 0.16 has no device mesh, and shards only on a GPU"
)


class Gated(Bigram):
    """Draws random numbers in every step, as pruning's gates do."""

    def __init__(self):
        super().__init__()
        del self.table
        torch.manual_seed(0)
        self.layers = torch.nn.Sequential(torch.nn.Embedding(VOCAB, 8), torch.nn.Dropout(), torch.nn.Linear(8, VOCAB))

    def forward(self, batch):
        return self.layers(batch["input_ids"])


def _sharded_fit(rank, folder, kill_after):
    from composer.distributed import dist_strategy
    from torch.distributed.fsdp import FullyShardedDataParallel

    # Composer hands FSDP the current GPU, which here is the CPU.
    cuda = SimpleNamespace(**vars(torch.cuda) | {"current_device": lambda: torch.device("cpu")})
    on_cpu = SimpleNamespace(**vars(torch) | {"cuda": cuda})
    options = {"parallelism_config": {"fsdp": {"state_dict_type": "sharded", "mixed_precision": "FULL"}}}
    callbacks = [Journal(folder / "journal", kill_after), *mixing_callbacks()]
    with mock.patch.object(dist_strategy, "torch", on_cpu):
        run = trainer(Gated(), callbacks=callbacks, max_duration="8ba", **saving(folder, "4ba"), **options)
    assert isinstance(run.state.model.layers, FullyShardedDataParallel)
    run.fit()
    return [weight.tolist() for weight in run.state.model.parameters()], logged(run)["metrics/train/web_running_loss"]


@needs_mesh
def test_a_killed_fsdp_run_resumes_from_its_sharded_checkpoint(tmp_path):
    for name in ("whole", "cut"):
        (tmp_path / name).mkdir()
    expected = run_on_ranks(2, _sharded_fit, tmp_path / "whole", None)
    run_on_ranks(2, _sharded_fit, tmp_path / "cut", 5, killed=True)
    assert list((tmp_path / "cut").glob("*/*.distcp"))
    for (weights, running), (expected_weights, expected_running) in zip(
        run_on_ranks(2, _sharded_fit, tmp_path / "cut", None), expected, strict=True
    ):
        assert weights == expected_weights
        assert running == approx({step: expected_running[step] for step in range(4, 8)})
    assert read(tmp_path / "cut" / "journal") == read(tmp_path / "whole" / "journal")
    assert len({str(shares) for _, shares in read(tmp_path / "cut" / "journal").values()}) == 3


@pytest.mark.parametrize("epoch_batches", [None, 4, 3])
def test_a_resume_restores_the_random_state(tmp_path, epoch_batches):
    def fit(**options):
        run = trainer(Gated(), train_dataloader=train_loader(epoch_batches=epoch_batches), **options)
        run.fit()
        run.close()
        return [weight.tolist() for weight in run.state.model.parameters()]

    expected = fit(save_folder=str(tmp_path), save_interval="4ba", save_filename="{batch}.pt")
    assert fit(load_path=str(tmp_path / "4.pt")) == expected


def test_a_resume_under_a_tighter_cap_moves_the_share_inside(tmp_path):
    first = trainer(max_duration="4ba", **saving(tmp_path, "4ba"))
    first.fit()
    first.close()
    callbacks = [DomainLossMonitor(DOMAINS), DynamicMixing(ExcessLoss(TARGETS), Guard(cap=0.4))]
    run = trainer(callbacks=callbacks, max_duration="5ba", **saving(tmp_path, "4ba"))
    with pytest.warns(DomainLossWarning, match="outside the guard's floor and cap"):
        run.fit()
    assert max(logged(run)[f"metrics/train/{name}_weight"][4] for name in DOMAINS) == 0.4


class RunsOutOfMemory(Bigram):
    """In the last metric update of its second step."""

    def __init__(self, fails):
        super().__init__()
        self.fails, self.updates = fails, 0

    def update_metric(self, batch, outputs, metric):
        super().update_metric(batch, outputs, metric)
        self.updates += 1
        if self.fails and self.updates == 8:
            raise RuntimeError("CUDA out of memory")


class AutoMicrobatching(Callback):
    def fit_start(self, state, logger):
        state.auto_microbatching = True  # Composer only allows it on a GPU, but its retry loop runs anywhere


def _fit_with_a_retry(rank):
    logs = []
    for fails in (False, rank == 1):
        shearing = DynamicLoadingCallback(TARGET, PROPORTION, DOMAINS, "constant")
        callbacks = [AutoMicrobatching(), DomainLossMonitor(DOMAINS, "set"), shearing]
        loaders = {"train_dataloader": train_loader(domain_key="set"), "eval_dataloader": None}
        run = trainer(RunsOutOfMemory(fails), lr=0, callbacks=callbacks, max_duration="3ba", **loaders)
        run.fit()
        run.close()
        logs.append({key: logged(run)[f"metrics/train/web_{key}"] for key in ("tokens", "running_loss", "weight")})
    return logs, run.state.device_train_microbatch_size, sum(shearing.state_dict()["counts"])


def test_one_rank_out_of_memory_in_its_last_metric_update_recovers():
    for (plain, retried), microbatch_size, samples in run_on_ranks(2, _fit_with_a_retry):
        assert (microbatch_size, samples, list(retried["tokens"])) == (1, 24, [0, 1, 2])
        assert retried == {key: approx(values) for key, values in plain.items()}


def _tensor_parallel(rank):
    def tokens(group, mesh, **options):
        callbacks = [DomainLossMonitor(DOMAINS, **options)]
        loaders = {"train_dataloader": train_loader(process_group=group), "eval_dataloader": None}
        run = trainer(callbacks=callbacks, max_duration="1ba", **loaders)
        run.state.device_mesh = mesh  # Composer's own tensor parallelism does not start on a CPU
        try:
            run.fit()
        finally:
            run.close()
        return logged(run)["metrics/train/DomainTokens"][0]

    mesh = SimpleNamespace(mesh=torch.tensor([[0, 1]]), mesh_dim_names=("data_parallel_shard", "tensor_parallel"))
    own = [dist.new_group([0]), dist.new_group([1])][rank]
    with pytest.raises(ValueError, match=r"Tensor-parallel ranks need the same rows.*`process_group`"):
        tokens(None, mesh)
    return tokens(own, mesh), tokens(own, None, process_group=own)


@needs_mesh
def test_tensor_parallel_peers_count_each_token_once_and_must_get_the_same_rows():
    expected = int((next(iter(train_loader()))["labels"][:, 1:] != -100).sum())
    assert run_on_ranks(2, _tensor_parallel) == [(expected, expected)] * 2


def test_overwritten_logits_are_caught_after_a_batch_with_no_labels():
    metric, logits, labels = LanguageCrossEntropy(), torch.randn(4, 100), torch.arange(4)
    metric.update(logits, torch.full((4,), -100))
    with pytest.raises(ValueError, match="overwritten"):
        metric.update(logits.softmax(-1) - torch.nn.functional.one_hot(labels, 100), labels)
