"""Set-ups that ``track_domains`` refuses before any time is spent."""

import random
from collections.abc import Mapping, Sized
from typing import Any

import numpy as np
import torch

from domainloss._checks import listed
from domainloss.domains import Domains


def check_set_up(trainer: Any, domains: Domains, domain_key: str) -> None:
    reserved = {"train", "eval", "test", *["aux"] * bool(getattr(trainer, "aux_loss_enabled", False))}
    for name in domains.names:
        if name in reserved or name.startswith(("eval_", "test_")):
            raise ValueError(f"The key '{name}_loss' would be taken for one of the Trainer's own. Rename {name!r}.")
    layout = getattr(trainer.accelerator, "parallelism_config", None)
    if any(getattr(layout, f"{kind}_size", 1) > 1 for kind in ("tp", "cp", "sp")):
        raise ValueError(
            "track_domains needs each rank to have whole samples of its own: no tensor or context parallelism."
        )
    advice = "Keep it when tokenizing, or set `domain_key`."
    if getattr(trainer.args, "packing", False):
        advice = "Packing drops it, and mixes domains in a row: set `packing=False`, and `padding_free=True`."
    evals = trainer.eval_dataset.values() if isinstance(trainer.eval_dataset, dict) else [trainer.eval_dataset]
    for dataset in [trainer.train_dataset, *evals]:
        columns = getattr(dataset, "column_names", None)
        # The training set shows a fault at the first step, but an eval set only hours later.
        if columns is None and dataset is not trainer.train_dataset:
            columns = _keys_of_first_sample(dataset)
        if columns is not None and domain_key not in columns:
            raise ValueError(
                f"track_domains needs the column {domain_key!r}, but a dataset has only {listed(columns)}. {advice}"
            )
        features = getattr(dataset, "features", None)
        labelled = getattr(features.get(domain_key), "names", None) if isinstance(features, Mapping) else None
        if labelled is not None and tuple(labelled) != domains.names[: len(labelled)]:
            raise ValueError(
                f"The column {domain_key!r} numbers its domains as {listed(labelled)}. Pass that as `domains`."
            )


def _keys_of_first_sample(dataset: Any) -> list[str] | None:
    if isinstance(dataset, torch.utils.data.IterableDataset) or not isinstance(dataset, Sized) or not len(dataset):
        return None
    # A dataset may draw random numbers, which would change the run.
    python_state, numpy_state = random.getstate(), np.random.get_state()
    with torch.random.fork_rng(devices=[]):
        sample = dataset[0]  # type: ignore[index]
    random.setstate(python_state)
    np.random.set_state(numpy_state)
    return list(sample) if isinstance(sample, Mapping) else None
