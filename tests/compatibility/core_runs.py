"""Runs of the core objects. The release ran these to make the fixtures, so a change here needs new fixtures.

Inputs come from formulas, since a library's random numbers may change between its versions.
"""

import itertools
import math
from dataclasses import asdict

import torch
import torch.distributed.checkpoint as dcp

from domainloss import DomainCrossEntropy, ExcessLoss, Guard, Mixer, MixtureLoader, RunningLoss
from tests.compatibility.stored import climb_warnings

DOMAINS = ["web/en", "web/de", "code", "broken", "unseen"]


def described(report):
    results = {name: asdict(report[name]) for name in [*report.domains, "web"]}
    return results | {"overall": asdict(report.overall), "macro": report.macro, "worst": report.worst}


def feed(metric, step):
    """``broken`` has a NaN in step 1 and no other data. ``web/de`` comes in every third step."""
    ids = torch.tensor([0, 0, 2, 3 if step == 1 else 1 if step % 3 == 0 else 2])
    grid = torch.arange(24).reshape(4, 6)
    losses = ((grid * 7 + step * 5) % 23 + 1) / 8
    if step == 1:
        losses[3, 2] = math.nan
    labels = grid.masked_fill((grid + step) % 5 == 0, -100)
    metric.update_losses(losses, labels, ids, grid % 3 + 1)
    return metric


class MetricRun:
    def new(self):
        metric = DomainCrossEntropy(DOMAINS)
        metric.persistent(True)
        return metric

    def start(self):
        metric = self.new()
        for step in range(3):
            feed(metric, step)
        return metric

    def go_on(self, metric):
        return [described(metric.report()), described(feed(metric, 3).report())]


class RunningLossRun:
    def __init__(self, window):
        self.window = window

    def new(self):
        return RunningLoss(self.window)

    def start(self):
        running = self.new()
        for step in range(3):
            running.add(feed(DomainCrossEntropy(DOMAINS), step).report())
        return running

    def go_on(self, running):
        """Until every stored step has left the window."""
        seen = []
        for step in range(3, 9):
            seen.append([described(running.report()), [running.steps_since(name) for name in [*DOMAINS, "web"]]])
            running.add(feed(DomainCrossEntropy(DOMAINS), step).report())
        return seen


class MixerRun:
    """``code`` climbs from the first update, so the warning of the tenth is due three updates after the save."""

    def new(self):
        rule = ExcessLoss({"web": 2.0, "code": 1.0, "rare": 3.0}, step_size=0.3)
        return Mixer({"web": 0.7, "code": 0.1, "rare": 0.2}, rule, Guard(floor=0.07))

    def update(self, mixer, step):
        return mixer.update({"web": 2.0 + step / 64, "code": 2.0 - step / 64, "rare": None if step % 4 == 0 else 2.5})

    def start(self):
        mixer = self.new()
        for step in range(7):
            self.update(mixer, step)
        return mixer

    def go_on(self, mixer):
        seen = {"proportions": [mixer.proportions], "held": [], "limited": [], "climbs": []}
        for step in range(7, 12):
            with climb_warnings() as climbs:
                decision = self.update(mixer, step)
            seen["proportions"].append(decision.proportions)
            seen["held"].append(list(decision.held))
            seen["limited"].append(list(decision.limited))
            seen["climbs"].append(climbs)
        return seen


class Sharded(list):
    shard_window = 2

    def __init__(self, first, shard_sizes):
        super().__init__({"row": first + row} for row in range(sum(shard_sizes)))
        self.shard_sizes = shard_sizes


class LoaderRun:
    """Saved in the middle of its second epoch, after a change of proportions and more than one pass over ``rare``."""

    def __init__(self, on_exhausted="repeat"):
        self.on_exhausted = on_exhausted

    def datasets(self):
        return {"web": Sharded(0, [9, 7, 8, 9, 5]), "code": Sharded(100, [6, 6, 5]), "rare": list(Sharded(200, [3]))}

    def new(self):
        return MixtureLoader(self.datasets(), [0.6, 0.3, 0.1], 4, 7, self.on_exhausted, epoch_batches=5)

    def start(self):
        loader = self.new()
        list(loader)
        loader.set_proportions([0.37, 0.22, 0.41])
        list(itertools.islice(loader, 2))
        return loader

    def go_on(self, loader):
        seen = {"proportions": loader.proportions, "passes": loader.passes}
        epochs = [[{key: value.tolist() for key, value in batch.items()} for batch in loader] for _ in range(2)]
        return seen | {"epochs": epochs, "passes_after": loader.passes}


JSON_RUNS = {
    "running_loss": RunningLossRun(5),
    "running_loss_without_window": RunningLossRun(None),
    "mixer": MixerRun(),
    "loader": LoaderRun(),
    "loader_that_drops": LoaderRun("drop"),
}
DISTRIBUTED_RUNS = {"metric": MetricRun(), "mixer": MixerRun(), "loader": LoaderRun()}


def save_distributed(stateful, folder):
    save = dcp.save if hasattr(dcp, "save") else dcp.save_state_dict
    save({"object": stateful.state_dict()}, storage_writer=dcp.FileSystemWriter(str(folder)), no_dist=True)


def load_distributed(stateful, folder):
    state = {"object": stateful.state_dict()}
    load = dcp.load if hasattr(dcp, "load") else dcp.load_state_dict
    load(state, storage_reader=dcp.FileSystemReader(str(folder)), no_dist=True)
    stateful.load_state_dict(state["object"])
    return stateful
