"""The first release's Composer checkpoints resume as they did there, and the LLM-Shearing drop-ins log the same."""

import pytest

from tests.compatibility import composer_runs as runs
from tests.compatibility.core_runs import load_distributed
from tests.compatibility.stored import assert_same, read, without_lost_climbs, written_with

pytestmark = pytest.mark.filterwarnings("ignore")

FOLDER = written_with("composer")


def released(kind, part):
    return read(FOLDER / f"{kind}.expected.json")[part]


def assert_same_run(kind, found, expected):
    assert_same(found, expected, rel=1e-5)  # the model is float32
    if kind != "mixing":
        assert found["logs"].keys() == expected["logs"].keys()  # a drop-in has the original's keys, and no others


@pytest.mark.parametrize("kind", runs.KINDS)
def test_a_checkpoint_resumes_as_in_the_release(kind):
    assert_same_run(kind, runs.resume(kind, FOLDER / "checkpoints"), released(kind, "resumed"))


@pytest.mark.parametrize("kind", runs.KINDS)
def test_a_new_run_with_a_resume_logs_what_the_release_logged(kind, tmp_path):
    assert_same_run(kind, runs.fit_and_save(kind, tmp_path), released(kind, "start"))
    assert_same_run(kind, runs.resume(kind, tmp_path), released(kind, "resumed"))


@pytest.mark.parametrize("kind", runs.KINDS)
def test_callback_states_go_on_as_in_the_release(kind):
    found = runs.fit_from_states(kind, read(FOLDER / f"{kind}.states.json"))
    assert_same_run(kind, found, released(kind, "from_states"))


@pytest.mark.parametrize("kind", runs.DISTRIBUTED_KINDS)
def test_a_callback_goes_on_from_a_distributed_checkpoint_as_in_the_release(kind):
    callbacks = runs.callbacks_of(kind)
    load_distributed(callbacks[0], FOLDER / kind)
    assert_same_run(kind, runs.fit(kind, callbacks, steps=4), without_lost_climbs(released(kind, "from_distributed")))
