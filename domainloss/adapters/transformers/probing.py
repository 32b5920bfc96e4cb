"""Lets the adapter call the user's collator or dataset an extra time without changing the run."""

import contextlib
import gc
import random
from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from functools import partial
from types import CellType, CodeType, FunctionType, GeneratorType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch


@contextlib.contextmanager
def keep_state(code: object, *, variables: bool) -> Iterator[None]:
    """Restores the random generators that ``code`` reaches and, with ``variables``, its attributes and closure."""
    with contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        for each in [torch.default_generator, *_reachable(code, depth=8, with_globals=True)]:
            if type(each) is random.Random:
                stack.callback(each.setstate, each.getstate())
            elif type(each) in (torch.Generator, np.random.RandomState):
                stack.callback(each.set_state, each.get_state())
            elif type(each) is np.random.Generator:
                stack.callback(setattr, each.bit_generator, "state", each.bit_generator.state)
        # No further, and not through globals: other threads may be changing those objects.
        for each in _reachable(code, depth=4, with_globals=False) if variables else ():
            if type(each) in (dict, defaultdict, Counter, list, deque, set):
                stack.callback(_restore, each, each.copy())
            elif type(each) is CellType and gc.get_referents(each):
                stack.callback(setattr, each, "cell_contents", each.cell_contents)
        yield


def has_iterator(code: object) -> bool:
    """Whether ``code`` holds state such as an ``itertools.count``, which cannot be wound back."""
    kinds = {type(each) for each in _reachable(code, depth=4, with_globals=False)}
    return any(kind is GeneratorType or kind.__module__ == "itertools" for kind in kinds)


def _restore(container: Any, saved: Any) -> None:
    if isinstance(container, dict):  # never emptied, since it may hold the attributes of an object in use
        for key in container.keys() - saved.keys():
            del container[key]
        dict.update(container, saved)
    elif isinstance(container, list):
        container[:] = saved
    else:
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(saved)


def _reachable(code: object, depth: int, with_globals: bool) -> list[Any]:
    found: dict[int, Any] = {}
    level = [code]
    for _ in range(depth + 1):
        new = {id(each): each for each in level if id(each) not in found}
        found |= new
        level = [part for each in new.values() for part in _parts(each, with_globals)]
    return list(found.values())


def _parts(value: Any, with_globals: bool) -> list[Any]:
    kind = type(value)
    if kind is FunctionType:
        # Only the globals that it names, perhaps in a comprehension: the rest lead to every loaded module.
        codes = [value.__code__, *(each for each in value.__code__.co_consts if type(each) is CodeType)]
        named = [value.__globals__.get(name) for code in codes for name in code.co_names if with_globals]
        return [*(value.__closure__ or ()), *(value.__defaults__ or ()), *named]
    if kind in (CellType, MethodType, partial) or (kind in (dict, list, tuple) and len(value) <= 100):  # not a dataset
        return gc.get_referents(value)
    return [vars(value), kind.__call__] if kind.__dictoffset__ and not issubclass(kind, ModuleType | type) else []
