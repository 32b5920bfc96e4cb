"""Validation of arguments. It reads shapes and types only, so it never waits for a device."""

from typing import Any

import torch
from torch import Tensor

BACKENDS = ("auto", "triton", "numba", "torch")
LOGIT_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_INTEGER_NAMES = ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")
_INTEGER_DTYPES = tuple(getattr(torch, name) for name in _INTEGER_NAMES if hasattr(torch, name))


def check_backend(backend: str) -> None:
    """Raise unless ``backend`` names a backend. Whether it can run is known only once there is a device."""
    if not isinstance(backend, str):
        raise TypeError(f"backend is a {type(backend).__name__}; expected one of {BACKENDS}")
    if backend not in BACKENDS:
        raise ValueError(f"backend is {backend!r}; expected one of {BACKENDS}")


def check_labels(labels: Tensor) -> None:
    """Raise unless ``labels`` is a dense tensor of integers."""
    _check_dense("labels", labels)
    if labels.dtype not in _INTEGER_DTYPES:
        raise TypeError(f"labels has dtype {labels.dtype}; expected token ids of an integer dtype, such as torch.int64")
    _check_whole("labels", labels)


def check_logits(logits: Tensor, labels: Tensor) -> None:
    """Raise unless ``logits`` is ``[..., vocabulary]`` and ``labels`` is ``[...]``, on one device."""
    _check_dense("logits", logits)
    if logits.dtype not in LOGIT_DTYPES:
        raise TypeError(f"logits has dtype {logits.dtype}; expected torch.float32, torch.bfloat16 or torch.float16")
    if logits.ndim == 0 or logits.shape[-1] == 0:
        raise ValueError(f"logits has shape {tuple(logits.shape)}; expected [..., vocabulary], with 1 entry or more")
    if is_distributed(logits):
        sharded: Any = logits
        if any(getattr(placement, "dim", None) in (-1, logits.ndim - 1) for placement in sharded.placements):
            raise ValueError(
                f"logits is a DTensor sharded over the vocabulary ({sharded.placements}); expected whole rows. "
                "Compute the token losses with your parallel cross-entropy and pass them to update_losses"
            )
    _check_whole("logits", logits)
    check_labels(labels)
    if logits.shape[:-1] != labels.shape:
        raise ValueError(
            f"labels has shape {tuple(labels.shape)}; expected {tuple(logits.shape[:-1])}, "
            f"one label for each row of logits, which has shape {tuple(logits.shape)}"
        )
    if logits.device != labels.device:
        raise ValueError(f"labels is on {labels.device}; expected {logits.device}, where logits is")


def check_options(labels: Tensor, ignore_index: int, shift_labels: bool) -> None:
    """Raise unless the two options that say how to read ``labels`` make sense."""
    if isinstance(ignore_index, bool) or not isinstance(ignore_index, int):
        raise TypeError(f"ignore_index is a {type(ignore_index).__name__}; expected an int")
    if not -(2**63) <= ignore_index < 2**63:
        raise ValueError(f"ignore_index is {ignore_index}; expected a value that fits in 64 bits")
    if not isinstance(shift_labels, bool):
        raise TypeError(f"shift_labels is a {type(shift_labels).__name__}; expected a bool")
    if shift_labels and labels.ndim == 0:
        raise ValueError("labels has shape (); expected [..., length], since shift_labels is set")


def is_distributed(tensor: Tensor) -> bool:
    """Whether this is a DTensor, whose module is slow to import and has moved between releases of torch."""
    return type(tensor) is not Tensor and hasattr(tensor, "placements") and hasattr(tensor, "to_local")


def _check_dense(name: str, tensor: Tensor) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} is a {type(tensor).__name__}; expected a torch.Tensor")
    if tensor.is_nested or tensor.layout != torch.strided:
        raise TypeError(f"{name} is a {'nested' if tensor.is_nested else tensor.layout} tensor; expected a dense one")


def _check_whole(name: str, tensor: Any) -> None:
    if is_distributed(tensor) and not all(placement.is_replicate() for placement in tensor.placements):
        raise ValueError(
            f"{name} is a DTensor placed as {tensor.placements}; expected a replicated or a plain tensor. "
            "Pass to_local() of a shard of rows, or full_tensor() of partial sums"
        )
