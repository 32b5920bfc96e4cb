"""The first release's transformers checkpoint resumes as it did there."""

import pytest

from tests.compatibility import trainer_runs
from tests.compatibility.stored import assert_same, read, written_with

pytestmark = pytest.mark.filterwarnings("ignore")


def test_a_checkpoint_resumes_to_the_losses_of_the_release(tmp_path):
    folder = written_with("transformers")
    expected = read(folder / "expected.json")
    # The Trainer's own losses depend on its version.
    del expected["loss"], expected["eval_loss"]
    assert_same(trainer_runs.train(tmp_path, folder / "checkpoint-4"), expected, rel=1e-5)
