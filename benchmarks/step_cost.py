"""How the host's work in a training step grows with the declared domains and the ranks.

Run it as `python -m benchmarks.step_cost`. To compare with another checkout, put that on PYTHONPATH, run
`python benchmarks/step_cost.py --steps-only`, and give its time at 10,000 domains to `--baseline-ms`.
"""

import argparse
import contextlib
import time
from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor

from benchmarks.measuring import seconds
from domainloss import DomainCrossEntropy, RunningLoss

ROWS, LENGTH, VOCABULARY, WINDOW = 8, 16, 64, 100
DOMAIN_COUNTS = (7, 1000, 10_000)


def names(count: int) -> list[str]:
    return [f"d{index}" for index in range(count)]


def full_window(domains: int) -> dict[str, Any]:
    metric, running = DomainCrossEntropy(names(domains), backend="torch"), RunningLoss(WINDOW)
    for _ in range(WINDOW):
        metric.reset()
        labels = torch.zeros(ROWS, LENGTH, dtype=torch.long)
        metric.update_losses(torch.rand(ROWS, LENGTH), labels, torch.randint(domains, (ROWS,)))
        running.add(report := metric.report())
    return {f"add {domains}": lambda: running.add(report), f"state_dict {domains}": running.state_dict}


@contextlib.contextmanager
def pretend_ranks(count: int) -> Iterator[None]:
    """An all-reduce acts as if every rank held this one's values, and takes no time on a network."""
    with mock.patch.multiple(
        dist,
        is_initialized=lambda: True,
        get_world_size=lambda group=None: count,
        get_rank=lambda group=None: 0,
        get_backend_config=lambda group=None: "cpu:gloo",
        all_reduce=lambda values, group=None: values.mul_(count),
    ):
        yield


def composer_seconds(domains: int, steps: int, ranks: int | None = None) -> float:
    """The best of the last half of the steps: a whole monitored step, or with ``ranks`` the health callback's end."""
    from composer import Callback, ComposerModel, Trainer

    from domainloss.adapters.composer import DomainLossMonitor, HealthCallback

    times: list[float] = []

    class Model(ComposerModel):
        def __init__(self) -> None:
            super().__init__()
            self.table = torch.nn.Embedding(VOCABULARY, VOCABULARY)

        def forward(self, batch: Any) -> Any:
            return self.table(batch["input_ids"])

        def eval_forward(self, batch: Any, outputs: Any = None) -> Any:
            return outputs

        def loss(self, outputs: Tensor, batch: Any) -> Tensor:
            return torch.nn.functional.cross_entropy(outputs.flatten(0, 1), batch["labels"].flatten())

        def update_metric(self, batch: Any, outputs: Tensor, metric: Any) -> None:
            metric.update(outputs, batch["labels"])

    class TimedStep(Callback):
        def batch_start(self, state: Any, logger: Any) -> None:
            self.start = time.perf_counter()

        def batch_end(self, state: Any, logger: Any) -> None:
            times.append(time.perf_counter() - self.start)

    class TimedHealth(HealthCallback):
        def batch_end(self, state: Any, logger: Any) -> None:
            with pretend_ranks(ranks or 1):
                start = time.perf_counter()
                super().batch_end(state, logger)
                times.append(time.perf_counter() - start)

    text = torch.randint(VOCABULARY, (steps * ROWS, LENGTH + 1))
    rows: Any = [{"input_ids": row[:-1], "labels": row[1:], "domain": torch.randint(domains, ())} for row in text]
    model = Model()
    Trainer(
        model=model,
        optimizers=torch.optim.SGD(model.parameters(), lr=0.1),
        train_dataloader=torch.utils.data.DataLoader(rows, ROWS),
        callbacks=[DomainLossMonitor(names(domains)), TimedHealth() if ranks else TimedStep()],
        max_duration="1ep",
        device="cpu",
        progress_bar=False,
    ).fit()
    return min(times[steps // 2 :])


def print_ratio(what: str, measured: float, base: float, bar: float) -> None:
    verdict = "yes" if measured / base <= bar else "NO"
    print(f"{what}: {1e3 * measured:.3f} / {1e3 * base:.3f} ms = {measured / base:.3f}, at most {bar:g}: {verdict}")


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2 * WINDOW, help="of each Composer run; the later half is timed")
    parser.add_argument("--steps-only", action="store_true", help="time only the monitored step")
    parser.add_argument("--baseline-ms", type=float, help="another version's monitored step at 10,000 domains")
    options = parser.parse_args(arguments)
    torch.manual_seed(0)
    if not options.steps_only:
        times = seconds(full_window(7) | full_window(1000), torch.device("cpu"), rounds=10)
        for call in ("add", "state_dict"):
            print_ratio(f"RunningLoss.{call}, 1,000 / 7 domains", times[f"{call} 1000"], times[f"{call} 7"], 3)
    if find_spec("composer") is None:
        print("The health callback and the monitored step need Composer.")
        return
    if not options.steps_only:
        many, few = (composer_seconds(100, options.steps, ranks) for ranks in (1024, 2))
        print_ratio("HealthCallback.batch_end, 1,024 / 2 ranks", many, few, 1.5)
    steps = [composer_seconds(count, options.steps) for count in DOMAIN_COUNTS]
    for count, step in zip(DOMAIN_COUNTS, steps, strict=True):
        print(f"Monitored step, {count:,} domains: {1e3 * step:.2f} ms, {step / steps[0]:.2f} times the first")
    if options.baseline_ms:
        print_ratio("Monitored step at 10,000 domains, this / baseline", steps[-1], options.baseline_ms / 1e3, 0.1)


if __name__ == "__main__":
    main()
