"""A small recurrent language model with LLM-Shearing's wiring: a loss metric and a counter for each domain."""

from collections.abc import Mapping, Sequence

import torch
from composer import ComposerModel
from torch import Tensor, nn
from torchmetrics import Metric

from domainloss.adapters.composer import LanguageCrossEntropy, LanguagePerplexity
from domainloss.adapters.shearing import DomainCount, DomainLanguageCrossEntropy

Batch = Mapping[str, Tensor]


class PerDomainModel(ComposerModel):
    def __init__(self, set_names: Sequence[str], vocab_size: int, d_model: int) -> None:
        super().__init__()
        self.set_names = list(set_names)
        self.embed = nn.Embedding(vocab_size, d_model)
        self.recur = nn.GRU(d_model, d_model, batch_first=True)
        self.head = nn.Linear(d_model, vocab_size)

    def forward(self, batch: Batch) -> Tensor:
        return self.head(self.recur(self.embed(batch["input_ids"]))[0])

    def eval_forward(self, batch: Batch, outputs: Tensor | None = None) -> Tensor:
        return self(batch) if outputs is None else outputs

    def loss(self, outputs: Tensor, batch: Batch) -> Tensor:
        return nn.functional.cross_entropy(outputs.flatten(0, 1), next_tokens(batch).flatten())

    def get_metrics(self, is_train: bool = False) -> dict[str, Metric]:
        metrics: dict[str, Metric] = {
            "LanguageCrossEntropy": LanguageCrossEntropy(),
            "Perplexity": LanguagePerplexity(),
        }
        for index, name in enumerate(self.set_names):
            metrics[f"{name}_LanguageCrossEntropy"] = DomainLanguageCrossEntropy(set_name=name)
            if is_train:
                metrics[f"{name}_count"] = DomainCount(set_name=name, set_index=index)
        return metrics

    def update_metric(self, batch: Batch, outputs: Tensor, metric: Metric) -> None:
        if isinstance(metric, DomainCount):
            metric.update(batch["set"])
        elif isinstance(metric, DomainLanguageCrossEntropy):
            mine = batch["set"][:, None] == self.set_names.index(metric.set_name)
            metric.update(outputs, torch.where(mine, next_tokens(batch), -100))
        else:
            metric.update(outputs.flatten(0, 1), next_tokens(batch).flatten())


def next_tokens(batch: Batch) -> Tensor:
    return nn.functional.pad(batch["labels"][:, 1:], (0, 1), value=-100)
