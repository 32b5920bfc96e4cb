"""The error for input that the user can put right."""

from pathlib import Path


class InputError(ValueError):
    """Names the file or folder, the line if there is one, and the cause."""

    def __init__(self, path: Path, cause: str, *, line: int | None = None) -> None:
        super().__init__(f"{path}: {cause}" if line is None else f"{path}, line {line}: {cause}")
