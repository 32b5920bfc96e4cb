"""What `track_domains` and `HealthCallback` add to a step of the transformers Trainer, with logits and without.

MALLOC_ARENA_MAX=1 MALLOC_MMAP_MAX_=0 MALLOC_TRIM_THRESHOLD_=16000000000 python benchmarks/trainer_overhead.py

Without those settings glibc hands large tensors back to the system at every step, and that noise hides the cost.
"""

import argparse
import statistics
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from transformers import AutoModelForCausalLM, Trainer, TrainerCallback, TrainingArguments

from domainloss.adapters.transformers import HealthCallback, track_domains

DOMAINS = [f"domain{index}" for index in range(7)]
WARM_UP = 3
BAR = 1.02  # with logits


class Turns(TrainerCallback):
    """Two trainers take steps in turn, so that a change in the machine's speed hits both alike."""

    def __init__(self, mine: threading.Semaphore, theirs: threading.Semaphore) -> None:
        self.mine, self.theirs = mine, theirs
        self.times: list[float] = []
        self.start = time.perf_counter()

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        # From one step's end to the next, so that collation and logging count too.
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.times.append(time.perf_counter() - self.start)
        self.theirs.release()
        self.mine.acquire(timeout=60)
        self.start = time.perf_counter()

    def on_train_end(self, *args: Any, **kwargs: Any) -> None:
        self.theirs.release()


def load(name: str, with_logits: bool) -> torch.nn.Module:
    """Without logits, it stands for a fused head: the same three products, and only a loss comes back.

    Liger's own kernels need a GPU to be timed.
    """
    model = AutoModelForCausalLM.from_pretrained(name)
    if not with_logits:
        model.register_forward_hook(lambda _module, _inputs, outputs: {"loss": outputs.loss})
    return model


def measure(options: argparse.Namespace, with_logits: bool) -> float:
    tokens = torch.randint(1000, (700, options.length), generator=torch.Generator().manual_seed(0)).tolist()
    rows = [{"input_ids": ids, "labels": ids, "domain": DOMAINS[index % 7]} for index, ids in enumerate(tokens)]
    first, second = threading.Semaphore(0), threading.Semaphore(0)
    plain, watched = Turns(first, second), Turns(second, first)
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            max_steps=options.steps + WARM_UP,
            per_device_train_batch_size=options.batch_size,
            logging_steps=1,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
        )
        trainers = [
            Trainer(load(options.model, with_logits), arguments, train_dataset=rows, callbacks=each)
            for each in ([plain], [watched, HealthCallback()])
        ]
        track_domains(trainers[1], DOMAINS)
        with ThreadPoolExecutor(2) as pool:
            runs = [pool.submit(trainers[0].train)]
            second.acquire(timeout=600)
            runs.append(pool.submit(trainers[1].train))
            for run in runs:
                run.result()
    ratios = [one / other for one, other in zip(watched.times, plain.times, strict=True)][WARM_UP:]
    low, middle, high = statistics.quantiles(ratios)
    print("with logits" if with_logits else "without logits")
    print(f"  plain step: {1000 * statistics.median(plain.times):.0f} ms")
    print(f"  watched / plain: median {middle:.3f}, quartiles {low:.3f} and {high:.3f}")
    return middle


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--batch-size", type=int, default=2)
    parser.add_argument("--length", type=int, default=128)
    parser.add_argument("--steps", type=int, default=50)
    options = parser.parse_args()

    holds = measure(options, with_logits=True) <= BAR
    measure(options, with_logits=False)
    print(f"at most {BAR} with logits: {'yes' if holds else 'NO'}")
    raise SystemExit(not holds)


if __name__ == "__main__":
    main()
