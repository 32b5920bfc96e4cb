"""Stream the documents of a corpus that has one folder per domain."""

import os
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from domainloss._errors import InputError, select_domains
from domainloss._files import read_whole
from domainloss.evaluation.json_lines import json_texts

_TEXT = (".txt", ".text", ".md", ".rst")
# A domain uses the first format that it has, so that notes.txt or index.json beside the data is not read as data.
_FORMATS = ((".jsonl", ".ndjson"), (".json",), _TEXT)
_OTHER_COMPRESSION = (".zst", ".zstd", ".bz2", ".xz", ".lz4", ".zip")
_TABLES = (".parquet", ".arrow")
_IGNORED_NAMES = ("__macosx", "__pycache__", "thumbs.db", "desktop.ini")
_LAYOUT = "one folder per domain, each with JSON Lines (.jsonl, .jsonl.gz) or text files (.txt)"


@dataclass(frozen=True)
class DomainFolder:
    """A domain's data files in reading order, and the files that are skipped, which a command should mention."""

    path: Path
    files: tuple[Path, ...]
    skipped: tuple[Path, ...]

    def documents(self) -> Iterator[str]:
        """Yield each non-empty document: the ``text`` of a JSON line, or a whole text file."""
        found = False
        for file in self.files:
            for document in filter(None, [_text_file(file)] if _suffix(file) in _TEXT else json_texts(file)):
                found = True
                yield document
        if not found:
            raise InputError(self.path, "its files hold no text")


def find_domains(root: Path, only: Sequence[str] | None = None) -> dict[str, DomainFolder]:
    """Map the name of each folder in ``root`` to its files, at any depth."""
    return {name: _domain_folder(root / name) for name in domain_names(root, only)}


def domain_names(root: Path, only: Sequence[str] | None = None) -> list[str]:
    """The folders in ``root``, sorted; or those in ``only``, in that order."""
    names = [entry.name for entry in _entries(root) if entry.is_dir()]
    if not names:
        raise InputError(root, f"has no folders; expected {_LAYOUT}")
    # macOS stores file names in Unicode form NFD, while typed names are in NFC.
    stored = {unicodedata.normalize("NFC", name): name for name in names}
    wanted = [name if name in names else stored.get(unicodedata.normalize("NFC", name), name) for name in only or ()]
    return select_domains(root, names, wanted)


def loose_files(root: Path) -> list[Path]:
    """Files beside the folders, which belong to no domain."""
    return [entry for entry in _entries(root) if not entry.is_dir()]


def describe_skipped(files: Sequence[Path]) -> str:
    more = f" and {len(files) - 5} more" if len(files) > 5 else ""
    return f"Not read as data: {', '.join(map(str, files[:5]))}{more}"


def _domain_folder(folder: Path) -> DomainFolder:
    found = list(_walk(folder, set()))
    for file in found:
        if file.suffix.lower() in _OTHER_COMPRESSION and any(_suffix(Path(file.stem)) in kind for kind in _FORMATS):
            raise InputError(file, f"{file.suffix} files cannot be read; unpack it, or compress it with gzip")
    candidates = [file for file in found if file.name.lower().partition(".")[0] != "readme"]
    for kind in _FORMATS:
        if files := {file for file in candidates if _suffix(file) in kind}:
            break
    else:
        other = f" (it has {found[0].name})" if found else ""
        raise InputError(folder, f"has no data files{other}; expected {_LAYOUT}")
    if kind is _TEXT and (tables := [file for file in found if file.suffix.lower() in _TABLES]):
        raise InputError(tables[0], f"cannot be read, and the text beside it may be only notes; expected {_LAYOUT}")
    # Read a file once, even if a link such as latest.jsonl also leads to it.
    files = set({os.path.realpath(file): file for file in sorted(files, reverse=True)}.values())
    for file in sorted(files):
        if file.suffix.lower() == ".gz" and file.with_suffix("") in files:
            raise InputError(file, f"{file.stem} is beside it, so its text would count twice; keep one of them")
    return DomainFolder(folder, tuple(sorted(files)), tuple(file for file in found if file not in files))


def _walk(folder: Path, seen: set[str]) -> Iterator[Path]:
    # Corpora are often put together from links, which may lead back to a folder already read.
    if (real := os.path.realpath(folder)) not in seen:
        seen.add(real)
        for entry in _entries(folder):
            yield from _walk(entry, seen) if entry.is_dir() else [entry]


def _entries(folder: Path) -> list[Path]:
    try:
        entries = sorted(folder.iterdir())
    except OSError as error:
        raise InputError(folder, f"cannot be listed ({error.strerror}); expected {_LAYOUT}") from error
    entries = [e for e in entries if not e.name.startswith((".", "~$")) and e.name.lower() not in _IGNORED_NAMES]
    for entry in entries:
        # It may have been a whole domain, on a disk that is not mounted.
        if not os.path.exists(entry):
            raise InputError(entry, "is a broken link, or out of reach")
    return entries


def _suffix(file: Path) -> str:
    return Path(file.name.lower().removesuffix(".gz")).suffix


def _text_file(file: Path) -> str:
    lines = read_whole(file, "a text file is one document, so split it, or use JSON Lines")
    # Editors differ on the blank lines and the newline that they leave at either end.
    filled = [index for index, line in enumerate(lines) if line.strip()]
    return "\n".join(lines[filled[0] : filled[-1] + 1]) if filled else ""
