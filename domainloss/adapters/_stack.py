"""Trainers do not hand themselves to their callbacks, but they are on the stack."""

import inspect
from collections.abc import Callable
from typing import Any


def calling_trainer(kind: type, owns: Callable[[Any], bool]) -> Any:
    """The nearest caller of this type for which ``owns`` is true, or ``None``."""
    frame = inspect.currentframe()
    while frame is not None:
        caller = frame.f_locals.get("self")
        if isinstance(caller, kind) and owns(caller):
            return caller
        frame = frame.f_back
    return None
