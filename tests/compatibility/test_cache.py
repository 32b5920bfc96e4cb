"""A part-filled cache that the first release left behind still serves its remote."""

import itertools
import shutil

import pytest

from tests.compatibility import cache_runs
from tests.compatibility.stored import COMMON, read

EXPECTED = read(COMMON / "mds" / "expected.json")


@pytest.fixture
def folder(tmp_path):
    copy = shutil.copytree(COMMON / "mds", tmp_path.resolve() / "mds")
    cache_runs.readdress(copy, copy)
    return copy


def test_every_row_reads_at_the_first_opening_and_the_next(folder):
    assert cache_runs.rows(folder) == EXPECTED["rows"]
    assert cache_runs.rows(folder) == EXPECTED["rows"]


def test_a_loader_over_the_cache_resumes_to_the_same_batches(folder):
    loader = cache_runs.loader(folder)
    loader.load_state_dict(read(folder / "loader.json"))
    assert [batch["input_ids"].tolist() for batch in itertools.islice(loader, 8)] == EXPECTED["batches"]
