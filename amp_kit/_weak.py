"""Reads a table of weak references while other threads may add to it."""

import weakref
from typing import TypeVar

_T = TypeVar("_T")


def alive(table: "weakref.WeakValueDictionary[int, _T]") -> list[_T]:
    """Iterating over the table itself fails if another thread converts a model meanwhile."""
    return [value for reference in table.valuerefs() if (value := reference()) is not None]
