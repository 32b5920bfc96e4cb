"""Keeps a ``MixtureLoader``'s position true under Lightning, which tells a loader nothing but is on the stack."""

import inspect
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from domainloss._warnings import warn
from domainloss.data.picker import ExhaustedError


def in_step_with_lightning(loader: Any, batches: Iterator[Any]) -> Iterator[Any]:
    """Call from ``iter(loader)``. Outside Lightning's training loop, it returns ``batches``."""
    fit_loop, fetcher = _caller("lightning.pytorch.loops.fit_loop"), _caller("lightning.pytorch.loops.fetchers")
    if fit_loop is None or fetcher is None or fetcher is not fit_loop._data_fetcher:
        return batches
    if fit_loop._combined_loader.flattened != [loader]:
        warn("Combined with other loaders or wrapped, a MixtureLoader may skip or repeat batches at a resume.")
        return batches
    # After a checkpoint from the end of an epoch, Lightning leaves a loader at its start.
    if stored := getattr(fit_loop, "_combined_loader_states_to_load", None):  # older releases have none
        fit_loop._combined_loader._load_state_dicts(stored)
        stored.clear()
    # A batch fetched ahead would be saved as trained on, and would keep the proportions from before a change.
    fetcher.prefetch_batches = 0
    return _marking_the_last(loader, batches, fetcher)


def _marking_the_last(loader: Any, batches: Iterator[Any], fetcher: Any) -> Iterator[Any]:
    """Lightning fetches ahead only to learn which batch is the last."""
    for batch in batches:
        if loader.epoch_batches is None and loader._mixture.on_exhausted == "drop":
            with suppress(ExhaustedError):  # not an error until that batch is due
                fetcher.done = not (loader.sampler.prefetched or loader.sampler.next_batch())
        yield batch


def _caller(module: str) -> Any:
    """The nearest object with a method of ``module`` on the stack, under either of Lightning's package names."""
    names = module, module.replace("lightning.pytorch", "pytorch_lightning")
    frame = inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__") not in names:
        frame = frame.f_back
    return frame and frame.f_locals.get("self")
