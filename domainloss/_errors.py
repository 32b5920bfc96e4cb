"""The error for input that the user can put right."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


class InputError(ValueError):
    """Names the file, folder or model, the line if there is one, and the cause."""

    def __init__(self, path: Path | str, cause: str, *, line: int | None = None) -> None:
        super().__init__(f"{path}: {cause}" if line is None else f"{path}, line {line}: {cause}")


@contextmanager
def blaming(path: Path | str, *kinds: type[Exception], line: int | None = None) -> Iterator[None]:
    """Report a ``ValueError``, or one of ``kinds``, as a fault of this input."""
    caught: tuple[type[Exception], ...] = (ValueError, *kinds)
    try:
        yield
    except InputError:
        raise
    except caught as error:
        raise InputError(path, " ".join(str(error).split()), line=line) from error
