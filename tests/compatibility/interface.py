"""Describes signatures and command-line options as JSON, so that today's can be held to the release's."""

import inspect
import os
import re
from unittest import mock

from tests.cli.run import domainloss


def parameters(function):
    """Name, kind and the default's ``repr``, which is ``None`` for a required parameter."""
    return [
        [each.name, each.kind.name, None if each.default is each.empty else repr(each.default)]
        for each in inspect.signature(function).parameters.values()
    ]


def options(command):
    """From a command's help: its positional arguments, and each flag with its default, if it shows one."""
    with mock.patch.dict(os.environ, COLUMNS="400"):
        text = re.sub(r"\x1b\[[\d;]*m", "", domainloss(command, "--help").out)
    flags = {}
    for names, rest in re.findall(r"^\W{1,4} ((?:--?[a-z][a-z-]*[, ]+)+)(.*)", text, re.M):
        default = re.search(r"\[default: (.*?)\]", rest)
        flags |= dict.fromkeys(re.findall(r"[a-z-]+", names), default and default[1])
    return {"arguments": re.search(r"\[OPTIONS\](.*)", text)[1].split(), "flags": flags}
