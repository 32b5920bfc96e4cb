from importlib.util import find_spec

import pytest

from benchmarks import measuring, step_cost


@pytest.mark.filterwarnings("ignore")
def test_every_ratio_is_printed_with_its_verdict(monkeypatch, capsys):
    monkeypatch.setattr(measuring, "TURN_SECONDS", 1e-6)
    monkeypatch.setattr(step_cost, "WINDOW", 3)
    step_cost.main(["--steps=2", "--baseline-ms=1e-9"])
    verdicts = [line.split()[-1] for line in capsys.readouterr().out.splitlines() if "at most" in line]
    assert set(verdicts) <= {"yes", "NO"}
    assert verdicts[3:] == ["NO"] if find_spec("composer") else len(verdicts) == 2
