"""Console output and JSON. Both are searched for what trainers print, so prefixes and other lines do no harm."""

import re
from collections.abc import Iterable, Iterator

from domainloss._warnings import warn
from domainloss.logs.dicts import DictReader
from domainloss.logs.record import NUMBER, Record
from domainloss.training.log_keys import MIXING_STEP

_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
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


def read_text(lines: Iterable[tuple[int, str]]) -> Iterator[Record]:
    dicts, composer, targets = DictReader(), _ComposerReader(), _TargetReader()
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


class _TargetReader:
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


class _ComposerReader:
    """Composer's ConsoleLogger prints a header, then a value per line. Its FileLogger puts the step on each line."""

    def __init__(self) -> None:
        self._step: int | None = None
        self._values: dict[str, float | None] = {}
        self._has_lines = False
        self._bar_step: int | None = None
        self._step_is_old = False
        self._last_evals: dict[str, tuple[int, int, str]] = {}
        self._warned = False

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
                self._step, self._step_is_old = int(match[3]), False
            elif not match[5].isdecimal():
                return
            elif key == "time/batch":
                self._step = int(match[5]) + 1  # as in a header, which may count tokens or epochs instead
            elif key == MIXING_STEP:
                self._step, self._step_is_old = int(match[5]), False
        elif match := _COMPOSER_HEADER.search(line):
            yield from self.flush()
            self._step_is_old = bool(match[1])  # an eval's header has no step, and may fall between two prints
            if match[0].startswith("[batch="):
                self._step = int(match[2])
        elif not self._has_lines and (match := _COMPOSER_BAR.search(line)) and int(match[1]) != self._bar_step:
            self._bar_step = int(match[1])
            yield Record(self._bar_step, {"loss/train/total": float(match[2])})

    def flush(self) -> Iterator[Record]:
        if self._values:
            step = self._eval_step(self._step) if self._step_is_old and self._step is not None else self._step
            yield Record(step, self._values)
            self._values = {}

    def _eval_step(self, printed: int) -> int:
        """The earliest step at which this eval can have run: after the evaluator's last, unless it is a copy of it."""
        evaluator, text = next(iter(self._values)).rpartition("/")[0], repr(self._values)
        last_printed, step, last_text = self._last_evals.get(evaluator, (None, 0, ""))
        step = step + (text != last_text) if last_printed == printed else printed
        self._last_evals[evaluator] = printed, step, text
        if step > printed and not self._warned:
            warn("The console gives no step for evals, so some are placed too early. Composer's FileLogger gives it.")
            self._warned = True
        return step
