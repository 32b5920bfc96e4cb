"""Validation of arguments. It reads shapes and types only, so it never waits for a device."""

import math

import torch
from torch import Tensor

BACKENDS = ("auto", "triton", "numba", "torch")
LOGIT_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_NUMBERS = (int, float)  # torch.compile cannot trace a union of types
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


def check_logits(logits: Tensor, labels: Tensor, *, sliced: bool = False) -> None:
    """Raise unless ``logits`` is ``[..., vocabulary]`` and ``labels`` is ``[...]``. A rank's slice may be empty."""
    _check_floats("logits", logits)
    shape = logits.shape
    if not shape or not (shape[-1] or sliced):
        raise ValueError(f"logits has shape {tuple(shape)}; expected [..., vocabulary], with 1 entry or more")
    _check_one_label_per_row("logits", logits, labels)


def check_head(hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, *, sliced: bool) -> None:
    """Raise unless ``hidden @ weight.T + bias`` gives a row of logits for each label."""
    _check_floats("hidden", hidden)
    if hidden.ndim == 0:
        raise ValueError("hidden has shape (); expected [..., features]")
    _check_one_label_per_row("hidden", hidden, labels)
    _check_floats("weight", weight)
    _check_device("weight", weight, "hidden", hidden)
    if weight.ndim != 2 or weight.shape[1] != hidden.shape[-1] or not (len(weight) or sliced):
        raise ValueError(
            f"weight has shape {tuple(weight.shape)}; expected [vocabulary, {hidden.shape[-1]}], as in nn.Linear, "
            f"for hidden of shape {tuple(hidden.shape)}"
        )
    if bias is not None:
        _check_floats("bias", bias)
        _check_device("bias", bias, "hidden", hidden)
        if bias.shape != weight.shape[:1]:
            raise ValueError(f"bias has shape {tuple(bias.shape)}; expected ({len(weight)},), one per row of weight")


def check_scaling(scale: float, softcap: float | None) -> None:
    """Raise unless both are plain finite numbers, and the cap, if any, is positive."""
    for name, value, low in (("scale", scale, -math.inf), ("softcap", 1.0 if softcap is None else softcap, 0)):
        if isinstance(value, bool) or not isinstance(value, _NUMBERS):
            raise TypeError(f"{name} is a {type(value).__name__}; expected a float")
        if not low < value < math.inf:
            raise ValueError(f"{name} is {value}; expected a finite number{', above 0, or None' if low == 0 else ''}")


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


def _check_dense(name: str, tensor: Tensor) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} is a {type(tensor).__name__}; expected a torch.Tensor")
    if tensor.is_nested or tensor.layout != torch.strided:
        raise TypeError(f"{name} is a {'nested' if tensor.is_nested else tensor.layout} tensor; expected a dense one")


def _check_floats(name: str, tensor: Tensor) -> None:
    _check_dense(name, tensor)
    if tensor.dtype not in LOGIT_DTYPES:
        raise TypeError(f"{name} has dtype {tensor.dtype}; expected torch.float32, torch.bfloat16 or torch.float16")


def _check_one_label_per_row(name: str, rows: Tensor, labels: Tensor) -> None:
    check_labels(labels)
    if rows.shape[:-1] != labels.shape:
        raise ValueError(
            f"labels has shape {tuple(labels.shape)}; expected {tuple(rows.shape[:-1])}, "
            f"one label for each row of {name}, which has shape {tuple(rows.shape)}"
        )
    _check_device("labels", labels, name, rows)


def _check_device(name: str, tensor: Tensor, other_name: str, other: Tensor) -> None:
    if tensor.device != other.device:
        raise ValueError(f"{name} is on {tensor.device}; expected {other.device}, where {other_name} is")
