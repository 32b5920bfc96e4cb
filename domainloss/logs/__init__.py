"""Stream the numbers in a training log, whichever way it was saved."""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path

from domainloss._errors import InputError
from domainloss._files import read_log_lines
from domainloss.logs.dicts import warn_of_broken_json
from domainloss.logs.record import Record
from domainloss.logs.table import find_header, read_table
from domainloss.logs.text import read_text

__all__ = ["Record", "find_log", "read_log"]

_STATE = "trainer_state.json"
_LOG_SUFFIXES = (".log", ".out", ".txt", ".csv", ".tsv", ".jsonl")
_NOT_LOGS = ("merges.txt", "vocab.txt", "requirements.txt", "readme.txt")


def find_log(path: Path) -> Path:
    """The file itself; or in a run's folder, the Trainer's latest state, or else the only log."""
    if not path.is_dir():
        return path
    try:
        entries = [entry for entry in sorted(path.iterdir()) if not entry.name.startswith(".")]
    except OSError as error:
        raise InputError(path, f"cannot be listed ({error.strerror})") from error
    numbered = {int(m[1]): entry for entry in entries if (m := re.fullmatch(r"checkpoint-(\d+)", entry.name))}
    states = [folder / _STATE for folder in [path, *(numbered[step] for step in sorted(numbered, reverse=True))]]
    # The folder's own state wins, unless a later run has written checkpoints past it.
    if found := [state for state in states if state.is_file()][:2]:
        return max(found, key=_global_step)
    logs = [
        entry
        for entry in entries
        if entry.name.lower().removesuffix(".gz").endswith(_LOG_SUFFIXES) and entry.name.lower() not in _NOT_LOGS
    ]
    if len(logs) != 1:
        names = ", ".join(log.name for log in logs[:8])
        raise InputError(path, f"has several logs ({names}); name one" if logs else f"has no {_STATE} and no log file")
    return logs[0]


def read_log(path: Path) -> Iterator[Record]:
    """The records of a trainer_state.json, JSON Lines, console output or CSV export, in the file's order."""
    lines = read_log_lines(path)
    if path.name.lower().removesuffix(".gz").endswith((".jsonl", ".ndjson")):
        lines = warn_of_broken_json(path, lines)
    opening = list(itertools.islice(lines, 20))
    if header := find_header(opening):
        return read_table(path, header, itertools.chain(opening, lines))
    return read_text(itertools.chain(opening, lines))


def _global_step(state: Path) -> int:
    steps = (re.search(r'"global_step":\s*(\d+)', line) for _, line in itertools.islice(read_log_lines(state), 20))
    return next((int(match[1]) for match in steps if match), 0)
