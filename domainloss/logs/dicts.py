"""Python dicts and JSON objects, wherever they stand in a text."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from domainloss._warnings import warn
from domainloss.logs.record import FLAGS, NUMBER, STEP_KEYS, Record

_BRACE = re.compile(r"[{}]")
_FIRST_KEY = re.compile(r"""\s*(?:\\?['"]|$)""")
_KEY_BEFORE = re.compile(r"""(\w*)\\?['"]\s*:\s*$""")
# 'loss': 1.5 | "loss": NaN | 'loss': '1.5' | 'loss': tensor(1.5, ...) | \"loss\": 1.5 inside another JSON string
_PAIR = re.compile(
    r"""(?<!\\)(\\?['"])((?:(?!\1)(?:[^\\]|\\.)){1,200})\1\s*:\s*"""
    rf"""(?:[\w.]+\()?\\?['"]?({NUMBER}|null|None|[tT]rue|[fF]alse)\\?['"]?\s*(?=,(?!\d)|\)|$)"""
)
_ESCAPE = re.compile(r"""(?:\\u[0-9a-fA-F]{4})+|\\(['"\\/])""")
_TRAINING_KEY = re.compile("loss|metrics/|mixing/")
_SECTIONS = ("train", "eval", "val", "test", "mixing")
_MAX_CHARACTERS = 1 << 20
_MAX_DEPTH = 20

_Values = dict[str, float | None]


@dataclass
class _OpenDict:
    """A dict that has not closed yet. ``prefix`` goes before its keys, and ``braces`` counts those open in a name."""

    prefix: str = ""
    text: str = ""
    braces: int = 0
    inner: _Values = field(default_factory=dict)

    def values(self) -> _Values:
        values: _Values = {}
        for _, key, value in _PAIR.findall(self.text):
            name = self.prefix + (_ESCAPE.sub(_unescaped, key) if "\\" in key else key)
            if value.lower() not in FLAGS:
                values[name] = None if value in ("null", "None") else float(value)
            elif name.startswith("mixing/"):  # a setting such as `use_loss` is no loss
                values[name] = FLAGS[value.lower()]
        return self.inner | values


class DictReader:
    """A ``{...}`` may run over several lines: pretty-printed, or wrapped by a terminal.

    One that is a key's value belongs to the one around it. Any other, such as an item of a list, is a record itself.
    """

    def __init__(self) -> None:
        self._open: list[_OpenDict] = []

    def read(self, line: str) -> Iterator[Record]:
        start = 0
        for brace in _BRACE.finditer(line):
            before, start = line[start : brace.start()], brace.end()
            if not self._open:
                self._open = [_OpenDict()] if brace[0] == "{" else []
                continue
            top = self._open[-1]
            top.text += before
            if brace[0] == "{":
                self._enter(top, before, is_dict=bool(_FIRST_KEY.match(line, start)))
            elif top.braces:
                top.text, top.braces = top.text + "}", top.braces - 1
            elif len(self._open) > 1:
                inner = self._open.pop().values()
                self._open[-1].inner |= inner
            else:
                self._open = []
                if any(map(_TRAINING_KEY.search, [top.text, *top.inner])) and (values := top.values()):
                    step = next((values[key] for key in STEP_KEYS if key in values), None)
                    yield Record(int(step) if step is not None and step.is_integer() else None, values)
        if self._open:
            self._open[-1].text += line[start:]
            if len(self._open[-1].text) > _MAX_CHARACTERS:
                self._open = []

    def _enter(self, top: _OpenDict, before: str, *, is_dict: bool) -> None:
        if (key := _KEY_BEFORE.search(before[-40:])) and len(self._open) < _MAX_DEPTH:
            self._open.append(_OpenDict(f"{key[1]}/" if key[1] in _SECTIONS else top.prefix))
        elif is_dict or len(top.text) > _MAX_CHARACTERS:
            self._open = [_OpenDict()]
        else:
            top.text, top.braces = top.text + "{", top.braces + 1


def _unescaped(escape: re.Match[str]) -> str:
    return escape[1] or str(json.loads(f'"{escape[0]}"'))


def warn_of_broken_json(path: Path, lines: Iterable[tuple[int, str]]) -> Iterator[tuple[int, str]]:
    """Warn of the first broken line, and go on: a job that was killed and resumed leaves one."""
    warned = False
    for number, line in lines:
        if not warned and line.startswith('{"'):
            try:
                json.loads(line)
            except (ValueError, RecursionError) as error:
                cause = getattr(error, "msg", error)
                warn(f"{path}, line {number}: not JSON ({cause}). Values on such lines may be left out.")
                warned = True
        yield number, line
