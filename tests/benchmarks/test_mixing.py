import json
import math
import random
import re

import pytest

pytest.importorskip("composer")

from benchmarks import mixing


@pytest.fixture
def corpus(tmp_path):
    """Each document starts with a capital that tells its place, and each domain has an alphabet of its own size."""
    generator = random.Random(0)
    for part in ("train", "eval"):
        for index, name in enumerate(mixing.START):
            texts = [mark + "".join(generator.choices("abcdefgh"[: index + 2], k=70)) for mark in "XY"]
            (folder := tmp_path / part / name).mkdir(parents=True)
            (folder / "data.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in texts))
    return tmp_path


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(mixing, "BATCH_SIZE", 2)


def test_the_table_has_finite_scores_that_differ_with_the_mixing(corpus, capsys):
    mixing.main([str(corpus), "--steps=13", "--seeds=1"])
    rows = [line.split(" | ")[2:] for line in capsys.readouterr().out.splitlines()[2:]]
    scores = [tuple(float(cell.split()[0]) for cell in row) for row in rows]
    assert len(set(scores)) == len(scores) == 6
    assert all(math.isfinite(worst) and worst > mean and spread > 0 for worst, spread, mean, _ in scores)


def test_scores_come_from_documents_that_do_not_steer(corpus):
    read = mixing.read_corpus(corpus)
    for name in mixing.START:
        assert [chr(row[0]) for row in read.steering[name].rows] == ["X"]
        assert [chr(row[0]) for row in read.held_out[name].rows] == ["Y"]


def test_a_domain_with_one_eval_document_is_refused_by_name(corpus, capsys):
    (corpus / "eval" / "wiki" / "data.jsonl").write_text(json.dumps({"text": "a" * 500}))
    with pytest.raises(SystemExit):
        mixing.main([str(corpus)])
    assert re.search("wiki.*too little text", capsys.readouterr().err)
