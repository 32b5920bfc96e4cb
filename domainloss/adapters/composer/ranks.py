"""Which of a Trainer's ranks share the data, and whether they are all set up alike."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch.distributed as dist
from composer import State

from domainloss._agreement import check_ranks_agree
from domainloss._checks import listed
from domainloss._ranks import from_all_ranks, global_ranks
from domainloss.data import MixtureLoader
from domainloss.data.base import DomainLoader


def check_ranks(state: State, loaders: Sequence[object], settings: Mapping[str, object]) -> None:
    """Raise on all ranks if they differ in ``settings`` or in our loaders."""
    # The kinds come first, since only our loaders take part in the collectives below.
    kinds = [type(loader).__name__ if isinstance(loader, DomainLoader) else "another loader" for loader in loaders]
    check_ranks_agree("The Trainer", {"loaders": kinds, **settings})
    errors, groups = [], _data_parallel_ranks(state)
    for loader in loaders:
        try:
            if isinstance(loader, MixtureLoader) and loader._mixture.is_scheduled:
                loader.check_ranks()
            elif isinstance(loader, MixtureLoader):
                loader.set_proportions(loader.proportions)
            elif isinstance(loader, DomainLoader):
                loader._check_ranks()
        except ValueError as error:
            errors.append(str(error))
        if groups and isinstance(loader, DomainLoader) and global_ranks(loader._process_group) not in groups:
            errors.append(
                f"Tensor-parallel ranks need the same rows, but the {type(loader).__name__} gives each its own. Pass "
                f"it the data-parallel group as `process_group`, such as that of the ranks {listed(groups[0])}."
            )
    # The ranks outside a loader's `process_group` have to stop too.
    if message := next(filter(None, from_all_ranks("\n".join(errors))), None):
        raise ValueError(message)


def data_parallel_group(state: State) -> Any:
    """``None`` where that is all ranks. Otherwise it makes the groups, so every rank must call it."""
    groups = _data_parallel_ranks(state)
    return dist.new_subgroups_by_enumeration(groups)[0] if groups else None


def _data_parallel_ranks(state: State) -> list[list[int]]:
    """Under tensor parallelism, each group of ranks that together see every row once."""
    mesh: Any = getattr(state, "device_mesh", None)  # Composer 0.16 has none
    names = list(getattr(mesh, "mesh_dim_names", None) or ())
    if "tensor_parallel" not in names:
        return []
    groups: list[list[int]] = mesh.mesh.movedim(names.index("tensor_parallel"), 0).flatten(1).tolist()
    return groups if len(groups) > 1 else []
