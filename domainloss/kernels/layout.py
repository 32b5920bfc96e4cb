"""What every backend reads and writes: a batch, the table of sums, and the partial sums of a slice of the vocabulary.

The table is float64, with one row per domain and a last row of fault counts. Every entry is additive, so batches, ranks
and roll-ups all combine by addition. The order of the columns is part of the stored metric state.
"""

from enum import IntEnum
from typing import NamedTuple

from torch import Tensor


class Batch(NamedTuple):
    """What is added to the table. The tensors are plain ``[rows, length]``."""

    losses: Tensor
    labels: Tensor
    domain_ids: Tensor
    num_bytes: Tensor | None
    sequence_ids: Tensor | None
    last_label: int  # the largest that is in range
    ignore_index: int
    shift_labels: bool


class Column(IntEnum):
    """Columns of a domain's row. S and n are the loss sum and token count of one domain within one sequence."""

    LOSS = 0  # sum of S; a non-finite token loss adds 0 here and 1 to NON_FINITE_TOKENS
    TOKENS = 1  # sum of n, non-finite tokens included
    SEQUENCES = 2  # how many n are above 0
    NON_FINITE_TOKENS = 3
    LOSS_SQUARED = 4  # sum of S * S
    LOSS_BY_TOKENS = 5  # sum of S * n
    TOKENS_SQUARED = 6  # sum of n * n
    BYTES = 7
    TOKENS_WITH_BYTES = 8


class Fault(IntEnum):
    """Columns of the last row: scored tokens that were left out of the domains' rows, by their first fault."""

    LABEL = 0  # negative, or not below the vocabulary size where that is known
    DOMAIN_ID = 1
    NUM_BYTES = 2  # negative


class Partial(IntEnum):
    """The three float32 numbers per token to which a slice of the vocabulary reduces."""

    PICKED = 0  # the label's logit, or 0 if the label is in another slice
    PEAK = 1  # finite unless a logit is +inf or NaN, and no logit is above it
    OTHERS = 2  # sum of exp(logit - PEAK) without the label, whose term of 1 would round away a small loss


IGNORED = -(2**63)  # the target of a token whose logits need not be read
