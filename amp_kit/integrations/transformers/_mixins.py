"""Overrides some methods of an object that exists already."""

import functools
from typing import Any, TypeVar, cast

_Mixin = TypeVar("_Mixin")


def mix_in(mixin: type[_Mixin], target: Any) -> _Mixin:
    target.__class__ = _combined(cast(Any, mixin), target.__class__)
    return cast(_Mixin, target)


@functools.cache
def _combined(mixin: type, kind: type) -> type:
    # Model cards and logs show the name of the trainer's class.
    return type(kind.__name__, (mixin, kind), {"__module__": kind.__module__})
