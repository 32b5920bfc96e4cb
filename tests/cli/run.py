import contextlib
import io
import json
import sys
from dataclasses import dataclass
from unittest import mock

import pytest

from domainloss.cli import main


@dataclass
class Done:
    status: int
    out: str
    err: str


def domainloss(*arguments):
    """Run the command line in this process."""
    out, err = io.StringIO(), io.StringIO()
    with (
        mock.patch.object(sys, "argv", ["domainloss", *map(str, arguments)]),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
        pytest.raises(SystemExit) as stop,
    ):
        main()
    return Done(stop.value.code, out.getvalue(), err.getvalue())


def diagnosed(*arguments):
    """The findings of `diagnose --json`, by code."""
    done = domainloss("diagnose", *arguments, "--json")
    assert done.status != 2, done.err
    findings = {finding["code"]: finding for finding in json.loads(done.out)}
    assert done.status == (1 if findings else 0)
    return findings
