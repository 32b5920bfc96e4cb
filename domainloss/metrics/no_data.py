"""The value of a metric that must return one number, and has none."""

from typing import Final


class _NoData(float):
    """NaN in arithmetic, ``no data`` in text."""

    __slots__ = ()

    def __repr__(self) -> str:
        return "no data"

    def __format__(self, spec: str) -> str:
        return "no data"

    def __reduce__(self) -> str:
        return "NO_DATA"  # copies and pickles stay the one instance, so `is` keeps working

    def item(self) -> float:
        return self


NO_DATA: Final = _NoData("nan")
