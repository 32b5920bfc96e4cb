"""The commands take the first release's options, read what it wrote, and print the same JSON."""

import json

import pytest

from tests.cli.run import domainloss
from tests.compatibility.interface import options
from tests.compatibility.stored import COMMON, FIXTURES, assert_same, assert_same_findings, read, write

COMMANDS = read(COMMON / "commands.json")


@pytest.mark.parametrize("command", COMMANDS)
def test_a_command_keeps_its_arguments_flags_and_defaults(command):
    found, released = options(command), COMMANDS[command]
    assert [name.strip("{}.").lower() for name in found["arguments"]] == [
        name.strip("{}.") for name in released["arguments"]
    ]
    assert_same(found["flags"], released["flags"])


def test_stored_reports_give_the_same_targets():
    reports = [COMMON / f"report_{size}.json" for size in ("1M", "10M", "100M")]
    done = domainloss("targets", *reports, "--sizes", "1M,10M,100M", "--target-size", "30M", "--json")
    assert_same(json.loads(done.out)["target_loss"], read(COMMON / "targets.json")["target_loss"], rel=1e-6)


def test_stored_targets_are_drawn_as_their_plain_values_are(tmp_path):
    def picture(*arguments):
        done = domainloss("plot", tmp_path / "run.jsonl", "-o", tmp_path / "run.png", *arguments)
        assert done.status == 0, done.err
        return (tmp_path / "run.png").read_bytes()

    write(tmp_path / "run.jsonl", {"step": 1, "eval_web_loss": 3.5, "eval_code_loss": 2.5})
    write(tmp_path / "plain.json", read(COMMON / "targets.json")["target_loss"])
    assert picture("--targets", COMMON / "targets.json") == picture("--targets", tmp_path / "plain.json") != picture()


def test_a_log_gets_the_same_diagnosis():
    done = domainloss("diagnose", COMMON / "broken_run.jsonl", "--json")
    assert done.status == 1
    assert_same_findings(json.loads(done.out), read(COMMON / "diagnose.json"))


def test_the_findings_in_a_trainer_state_are_read_whole():
    folder = FIXTURES / "transformers-4.57"
    found = json.loads(domainloss("diagnose", folder / "checkpoint-4", "--json").out)
    released = read(folder / "diagnose.json")
    assert_same_findings(found, released)
    assert [each["message"] for each in found] == [each["message"] for each in released]
