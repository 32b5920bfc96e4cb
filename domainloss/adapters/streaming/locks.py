"""Locks that neither a fork nor a kill can leave held."""

import fcntl
import math
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

_LONGEST_FORK_DELAY = 30.0
_PAUSE_AFTER_FORK = 0.2


class _ThisProcess:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.thread_locks: dict[Path, threading.Lock] = {}
        self.background = threading.Lock()
        self.paused_until = 0.0

    def before_fork(self) -> None:
        self.paused_until = math.inf
        if self.background.acquire(timeout=_LONGEST_FORK_DELAY):
            self.background.release()

    def after_fork(self) -> None:
        self.paused_until = time.monotonic() + _PAUSE_AFTER_FORK  # workers start in a burst


_PROCESS = _ThisProcess()
os.register_at_fork(before=_PROCESS.before_fork, after_in_parent=_PROCESS.after_fork, after_in_child=_PROCESS.reset)


@contextmanager
def between_forks() -> Iterator[None]:
    """Makes a fork wait for the body: a child would inherit, held, the locks that a cloud client holds just then."""
    while True:
        with _PROCESS.background:
            if time.monotonic() >= _PROCESS.paused_until:
                yield
                return
        time.sleep(_PAUSE_AFTER_FORK / 4)


@contextmanager
def try_lock(path: Path) -> Iterator[bool]:
    """Whether this thread got the lock, without waiting. ``path`` must be resolved.

    ``lockf`` belongs to a process, so a forked child does not share it, as it would share the ``flock`` of the
    ``filelock`` package. For the same reason it does not keep threads apart.
    """
    thread_lock = _PROCESS.thread_locks.setdefault(path, threading.Lock())
    if not thread_lock.acquire(blocking=False):
        yield False
        return
    try:
        with open(path, "ab", buffering=0) as file:
            try:
                fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                held = True
            except (BlockingIOError, PermissionError):
                held = False
            yield held
    finally:
        thread_lock.release()


@contextmanager
def lock(path: Path, timeout: float, progress: Callable[[], object] = lambda: None) -> Iterator[None]:
    """Waits for the lock for as long as its holder makes progress."""
    for _ in ticks(timeout, progress, f"The holder of {path}"):
        with try_lock(path) as held:
            if held:
                yield
                return
        time.sleep(0.002)


def ticks(timeout: float, progress: Callable[[], object], who: str) -> Iterator[None]:
    """Endless, but raises once ``progress()`` has stayed the same for ``timeout`` seconds."""
    last, since = None, time.monotonic()
    while True:
        yield
        if time.monotonic() - since > timeout:
            if (now := progress()) == last:
                raise TimeoutError(f"{who} made no progress in {timeout:g} s. See `download_timeout`.")
            last, since = now, time.monotonic()
