"""Per-domain loss and guarded mixing in a plain PyTorch loop, on generated data.

    torchrun --nproc_per_node 2 integrations/plain_loop.py CHECKPOINT_FOLDER

The same command goes on from the folder's latest checkpoint. Rank 0 prints one line of JSON per eval.
"""

import argparse
import json
import os
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel

from domainloss import (
    Decision,
    DomainCrossEntropy,
    EvalLoader,
    ExcessLoss,
    Guard,
    Mixer,
    MixtureLoader,
    Report,
    RunningLoss,
)

PROPORTIONS = {"web": 0.8, "code": 0.18, "wiki": 0.02}
TARGET_LOSS = {"web": 1.2, "code": 0.1, "wiki": 0.8}  # 0.1 above the entropy of each domain's generator
STRIDES = {"web": (1, 2, 3), "code": (5,), "wiki": (7, 11)}
VOCABULARY = 32
LENGTH = 32
WIDTH = 32
WINDOW = 20


def generate(samples: int, seed: int) -> dict[str, list[dict[str, Tensor]]]:
    """One map-style dataset per domain. Each row counts upwards by that domain's strides, picked at random."""
    generator = torch.Generator().manual_seed(seed)
    datasets = {}
    for name, strides in STRIDES.items():
        picks = torch.randint(len(strides), (samples, LENGTH + 1), generator=generator)
        rows = torch.tensor(strides)[picks].cumsum(1) % VOCABULARY
        datasets[name] = [{"input_ids": row[:-1], "labels": row[1:]} for row in rows]
    return datasets


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.recurrence = nn.GRU(WIDTH, WIDTH, batch_first=True)
        self.head = nn.Sequential(nn.Dropout(0.1), nn.Linear(WIDTH, VOCABULARY))

    def forward(self, input_ids: Tensor) -> Any:
        return self.head(self.recurrence(self.embedding(input_ids))[0])


@torch.no_grad()
def evaluate(model: nn.Module, loader: EvalLoader, device: torch.device) -> Report:
    metric = DomainCrossEntropy(loader.domains)
    model.eval()
    for batch in loader:
        batch = {key: value.to(device) for key, value in batch.items()}
        metric.update(model(batch["input_ids"]), batch["labels"], batch["domain"])
    model.train()
    return metric.report()


def save(checkpoint: dict[str, Any], path: Path) -> None:
    """A kill at any moment leaves either the whole file under ``path`` or none."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")
    with partial.open("wb") as file:
        torch.save(checkpoint, file)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def checkpoint_path(folder: Path, step: int) -> Path:
    return folder / f"step-{step:09}.pt"


def latest_step(folder: Path) -> int:
    steps = (path.stem.removeprefix("step-") for path in folder.glob("step-*.pt"))
    return max((int(step) for step in steps if step.isdecimal()), default=0)


def losses(report: Report, prefix: str = "") -> dict[str, float]:
    return {f"{prefix}{name}_loss": loss for name in report if (loss := report[name].loss) is not None}


def mixing(decision: Decision) -> dict[str, float]:
    """Under the keys that `domainloss plot` reads."""
    values = {}
    for name, proportion in decision.proportions.items():
        flags = {"held": int(name in decision.held), "limited": int(name in decision.limited)}
        for kind, value in {"proportion": proportion, "target": TARGET_LOSS[name], **flags}.items():
            values[f"mixing/{name}_{kind}"] = value
    return values


def train(options: argparse.Namespace, device: torch.device, done: int) -> None:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    model = Model().to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-2)
    loader = MixtureLoader(generate(1000, seed=1), PROPORTIONS, options.batch_size, num_workers=options.workers)
    eval_loader = EvalLoader(generate(33, seed=2), options.batch_size)
    metric = DomainCrossEntropy(loader.domains)
    mixer = Mixer(PROPORTIONS, ExcessLoss(TARGET_LOSS), Guard(floor=0.01, max_ratio=2.0))
    running = RunningLoss(WINDOW)
    parts: dict[str, Any] = {
        "model": model,
        "optimizer": optimizer,
        "loader": loader,
        "mixer": mixer,
        "running": running,
    }

    if done:
        checkpoint = torch.load(checkpoint_path(options.folder, done), map_location="cpu", weights_only=True)
        for name, part in parts.items():
            part.load_state_dict(checkpoint[name])

    parallel = DistributedDataParallel(model)
    # The range comes first: the other way round, zip would draw one batch too many.
    for step, batch in zip(range(done + 1, options.steps + 1), loader, strict=False):
        torch.manual_seed(step * ranks + rank)  # so that dropout needs no state in the checkpoint
        batch = {key: value.to(device) for key, value in batch.items()}
        logits = parallel(batch["input_ids"])
        functional.cross_entropy(logits.flatten(0, 1), batch["labels"].flatten()).backward()
        optimizer.step()
        optimizer.zero_grad()

        metric.update(logits, batch["labels"], batch["domain"])
        running.add(metric.report())
        metric.reset()

        if step % options.eval_interval == 0:
            report = evaluate(model, eval_loader, device)
            decision = mixer.update(report)
            loader.set_proportions(decision.proportions)
            if rank == 0:
                line = {"step": step} | losses(running.report()) | losses(report, "eval_") | mixing(decision)
                print(json.dumps(line), flush=True)

        # After the update: a checkpoint from before it would resume without it.
        if rank == 0 and (step % options.save_interval == 0 or step == options.steps):
            checkpoint = {"version": 1, "step": step}
            checkpoint |= {name: part.state_dict() for name, part in parts.items()}
            save(checkpoint, checkpoint_path(options.folder, step))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="for checkpoints; every rank must see it")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--eval-interval", type=int, default=20)
    parser.add_argument("--save-interval", type=int, default=50)
    parser.add_argument("--batch-size", type=int, default=8, help="per rank")
    parser.add_argument("--workers", type=int, default=0, help="per rank")
    options = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        parser.error("launch this with torchrun")

    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        torch.cuda.set_device(device)
    # NCCL refuses ranks that share a GPU.
    dist.init_process_group("nccl" if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]) else "gloo")
    # Rank 0 chooses, so that a rank that cannot see the file fails instead of starting afresh. The tensor outlives the
    # group, because `destroy_process_group` can hang while gloo's thread frees one.
    done = torch.tensor([latest_step(options.folder)], device=device)
    dist.broadcast(done, src=0)
    train(options, device, int(done))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
