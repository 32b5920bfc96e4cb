"""Write sample data in LLM-Shearing's layout, from the source of three packages of Python's standard library.

python integrations/mds_pipeline/make_data.py mds-data
"""

import sys
import sysconfig
from pathlib import Path

import numpy as np
from streaming import MDSWriter

LENGTH, EVAL_ROWS = 64, 32


def main(root: Path) -> None:
    for name in ("asyncio", "email", "json"):
        text = b"".join(file.read_bytes() for file in sorted(Path(sysconfig.get_path("stdlib"), name).glob("*.py")))
        rows = np.frombuffer(text[: len(text) // LENGTH * LENGTH], np.uint8).astype(np.uint16).reshape(-1, LENGTH)
        rows = np.random.default_rng(0).permutation(rows)
        for split, part in {"eval": rows[:EVAL_ROWS], "train": rows[EVAL_ROWS:]}.items():
            columns = {"tokens": "bytes", "set": "str"}
            with MDSWriter(out=str(root / split / name), columns=columns, size_limit=1 << 17) as writer:
                for row in part:
                    writer.write({"tokens": row.tobytes(), "set": name})


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "mds-data"))
