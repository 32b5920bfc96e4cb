"""Every sample of every domain once, on any number of ranks."""

import itertools
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from domainloss.data.base import Collate, DomainDatasets, DomainLoader, RankSampler, SampleRef


class EvalLoader(DomainLoader):
    """Takes one sample from each domain in turn, so that an eval cut short still sees them all.

    Ranks get equally many rows: the last row of some is a repeat with its ``labels`` set to ``ignore_index``.

    Args:
        datasets: A map-style dataset of dict samples for each domain. One may be empty.
        batch_size: Samples per rank.
        domain_key: Where each batch gets its domain ids, which index ``.domains``.
        ignore_index: The label of the rows that even out the ranks.
        process_group: The ranks that share the data, if not all.
        sample_key: Where each batch gets each row's index in its own dataset. A row that evens out the ranks has
            that of the sample it repeats.
        dataloader_kwargs: Those of ``DataLoader``, such as ``num_workers`` and ``collate_fn``.
    """

    def __init__(
        self,
        datasets: Mapping[str, Any],
        batch_size: int,
        domain_key: str = "domain",
        *,
        ignore_index: int = -100,
        process_group: Any = None,
        sample_key: str | None = None,
        **dataloader_kwargs: Any,
    ) -> None:
        joined = DomainDatasets(datasets)
        if len(joined) == 0:
            raise ValueError("Expected `datasets` to have at least one sample, but every domain is empty.")
        if dataloader_kwargs.get("drop_last"):
            raise ValueError("EvalLoader counts every sample once: remove `drop_last=True`.")
        sampler = _Interleaved(joined, process_group)
        uneven = len(joined) % sampler.num_replicas != 0
        collate = _MaskPadding(dataloader_kwargs.pop("collate_fn", None), domain_key, sample_key, ignore_index, uneven)
        super().__init__(sampler, batch_size, collate, **dataloader_kwargs)


class _Interleaved(RankSampler):
    """Pads where ``DistributedSampler`` does, at the end of the last ranks, because Composer strips those rows."""

    def __len__(self) -> int:
        return -(-len(self.dataset) // self.num_replicas)

    @property
    def total_size(self) -> int:  # type: ignore[override]
        return len(self) * self.num_replicas

    def __iter__(self) -> Iterator[SampleRef]:
        padding = itertools.repeat(next(self._refs())._replace(padding=True))
        padded = itertools.chain(self._refs(), padding)
        return itertools.islice(padded, self.rank, self.total_size, self.num_replicas)

    def _refs(self) -> Iterator[SampleRef]:
        sizes = self.dataset.sizes
        live = list(range(len(sizes)))
        for sample in range(max(sizes)):
            live = [domain for domain in live if sample < sizes[domain]]
            yield from (SampleRef(domain, sample) for domain in live)


@dataclass(frozen=True)
class _MaskPadding(Collate):
    ignore_index: int
    uneven: bool

    def __call__(self, items: Sequence[tuple[SampleRef, Any]]) -> MutableMapping[str, Any]:
        batch = super().__call__(items)
        padded = items[-1][0].padding
        # Ranks without padding check too, so that all of them stop, and at the first batch.
        if (padded or self.uneven) and not isinstance(batch.get("labels"), Tensor):
            raise ValueError(
                "The samples do not divide evenly over the ranks, so EvalLoader needs a tensor under 'labels' to mark "
                f"the extra rows as ignored. The batch has {list(batch)}: add 'labels' in the dataset or `collate_fn`."
            )
        if padded:
            batch["labels"] = batch["labels"].long().clone()  # they may be the same tensor as the inputs
            batch["labels"][-1] = self.ignore_index
        return batch
