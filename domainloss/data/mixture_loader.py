"""Batches drawn from several domains, at proportions that can change between any two of them."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from domainloss._checks import as_integer
from domainloss._ranks import from_first_rank, world
from domainloss.data.base import Collate, DomainDatasets, DomainLoader, RankSampler, Ticket
from domainloss.data.cursor import Cursor, ExhaustedError, Prefetch
from domainloss.data.schedule import Draws, Position


class MixtureLoader(DomainLoader):
    """A deterministic, resumable ``DataLoader`` over a mixture. A new ``iter()`` goes on where the last stopped.

    Args:
        datasets: A map-style dataset of dict samples for each domain.
        proportions: Each domain's share of the samples. They are normalised.
        batch_size: Samples per rank.
        seed: Picks the order within each domain. The same on all ranks.
        on_exhausted: What follows a domain's last sample: ``repeat`` shuffles it anew, ``drop`` gives its share to
            the others, ``raise`` stops with an error.
        domain_key: Where each batch gets its domain ids, which index ``.domains``.
        epoch_batches: The loader's length. Without it, the loader is endless.
        process_group: The ranks that share the data, if not all.
        dataloader_kwargs: Those of ``DataLoader``, such as ``num_workers`` and ``collate_fn``.

    Example:
        >>> data = {"cc": [{"x": 0}] * 9, "wiki": [{"x": 1}] * 9}
        >>> loader = MixtureLoader(data, {"cc": 0.75, "wiki": 0.25}, batch_size=4)
        >>> next(iter(loader))["domain"].bincount()
        tensor([3, 1])
    """

    def __init__(
        self,
        datasets: Mapping[str, Any],
        proportions: Mapping[str, float] | Sequence[float],
        batch_size: int,
        seed: int = 0,
        on_exhausted: str = "repeat",
        domain_key: str = "domain",
        *,
        epoch_batches: int | None = None,
        process_group: Any = None,
        **dataloader_kwargs: Any,
    ) -> None:
        joined = _ResumableDatasets(datasets, self)
        self._cursor = Cursor(joined, proportions, seed, on_exhausted)
        self.epoch_batches = None if epoch_batches is None else as_integer(epoch_batches, "`epoch_batches`", minimum=1)
        self._process_group = process_group
        self._epoch_left_open = False
        collate = Collate(dataloader_kwargs.pop("collate_fn", None), domain_key)
        sampler = _Planner(joined, self)
        super().__init__(joined, sampler, batch_size, collate, self._cursor.seed, **dataloader_kwargs)

    @property
    def proportions(self) -> dict[str, float]:
        return dict(self._cursor.proportions)

    @property
    def passes(self) -> dict[str, float]:
        """How many times over each domain has been delivered, by all ranks together."""
        counts = zip(self.domains, self._cursor.delivered.drawn, self._cursor.sizes, strict=True)
        return {name: drawn / max(size, 1) for name, drawn, size in counts}

    def set_proportions(self, proportions: Mapping[str, float] | Sequence[float]) -> None:
        """Use these from the very next batch. Every rank must call it, and the values of rank 0 win.

        All ranks raise a ``ValueError`` if their loaders differ in anything else that the schedule depends on.
        """
        self._check_ranks(batch_size=self.batch_size, drop_last=bool(self.drop_last), **self._cursor.settings())
        outcome: dict[str, float] | Exception
        try:
            outcome = self._cursor.checked(proportions)
        except (TypeError, ValueError) as error:
            outcome = error  # raised after the collective, so that no rank is left waiting
        outcome = from_first_rank(outcome, self._process_group)
        if isinstance(outcome, Exception):
            raise outcome
        if outcome != self._cursor.proportions:
            self._cursor.set_proportions(outcome)

    def state_dict(self) -> dict[str, Any]:
        """The position after the last delivered batch, in builtins. It is the same on every rank."""
        return self._cursor.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a stored position, with any number of workers, and of ranks at the same global batch size."""
        self._cursor.load_state_dict(state)
        self._epoch_left_open = False

    def __len__(self) -> int:
        if self.epoch_batches is None:
            raise TypeError("This MixtureLoader is endless, so it has no length. Give it `epoch_batches`.")
        return self.epoch_batches

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        cursor = self._cursor
        left_open, self._epoch_left_open = self._epoch_left_open, False
        if self._epoch_is_full(0):
            cursor.batches_in_epoch = 0
            if left_open:
                return
        if self._next_batch(cursor.delivered) is None:
            # Yielding nothing would leave a trainer spinning through empty epochs.
            raise ExhaustedError(
                "Every domain with a share is exhausted. Train for less, or use on_exhausted='repeat'."
            )
        # The workers start anew only if they ran into an end that new proportions then took away, or if another
        # iterator was used in between.
        while not self._epoch_is_full(0) and self._next_batch(cursor.delivered) is not None:
            prefetch = cursor.prefetch = Prefetch(cursor.delivered)
            for batch in super().__iter__():
                position = prefetch.in_flight.popleft()
                if position is not None:
                    prefetch.wanted -= 1
                    cursor.delivered = position
                    cursor.batches_in_epoch += 1
                    yield batch
                    if cursor.prefetch is not prefetch:
                        break

    def _continue_epoch_at(self, batches: int) -> None:
        """For a trainer that counts batches itself. After an epoch's last it has yet to end it, and expects none."""
        self._cursor.batches_in_epoch = batches
        self._epoch_left_open = True

    def _epoch_is_full(self, planned: int) -> bool:
        return self.epoch_batches is not None and self._cursor.batches_in_epoch + planned >= self.epoch_batches

    def _next_batch(self, start: Position) -> Draws | None:
        return self._cursor.next_batch(start, self.batch_size or 1, world(self._process_group).size, self.drop_last)

    def _plan(self) -> Iterator[Ticket]:
        """Runs in the main process, as far ahead of the delivered position as the workers prefetch."""
        prefetch, ranks = self._cursor.prefetch, world(self._process_group)
        while not self._epoch_is_full(prefetch.wanted):
            try:
                draws = self._next_batch(prefetch.position)
            except ExhaustedError:
                return  # not an error until this batch is due: the proportions may change before that
            if draws is None:
                return
            prefetch.position = draws.end
            prefetch.in_flight.append(draws.end)
            prefetch.wanted += 1
            yield from self._cursor.tickets(draws, ranks)
            if len(draws.domains) < (self.batch_size or 1) * ranks.size:
                return


class _Planner(RankSampler):
    def __init__(self, datasets: DomainDatasets, loader: MixtureLoader) -> None:
        super().__init__(datasets, loader._process_group)
        self._loader = loader

    def __iter__(self) -> Iterator[Ticket]:
        return self._loader._plan()

    def __len__(self) -> int:
        return len(self._loader) * (self._loader.batch_size or 1)


class _ResumableDatasets(DomainDatasets):
    """Composer saves and restores a loader only through these two methods of its dataset."""

    def __init__(self, datasets: Mapping[str, Any], loader: MixtureLoader) -> None:
        super().__init__(datasets)
        self._loader = loader

    def state_dict(self, num_samples: int, from_beginning: bool) -> dict[str, Any]:
        state = self._loader.state_dict()
        if num_samples == 0:
            state["batches_in_epoch"] = 0
        return state

    def load_state_dict(self, state: Mapping[str, Any] | None) -> None:
        if state is not None:
            self._loader.load_state_dict(state)
            self._loader._continue_epoch_at(state["batches_in_epoch"])

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "_loader"}  # workers only read samples
