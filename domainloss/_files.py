"""Stream the lines of a text file, however it was saved."""

import gzip
import io
import json
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from domainloss._errors import InputError

MAX_LINE_CHARACTERS = 32_000_000  # ten times War and Peace

_LOG_PIECE_CHARACTERS = 1 << 20
_GZIP_ERRORS = (gzip.BadGzipFile, EOFError, zlib.error)
_GZIP_MAGIC = b"\x1f\x8b"


def read_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Yield each line's number and text, with no line ending or byte-order mark.

    Gzip and the encoding (UTF-8, -16 or -32) are told from the content, since downloads often change one but not the
    file's name.
    """
    number = 1
    with _opened(path, strict=True) as text:
        try:
            while line := text.readline(MAX_LINE_CHARACTERS + 1):
                line = line.removesuffix("\n")
                if len(line) > MAX_LINE_CHARACTERS:
                    raise InputError(path, f"longer than the limit of {MAX_LINE_CHARACTERS:,} characters", line=number)
                if "\0" in line:
                    raise InputError(path, "holds a NUL byte, so it is binary or damaged, not text", line=number)
                line.encode()  # raises for the bytes that decoding escaped
                # Files joined with `cat` keep a byte-order mark at the start of each part.
                yield number, line.removeprefix("\ufeff")
                number += 1
        except UnicodeError as error:
            raise InputError(path, "not valid UTF-8 or UTF-16; save the file as UTF-8", line=number) from error
        except _GZIP_ERRORS as error:
            raise InputError(path, f"the gzip data is damaged or cut short ({error})", line=number) from error


def read_log_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Like ``read_lines``, but a log may hold anything: bad bytes are replaced, and a long line comes in pieces."""
    number = 1
    with _opened(path, strict=False) as text:
        while piece := text.readline(_LOG_PIECE_CHARACTERS):
            yield number, piece.removesuffix("\n").removeprefix("\ufeff").replace("\0", "")
            number += piece.endswith("\n")


@contextmanager
def _opened(path: Path, *, strict: bool) -> Iterator[io.TextIOWrapper]:
    try:
        with ExitStack() as stack:
            raw: io.BufferedReader | gzip.GzipFile = stack.enter_context(path.open("rb"))
            if raw.peek(2).startswith(_GZIP_MAGIC):
                raw = stack.enter_context(gzip.GzipFile(fileobj=raw))
            encoding = json.detect_encoding(raw.peek(4)[:4])
            # Decoding runs a block ahead of the lines. Escaping bad bytes leaves the error to the line that holds them.
            errors = "surrogateescape" if encoding.startswith("utf-8") else "surrogatepass"
            yield stack.enter_context(io.TextIOWrapper(raw, encoding=encoding, errors=errors if strict else "replace"))
    except _GZIP_ERRORS as error:
        raise InputError(path, f"the gzip data is damaged or cut short ({error})") from error
    except OSError as error:
        raise InputError(path, f"cannot be read ({error.strerror})") from error
