"""One MDS folder: its index, and for each shard whether the local file is sound and how to fetch it."""

import hashlib
import json
import os
import tempfile
import time
import zlib
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

from filelock import FileLock

from domainloss._checks import VERSION_KEY, check_stored

INDEX = "index.json"
Entry = dict[str, Any]  # a shard's record in the index


class Backend(Protocol):
    """What needs mosaicml-streaming."""

    download_timeout: float
    validate_hash: str | None

    def download_index(self, remote: str) -> bytes: ...
    def download_shard(self, remote: str, entry: Entry, into: Path) -> None: ...
    def reader(self, folder: Path, entry: Entry) -> Any: ...
    def hash(self, algorithm: str, data: bytes) -> str: ...


class Folder:
    def __init__(self, number: int, local: Path, remote: str | None, backend: Backend) -> None:
        # A folder that is its own remote holds the only copy, and must not be taken for a cache.
        self.remote = None if remote == str(local) else remote
        self.number, self.local, self.backend = number, local, backend
        self.source, self.work = remote or str(local), local / ".domainloss"
        self.opened_at, self.index_mtime = time.time(), _file_times(self.source, INDEX)[:1]
        try:
            index = backend.download_index(self.remote) if self.remote else (local / INDEX).read_bytes()
        except (FileNotFoundError, NotADirectoryError) as error:
            raise FileNotFoundError(f"Expected an MDS folder, but there is no {self.source}/{INDEX}.") from error
        except Exception as error:
            raise RuntimeError(f"Could not read {self.source}/{INDEX}: {error!r}") from error
        entries = _parse_index(index, self.source)
        if self.remote:
            with FileLock(self.work / "index.lock", backend.download_timeout):
                self._claim(index, entries)
        self.shards = [Shard(self, number, entry) for number, entry in enumerate(entries)]

    def _claim(self, index: bytes, entries: list[Entry]) -> None:
        """Marks ``local`` as this remote's cache. A record that a crash has damaged is written again."""
        origin = {VERSION_KEY: 1, "remote": hashlib.sha256(os.fsencode(self.source)).hexdigest()}  # hides passwords
        record = self.work / "origin.json"
        stored_origin, stored_index = _read_json(record), _read_json(self.local / INDEX)
        check_stored(stored_origin or origin, f"a cache record ({record})", "remote")
        if stored_origin not in (None, origin) or (stored_index and stored_index.get("shards") != entries):
            raise ValueError(
                f"{self.local} holds other data than {self.remote} does now. Give each remote a `local` of its own, "
                "or delete that folder if it is an old cache."
            )
        if not stored_origin:
            record.write_text(json.dumps(origin))
        if not stored_index:
            (self.work / INDEX).write_bytes(index)
            os.replace(self.work / INDEX, self.local / INDEX)

    def was_rewritten(self) -> bool:
        return _file_times(self.source, INDEX)[:1] not in (self.index_mtime, [])


class Shard:
    """Its ``receipt`` records a fetched file's checksum and origin, and is touched at each use."""

    def __init__(self, folder: Folder, number: int, entry: Entry) -> None:
        raw, packed = entry["raw_data"], entry["zip_data"]
        self.folder, self.entry, self.slot = folder, entry, (folder.number, number)
        self.name, self.source_name, self.hashes = raw["basename"], (packed or raw)["basename"], raw["hashes"]
        self.path, self.lock_file = f"{folder.local}/{self.name}", f"{folder.work}/locks/{number}"
        self.receipt, self.staging = f"{folder.work}/{number}.json", f"{folder.work}/{number}.part"
        self.size = int(raw["bytes"])
        self.peak_size = self.size + (int(packed["bytes"]) if packed else 0)  # while it is unpacked

    @cached_property
    def reader(self) -> Any:
        return self.folder.backend.reader(self.folder.local, self.entry)

    def is_copy(self) -> bool:
        """Whether the file can be fetched again. Only then may it be deleted or replaced."""
        return bool(self.folder.remote or (self.entry["zip_data"] and (self.folder.local / self.source_name).exists()))

    def is_sound(self) -> bool:
        """Whether the file is there, undamaged and up to date. Raises for a damaged file that is not a copy."""
        try:
            self._check_against_index(self.path)
            return bool(self.hashes) or not self.is_copy() or self._matches_receipt()
        except FileNotFoundError:
            return False
        except ValueError:
            if self.is_copy():
                return False
            raise

    def fetch(self) -> None:
        """Downloads, unpacks and checks in ``staging``, then renames into place. The caller holds the lock."""
        folder = self.folder
        # A fresh name, since a download that was given up may yet wake and write.
        private = Path(tempfile.mkdtemp(dir=self.staging))
        receipt = {VERSION_KEY: 1, "fetched_at": time.time(), "source": _file_times(folder.source, self.source_name)}
        folder.backend.download_shard(folder.source, self.entry, private)
        fetched = private / self.name
        self._check_against_index(fetched)
        if not self.hashes and folder.was_rewritten():
            raise ValueError(f"Its {INDEX} was written again after it was opened, so old and new rows might mix.")
        # Backdated, so that even a write within the same clock tick changes the modification time.
        os.utime(fetched, (time.time(), time.time() - 1))
        Path(self.receipt).write_text(json.dumps(receipt | {"crc32": zlib.crc32(fetched.read_bytes())}))
        os.makedirs(os.path.dirname(self.path), exist_ok=True)
        os.replace(fetched, self.path)

    def _check_against_index(self, path: str | Path) -> None:
        if (size := os.path.getsize(path)) != self.size:
            raise ValueError(
                f"{self.path} has {size} bytes, but {INDEX} says {self.size}: it is cut short, or from other data."
            )
        hashes, backend = self.hashes, self.folder.backend
        if backend.validate_hash in hashes or (hashes and self.is_copy()):
            algorithm = backend.validate_hash if backend.validate_hash in hashes else max(hashes)  # xxh* is fastest
            if backend.hash(str(algorithm), Path(path).read_bytes()) != hashes[algorithm]:
                raise ValueError(f"{self.path} is damaged: its {algorithm} hash differs from that in {INDEX}.")

    def _matches_receipt(self) -> bool:
        """Without hashes, a remote that was written again can have the very same index."""
        folder, receipt = self.folder, _read_json(self.receipt)
        if not receipt or receipt.get(VERSION_KEY) != 1:
            return not folder.remote and not os.access(folder.local, os.W_OK)  # it cannot be unpacked again
        if folder.was_rewritten() or (not folder.index_mtime and receipt.get("fetched_at", 0) < folder.opened_at):
            return False  # streaming cannot ask a URL for its age, so only downloads since the opening count
        current = _file_times(folder.source, self.source_name) in (receipt.get("source"), [])
        return bool(current and receipt.get("crc32") == zlib.crc32(Path(self.path).read_bytes()))


def while_growing(folder: str | Path, timeout: float, writer: str) -> Iterator[None]:
    """Each turn of the caller's loop waits ``timeout`` seconds. Raises after one in which ``folder`` did not grow."""
    before, after = None, 0
    while after != before:
        yield
        before, after = after, -1
        with suppress(FileNotFoundError):  # a file that was just renamed is progress too
            after = sum(path.stat().st_size for path in Path(folder).rglob("*"))
    raise TimeoutError(f"{writer} made no progress in {timeout:g} s. See `download_timeout`.")


def _file_times(folder: str, name: str) -> list[int]:
    """When the contents and the inode last changed. Empty for a URL or a missing file."""
    try:
        status = os.stat(os.path.join(folder, name))
    except OSError:
        return []
    return [status.st_mtime_ns, status.st_ctime_ns]


def _read_json(path: str | Path) -> Any:
    try:
        return json.loads(Path(path).read_bytes())
    except (FileNotFoundError, ValueError):
        return None


def _parse_index(text: bytes, source: str) -> list[Entry]:
    try:
        index = json.loads(text)
        entries: list[Entry] = index["shards"]
        kinds = {(index["version"], entry["format"]) for entry in entries}
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"The {INDEX} of {source} is not an MDS index: {error!r}") from error
    if kinds - {(2, "mds")}:
        raise ValueError(f"Expected {source} to be MDS of version 2, but it has {kinds}.")
    if not any(entry["samples"] for entry in entries):
        raise ValueError(f"{source} is empty: its {INDEX} lists no samples. Fill it, or leave that domain out.")
    for entry in entries:
        if "tokens" not in entry["column_names"]:
            raise ValueError(f"Expected a column 'tokens' in {source}, but it has {entry['column_names']}.")
        if "pkl" in entry["column_encodings"]:
            raise ValueError(f"{source} has a pickled column, and reading one can run code. Write it anew.")
        for file in filter(None, (entry["raw_data"], entry["zip_data"])):
            if os.path.isabs(name := file["basename"]) or ".." in name.split("/"):
                raise ValueError(f"The {INDEX} of {source} names a file outside its folder: {name!r}.")
    return entries
