"""What the adapters need to know of a transformers model and its loss, under any wrappers."""

import inspect
import re
from typing import Any

from torch import nn
from transformers import PreTrainedModel, Trainer

_SHIFT = re.compile(r"self\.loss_function\(|labels\[(\.\.\.|:), 1:\]")


def base_model(model: nn.Module) -> Any:
    """The outermost transformers model, or ``None``."""
    return next((module for module in model.modules() if isinstance(module, PreTrainedModel)), None)


def is_stock(code: object) -> bool:
    return _is_from(code, "transformers", "trl")


def has_own_loss(trainer: Trainer) -> bool:
    return trainer.compute_loss_func is not None or not is_stock(trainer.compute_loss)


def shifts_labels(trainer: Any) -> bool | None:
    """Whether the loss scores position t against label t + 1. ``None`` where the user's code may decide that."""
    base = base_model(trainer.model)
    if base is None:
        return None
    names = [kind.__name__ for kind in type(base).__mro__]
    if base.config.is_encoder_decoder or any(name.endswith("ForMaskedLM") for name in names):
        return False
    wrapped = trainer.model is not base and not _is_from(type(trainer.model).forward, "peft", "torch")
    if wrapped or has_own_loss(trainer) or not any(name.endswith(("ForCausalLM", "LMHeadModel")) for name in names):
        return None
    # The name is not enough: BartForCausalLM and XLNetLMHeadModel, among others, do not shift.
    try:
        return True if _SHIFT.search(inspect.getsource(type(base).forward)) else None
    except (OSError, TypeError):
        return None


def vocab_size(model: nn.Module) -> int | None:
    """The number of logits per token, if the model has a language head."""
    base = base_model(model)
    size: int | None = None if base is None else getattr(base.get_output_embeddings(), "out_features", None)
    return size


def _is_from(code: object, *packages: str) -> bool:
    return getattr(code, "__module__", "").partition(".")[0] in packages
