"""Documents from JSON Lines."""

import json
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from domainloss._errors import InputError, input_errors
from domainloss._files import read_lines

_EXPECTED = 'expected one {"text": "..."} on each line'
_MAX_NAME = 1000

# A JSON object as (name, value) pairs. A dict would hide a field that comes twice.
_Pairs = tuple[tuple[str, Any], ...]


def json_texts(path: Path) -> Iterator[str]:
    return (text for _, _, text in _records(path))


def labelled_texts(path: Path, domain_key: str) -> Iterator[tuple[str, str]]:
    """Each line's domain and text. Dots in the key lead into nested objects."""
    for number, record, text in _records(path):
        with input_errors(path, line=number):
            value = _field(record, domain_key, "name the domain's field with --domain-key")
            name = str(value) if type(value) is int else _string(value, domain_key)
            if not name.strip() or len(name) > _MAX_NAME:
                raise ValueError(f'"{domain_key}" has to be a name, of 1 to {_MAX_NAME:,} characters')
        # Spaces around a name and the two spellings of an accent cannot be seen, and would split a domain in two.
        yield unicodedata.normalize("NFC", name.strip()), text


def describe_json_error(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"not JSON at column {error.colno} ({error.msg.removesuffix(' at')})"
    return "nested too deeply" if isinstance(error, RecursionError) else str(error)


def _records(path: Path) -> Iterator[tuple[int, _Pairs, str]]:
    for number, line in read_lines(path):
        if not line.strip():
            continue
        try:
            record = json.loads(line, object_pairs_hook=tuple, strict=False)
        except (ValueError, RecursionError) as error:
            raise InputError(path, f"{describe_json_error(error)}; {_EXPECTED}", line=number) from error
        if not isinstance(record, tuple):
            raise InputError(path, f"not a JSON object; {_EXPECTED}", line=number)
        with input_errors(path, line=number):
            yield number, record, _string(_field(record, "text", _EXPECTED), "text")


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
