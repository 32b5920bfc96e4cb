"""Which backend runs."""

from types import ModuleType

import torch

from domainloss.kernels import torch_backend


def resolve_backend(backend: str, device: torch.device | str) -> str:
    if backend not in ("auto", "torch"):
        raise NotImplementedError(backend)
    return "torch"


def load(name: str) -> ModuleType:
    return torch_backend
