"""How processes and threads wait for each other's downloads."""

import math
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock  # noqa: F401  (its fork handlers must be registered first, so that ours run before them)


class _ForkGuard:
    """Delays forks during a prefetch: the child would inherit the cloud client's locks in their held state."""

    def __init__(self) -> None:
        self._lock, self._paused_until = threading.Lock(), 0.0

    def before_fork(self) -> None:
        self._paused_until = math.inf
        if self._lock.acquire(timeout=30):
            self._lock.release()

    def after_fork(self) -> None:
        self._paused_until = time.monotonic() + 0.2  # DataLoader forks its workers in a burst

    @contextmanager
    def delayed(self) -> Iterator[None]:
        while True:
            with self._lock:
                if time.monotonic() >= self._paused_until:
                    yield
                    return
            time.sleep(0.05)


FORKS = _ForkGuard()
os.register_at_fork(before=FORKS.before_fork, after_in_parent=FORKS.after_fork, after_in_child=FORKS.__init__)  # type: ignore[misc]


def while_growing(folder: str | Path, timeout: float, writer: str) -> Iterator[None]:
    """Each turn of the caller's loop waits ``timeout`` seconds. Raises after one in which ``folder`` did not grow."""
    before, after = None, 0
    while after != before:
        yield
        before, after = after, -1
        with suppress(FileNotFoundError):  # a file that was just renamed is progress too
            after = sum(path.stat().st_size for path in Path(folder).rglob("*"))
    raise TimeoutError(f"{writer} made no progress in {timeout:g} s. See `download_timeout`.")
