"""The demo's text, cut into byte sequences."""

import sysconfig
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

import torch
from torch.utils.data import Dataset

SEQUENCE_BYTES = 64
MAX_DOMAIN_BYTES = 1_000_000
MIN_DOMAIN_BYTES = 10 * SEQUENCE_BYTES + 1


class ByteSequences(Dataset[dict[str, torch.Tensor]]):
    """Rows of bytes, each giving inputs and the labels one place to their right."""

    def __init__(self, rows: torch.Tensor) -> None:
        self.rows = rows

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        row = self.rows[index].long()
        return {"input_ids": row[:-1], "labels": row[1:]}


@dataclass(frozen=True)
class Split:
    train: ByteSequences
    eval: ByteSequences


def first_bytes(documents: Iterable[str]) -> bytes:
    """Join documents, reading no more of them than the demo can use."""
    text = bytearray()
    for document in documents:
        text += document[:MAX_DOMAIN_BYTES].encode() + b"\n\n"
        if len(text) >= MAX_DOMAIN_BYTES:
            break
    return bytes(text[:MAX_DOMAIN_BYTES])


def byte_rows(text: bytes) -> torch.Tensor:
    """They overlap by one byte, so that each but the first is a label once."""
    return torch.frombuffer(bytearray(text), dtype=torch.uint8).unfold(0, SEQUENCE_BYTES + 1, SEQUENCE_BYTES)


def split(text: bytes, *, eval_sequences: int) -> Split:
    """Hold out evenly spaced sequences, a tenth of them at most."""
    rows = byte_rows(text)
    count = min(eval_sequences, len(rows) // 10)
    held_out = torch.zeros(len(rows), dtype=torch.bool)
    held_out[torch.arange(count) * len(rows) // count] = True
    return Split(train=ByteSequences(rows[~held_out]), eval=ByteSequences(rows[held_out]))


def installed_text() -> dict[str, Iterable[str]]:
    """Four kinds of documents that come with Python, torch and the other installed packages."""
    from pydoc_data.topics import topics

    return {
        "python": _read(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py")),
        "c++": _read((Path(torch.__file__).parent / "include" / "c10").rglob("*.h")),
        "prose": topics.values(),
        "licences": _licences(),
    }


def _read(files: Iterable[Path]) -> Iterator[str]:
    return (file.read_text(encoding="utf-8", errors="replace") for file in sorted(files) if file.is_file())


def _licences() -> Iterator[str]:
    # The demo cannot run without these packages, so their licences are always there.
    packages = ("numpy", "matplotlib", "rich", "typer", "torchmetrics", "mosaicml", "torch")
    files = [file for package in packages for file in metadata.files(package) or ()]
    return _read(Path(str(file.locate())) for file in files if file.name.upper().startswith(("LICEN", "NOTICE")))
