"""Time and peak memory of a call, on the CPU or a GPU."""

import ctypes
import math
import os
import platform
import random
import re
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import torch

Call = Callable[[], object]
TURN_SECONDS = 0.02


def seconds(calls: Mapping[str, Call], device: torch.device, rounds: int) -> dict[str, float]:
    """The time of each call in its best turn, since other processes can only add to it. The order keeps changing."""
    repeats = {name: math.ceil(TURN_SECONDS / _turn(call, 1, device)) for name, call in calls.items()}
    turns: dict[str, list[float]] = {name: [] for name in calls}
    order = random.Random(0)
    for _ in range(rounds):
        for name in order.sample(list(calls), len(calls)):
            turns[name].append(_turn(calls[name], repeats[name], device))
    return {name: min(times) for name, times in turns.items()}


def now(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def _turn(call: Call, repeats: int, device: torch.device) -> float:
    start = now(device)
    for _ in range(repeats):
        call()
    return (now(device) - start) / repeats


def peak_megabytes(call: Call, device: torch.device) -> float:
    """How far the call raises the peak of torch's GPU memory, or of resident memory. NaN on a CPU without glibc."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return (torch.cuda.max_memory_allocated() - before) / 1e6
    if platform.libc_ver()[0] != "glibc":
        return math.nan
    ctypes.CDLL(None).malloc_trim(0)  # or memory that an earlier call freed would be used again unseen
    Path("/proc/self/clear_refs").write_text("5")
    before = _resident_peak()
    call()
    return max(0, _resident_peak() - before) / 1e6


def _resident_peak() -> int:
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def foreign_seconds() -> float:
    """The CPU time that all other processes have used so far, compilers that this one started included."""
    if not (stat := Path("/proc/stat")).exists():
        return math.nan
    return sum(map(int, stat.read_text().split()[1:4])) / os.sysconf("SC_CLK_TCK") - time.process_time()


def hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name()
    info = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.*)", info.read_text()) if info.exists() else []
    return f"{names[0] if names else platform.machine()}, {torch.get_num_threads()} threads"
