"""Checks of a model with its optimizer."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from domainloss.health.finding import Finding

if TYPE_CHECKING:
    from torch import Tensor, nn

_SMALLEST_FLOAT16 = 2.0**-24


def check_model(model: nn.Module, optimizer: Any = None) -> list[Finding]:
    """Findings about the weights and their precision. Of a sharded model, it reads this rank's part."""
    return check_weights(model) + ([] if optimizer is None else _check_epsilon(optimizer))


def check_weights(model: nn.Module) -> list[Finding]:
    broken = {name: count for name, weight in model.named_parameters() if (count := _non_finite(weight))}
    if not broken:
        return []
    first, values = next(iter(broken)), sum(broken.values())
    message = f"{values} weight(s) in {len(broken)} tensor(s) are NaN or infinite, first in {first}."
    return [Finding("non_finite_weights", "fatal", message, {"values": values, "tensors": len(broken), "first": first})]


def _non_finite(weight: Any) -> int:
    shard = getattr(weight, "ds_tensor", None)  # DeepSpeed's ZeRO-3
    values: Tensor = (weight if shard is None else shard).detach()
    values = values.to_local() if hasattr(values, "to_local") else values
    if values.is_meta or not values.is_floating_point() or values.element_size() < 2 or values.numel() == 0:
        return 0
    # The extremes need no scratch memory, and carry any NaN.
    return 0 if values.min().isfinite() and values.max().isfinite() else int((~values.isfinite()).sum())


def _check_epsilon(optimizer: Any) -> list[Finding]:
    import torch

    # Wrappers that keep float32 master weights hand those to the optimizer inside.
    while (inner := getattr(optimizer, "optimizer", None)) is not None:
        optimizer = inner
    if not isinstance(optimizer, torch.optim.Adam | torch.optim.AdamW):
        return []
    for group in optimizer.param_groups:
        count = sum(p.numel() for p in group["params"] if p.requires_grad and p.dtype == torch.float16)
        if count and group["eps"] < _SMALLEST_FLOAT16:
            message = (
                f"{type(optimizer).__name__} trains {count} float16 weights with eps {group['eps']:g}. In float16 that "
                "is 0, and so is the square of a small gradient, so updates divide by next to nothing."
            )
            return [Finding("fp16_adam_epsilon", "fatal", message, {"weights": count, "eps": group["eps"]})]
    return []
