import importlib.util

import pytest

from benchmarks import token_data


def test_every_bar_gets_a_figure(capsys):
    figures = token_data.main(["--rows", "8", "--batch-size", "4", "--documents", "100", "--rounds", "1"])
    assert len(figures) == 10 + bool(importlib.util.find_spec("datasets"))
    assert all(figure.value > 0 for figure in figures if "rate" in figure.name)
    assert next(figure.value for figure in figures if "state" in figure.name) < 10
    assert str(figures[0]) in capsys.readouterr().out


@pytest.mark.parametrize(("value", "holds"), [(0.7, "NO"), (0.9, "yes")])
def test_a_missed_bar_is_shown(value, holds):
    assert str(token_data.Figure("rate", value, at_least=0.8)) == f"| rate | {value} | at least 0.8 | {holds} |"
