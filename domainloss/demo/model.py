"""The demo's model: a plain ``ComposerModel`` that knows nothing about domains."""

from typing import Any

import torch
from composer.models import ComposerModel
from torch import Tensor, nn
from torch.nn import functional
from torchmetrics import Metric

_VOCABULARY = 256
_WIDTH = 96
_HEADS = 4
_LAYERS = 2


class ByteTransformer(ComposerModel):
    """A causal transformer over bytes, whose attention stays inside each document of a packed row."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(_VOCABULARY, _WIDTH)
        self.blocks = nn.ModuleList(_Block() for _ in range(_LAYERS))
        self.head = nn.Sequential(nn.LayerNorm(_WIDTH), nn.Linear(_WIDTH, _VOCABULARY))

    def forward(self, batch: Any) -> Any:
        hidden = self.embedding(batch["input_ids"])
        bias = _attention_bias(hidden.shape[1], hidden.device)
        if (documents := batch.get("sequence_id")) is not None:
            bias = bias.masked_fill(documents[:, None, :, None] != documents[:, None, None, :], -torch.inf)
        for block in self.blocks:
            hidden = block(hidden, bias)
        return self.head(hidden)

    def targets(self, batch: Any) -> Tensor:
        return functional.pad(batch["labels"][:, 1:], (0, 1), value=-100)

    def loss(self, outputs: Any, batch: Any, *args: Any, **kwargs: Any) -> Tensor:
        return functional.cross_entropy(outputs.flatten(0, 1), self.targets(batch).flatten())

    def eval_forward(self, batch: Any, outputs: Any = None) -> Any:
        return self(batch) if outputs is None else outputs

    def update_metric(self, batch: Any, outputs: Any, metric: Metric) -> None:
        metric.update(outputs, self.targets(batch))


class _Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.query_key_value = nn.Sequential(nn.LayerNorm(_WIDTH), nn.Linear(_WIDTH, 3 * _WIDTH))
        self.projection = nn.Linear(_WIDTH, _WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(_WIDTH), nn.Linear(_WIDTH, 4 * _WIDTH), nn.ReLU(), nn.Linear(4 * _WIDTH, _WIDTH)
        )

    def forward(self, hidden: Tensor, bias: Tensor) -> Any:
        query, key, value = self.query_key_value(hidden).unflatten(-1, (3, _HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(query, key, value, attn_mask=bias)
        hidden = hidden + self.projection(attended.transpose(1, 2).flatten(2))
        return hidden + self.mlp(hidden)


def _attention_bias(length: int, device: torch.device) -> Tensor:
    """A causal mask that favours near bytes (ALiBi): a run this short has no time to learn position embeddings."""
    positions = torch.arange(length, device=device)
    distance = positions[:, None] - positions
    slopes: Tensor = 3.0 ** -torch.arange(_HEADS, device=device)
    return (-slopes[:, None, None] * distance).masked_fill(distance < 0, -torch.inf)[None]
