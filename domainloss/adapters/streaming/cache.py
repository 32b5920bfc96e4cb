"""The shards of all domains on the local disk: fetched on demand and ahead of it, and evicted by when they are due.

Ranks, workers and other jobs meet only in files. ``StreamingDataset`` keeps this state in named shared memory, where
a failed or killed download leaves its shard waited for without end.
"""

import math
import os
import shutil
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch

from domainloss.adapters.streaming.folder import Folder, bytes_under
from domainloss.adapters.streaming.locks import between_forks, lock, try_lock

_READ_ATTEMPTS = 16
_MESSAGE_BYTES = 2048


class Shard(NamedTuple):
    folder: int
    number: int


class Cache:
    def __init__(self, root: Path, folders: Sequence[Folder], limit: int | None, window: int) -> None:
        self.folders, self._root, self._limit = folders, root, limit
        if limit is not None and limit < (least := self._least_limit(window)):
            raise ValueError(
                f"`cache_limit` is {limit} bytes, but {len(folders)} domains with {window} shards each in use, and two "
                f"downloads, need {least}. Raise it, or lower `shard_window`."
            )
        # Tensors, because torch shares them with forked and spawned workers alike, under no name that could go stale.
        longest = max(len(folder.paths) for folder in folders)
        self._due = torch.full((len(folders), longest), math.inf).share_memory_()
        self._failure = torch.zeros(_MESSAGE_BYTES, dtype=torch.uint8).share_memory_()
        self._attach()

    def _attach(self) -> None:
        self._message = self._failure.numpy()
        self._plans: dict[int, Mapping[int, float]] = {}
        self._replanned = False
        self._ahead = {os.getpid(): threading.Lock()}

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key not in ("_message", "_plans", "_ahead")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._attach()

    def read(self, folder: int, shard: int, row: int) -> dict[str, Any]:
        source = self.folders[folder]
        for _ in range(_READ_ATTEMPTS):
            self._raise_any_failure()
            try:
                sample: dict[str, Any] = source.reader(shard).get_item(row)
                if self._limit is not None:
                    with suppress(OSError):
                        os.utime(source.paths[shard])
                return sample
            except FileNotFoundError:
                self._fetch_now(Shard(folder, shard))
            except (ValueError, IndexError):
                source.check_size(shard, source.paths[shard])
                raise
        raise RuntimeError(f"{source.paths[shard]} is deleted each time before it can be read. Raise `cache_limit`.")

    def plan(self, folder: int, due: Mapping[int, float]) -> None:
        row = torch.full_like(self._due[folder], math.inf)
        row[list(due)] = torch.tensor(list(due.values()), dtype=row.dtype)
        self._due[folder] = row
        self._plans[folder] = due
        if self._limit is not None or any(self._is_wanted(Shard(folder, i), when) for i, when in due.items()):
            # Under a limit, a plan that lets go of shards may make room for those of another folder.
            self._replanned = True
            if not self._ahead.setdefault(os.getpid(), threading.Lock()).locked():
                threading.Thread(target=self._fetch_ahead, name="domainloss-ahead", daemon=True).start()

    def _is_wanted(self, shard: Shard, when: float) -> bool:
        folder = self.folders[shard.folder]
        return when >= 0 and not os.path.exists(folder.paths[shard.number]) and folder.can_fetch(shard.number)

    def _fetch_now(self, shard: Shard) -> None:
        folder = self.folders[shard.folder]
        try:
            if not folder.can_fetch(shard.number):
                raise FileNotFoundError(f"{folder.paths[shard.number]} is missing, and there is no `remote`.")
            folder.work.mkdir(exist_ok=True)
            # Longer than the holder takes to give up, so that the error is the one that names the cause.
            patience, staging = 3 * folder.downloads.download_timeout, folder.staging(shard.number)
            with lock(folder.lock_file(shard.number), patience, lambda: bytes_under(staging)):
                self._fetch(shard, urgent=True)
        except Exception as error:
            self._record_failure(shard, error)
            self._raise_any_failure(error)

    def _fetch_ahead(self) -> None:
        running = self._ahead[os.getpid()]
        while self._replanned and running.acquire(blocking=False):
            try:
                self._replanned = False
                self._follow_plans()
            finally:
                running.release()

    def _follow_plans(self) -> None:
        """Soonest first, until the cache is full or the plans change. A shard that another process has is its job."""
        plans = self._plans.copy().items()
        for when, shard in sorted((when, Shard(i, number)) for i, due in plans for number, when in due.items()):
            folder = self.folders[shard.folder]
            try:
                if self._is_wanted(shard, when):
                    folder.work.mkdir(exist_ok=True)
                    with between_forks(), try_lock(folder.lock_file(shard.number)) as held:
                        if self._replanned or (held and not self._fetch(shard, urgent=False)):
                            return
            except Exception as error:
                self._record_failure(shard, error)
                return

    def _fetch(self, shard: Shard, urgent: bool) -> bool:
        """False if there is no room. The caller holds the shard's lock."""
        folder = self.folders[shard.folder]
        if os.path.exists(folder.paths[shard.number]):
            return True
        self._raise_any_failure()
        staging = folder.staging(shard.number)
        shutil.rmtree(staging, ignore_errors=True)
        try:
            if self._limit is None:
                staging.mkdir(exist_ok=True)
            else:
                with lock(self._root / ".domainloss.lock", max(60.0, folder.downloads.download_timeout)):
                    if not self._make_room(shard, self._limit, urgent):
                        return False
                    staging.mkdir(exist_ok=True)  # which reserves the room
            folder.fetch(shard.number)
        except Exception as error:
            self._record_failure(shard, error)  # before the lock is free, so that those who wait do not try again
            raise
        finally:
            shutil.rmtree(staging, ignore_errors=True)
        return True

    def _make_room(self, new: Shard, limit: int, urgent: bool) -> bool:
        """A download ahead displaces only shards that no plan names. One that a reader waits for always goes on."""
        excess = self.folders[new.folder].peak_bytes(new.number) - limit
        candidates = []
        for i, (folder, due) in enumerate(zip(self.folders, self._due.tolist(), strict=True)):
            arriving = self._arriving(folder)
            excess += sum(map(folder.peak_bytes, arriving))
            for number, path in enumerate(folder.paths):
                if number not in arriving and os.path.exists(path) and folder.can_fetch(number):
                    excess += folder.raw_bytes[number]
                    if urgent or due[number] == math.inf:
                        worth = _worth(due[number], i == new.folder)
                        candidates.append((worth, os.stat(path).st_mtime_ns, folder.raw_bytes[number], path))
        if not urgent and sum(size for _, _, size, _ in candidates) < excess:
            return False
        for _, _, size, path in sorted(candidates):
            if excess > 0:
                os.remove(path)
                excess -= size
        return True

    def _arriving(self, folder: Folder) -> set[int]:
        """The shards that are being downloaded. What a killed process left is cleared away."""
        arriving = set()
        for staging in folder.work.glob("*.part"):
            with try_lock(folder.lock_file(int(staging.stem))) as abandoned:
                if abandoned:
                    shutil.rmtree(staging, ignore_errors=True)
                else:
                    arriving.add(int(staging.stem))
        return arriving

    def _least_limit(self, window: int) -> int:
        copies = [(folder, [i for i in range(len(folder.paths)) if folder.can_fetch(i)]) for folder in self.folders]
        peaks = [folder.peak_bytes(i) for folder, numbers in copies for i in numbers]
        in_use = sum(sum(sorted(folder.raw_bytes[i] for i in numbers)[-window:]) for folder, numbers in copies)
        return min(sum(peaks), in_use + 2 * max(peaks, default=0))

    def _record_failure(self, shard: Shard, error: Exception) -> None:
        if not self._message[0]:
            folder = self.folders[shard.folder]
            name = os.path.relpath(folder.paths[shard.number], folder.local)
            text = f"Could not fetch {name} of {folder.source}. {type(error).__name__}: {error}"
            encoded = list(text.encode(errors="replace")[:_MESSAGE_BYTES])
            self._message[1 : len(encoded)] = encoded[1:]
            self._message[0] = encoded[0]  # last, as it is the flag

    def _raise_any_failure(self, cause: Exception | None = None) -> None:
        if self._message[0]:
            text = self._message.tobytes().rstrip(b"\0").decode(errors="replace")
            raise RuntimeError(f"{text}\nThese datasets have stopped. Fix the cause and open them again.") from cause


def _worth(due: float, same_folder: bool) -> tuple[int, float]:
    """The lowest is evicted first: unplanned, being replaced by the new shard, due latest, on its way out, in use."""
    if due == math.inf:
        return 0, 0
    if due < 0:
        return (1 if same_folder else 3), 0
    return (2, -due) if due > 0 else (4, 0)
