"""How far a mixture has been delivered, how far it has been prefetched, and the stored form of the first."""

import hashlib
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from domainloss._checks import VERSION_KEY, as_integer, check_same_names, check_stored, listed
from domainloss._ranks import World
from domainloss.data.base import DomainDatasets, Ticket
from domainloss.data.lookahead import Lookahead
from domainloss.data.order import SampleOrder
from domainloss.data.schedule import Draws, Position, Schedule
from domainloss.domains import by_name, normalised


@dataclass
class Prefetch:
    """One iteration's batches in flight, oldest first: the position after each, or ``None`` once it is out of date."""

    position: Position
    in_flight: deque[Position | None] = field(default_factory=deque)
    wanted: int = 0


class Cursor:
    def __init__(self, datasets: DomainDatasets, proportions: Any, seed: int, on_exhausted: str) -> None:
        if on_exhausted not in ("repeat", "drop", "raise"):
            raise ValueError(f"Expected `on_exhausted` to be 'repeat', 'drop' or 'raise', but got {on_exhausted!r}.")
        self.names, self.sizes, self.on_exhausted = datasets.names, datasets.sizes, on_exhausted
        self.seed = as_integer(seed, "`seed`")
        self._orders, self._layouts = [], []
        for name, dataset, size in zip(self.names, datasets.datasets, self.sizes, strict=True):
            shard_sizes = [int(samples) for samples in getattr(dataset, "shard_sizes", [size])]
            window = as_integer(getattr(dataset, "shard_window", 2), f"`shard_window` of {name!r}", minimum=1)
            if sum(shard_sizes) != size:
                raise ValueError(
                    f"Expected the `shard_sizes` of {name!r} to sum to {size}, but got {sum(shard_sizes)}."
                )
            self._orders.append(SampleOrder(shard_sizes, window, f"{self.seed}/{name}"))
            digest = hashlib.blake2b(repr(shard_sizes).encode(), digest_size=4).hexdigest()
            self._layouts.append("1" if len(shard_sizes) == 1 else f"{len(shard_sizes)} ({digest}), {window} at a time")
        self._lookahead = Lookahead(datasets.datasets, self._orders, repeats=on_exhausted == "repeat")
        self.delivered = Position((0,) * len(self.names), (0,) * len(self.names))
        self.resumed_at = self.delivered
        self.batches_in_epoch = 0
        self.prefetch = Prefetch(self.delivered)
        self.set_proportions(self.checked(proportions))

    def checked(self, proportions: Any) -> dict[str, float]:
        shares = normalised(by_name(proportions, self.names, "`proportions`"))
        if empty := [name for name, size in zip(self.names, self.sizes, strict=True) if size == 0 and shares[name] > 0]:
            raise ValueError(f"The datasets of {listed(empty)} are empty, but have a share. Fill them, or make it 0.")
        return shares

    def set_proportions(self, proportions: dict[str, float]) -> None:
        self.proportions = proportions
        self._schedule = Schedule(list(proportions.values()), self.sizes, self.on_exhausted)
        prefetch = self.prefetch
        prefetch.position, prefetch.wanted = self.delivered, 0
        prefetch.in_flight = deque([None] * len(prefetch.in_flight))

    def next_batch(self, start: Position, batch_size: int, ranks: int, drop_last: bool) -> Draws | None:
        """The global batch after ``start``. ``None`` when the data has run out; an error where that was asked for."""
        draws = self._schedule.draw(start, batch_size * ranks)
        if draws.exhausted is not None:
            raise ExhaustedError(
                f"Domain {self.names[draws.exhausted]!r} is exhausted: all its {self.sizes[draws.exhausted]} samples "
                "are used. Lower its share, or set `on_exhausted` to 'repeat' or 'drop'."
            )
        return draws if len(draws.domains) >= (batch_size * ranks if drop_last else ranks) else None

    def tickets(self, draws: Draws, world: World) -> Iterator[Ticket]:
        """This rank's contiguous slice of a global batch."""
        self._lookahead.tell(self.delivered, draws.end, list(self.proportions.values()))
        rows = len(draws.domains) // world.size
        mine = slice(world.rank * rows, (world.rank + 1) * rows)
        for domain, number in zip(draws.domains[mine], draws.numbers[mine], strict=True):
            yield Ticket(domain, self._orders[domain][number])

    def settings(self) -> dict[str, object]:
        """What the order of the samples depends on, besides the names, sizes and proportions."""
        return {
            "seed": self.seed,
            "on_exhausted": self.on_exhausted,
            "shards": self._layouts,
            "samples drawn before the resume": self.resumed_at.drawn,
        }

    def state_dict(self) -> dict[str, Any]:
        return {
            VERSION_KEY: 1,
            "seed": self.seed,
            "domains": list(self.names),
            "sizes": list(self.sizes),
            "shards": list(self._layouts),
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


class ExhaustedError(RuntimeError):
    """The loader has no samples left to give."""
