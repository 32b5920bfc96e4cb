"""The time of a whole Composer step: with no metric, with the monitor, and with LLM-Shearing's nine passes."""

from collections.abc import Mapping

import torch
from composer import Callback, ComposerModel, Logger, State, Trainer
from composer.metrics.nlp import LanguageCrossEntropy
from torch import Tensor, nn
from torch.utils.data import DataLoader
from torchmetrics import Metric

from benchmarks.measuring import now
from domainloss.adapters.composer import DomainLossMonitor

DOMAINS = [f"d{index}" for index in range(7)]
ROWS, WIDTH, LAYERS = 8, 256, 4
Batch = Mapping[str, Tensor]


class Model(ComposerModel):
    """A small transformer. A metric named after a domain is fed that domain's labels alone."""

    def __init__(self, vocab_size: int, metric_names: list[str]) -> None:
        super().__init__()
        layers = [nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, 0.0, batch_first=True) for _ in range(LAYERS)]
        self.network = nn.Sequential(nn.Embedding(vocab_size, WIDTH), *layers, nn.Linear(WIDTH, vocab_size))
        self.metric_names = metric_names

    def forward(self, batch: Batch) -> Tensor:
        return self.network(batch["input_ids"])

    def eval_forward(self, batch: Batch, outputs: Tensor | None = None) -> Tensor:
        return self(batch) if outputs is None else outputs

    def loss(self, outputs: Tensor, batch: Batch) -> Tensor:
        return nn.functional.cross_entropy(outputs.flatten(0, 1), batch["labels"].flatten())

    def get_metrics(self, is_train: bool = False) -> dict[str, Metric]:
        metrics = {name: LanguageCrossEntropy() for name in self.metric_names}
        for name, metric in metrics.items():
            metric.set_name = name
        return metrics

    def update_metric(self, batch: Batch, outputs: Tensor, metric: Metric) -> None:
        labels = batch["labels"]
        if (name := getattr(metric, "set_name", None)) in DOMAINS:
            labels = torch.where(batch["domain"][:, None] == DOMAINS.index(name), labels, -100)
        metric.update(outputs.flatten(0, 1), labels.flatten())


class Stopwatch(Callback):
    def __init__(self, device: torch.device) -> None:
        self.device, self.start = device, 0.0
        self.steps: list[float] = []

    def batch_start(self, state: State, logger: Logger) -> None:
        self.start = now(self.device)

    def batch_end(self, state: State, logger: Logger) -> None:
        self.steps.append(now(self.device) - self.start)


def step_seconds(tokens: int, vocab_size: int, device: torch.device, rounds: int) -> dict[str, float]:
    """The best step of three Trainers that take turns. Each turn's first step is a warm-up."""
    text = torch.randint(vocab_size, (ROWS, tokens // ROWS + 1))
    rows = [{"input_ids": row[:-1], "labels": row[1:], "domain": index % 7} for index, row in enumerate(text)]
    setups = {
        "no metric": ([], []),
        "`DomainLossMonitor`": ([], [DomainLossMonitor(DOMAINS)]),
        "nine passes": ([*DOMAINS, "loss", "perplexity"], []),
    }
    watches = {name: Stopwatch(device) for name in setups}
    trainers = []
    for name, (metric_names, callbacks) in setups.items():
        model = Model(vocab_size, metric_names)
        trainer = Trainer(
            model=model,
            optimizers=torch.optim.AdamW(model.parameters()),
            train_dataloader=DataLoader(rows * 2 * rounds, ROWS),
            callbacks=[watches[name], *callbacks],
            device="gpu" if device.type == "cuda" else "cpu",
            precision="amp_bf16" if device.type == "cuda" else "fp32",
            progress_bar=False,
        )
        trainers.append(trainer)
    for _ in range(rounds):
        for trainer in trainers:
            trainer.fit(duration="2ba")
    return {name: min(watch.steps[1::2]) for name, watch in watches.items()}
