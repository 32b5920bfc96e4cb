"""Documents from JSON Lines, and whole JSON files."""

import json
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from domainloss._errors import InputError, blaming
from domainloss._files import MAX_LINE_CHARACTERS, read_lines

_EXPECTED = 'expected one {"text": "..."} on each line'
_MAX_NAME = 1000

# An object as a tuple of pairs, which keeps a repeated field in view.
_Pairs = tuple[tuple[str, Any], ...]


def read_json(path: Path) -> Any:
    lines: list[str] = []
    size = 0
    for number, line in read_lines(path):
        if (size := size + len(line) + 1) > MAX_LINE_CHARACTERS:
            raise InputError(path, f"is longer than the limit of {MAX_LINE_CHARACTERS:,} characters", line=number)
        lines.append(line)
    if not any(map(str.strip, lines)):
        raise InputError(path, "is empty; the command that wrote it may have failed")
    with blaming(path, RecursionError):
        try:
            return json.loads("\n".join(lines), object_pairs_hook=_without_repeats)
        except json.JSONDecodeError as error:
            raise InputError(path, f"{_not_json(error)}; write it with --json", line=error.lineno) from error


def json_texts(path: Path) -> Iterator[str]:
    for number, record in _records(path):
        with blaming(path, line=number):
            text = _string(_field(record, "text", _EXPECTED), "text")
        yield text


def labelled_texts(path: Path, domain_key: str) -> Iterator[tuple[str, str]]:
    """Each line's domain and text. Dots in the key lead into nested objects."""
    for number, record in _records(path):
        with blaming(path, line=number):
            text = _string(_field(record, "text", _EXPECTED), "text")
            value = _field(record, domain_key, "name the domain's field with --domain-key")
            name = str(value) if type(value) is int else _string(value, domain_key)
            if not name.strip() or len(name) > _MAX_NAME:
                raise ValueError(f'"{domain_key}" has to be a name, of 1 to {_MAX_NAME:,} characters')
        # Spaces around a name and the two spellings of an accent cannot be seen, and would split a domain in two.
        yield unicodedata.normalize("NFC", name.strip()), text


def _records(path: Path) -> Iterator[tuple[int, _Pairs]]:
    for number, line in read_lines(path):
        if not line.strip():
            continue
        with blaming(path, line=number):
            try:
                record = json.loads(line, object_pairs_hook=tuple, strict=False)
            except json.JSONDecodeError as error:
                raise ValueError(f"{_not_json(error)}; {_EXPECTED}") from error
            except RecursionError as error:
                raise ValueError(f"nested too deeply; {_EXPECTED}") from error
            if not isinstance(record, tuple):
                raise ValueError(f"not a JSON object; {_EXPECTED}")
        yield number, record


def _field(record: _Pairs, key: str, remedy: str) -> Any:
    values = _values(record, key)
    if len(values) != 1:
        names = [name[:40] for name, _ in record[:10]]
        raise ValueError(f'{len(values) or "no"} "{key}" fields among {names}; {remedy}')
    return values[0]


def _values(record: _Pairs, key: str) -> list[Any]:
    found = [value for name, value in record if name == key]
    for name, value in record:
        if isinstance(value, tuple) and key.startswith(f"{name}."):
            found += _values(value, key[len(name) + 1 :])
    return found


def _string(value: Any, key: str) -> str:
    if not isinstance(value, str):
        raise ValueError(f'"{key}" is not a string')
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f'"{key}" has half of a surrogate pair, {value[error.start]!a}, which is not text') from error
    return value


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, value in pairs:
        if name in found:
            raise ValueError(f"has the key {name!r} twice in one object")
        found[name] = value
    return found


def _not_json(error: json.JSONDecodeError) -> str:
    return f"not JSON at column {error.colno} ({error.msg.removesuffix(' at')})"
