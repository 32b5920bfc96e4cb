"""The few things that this package asks of torch.distributed."""

import os
from collections import deque
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")

# Gloo's thread lets go of a tensor some time after the collective has returned. As its last owner it would need the
# GIL, which `destroy_process_group` holds while it waits for that thread (torch 2.0 and 2.7), and the rank would hang.
_recent_sums: deque[Tensor] = deque(maxlen=2)  # gloo has two such threads


@dataclass(frozen=True)
class World:
    rank: int
    size: int


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def world(group: Any = None) -> World:
    if is_distributed():
        return World(dist.get_rank(group), dist.get_world_size(group))
    # Loaders are often built, and asked for their length, before the trainer starts the process group.
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        return World(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))
    return World(0, 1)


def sum_over_ranks(values: Tensor, group: Any = None) -> Tensor:
    """The sum, in one collective, on the device of ``values``, which stay as they are."""
    if not is_distributed() or dist.get_world_size(group) == 1:
        return values
    # The device follows from the group alone: a rank that saw no batch still has its values on the CPU.
    on_gpu = "nccl" in str(dist.get_backend(group))
    device = values.device
    if on_gpu and not values.is_cuda:
        device = torch.device("cuda", torch.cuda.current_device())
    elif not on_gpu and values.is_cuda:
        device = torch.device("cpu")
    total = values.to(device, copy=True)
    dist.all_reduce(total, group=group)
    _recent_sums.append(total)
    return total.to(values.device)


def from_first_rank(value: T, group: Any = None) -> T:
    if not is_distributed() or dist.get_world_size(group) == 1:
        return value
    box = [value]
    dist.broadcast_object_list(box, src=0 if group is None else dist.get_global_rank(group, 0), group=group)
    return box[0]


def from_all_ranks(value: T) -> list[T]:
    if not is_distributed() or dist.get_world_size() == 1:
        return [value]
    values = [value] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values
