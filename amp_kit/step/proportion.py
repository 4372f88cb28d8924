"""Tells from a hook's operations whether its result is still in proportion to the loss scale.

Each value has a degree: the power of the scale that it is a multiple of. A gradient's is 1, a
weight's is 0, and that of a clamped gradient is NaN. Nothing is read from the device. A value from
outside the hook has none, and an unknown operation is given the benefit of the doubt.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn

from amp_kit import _torch
from amp_kit._torch import dispatcher

_LARGEST_DIVISOR = 256  # of microbatches or ranks
_EPSILON = 1e-5  # no more than this is added to a norm, or put under one, to keep it from zero
_PRODUCTS = {"mul", "mm", "bmm", "mv", "dot"}
_POWERS = {"sqrt": 0.5, "rsqrt": -0.5, "reciprocal": -1, "var": 2}
_SUMS = {"add", "sub", "rsub", "lerp"}
_COMPARISONS = {"lt", "le", "gt", "ge", "eq", "ne"}
_BOUNDS = {"clamp", "clamp_min", "clamp_max", "hardtanh", "minimum", "maximum", "fmin", "fmax"}
_LIMITS = ("other", "min", "max", "min_val", "max_val", "scalar")
_FREE_OF_SCALE = {"sign", "sgn", "signbit", "isnan", "isinf", "argmax", "argmin", "nonzero"}
# nan_to_num hides an overflow, and a dynamic scale then grows until every gradient has one.
_CURVES = {
    *("tanh", "sigmoid", "atan", "asinh", "erf", "exp", "log", "log1p", "nan_to_num"),
    *("round", "floor", "ceil", "trunc", "renorm", "hardshrink", "softshrink"),
}


def is_plain_factor(factor: float, scale: float, slack: float) -> bool:
    """One such as 0.75 or 1 / 16. A clip's is arbitrary, and usually below 1 / scale."""
    size = abs(factor)
    if not size * scale > 1 + slack or not math.isfinite(size):
        return False
    divisor = min(max(round(1 / size), 1), _LARGEST_DIVISOR)
    return any(math.isclose(size, x, rel_tol=slack) for x in (1 / divisor, round(size, 2)))


def is_round(number: float) -> bool:
    """Whether it has no more than two digits, apart from zeros."""
    return 0 < abs(number) < math.inf and math.isclose(number, float(f"{number:.2g}"), rel_tol=1e-5)


class Degrees(dispatcher.Mode):
    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Or a compiled function that a hook calls would run eagerly for good."""
        return True

    def __init__(self, scale: Tensor) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._scale = scale
        self._known: dict[int, tuple[object, float]] = {}  # by memory, so that views share one
        self._read: list[float] = []  # the Python numbers that have come from a gradient
        self.communicates = False

    def set(self, tensors: Any, degree: float) -> None:
        for memory in map(_memory_of, _tensors_in(tensors)):
            self._known[id(memory)] = memory, degree

    def of(self, tensors: Any) -> float | None:
        return _highest(list(map(self._of_one, _tensors_in(tensors))))

    def _of_one(self, tensor: Tensor) -> float | None:
        unknown = None, 0.0 if isinstance(tensor, nn.Parameter) else None
        return self._known.get(id(_memory_of(tensor)), unknown)[1]

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **kwargs or {})
        self.communicates |= "c10d" in function.namespace
        if function.namespace == "aten":
            named, written = dispatcher.arguments_of(function, args, kwargs or {})
            targets = [named.get(name) for name in written] or result
            named.pop("out", None)
            if (degree := self._degree_after(function, named)) is not None:
                self.set(targets, degree)
                self._read += [result] if isinstance(result, float) and degree != 0 else []
        return result

    def _degree_after(self, function: Any, named: dict[str, Any]) -> float | None:
        name = function.overloadpacket.__name__.removeprefix("_foreach_").rstrip("_")
        if torch.Tag.nondeterministic_seeded in function.tags and "dropout" not in name:
            return 0
        each = {key: self.of(value) for key, value in named.items()}
        known = [degree for degree in each.values() if degree is not None]
        highest = _highest(list(each.values()))
        if highest is None or name.endswith("_like") or name.startswith("new_"):
            return None
        if name == "mul" and 0 in _numbers_in(named):
            return None
        if math.isnan(highest) or not any(known):
            return highest
        if name in _PRODUCTS or name == "div":
            if any(self._is_a_clips(number, name == "div") for number in _numbers_in(named)):
                return math.nan
            divisor = (each.get("other") or 0) if name == "div" else 0
            return sum(known) - 2 * divisor
        if name in _SUMS:
            return math.nan if 0 in known or any(map(_has_size, _numbers_in(named))) else highest
        if name in _COMPARISONS or name in _BOUNDS:
            fixed = (_has_size(named[key]) for key in _LIMITS if key in named and not each[key])
            if any(fixed) or not each["self"]:
                return math.nan
            return 0 if name in _COMPARISONS else highest
        if name == "pow" and isinstance(exponent := named["exponent"], int | float):
            return highest * exponent
        if name == "copy":
            return each["src"]
        if name in _CURVES:
            return math.nan
        return 0 if name in _FREE_OF_SCALE else highest * _POWERS.get(name, 1)

    def _is_a_clips(self, number: float, divides: bool) -> bool:
        """Whether it brings a norm that the hook has read to a limit such as 1 or 0.25."""
        if not self._read or not number:
            return False
        factor = 1 / number if divides else number
        reaches_limit = any(is_round(factor * norm) for norm in self._read)
        return reaches_limit and not is_plain_factor(factor, float(self._scale), 1e-6)


def _highest(degrees: list[float | None]) -> float | None:
    """That which is furthest from 0, and NaN before any."""
    known = [degree for degree in degrees if degree is not None]
    return math.nan if any(map(math.isnan, known)) else max(known, key=abs, default=None)


def _has_size(limit: Any) -> bool:
    """Zero and infinity are the same at any scale."""
    return limit is not None and (isinstance(limit, Tensor) or _EPSILON < abs(limit) < math.inf)


def _numbers_in(named: dict[str, Any]) -> list[float]:
    operands = named.get("other"), named.get("scalar")
    return [each for each in operands if isinstance(each, int | float)]


def _tensors_in(value: Any) -> list[Tensor]:
    return [leaf for leaf in _torch.tree_leaves(value) if isinstance(leaf, Tensor)]


def _memory_of(tensor: Tensor) -> object:
    (shard,) = _torch.local_tensors([tensor])
    is_plain = type(shard) in _torch.PLAIN_TYPES and shard.layout == torch.strided
    return shard.untyped_storage() if is_plain else shard
