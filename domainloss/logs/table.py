"""CSV exports: a column per metric (W&B, pandas), a row per value (MLflow), or one metric per file (TensorBoard)."""

import csv
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from domainloss._errors import InputError
from domainloss.logs.record import FLAGS, NUMBER, STEP_KEYS, Record

_STEP_COLUMNS = (*STEP_KEYS, "steps", "batch")
_HEADING = re.compile(r"(\S*[/_])?loss(/train/total)?|value|\S+crossentropy|(metrics|mixing)/\S+")
# W&B puts the run's name and " - " before a key, and either may hold another " - ".
_AFTER_RUN = re.compile(r".* - ((?:train|eval|val|test|metrics|mixing)/.*)|.* - (.*)")
_MISSING = ("", "-", "n/a", "na", "#n/a", "null", "none", "no data")
_NUMBER = re.compile(NUMBER, re.IGNORECASE)
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}(?:,\d{3})+(?:\.\d*)?")


@dataclass(frozen=True)
class Header:
    line: int
    delimiter: str
    names: list[str]


def find_header(opening: list[tuple[int, str]]) -> Header | None:
    """The first line that is a row of column names, perhaps below a title."""
    for number, line in opening:
        if len(line) > 100_000 or "{" in line:
            return None
        for delimiter in ",;\t|":
            names = [name.strip() for name in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])]
            keys = _keys(names)
            named = [key for key in keys if _HEADING.fullmatch(key.lower())]
            if named and (len(keys) > 1 or "loss" in keys or "train/loss" in keys):
                return Header(number, delimiter, names)
    return None


def read_table(path: Path, header: Header, lines: Iterable[tuple[int, str]]) -> Iterator[Record]:
    keys = _keys(header.names)
    columns = {key: index for index, key in enumerate(keys) if key and not key.endswith(("__MIN", "__MAX"))}
    if twice := [key for key in columns if keys.count(key) > 1 and ("loss" in key or _is_metric(key))]:
        raise InputError(path, f"has several columns of {twice[0]!r}; export one run at a time", line=header.line)
    step_column = next((columns[key] for key in _STEP_COLUMNS if key in columns), None)
    run_column = next((columns[key] for key in ("run_id", "run") if key in columns), None)
    key_column = next((columns[key] for key in ("key", "metric", "tag") if key in columns), None)
    per_value = "value" in columns and not any("loss" in key for key in columns)
    if per_value and key_column is None and not re.search("loss", path.name, re.IGNORECASE):
        raise InputError(path, "does not say what its values are; if they are losses, rename the column to 'loss'")
    file_key = "eval_loss" if "eval" in path.name.lower() else "loss"
    metrics = {key: index for key, index in columns.items() if _is_metric(key)}
    numbers, first_run = _Numbers(path, header.delimiter), None

    reader = csv.reader((line + "\n" for number, line in lines if number > header.line), delimiter=header.delimiter)
    try:
        for row in reader:
            line, cells = header.line + reader.line_num, [cell.strip() for cell in row]
            if not any(cells) or cells == header.names or cells[0].startswith(("#", "```")):
                continue
            if any(cells[len(keys) :]):
                raise InputError(path, f"has {len(cells)} cells for {len(keys)} columns", line=line)
            cells += [""] * (len(keys) - len(cells))
            if run_column is not None and (first_run := first_run or cells[run_column]) != cells[run_column]:
                raise InputError(path, "has rows of several runs; export one at a time", line=line)
            if per_value:
                texts = {file_key if key_column is None else _key(cells[key_column]): cells[columns["value"]]}
            else:
                texts = {key: cells[index] for key, index in metrics.items()}
            step = None if step_column is None else numbers.step(cells[step_column], line)
            values = {key: numbers.value(text, key, line) for key, text in texts.items()}
            yield Record(step, {key: value for key, value in values.items() if value is not None})
    except csv.Error as error:
        raise InputError(path, f"is not valid CSV ({error})", line=header.line + reader.line_num) from error


def _keys(names: list[str]) -> list[str]:
    """The columns' keys. W&B's run name is removed if every loss column has one."""
    if all(" - " in name for name in names if "loss" in name or "metrics/" in name):
        names = [match[1] or match[2] if (match := _AFTER_RUN.fullmatch(name)) else name for name in names]
    return [_key(name.strip()) for name in names]


def _key(key: str) -> str:
    """A logger's key for a heading that a person wrote, such as "Training Loss"."""
    plain = re.sub(r"[\s_]+", "_", key.lower())
    spelt = {"training_loss": "loss", "validation_loss": "eval_loss", "run_id": "run_id"}
    known = (*_STEP_COLUMNS, "loss", "train/loss", "eval_loss", "grad_norm", "learning_rate", "value", "key", "run")
    return spelt.get(plain, plain if plain in known else key)


def _is_metric(key: str) -> bool:
    ends, starts = r"loss(/|$|_scale$)|grad_norm$|learning_rate$", r"^(lr$|metrics/|mixing/|l2_norm/|eval.*_runtime$)"
    return bool(re.search(f"{ends}|{starts}", key))


class _Numbers:
    """Parses cells, with the decimal commas and thousands separators that spreadsheets write."""

    def __init__(self, path: Path, delimiter: str) -> None:
        self._path, self._delimiter = path, delimiter

    def value(self, text: str, key: str, line: int) -> float | None:
        if text.lower() in _MISSING:
            return None
        if key.startswith("mixing/") and text.lower() in FLAGS:
            return FLAGS[text.lower()]
        plain = re.sub(r"[\s']", "", text).replace("\N{MINUS SIGN}", "-")
        if "," in plain:
            grouped = _GROUPED.fullmatch(plain)
            # A file with a decimal comma cannot have commas between its cells, unless it quotes every number.
            if grouped and ("." in plain or plain.count(",") > 1):
                plain = plain.replace(",", "")
            elif grouped and self._delimiter != ";":
                cause = f"{key} is {text!r}, which could be either size: the comma may be a decimal or thousands mark"
                raise InputError(self._path, f"{cause}; save numbers with a decimal point", line=line)
            else:
                plain = plain.replace(".", "").replace(",", ".")
        if not _NUMBER.fullmatch(plain):
            raise InputError(self._path, f"{key} is {text[:40]!r}, not a number", line=line)
        return float(plain)

    def step(self, text: str, line: int) -> int | None:
        # Steps are whole, so the marks separate thousands. Only 1.000 could also mean 1, and it is read as 1,000 in
        # a file with semicolons between its cells.
        if re.fullmatch(r"[1-9]\d{0,2}([,.]\d{3})+", text) and (self._delimiter == ";" or not text.endswith(".000")):
            return int(re.sub("[,.]", "", text))
        value = self.value(text, "the step", line)
        if value is not None and not value.is_integer():
            raise InputError(self._path, f"the step is {text!r}, not a whole number", line=line)
        return None if value is None else int(value)
