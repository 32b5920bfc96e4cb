"""Flat token files as packed rows, through memory maps."""

import glob
import os
from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from domainloss._checks import as_integer, listed
from domainloss.data.rows import PackedRows, RawRow
from domainloss.data.token_formats import Index, TokenFile, describe
from domainloss.domains import Domains

Pattern = str | os.PathLike[str]

_MAPPED_FILES = 256  # each map holds a file descriptor, of which a process often gets only 1,024


def open_tokens(
    files: Mapping[str, Pattern | Sequence[Pattern]],
    length: int,
    *,
    token_dtype: DTypeLike | None = None,
    eos_id: int | None = None,
) -> dict[str, PackedRows]:
    """A dataset for each domain, with rows like those of ``pack``. Only the files' headers are read at the start.

    Args:
        files: Maps each name to a path or glob pattern, or a list of them. A domain's files are joined in sorted
            order. They are ``.bin``, bare or with Megatron's ``.idx`` or llm.c's header, or ``.npy``, with or without
            NumPy's header.
        length: Tokens in a row.
        token_dtype: The type of the ids in files that do not say. The default is uint16.
        eos_id: A document ends after each such token, besides where an index says so and at a file's end.
    """
    if not isinstance(files, Mapping):
        raise TypeError(f"Expected `files` to map each name to a pattern, but got {type(files).__name__}.")
    dtype = None if token_dtype is None else np.dtype(token_dtype)
    if dtype is not None and dtype.kind not in "iu":
        raise ValueError(f"Expected `token_dtype` to be an integer type, but got {dtype.name}.")
    eos_id = None if eos_id is None else as_integer(eos_id, "`eos_id`", minimum=0)
    datasets: dict[str, PackedRows] = {}
    for name, patterns in zip(Domains(files, "`files`").names, files.values(), strict=True):
        paths = _matches(name, [patterns] if isinstance(patterns, str | os.PathLike) else patterns)
        found = [file for path in paths if (file := _open(name, path, dtype, eos_id)).num_tokens]
        if not found:
            raise ValueError(f"The domain {name!r} has no tokens in its files {listed(map(str, paths))}.")
        datasets[name] = _FileRows(found, length, eos_id)
    return datasets


def _matches(name: str, patterns: Sequence[Pattern]) -> list[Path]:
    paths = set()
    for pattern in map(os.path.expanduser, patterns):
        matched = [pattern] if os.path.exists(pattern) else glob.glob(pattern, recursive=True)
        if not matched:
            raise ValueError(f"The pattern {pattern!r} of {name!r} matches no file. Include the .bin or .npy ending.")
        paths |= {Path(os.path.abspath(path)) for path in matched}
    return sorted({path.with_suffix(".bin") if path.suffix == ".idx" else path for path in paths})


def _open(name: str, path: Path, token_dtype: np.dtype[Any] | None, eos_id: int | None) -> TokenFile:
    try:
        if path.suffix not in (".bin", ".npy") or path.is_dir():
            raise ValueError("it is not a .bin or .npy file. Use a pattern such as 'folder/*.bin'.")
        file = describe(path, token_dtype)
        if eos_id is not None and file.dtype.kind != "f" and eos_id > np.iinfo(file.dtype).max:
            raise ValueError(f"`eos_id` is {eos_id}, which its {file.dtype.name} cannot hold. Check `token_dtype`.")
    except (ValueError, FileNotFoundError) as error:
        raise ValueError(f"Cannot read {path} for {name!r}: {error}") from error
    return file


class _FileRows(PackedRows):
    """Holds no map itself, so that it goes to a spawned worker as a list of paths."""

    def __init__(self, files: list[TokenFile], length: int, eos_id: int | None) -> None:
        super().__init__(length)
        self._files, self._eos_id = files, eos_id
        self._offsets = [0, *accumulate(file.num_tokens for file in files)]
        self.num_tokens = self._offsets[-1]

    def _read(self, start: int, stop: int) -> RawRow:
        parts, piece_lengths = [], []
        number = bisect_right(self._offsets, start) - 1
        while (offset := self._offsets[number]) < stop:
            tokens, index = _mapped(self._files[number])
            begin = max(start - offset, 0)
            part = tokens[begin : stop - offset]
            cuts = {0, len(part)}
            if self._eos_id is not None:
                cuts.update([end + 1 for end in (part == self._eos_id).nonzero()[0].tolist()])
            if index is not None:
                cuts.update(index.document_starts(begin, len(part)))
            parts.append(part)
            piece_lengths += [after - before for before, after in pairwise(sorted(cuts))]
            number += 1
        return RawRow(self.length, parts[0] if len(parts) == 1 else np.concatenate(parts), piece_lengths)


class _MappedIndex:
    def __init__(self, index: Index, itemsize: int) -> None:
        # Not arrays: these are unaligned in the file, so NumPy would copy them whole for each search.
        data = np.memmap(index.path, mode="r").data
        self._pointers, self._documents = data[index.pointers].cast("q"), data[index.documents].cast("q")
        self._itemsize = itemsize

    def document_starts(self, begin: int, count: int) -> list[int]:
        """Those among the ``count`` tokens from ``begin`` on, counted from there."""
        pointers, documents, itemsize = self._pointers, self._documents, self._itemsize
        starts, number = [], bisect_left(documents, bisect_left(pointers, begin * itemsize))
        while documents[number] < len(pointers) and (start := pointers[documents[number]] // itemsize - begin) < count:
            starts.append(start)
            number += 1
        return starts


@lru_cache(maxsize=_MAPPED_FILES)
def _mapped(file: TokenFile) -> tuple[NDArray[Any], _MappedIndex | None]:
    if file.path.stat().st_size != file.header_bytes + file.num_tokens * file.dtype.itemsize:
        raise ValueError(f"The size of {file.path} has changed since `open_tokens` opened it.")
    tokens = np.asarray(np.memmap(file.path, file.dtype, "r", file.header_bytes))
    return tokens, None if file.index is None else _MappedIndex(file.index, file.dtype.itemsize)
