"""The three layouts of data that ``eval`` reads, as one stream of documents."""

import tempfile
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from domainloss._checks import MAX_DOMAINS, listed
from domainloss._errors import InputError, input_errors, select_domains
from domainloss._extras import require
from domainloss._warnings import warn
from domainloss.evaluation.folders import domain_names, find_domains, loose_files
from domainloss.evaluation.json_lines import labelled_texts


@dataclass(frozen=True)
class Document:
    """Text, or the tensor of an MDS row's tokens."""

    domain: str
    content: Any

    @property
    def size(self) -> int:
        """A text's UTF-8 bytes, or 1 for a row."""
        return len(self.content.encode()) if isinstance(self.content, str) else 1


@dataclass(frozen=True)
class Corpus:
    """``documents()`` starts a new pass, and ``size`` is the sum of their sizes."""

    path: Path
    domains: list[str]
    documents: Callable[[], Iterator[Document]]
    size: int
    tokenized: bool = False
    skipped: Sequence[Path] = ()


@contextmanager
def open_corpus(path: Path, only: Sequence[str] | None, domain_key: str, token_dtype: str) -> Iterator[Corpus]:
    """Reads all text once, so that a broken last line is reported before any scoring."""
    if path.is_file():
        yield _one_file(path, only, domain_key)
    elif not path.is_dir():
        raise InputError(path, "is a pipe or device; save it as a file" if path.exists() else "does not exist")
    elif _is_one_mds(path) or any(_is_mds(path / name) for name in domain_names(path, only)):
        with tempfile.TemporaryDirectory() as scratch:
            yield _mds(path, only, token_dtype, scratch)
    else:
        yield _folders(path, only)


def _one_file(path: Path, only: Sequence[str] | None, domain_key: str) -> Corpus:
    sizes: dict[str, int] = {}
    for name, text in labelled_texts(path, domain_key):
        sizes[name] = sizes.get(name, 0) + len(text.encode())
        if len(sizes) > MAX_DOMAINS:
            raise InputError(path, f'has over {MAX_DOMAINS:,} values of "{domain_key}", which is the limit of domains')
    wanted = {name: sizes[name] for name in select_domains(path, sorted(sizes), only)}
    if not any(wanted.values()):
        raise InputError(path, "holds no text")
    spellings: dict[str, list[str]] = {}
    for name in sizes:
        spellings.setdefault(unicodedata.normalize("NFKC", name).casefold().rstrip("."), []).append(name)
    if alike := [name for names in spellings.values() if len(names) > 1 for name in names]:
        warn(f"{path} has domains with nearly the same name, which are scored apart: {listed(alike)}.")

    def documents() -> Iterator[Document]:
        return (Document(name, text) for name, text in labelled_texts(path, domain_key) if text and name in wanted)

    return Corpus(path, list(wanted), documents, sum(wanted.values()))


def _folders(path: Path, only: Sequence[str] | None) -> Corpus:
    folders = find_domains(path, only)

    def documents() -> Iterator[Document]:
        return (Document(name, text) for name, folder in folders.items() for text in folder.documents())

    skipped = [*loose_files(path), *(file for folder in folders.values() for file in folder.skipped)]
    return Corpus(path, list(folders), documents, sum(each.size for each in documents()), skipped=skipped)


def _is_mds(folder: Path) -> bool:
    return (folder / "index.json").is_file() and any(folder.glob("**/*.mds*"))


def _is_one_mds(folder: Path) -> bool:
    """Streaming's ``merge_index`` joins numbered parts. Folders with names under such an index are domains."""
    return _is_mds(folder) and (any(folder.glob("*.mds*")) or all(map(str.isdecimal, domain_names(folder))))


def _mds(path: Path, only: Sequence[str] | None, token_dtype: str, scratch: str) -> Corpus:
    require("reading MDS folders", streaming="streaming")
    from domainloss.adapters.streaming.opening import merged_domains, open_domains

    folders = [] if _is_one_mds(path) else domain_names(path, only)
    # Streaming unpacks compressed shards into `local`, which should not be the user's folder.
    compressed = any(any((path / name).glob("**/*.mds.*")) for name in folders)
    local, remote = (scratch, path) if compressed else (str(path), None)
    with input_errors(path, OSError, RuntimeError):
        names = folders or only or merged_domains(path, token_dtype)
        datasets: dict[str, Any] = open_domains(local, names, remote=remote, token_dtype=token_dtype)

    def documents() -> Iterator[Document]:
        with input_errors(path, OSError, RuntimeError):
            for name, rows in datasets.items():
                yield from (Document(name, rows[index]["input_ids"]) for index in range(len(rows)))

    return Corpus(path, list(datasets), documents, sum(map(len, datasets.values())), tokenized=True)
