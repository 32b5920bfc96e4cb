"""A row's bytes as token ids. MDS does not record their type, so the given one is checked against the values."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

TOKEN_DTYPES = ("uint16", "int32", "uint32", "int64")
_MAX_VOCABULARY = 1 << 22


def as_tokens(value: Any, dtype: np.dtype[Any], where: str) -> NDArray[Any]:
    if isinstance(value, bytes):
        if len(value) % dtype.itemsize:
            raise ValueError(f"`token_dtype` is {dtype.name!r}, but a row of {where} has {len(value)} bytes.")
        return np.frombuffer(value, dtype)
    if isinstance(value, np.ndarray) and value.ndim == 1 and value.dtype.kind in "iu":
        return value
    got = f"{value.dtype} of shape {value.shape}" if isinstance(value, np.ndarray) else type(value).__name__
    raise ValueError(f"Expected the 'tokens' of {where} to be bytes or a vector of integers, but got {got}.")


def check_dtype(rows: Sequence[Any], dtype: np.dtype[Any], where: str) -> None:
    """Narrow ids read as wide ones are huge. Wide ids read as narrow ones are padded with zeros at a fixed stride."""
    tokens = np.concatenate([as_tokens(row, dtype, where) for row in rows])
    if len(tokens) and not 0 <= tokens.min() <= tokens.max() < _MAX_VOCABULARY:
        raise ValueError(
            f"With `token_dtype` {dtype.name!r}, {where} has token ids from {tokens.min()} to {tokens.max()}, which "
            "fit no vocabulary. It was probably written with a narrower type, such as 'uint16'."
        )
    for wider, enough in ((np.dtype("int64"), 2), (np.dtype("uint32"), 8)):
        if wider.itemsize > dtype.itemsize and all(isinstance(r, bytes) and len(r) % wider.itemsize == 0 for r in rows):
            ids = tokens.view(wider)
            # A toy vocabulary in uint16 also makes small 32-bit values, but then the low halves are as small.
            small = _MAX_VOCABULARY if wider.itemsize == 8 else 1 << (18 if (ids & 0xFFFF).max(initial=0) > 255 else 16)
            if np.count_nonzero(ids) >= enough and 0 <= ids.min() <= ids.max() < small:
                raise ValueError(
                    f"`token_dtype` is {dtype.name!r}, but {where} was written as {wider.name!r}: its ids would be "
                    f"read as {tokens[:8].tolist()}. Pass token_dtype={wider.name!r}."
                )
