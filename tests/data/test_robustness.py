"""Failing datasets, dead workers and wrappers give an error or the right batches."""

import contextlib
import itertools
import time
import traceback

import pytest
import torch
import torch.distributed.checkpoint as dcp

from domainloss import EvalLoader, MixtureLoader

pytestmark = pytest.mark.timeout(120)

DATA = {"a": [{"x": i} for i in range(20)], "b": [{"x": 100 + i} for i in range(20)]}
LOADERS = {
    "mixture": lambda data, **options: MixtureLoader(data, [1] * len(data), 4, epoch_batches=25, **options),
    "eval": lambda data, **options: EvalLoader(data, 4, **options),
}


def values(batches, count=None):
    return [batch["x"].tolist() for batch in itertools.islice(batches, count)]


class StopsAt17(list):
    def __getitem__(self, index):
        return next(iter(())) if index == 17 else {"x": index}


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("kind", LOADERS)
def test_stop_iteration_from_a_dataset_names_domain_and_sample(kind, workers):
    with pytest.raises(RuntimeError, match="Sample 17 of 'web' raised StopIteration") as caught:
        list(LOADERS[kind]({"web": StopsAt17(range(100))}, num_workers=workers))
    traceback.clear_frames(caught.tb)  # left to the garbage collector, a worker takes five seconds to end


@pytest.mark.parametrize("kind", LOADERS)
def test_stop_iteration_from_a_collator_is_an_error(kind):
    with pytest.raises(RuntimeError, match="`collate_fn` raised StopIteration"):
        list(LOADERS[kind](DATA, collate_fn=lambda _: next(iter(()))))


@pytest.mark.parametrize("kind", LOADERS)
def test_a_new_iter_replaces_a_killed_persistent_worker(kind):
    loader, expected = LOADERS[kind](DATA, num_workers=1, persistent_workers=True), LOADERS[kind](DATA)
    assert values(loader, 2) == values(expected, 2)
    (worker,) = loader._iterator._workers
    with contextlib.suppress(RuntimeError):  # from torch's SIGCHLD handler, wherever this process is just then
        worker.kill()
        time.sleep(5)
    assert values(loader) == values(expected)
    loader._iterator._shutdown_workers()


def test_accelerate_cannot_wrap_a_mixture():
    accelerate = pytest.importorskip("accelerate")
    loader = LOADERS["mixture"](DATA)
    batches = iter(loader)
    first = values(batches, 1)
    for wrapped in (accelerate.Accelerator(cpu=True).prepare(loader), accelerate.skip_first_batches(loader, 2)):
        with pytest.raises(RuntimeError, match="Iterate the MixtureLoader itself"):
            next(iter(wrapped))
    assert first + values(batches) == values(LOADERS["mixture"](DATA))


@pytest.mark.parametrize("step", [2, 3], ids=["in an epoch", "between epochs"])
def test_a_trainers_resume_is_refused_until_the_loader_is_restored(tmp_path, step):
    pytest.importorskip("accelerate")
    transformers = pytest.importorskip("transformers")
    seen, states = [], []

    class Model(torch.nn.Linear):
        def forward(self, x, domain):
            seen.append(x.tolist())
            return {"loss": super().forward(x.float()).sum()}

    def train(checkpoint=None, state=None):
        loader = MixtureLoader(DATA, [3, 1], 4, epoch_batches=3)
        if state:
            loader.load_state_dict(state)
        options = {"use_cpu": True, "report_to": [], "ignore_data_skip": bool(state)}
        args = transformers.TrainingArguments(str(tmp_path), max_steps=5, save_steps=1, **options)
        trainer = transformers.Trainer(Model(4, 1), args)
        trainer.get_train_dataloader = lambda: loader
        trainer.model.register_forward_hook(lambda *_: states.append(loader.state_dict()))
        seen.clear()
        trainer.train(checkpoint)
        return list(seen)

    unbroken, checkpoint = train(), str(tmp_path / f"checkpoint-{step}")
    with pytest.raises(RuntimeError, match="ignore_data_skip"):
        train(checkpoint)
    assert train(checkpoint, states[step - 1]) == unbroken[step:]


def test_state_goes_through_a_distributed_checkpoint_whole(tmp_path):
    loader, fresh = LOADERS["mixture"](DATA), LOADERS["mixture"](DATA)
    values(loader, 3)
    loader.set_proportions([0.3, 0.7])
    values(loader, 4)
    dcp.save_state_dict({"loader": loader.state_dict()}, dcp.FileSystemWriter(tmp_path / "saved"), no_dist=True)
    state = {"loader": fresh.state_dict()}
    keys = "format_version seed domains sizes shards proportions drawn deficits batches_in_epoch"
    assert list(state["loader"]) == list(loader.state_dict()) == keys.split()
    dcp.load_state_dict(state, dcp.FileSystemReader(tmp_path / "saved"), no_dist=True)
    fresh.load_state_dict(state["loader"])
    assert fresh.state_dict() == loader.state_dict()
    assert values(fresh) == values(loader)
