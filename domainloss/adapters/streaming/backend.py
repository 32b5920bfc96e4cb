"""Downloading, unpacking, hashing and decoding, by mosaicml-streaming. Its versions differ only in here."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any

from streaming import Stream
from streaming.base.format import reader_from_json
from streaming.base.hashing import get_hash

from domainloss.data.mds.folder import INDEX, Entry, while_growing


@dataclass
class StreamingBackend:
    """The fields are the options of ``streaming.Stream`` that apply, with its defaults."""

    download_retry: int = 2
    download_timeout: float = 60.0
    validate_hash: str | None = None

    hash = staticmethod(get_hash)

    def reader(self, folder: Path, entry: Entry) -> Any:
        return reader_from_json(str(folder), None, entry)

    def download_index(self, remote: str) -> bytes:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
            self._download(remote, Path(scratch), lambda stream: stream._download_file(INDEX))
            return Path(scratch, INDEX).read_bytes()

    def download_shard(self, remote: str, entry: Entry, into: Path) -> None:
        self._download(remote, into, lambda stream: stream.prepare_shard(self.reader(into, entry)))

    def _download(self, remote: str, into: Path, action: Callable[[Any], object]) -> Any:
        """Streaming applies its timeout to some stores only, so this gives up on any download that stops growing."""
        # Later versions of streaming count attempts, not retries, and refuse 0.
        options: dict[str, Any] = vars(self) | {"download_retry": max(1, self.download_retry)}
        stream = Stream(remote=remote, local=str(into), keep_zip=False, **options)
        try:
            with ThreadPool(1) as pool:  # unlike an executor's, its thread does not hold up the exit when it is stuck
                outcome = pool.apply_async(action, [stream])
                for _ in while_growing(into, self.download_timeout, "The download"):
                    outcome.wait(self.download_timeout)
                    if outcome.ready():
                        return outcome.get()
        finally:
            if hasattr(stream, "_downloader"):  # later versions leave its connection open
                stream._downloader.clean_up()
