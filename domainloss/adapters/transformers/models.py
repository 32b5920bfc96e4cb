"""What the adapters need to know of a transformers model, under any wrappers."""

from typing import Any

from torch import nn
from transformers import PreTrainedModel


def base_model(model: nn.Module) -> Any:
    """The outermost transformers model, or ``None``."""
    return next((module for module in model.modules() if isinstance(module, PreTrainedModel)), None)


def shifts_labels(model: nn.Module) -> bool | None:
    """Whether the model scores position t against label t + 1. ``None`` where its class does not tell."""
    base = base_model(model)
    if base is None:
        return None
    names = [kind.__name__ for kind in type(base).__mro__]
    if base.config.is_encoder_decoder or any(name.endswith("ForMaskedLM") for name in names):
        return False
    return True if any(name.endswith(("ForCausalLM", "LMHeadModel")) for name in names) else None


def vocab_size(model: nn.Module) -> int | None:
    """The number of logits per token, if the model has a language head."""
    base = base_model(model)
    size: int | None = None if base is None else getattr(base.get_output_embeddings(), "out_features", None)
    return size
