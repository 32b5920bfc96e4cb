"""The Trainer's callbacks see neither batches nor raw losses, so the adapters wrap a few of its methods."""

import functools
from collections.abc import Callable
from typing import Any


def wrap(trainer: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Route one instance's method through ``wrapper(original, *args, **kwargs)``. Its signature stays visible."""
    original = getattr(trainer, name)
    setattr(trainer, name, functools.update_wrapper(functools.partial(wrapper, original), original))
