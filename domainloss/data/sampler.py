"""The sampler of ``MixtureLoader``: the delivered position, which a checkpoint stores, and those prefetched past it."""

import hashlib
import math
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from domainloss._checks import VERSION_KEY, as_integer, check_same_names, check_stored, listed
from domainloss.data.base import DomainDatasets, RankSampler, SampleRef
from domainloss.data.order import SampleOrder, Window
from domainloss.data.picker import DomainPicker, Draws, ExhaustedError, Position
from domainloss.domains import by_name, normalised

HOW_TO_RESUME = "To resume, call its `load_state_dict`, and give a transformers Trainer `ignore_data_skip=True`."


class MixtureSampler(RankSampler):
    def __init__(self, loader: Any, datasets: DomainDatasets, proportions: Any, seed: int, on_exhausted: str) -> None:
        super().__init__(datasets, loader._process_group)
        self.loader = loader  # for its batch size and epoch length
        if on_exhausted not in ("repeat", "drop", "raise"):
            raise ValueError(f"Expected `on_exhausted` to be 'repeat', 'drop' or 'raise', but got {on_exhausted!r}.")
        self.names, self.sizes, self.on_exhausted = datasets.names, datasets.sizes, on_exhausted
        self.seed = as_integer(seed, "`seed`")
        self._orders, self.layouts = [], []
        for name, dataset, size in zip(self.names, datasets.datasets, self.sizes, strict=True):
            shard_sizes = [int(samples) for samples in getattr(dataset, "shard_sizes", [size])]
            window = as_integer(getattr(dataset, "shard_window", 2), f"`shard_window` of {name!r}", minimum=1)
            if sum(shard_sizes) != size:
                raise ValueError(f"Expected `shard_sizes` of {name!r} to sum to {size}, but got {sum(shard_sizes)}.")
            self._orders.append(SampleOrder(shard_sizes, window, f"{self.seed}/{name}"))
            digest = hashlib.blake2b(repr(shard_sizes).encode(), digest_size=4).hexdigest()
            self.layouts.append("1" if len(shard_sizes) == 1 else f"{len(shard_sizes)} ({digest}), {window} at a time")
        self._prefetchers = {i: d for i, d in enumerate(datasets.datasets) if hasattr(d, "plan_shards") and len(d)}
        self.delivered = self.resumed_at = Position((0,) * len(self.names), (0,) * len(self.names))
        self.batches_in_epoch = 0
        # The batches in flight: first `stale` ones from before a change, then those that end at `prefetched`.
        self.stale = 0
        self.prefetched: deque[Position] = deque()
        self.expects_iter = False
        self.set_proportions(self.checked(proportions))

    def checked(self, proportions: Any) -> dict[str, float]:
        shares = normalised(by_name(proportions, self.names, "`proportions`"))
        if empty := [name for name, size in zip(self.names, self.sizes, strict=True) if size == 0 and shares[name] > 0]:
            raise ValueError(f"The datasets of {listed(empty)} are empty, but have a share. Fill them, or make it 0.")
        return shares

    def set_proportions(self, proportions: dict[str, float]) -> None:
        self.proportions = proportions
        self._picker = DomainPicker(proportions, self.sizes, self.on_exhausted)
        self.stale += len(self.prefetched)
        self.prefetched.clear()
        self._windows: dict[int, tuple[Window, Window]] = {}  # by domain: those last delivered and prefetched from

    def next_batch(self) -> Draws | None:
        """The global batch after those in flight, or ``None`` when the data has run out."""
        size = self.loader.batch_size * self.num_replicas
        draws = self._picker.draw(self.prefetched[-1] if self.prefetched else self.delivered, size)
        return draws if len(draws.domains) >= (size if self.loader.drop_last else self.num_replicas) else None

    def epoch_is_full(self) -> bool:
        length = self.loader.epoch_batches
        return length is not None and self.batches_in_epoch + len(self.prefetched) >= length

    def __iter__(self) -> Iterator[SampleRef]:
        """This rank's contiguous slice of each global batch. Runs in the main process, ahead of the workers."""
        if not self.expects_iter:
            raise RuntimeError(
                "Another DataLoader is using a MixtureLoader's sampler, as after `accelerator.prepare` or "
                f"`skip_first_batches`. Iterate the MixtureLoader itself: it already splits by rank. {HOW_TO_RESUME}"
            )
        self.expects_iter, self._windows = False, {}
        with suppress(ExhaustedError):  # not an error until that batch is due: the proportions may change before
            while not self.epoch_is_full() and (draws := self.next_batch()):
                self.prefetched.append(draws.end)
                self._plan_shards(draws.end)
                rows = len(draws.domains) // self.num_replicas
                mine = slice(self.rank * rows, (self.rank + 1) * rows)
                for domain, number in zip(draws.domains[mine], draws.numbers[mine], strict=True):
                    yield SampleRef(domain, self._orders[domain][number])
                if rows < self.loader.batch_size:
                    return

    def __len__(self) -> int:
        return int(len(self.loader) * self.loader.batch_size)

    def _plan_shards(self, prefetched: Position) -> None:
        """When any shard window changes, sends every dataset a new prefetch plan, so that their due times compare."""
        drawn = self.delivered.drawn
        spans = {i: (drawn[i], max(drawn[i], prefetched.drawn[i] - 1)) for i in self._prefetchers}
        within = [spans[i][0] < old.end and spans[i][1] < new.end for i, (old, new) in self._windows.items()]
        if within and all(within):
            return
        for i, (first, last) in spans.items():
            order, share = self._orders[i], self.proportions[self.names[i]]
            old, new = self._windows[i] = order.window_at(first), order.window_at(last)
            end = 0 if share == 0 else math.inf if self.on_exhausted == "repeat" else order.size
            due = dict.fromkeys(old.shards, -1.0) if old.start < end else {}  # only batches in flight need these
            if new.end < end:
                due |= dict.fromkeys(order.window_at(new.end).shards, (new.end - last) / share)
            if new.start < end:
                due |= dict.fromkeys(new.shards, 0.0)
            self._prefetchers[i].plan_shards(due)

    def state_dict(self) -> dict[str, Any]:
        return {
            VERSION_KEY: 1,
            "seed": self.seed,
            "domains": list(self.names),
            "sizes": list(self.sizes),
            "shards": list(self.layouts),
            "proportions": list(self.proportions.values()),
            "drawn": list(self.delivered.drawn),
            "deficits": list(self.delivered.deficits),
            "batches_in_epoch": self.batches_in_epoch,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        own = self.state_dict()
        check_stored(state, "a loader state", *own)
        check_same_names(state["domains"], self.names, "the loader state")
        if tuple(state["domains"]) != self.names:
            raise ValueError(f"The loader state has its domains in the order {listed(state['domains'])}. Keep that.")
        if state["seed"] != self.seed:
            raise ValueError(f"The loader state has seed {state['seed']}, but this loader has seed {self.seed}.")
        for key in ("sizes", "shards"):
            for name, stored, value in zip(self.names, state[key], own[key], strict=True):
                if stored != value:
                    raise ValueError(
                        f"The loader state is from other datasets: the {key} of {name!r} differ, {stored} then and "
                        f"{value} now."
                    )
        proportions = self.checked(state["proportions"])
        drawn, deficits = (
            by_name(state[key], self.names, f"the loader state's {key}") for key in ("drawn", "deficits")
        )
        position = Position(
            tuple(as_integer(count, "the loader state's drawn", minimum=0) for count in drawn.values()),
            tuple(as_integer(deficit, "the loader state's deficits") for deficit in deficits.values()),
        )
        self.batches_in_epoch = as_integer(state["batches_in_epoch"], "the loader state's batches_in_epoch", minimum=0)
        self.delivered = self.resumed_at = position
        self.set_proportions(proportions)
