"""Reads a DTensor's placements: which ranks split the vocabulary, which the tokens, and which hold copies."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

_COPIES = "_domainloss_copies"


def is_dtensor(tensor: Any) -> bool:
    """Without importing the class, whose module is slow to import and has moved between releases of torch."""
    kind = type(tensor)  # torch.compile 2.7 does not see these attributes on the tensor itself
    return kind is not Tensor and hasattr(kind, "placements") and hasattr(kind, "to_local")


def is_replicated(tensor: Any) -> bool:
    """Whether this rank has all of the tensor's values, as it does of a plain one."""
    return not is_dtensor(tensor) or all(placement.is_replicate() for placement in tensor.placements)


def whole(tensor: Any) -> Any:
    """All of a tensor's values on this rank. Anything but a DTensor is returned as it is."""
    if not is_dtensor(tensor):
        return tensor
    return tensor.to_local().detach() if is_replicated(tensor) else _detached(tensor).full_tensor()


def ranks_with_copies(tensor: Any) -> list[int] | None:
    """The global ranks that have the same values in ``whole(tensor)``, where that is known."""
    if is_dtensor(tensor):
        ranks: list[int] = tensor.device_mesh.mesh.flatten().tolist()
        return ranks
    base = tensor if tensor._base is None else tensor._base
    # Of a part, each rank may have taken its own.
    return getattr(base, _COPIES, None) if base.numel() == tensor.numel() else None


def mark_copies(losses: Tensor, ranks: list[int] | None) -> Tensor:
    """Note on plain losses, and so on views of all of them, that these ranks have them too."""
    with torch.inference_mode(False):  # views of an inference tensor do not know their base
        losses = losses.clone()
    setattr(losses, _COPIES, ranks)
    return losses


@dataclass(frozen=True)
class Split:
    """How a call is spread over ``mesh``. ``tokens`` places the labels, and ``vocab_group`` splits the vocabulary."""

    mesh: Any
    tokens: list[Any]
    vocab_group: Any

    def own_targets(self, targets: Tensor) -> Tensor:
        return _own_part(targets, self.mesh, self.tokens).contiguous()

    def gathered(self, losses: Tensor, shape: torch.Size) -> Tensor:
        """A replicated DTensor of all tokens' losses, from this rank's."""
        api, stride = _api(), torch.empty(shape, device="meta").stride()
        placed = api.DTensor.from_local(losses, self.mesh, self.tokens, run_check=False, shape=shape, stride=stride)
        result: Tensor = api.DTensor.from_local(placed.full_tensor(), self.mesh, run_check=False)
        return result


def split_logits(logits: Any) -> tuple[Split, Tensor]:
    """How sharded logits are spread, and this rank's part."""
    api, last = _api(), logits.ndim - 1
    dims = _sharded_dims("logits", logits, range(logits.ndim), "Replicate() or Shard()")
    tokens = [api.Replicate() if dim in (None, last) else api.Shard(dim) for dim in dims]
    axis = _vocab_axis("logits", logits, dims, last)
    group = None if axis is None else logits.device_mesh.get_group(axis)
    return Split(logits.device_mesh, tokens, group), logits.to_local().detach()


def split_head(hidden: Any, weight: Any, bias: Any) -> tuple[Split, Tensor, Tensor, Tensor | None]:
    """How a head with a DTensor for its input or weight is spread, and this rank's part of the three."""
    api, axis = _api(), None
    if is_dtensor(weight):
        axis = _vocab_axis("weight", weight, _sharded_dims("weight", weight, range(1), "Replicate() or Shard(0)"), 0)
    if is_dtensor(hidden):
        mesh = hidden.device_mesh
        dims = _sharded_dims("hidden", hidden, range(hidden.ndim - 1), "Replicate(), or Shard() over tokens")
        if axis is not None and weight.device_mesh != mesh:
            raise ValueError(f"weight is on {weight.device_mesh}; expected {mesh}, where hidden is")
        # Under sequence parallelism, the ranks that split the vocabulary first gather their tokens, as the head does.
        tokens = [api.Replicate() if dim is None or at == axis else api.Shard(dim) for at, dim in enumerate(dims)]
        hidden = _detached(hidden).redistribute(mesh, tokens).to_local()
    elif axis is None:
        raise ValueError(
            f"weight is a DTensor placed as {weight.placements} and hidden is a plain tensor, so it is unknown whether "
            "the ranks hold the same tokens. Pass hidden as a DTensor if they do, and `weight.to_local()` if not"
        )
    else:
        # Along any other axis of the mesh, plain hidden states are each rank's own.
        mesh, tokens = weight.device_mesh, [api.Replicate()]
        if mesh.ndim > 1:
            mesh = api.DeviceMesh.from_group(mesh.get_group(axis), mesh.device_type)
    bias = whole(bias)
    if axis is None:
        return Split(mesh, tokens, None), hidden, whole(weight), bias
    if bias is not None:
        bias = _own_part(bias, weight.device_mesh, weight.placements)
    split, own = Split(mesh, tokens, weight.device_mesh.get_group(axis)), weight.to_local()
    if bias is not None and len(bias) != len(own):
        raise ValueError(f"weight has {len(own)} rows on this rank; expected {len(bias)}, as torch.chunk splits it")
    return split, hidden, own, bias


def _sharded_dims(name: str, tensor: Any, allowed: range, expected: str) -> list[int | None]:
    """For each axis of the mesh, the dimension that it splits, if any."""
    dims = []
    for placement in tensor.placements:
        # The exact class, since FSDP's strided shards are not consecutive.
        dim = placement.dim % tensor.ndim if type(placement) is _api().Shard else None
        if not placement.is_replicate() and dim not in allowed:
            raise ValueError(
                f"{name} is a DTensor placed as {tensor.placements}; expected {expected}, not {placement!r}. "
                "Redistribute it, or pass full_tensor() and give the metric the data-parallel process_group"
            )
        dims.append(dim)
    return dims


def _vocab_axis(name: str, tensor: Any, dims: list[int | None], vocab_dim: int) -> int | None:
    if dims.count(vocab_dim) > 1:
        raise ValueError(
            f"{name} is a DTensor placed as {tensor.placements}; expected one axis of the mesh to split the "
            "vocabulary, not several. Redistribute it"
        )
    return dims.index(vocab_dim) if vocab_dim in dims else None


def _own_part(values: Tensor, mesh: Any, placements: Any) -> Tensor:
    """This rank's shard of values that every rank has. No collective."""
    copies = _api().DTensor.from_local(values.detach(), mesh, run_check=False)
    part: Tensor = copies.redistribute(mesh, placements).to_local()
    return part


def _detached(tensor: Any) -> Any:
    """In inference mode, recent torch cannot ``detach`` a DTensor that was made outside it, such as a weight."""
    layout = {"run_check": False, "shape": tensor.shape, "stride": tensor.stride()}
    return _api().DTensor.from_local(tensor.to_local().detach(), tensor.device_mesh, tensor.placements, **layout)


def _api() -> Any:
    if torch.__version__ < "2.5":
        raise ValueError("a sharded DTensor needs torch 2.5 or newer; pass to_local() of it, with vocab_group")
    from torch.distributed import tensor

    return tensor
