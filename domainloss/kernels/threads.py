"""Runs a C function on several CPU threads, which share out its work among themselves.

After each operation torch's OpenMP threads spin for some milliseconds, and would keep any other threads from the
cores. So the work goes to those very threads where it can, and to a pool of our own elsewhere. Numba's pools will not
do: they either abort after a fork or must not be entered from two threads.
"""

import contextlib
import ctypes
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch


def run(function: Any, argument: int, count: int, *, owners: object) -> None:
    """Call the ctypes ``function`` on up to ``count`` threads. ``owners`` hold the memory that it uses."""
    if count > 1 and _parallel is not None:
        # Always the whole team: OpenMP would end the threads that a smaller one leaves out, and start them again.
        _parallel(function, argument, torch.get_num_threads(), 0)
        return

    def work(_owners: object) -> None:
        # The argument keeps the memory alive, even if the caller is interrupted while other threads use it.
        function(argument)

    helpers = []
    # The pool refuses work once the interpreter is exiting. Work is claimed, not dealt, so none is left undone.
    with contextlib.suppress(RuntimeError):
        for _ in range(count - 1):
            helpers.append(_pool.submit(work, owners))
    work(owners)
    for helper in helpers:
        if not helper.cancel():
            helper.result()


def _find_parallel() -> Callable[..., None] | None:
    """What ``#pragma omp parallel`` calls. Looking it up through torch's library finds the runtime that torch uses."""
    try:
        parallel = ctypes.CDLL(torch._C.__file__).GOMP_parallel
    except (OSError, AttributeError):
        return None
    parallel.argtypes, parallel.restype = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint], None
    return parallel


def _new_pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(max_workers=os.cpu_count(), thread_name_prefix="domainloss")  # threads start on demand


def _after_fork() -> None:
    # OpenMP would wait for ever for the parent's threads.
    global _parallel, _pool
    _parallel, _pool = None, _new_pool()


_parallel, _pool = _find_parallel(), _new_pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
