"""One MDS folder: its index, and how a shard gets from the remote to its place, whole or not at all."""

import hashlib
import json
import os
import shutil
import tempfile
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from streaming import Stream
from streaming.base import storage
from streaming.base.format import reader_from_json

from domainloss._checks import VERSION_KEY, check_stored
from domainloss.adapters.streaming.locks import lock, ticks

INDEX = "index.json"


@dataclass(frozen=True)
class Downloads:
    """The options of ``streaming.Stream`` that apply, with its defaults."""

    download_retry: int = 2
    download_timeout: float = 60.0
    validate_hash: str | None = None


class Folder:
    def __init__(self, local: Path, remote: str | None, downloads: Downloads) -> None:
        self.local, self.remote, self.downloads = local, remote, downloads
        self.work = local / ".domainloss"
        self.source = remote or str(local)
        self._entries = self._read_index(local / INDEX) if remote is None else self._download_index()
        self._readers: dict[int, Any] = {}
        self.shard_sizes = [int(entry["samples"]) for entry in self._entries]
        self.paths = [os.path.join(local, entry["raw_data"]["basename"]) for entry in self._entries]
        self.raw_bytes = [int(entry["raw_data"]["bytes"]) for entry in self._entries]

    def reader(self, shard: int) -> Any:
        if shard not in self._readers:
            self._readers[shard] = reader_from_json(str(self.local), None, self._entries[shard])
        return self._readers[shard]

    def peak_bytes(self, shard: int) -> int:
        """The room that a shard takes while it is unpacked."""
        packed = self._entries[shard]["zip_data"]
        return self.raw_bytes[shard] + (int(packed["bytes"]) if packed else 0)

    def can_fetch(self, shard: int) -> bool:
        """Whether the shard's file is a copy. Only then may it be deleted."""
        packed = self._entries[shard]["zip_data"]
        return self.remote is not None or (bool(packed) and (self.local / packed["basename"]).exists())

    def staging(self, shard: int) -> Path:
        return self.work / f"{shard}.part"

    def lock_file(self, shard: int) -> Path:
        return self.work / f"{shard}.lock"

    def fetch(self, shard: int) -> None:
        """Download, verify and unpack out of sight, then move into place. The caller holds the shard's lock."""
        # A fresh name, since a download that was given up may yet wake and write.
        private = Path(tempfile.mkdtemp(dir=self.staging(shard)))
        # Later versions of streaming count attempts, not retries, and refuse 0.
        options: dict[str, Any] = vars(self.downloads) | {"download_retry": max(1, self.downloads.download_retry)}
        stream = Stream(remote=self.source, local=str(private), keep_zip=False, **options)
        self._watch(lambda: stream.prepare_shard(self.reader(shard)), private)
        fetched = private / self._entries[shard]["raw_data"]["basename"]
        self.check_size(shard, fetched)
        os.makedirs(os.path.dirname(self.paths[shard]), exist_ok=True)
        os.replace(fetched, self.paths[shard])

    def check_size(self, shard: int, path: str | Path) -> None:
        if (size := os.path.getsize(path)) != self.raw_bytes[shard]:
            raise ValueError(
                f"{self.paths[shard]} has {size} bytes, but {INDEX} says {self.raw_bytes[shard]}: it is cut short, or "
                "from other data."
            )

    def _watch(self, download: Callable[[], object], into: Path) -> None:
        """Streaming applies its timeout to some stores only, so give up on any download that stops growing."""
        outcome: Future[object] = Future()

        def run() -> None:
            try:
                outcome.set_result(download())
            except BaseException as error:
                outcome.set_exception(error)

        threading.Thread(target=run, name="domainloss-download", daemon=True).start()
        for _ in ticks(self.downloads.download_timeout, lambda: bytes_under(into), "The download"):
            if wait([outcome], timeout=0.05).done:
                outcome.result()
                return

    def _download_index(self) -> list[dict[str, Any]]:
        """Always from the remote, so that shards cached from other data are never taken for these."""
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
            fresh, source = Path(scratch, INDEX), f"{self.remote}/{INDEX}"
            download = getattr(storage, "download_file", None) or storage.CloudDownloader.direct_download
            for retries_left in range(self.downloads.download_retry, -1, -1):
                try:
                    self._watch(lambda: download(source, str(fresh), self.downloads.download_timeout), fresh.parent)
                    break
                except FileNotFoundError as error:
                    raise FileNotFoundError(f"Expected an MDS folder, but there is no {source}.") from error
                except Exception as error:
                    if not retries_left:
                        raise RuntimeError(f"Could not download {source}: {error!r}") from error
            entries = self._read_index(fresh)
            self.work.mkdir(parents=True, exist_ok=True)
            with lock(self.work / "index.lock", self.downloads.download_timeout):
                self._claim(fresh, entries)
        return entries

    def _claim(self, fresh: Path, entries: list[dict[str, Any]]) -> None:
        # Without hashes, two folders of equally many rows have the same index. A digest keeps passwords off the disk.
        origin = {VERSION_KEY: 1, "remote": hashlib.sha256(os.fsencode(self.source)).hexdigest()}
        index, record, scratch = self.local / INDEX, self.work / "origin.json", self.work / "next.json"
        stored = json.loads(record.read_bytes()) if record.exists() else origin
        check_stored(stored, f"a cache record ({record})", "remote")
        if stored != origin or (index.exists() and self._read_index(index) != entries):
            raise ValueError(
                f"{self.local} holds other data than {self.remote} does now. Give each remote a `local` of its own, "
                "or delete that folder if it is an old cache."
            )
        if not record.exists():
            scratch.write_text(json.dumps(origin))
            scratch.replace(record)
        if not index.exists():
            shutil.copyfile(fresh, scratch)
            scratch.replace(index)

    def _read_index(self, path: Path) -> list[dict[str, Any]]:
        if not path.is_file():
            raise FileNotFoundError(f"Expected an MDS folder, but there is no {path}.")
        try:
            index = json.loads(path.read_bytes())
            entries: list[dict[str, Any]] = index["shards"]
            kinds = {(index["version"], entry["format"]) for entry in entries}
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(f"The {INDEX} of {self.source} is not an MDS index: {error!r}") from error
        if kinds - {(2, "mds")}:
            raise ValueError(f"Expected {self.source} to be MDS of version 2, but it has {kinds}.")
        for entry in entries:
            if "tokens" not in entry["column_names"]:
                raise ValueError(f"Expected a column 'tokens' in {self.source}, but it has {entry['column_names']}.")
            if "pkl" in entry["column_encodings"]:
                raise ValueError(f"{self.source} has a pickled column, and reading one can run code. Write it anew.")
            for file in filter(None, (entry["raw_data"], entry["zip_data"])):
                if os.path.isabs(name := file["basename"]) or ".." in name.split("/"):
                    raise ValueError(f"The {INDEX} of {self.source} names a file outside its folder: {name!r}.")
        return entries


def bytes_under(folder: Path) -> int:
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(FileNotFoundError):
                total += os.path.getsize(os.path.join(parent, name))
    return total
