"""Console output and JSON. Both are searched for what trainers print, so prefixes and other lines do no harm."""

import json
import re
from collections.abc import Iterable, Iterator

from domainloss.cli.logs.record import NUMBER, Record

_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_BRACE = re.compile(r"[{}]")
# 'loss': 1.5 | "loss": NaN | 'loss': '1.5' | 'loss': tensor(1.5, ...) | \"loss\": 1.5 inside another JSON string
_PAIR = re.compile(
    rf"""(['"])((?:(?!\1).){{1,200}}?)\\?\1\s*:\s*(?:[\w.]+\()?\\?['"]?({NUMBER}|null|None)\\?['"]?\s*(?=[,)]|$)"""
)
_COMPOSER_HEADER = re.compile(r"\[(Eval )?(?:batch|epoch|token|sample)=(\d+)(?:/\d+)?\]")
_COMPOSER_VALUE = re.compile(
    rf"(?:\s(Train|Eval) |^(Train|Eval) |\[metric\]\[batch=(\d+)\]: )"
    rf"((?:loss|metrics|mixing|time|l2_norm)/.*): ({NUMBER}|no data),?\s*$"
)
_COMPOSER_BAR = re.compile(rf"\| *(\d+)/\d+ \[.*?\bloss/train/total=({NUMBER})")
_OVERFLOW = re.compile(rf"OVERFLOW!.*loss scale: ({NUMBER})(?:, reducing to ({NUMBER}))?")
_NOTE = re.compile(r'\b[a-z0-9_]{1,40} \[(?:fatal|warning)[^\]]*\]: [^"]*')
_TARGET_LIST = re.compile(r"(?:Target loss|target_loss): *\[([-+.,\deE ]+)\]")
_YAML_ITEM = re.compile(rf"(?:^|\s)- ({NUMBER})\s*$")
_ESCAPES = re.compile(r"(?:\\u[0-9a-fA-F]{4})+")
_LONGEST_DICT = 1 << 20


def read_text(lines: Iterable[tuple[int, str]]) -> Iterator[Record]:
    dicts, composer, targets = _Dicts(), _Composer(), _Targets()
    last: Record | None = None
    for _, line in lines:
        if "\x1b" in line:
            line = _COLOUR.sub("", line)
        records = [*dicts.read(line), *composer.read(line), *targets.read(line)]
        if "OVERFLOW!" in line and (match := _OVERFLOW.search(line)):
            records.append(Record(None, {"loss_scale": float(match[2] or match[1])}))
        if ("[fatal" in line or "[warning" in line) and (notes := _NOTE.findall(line)):
            records.append(Record(None, notes=tuple(notes)))
        for record in records:
            # Several ranks may print the same line. Without a step, a repeat may be a new line too.
            if record.step is None or last is None or record.step != last.step or repr(record) != repr(last):
                yield record
            last = record
    yield from composer.flush()


class _Dicts:
    """The innermost ``{...}``, which may run over several lines: pretty-printed, or wrapped by a terminal."""

    def __init__(self) -> None:
        self._open: str | None = None

    def read(self, line: str) -> Iterator[Record]:
        start = 0
        for brace in _BRACE.finditer(line):
            if brace[0] == "{":
                self._open, start = "", brace.end()
            elif self._open is not None:
                text, self._open = self._open + line[start : brace.start()], None
                if "loss" in text and (record := _from_pairs(text)):
                    yield record
        if self._open is not None:
            self._open = self._open + line[start:] if len(self._open) < _LONGEST_DICT else None


def _from_pairs(text: str) -> Record | None:
    values: dict[str, float | None] = {
        _ESCAPES.sub(lambda run: json.loads(f'"{run[0]}"'), key): None if value in ("null", "None") else float(value)
        for _, key, value in _PAIR.findall(text)
    }
    step = next((values[key] for key in ("global_step", "train/global_step", "step", "_step") if key in values), None)
    return Record(int(step) if step is not None and step.is_integer() else None, values) if values else None


class _Targets:
    """LLM-Shearing's target losses, as ``target_loss/0``, ...: its callback prints a list, and its config a block."""

    def __init__(self) -> None:
        self._block: list[str] | None = None

    def read(self, line: str) -> Iterator[Record]:
        numbers = None
        if self._block is not None:
            if (match := _YAML_ITEM.search(line)) and len(self._block) < 10_000:
                self._block.append(match[1])
                return
            numbers, self._block = self._block, None
        elif "arget" in line:
            if line.rstrip().endswith("target_loss:"):
                self._block = []
            elif match := _TARGET_LIST.search(line):
                numbers = re.findall(NUMBER, match[1])
        if numbers:
            yield Record(None, {f"target_loss/{index}": float(number) for index, number in enumerate(numbers)})


class _Composer:
    """Its console logger prints a header and then a value per line, and its file logger a step on each line."""

    def __init__(self) -> None:
        self._step: int | None = None
        self._values: dict[str, float | None] = {}
        self._has_lines = False
        self._bar_step: int | None = None

    def read(self, line: str) -> Iterator[Record]:
        if "/" not in line:
            return
        if match := _COMPOSER_VALUE.search(line):
            self._has_lines = True
            key = match[4]
            if key in self._values or (match[3] and int(match[3]) != self._step):
                yield from self.flush()
            self._values[key] = None if match[5] == "no data" else float(match[5])
            if match[3]:
                self._step = int(match[3])
            elif not match[5].isdecimal():
                return
            elif key == "time/batch":
                self._step = int(match[5]) + 1  # as in a header, which may count tokens or epochs instead
            elif key == "mixing/batch":
                self._step = int(match[5])  # an eval's header has no step, and may fall between two prints
        elif match := _COMPOSER_HEADER.search(line):
            yield from self.flush()
            if match[0].startswith("[batch="):
                self._step = int(match[2])
        elif not self._has_lines and (match := _COMPOSER_BAR.search(line)) and int(match[1]) != self._bar_step:
            self._bar_step = int(match[1])
            yield Record(self._bar_step, {"loss/train/total": float(match[2])})

    def flush(self) -> Iterator[Record]:
        if self._values:
            yield Record(self._step, self._values)
            self._values = {}
