"""Write a small corpus of three domains to try things on, from text that comes with Python.

python integrations/sample_corpus.py corpus
"""

import json
import re
import sys
import sysconfig
from pathlib import Path
from pydoc_data.topics import topics

CHARACTERS, EVAL_DOCUMENTS, TRAIN_DOCUMENTS = 500, 6, 200


def main(root: Path) -> None:
    stdlib = Path(sysconfig.get_path("stdlib"))
    sources = {
        "prose": topics.values(),
        "code": (file.read_text("utf-8") for file in sorted(stdlib.glob("asyncio/*.py"))),
        "tables": (re.sub(" +", " ", file.read_text("utf-8")) for file in sorted(stdlib.glob("encodings/cp12*.py"))),
    }
    for name, texts in sources.items():
        text = "\n".join(texts)
        pieces = [text[start : start + CHARACTERS] for start in range(0, len(text), CHARACTERS)][:TRAIN_DOCUMENTS]
        held_out = pieces[:: len(pieces) // EVAL_DOCUMENTS][:EVAL_DOCUMENTS]
        for split, documents in {"eval": held_out, "train": [each for each in pieces if each not in held_out]}.items():
            (root / split / name).mkdir(parents=True, exist_ok=True)
            lines = "".join(json.dumps({"text": document}) + "\n" for document in documents)
            (root / split / name / "data.jsonl").write_text(lines)


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "corpus"))
