"""Packed rows: one stream of tokens cut to a fixed length, with the boundaries of its documents."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import Dataset

from domainloss._checks import as_integer

IGNORE_INDEX = -100


class RawRow(NamedTuple):
    """A row as it is stored, without padding. A piece is the part of a document that lies in the row."""

    length: int
    tokens: NDArray[Any]
    piece_lengths: list[int]
    labels: NDArray[Any] | None = None

    def as_sample(self) -> dict[str, Tensor]:
        return {key: values[0] for key, values in stack_rows([self]).items()}


def stack_rows(rows: Sequence[RawRow]) -> dict[str, Tensor]:
    """A batch of rows of one length. Filling it in place costs a fraction of making each row and collating them."""
    length = rows[0].length
    input_ids, labels, position_ids, sequence_id = (np.empty(len(rows) * length, np.int64) for _ in range(4))
    counting, starts, start = np.arange(length), [], 0
    for row in rows:
        end, padding = start + len(row.tokens), length - len(row.tokens)
        input_ids[start:end] = row.tokens
        labels[start:end] = input_ids[start:end] if row.labels is None else row.labels
        pieces = row.piece_lengths
        if padding:
            input_ids[end : end + padding], labels[end : end + padding] = 0, IGNORE_INDEX
            pieces = [*pieces, padding]  # not -1 in `sequence_id`, which llm-foundry accepts only with a mask
        for number, size in enumerate(pieces):
            starts.append(start)
            position_ids[start : start + size] = counting[:size]
            sequence_id[start : start + size] = number
            start += size
    labels[starts] = IGNORE_INDEX  # nothing in the row predicts a piece's first token
    batch = {"input_ids": input_ids, "labels": labels, "position_ids": position_ids, "sequence_id": sequence_id}
    return {key: torch.from_numpy(values.reshape(-1, length)) for key, values in batch.items()}


class PackedRows(Dataset[dict[str, Tensor]], ABC):
    """A map-style dataset of rows of ``length`` tokens."""

    num_tokens: int

    def __init__(self, length: int) -> None:
        self.length = as_integer(length, "`length`", minimum=2)

    def __len__(self) -> int:
        return -(-self.num_tokens // self.length)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        if not -len(self) <= operator.index(index) < len(self):
            raise IndexError(f"There is no row {index} among {len(self)}.")
        return self.raw_row(operator.index(index) % len(self)).as_sample()

    def raw_row(self, index: int) -> RawRow:
        start = index * self.length
        return self._read(start, min(start + self.length, self.num_tokens))

    @abstractmethod
    def _read(self, start: int, stop: int) -> RawRow:
        """The tokens from ``start`` up to ``stop`` of the whole stream."""
