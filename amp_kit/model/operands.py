"""Lets a forward written for fp32 run on half weights, by fixing up each operation's operands.

Buffers, tensors made on the spot and fp32 islands all bring fp32 into a half model. Most of
torch promotes such a mix by itself. This handles the rest, and widens where the CPU needs it.
"""

import functools
import math
import re
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from amp_kit import _torch
from amp_kit.formats import HALF_DTYPES
from amp_kit.model import functions
from amp_kit.model.containers import map_tensors
from amp_kit.model.hardware import widens

_CASTABLE = (*HALF_DTYPES, torch.float32)
_FP16_MAX = torch.finfo(torch.float16).max
_ABOUT_DTYPES = re.compile(r"dtype|scalar type|same type|Half|BFloat16")
_WRITES_FIRST_OPERAND = re.compile(r".*[^_]_|__setitem__|__i(add|sub|mul|truediv)__")


class Operands(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.widened = tuple(dtype for dtype in HALF_DTYPES if widens(torch.device("cpu"), dtype))

    def __reduce__(self) -> tuple[Any, ...]:
        return Operands, ()  # a pickled model may wake up on another processor

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in functions.LISTED and kwargs.get("out") is None:
            operands = _floats(args, kwargs)
            if operands:
                return self._listed(func, operands, args, kwargs)
        return self._attempt(func, args, kwargs)

    def _listed(self, func: Any, operands: list[Tensor], args: Any, kwargs: Any) -> Any:
        dtypes, device = {x.dtype for x in operands}, operands[0].device.type
        autocast = _autocast_dtype(device)
        if func in functions.PRODUCTS:
            half = autocast or next((x.dtype for x in operands if x.dtype in HALF_DTYPES), None)
            if half in self.widened and device == "cpu":
                return self._widen(half, func, args, kwargs)
            if autocast and (device != "cpu" or func in functions.AUTOCAST):
                return self._attempt(func, args, kwargs)
            # Under autocast, an fp32 LSTM goes to oneDNN, which may lack the half dtype.
            if half is not None and (len(dtypes) > 1 or func is torch.lstm):
                return self._call_in(half, func, args, kwargs)
        elif func is F.binary_cross_entropy and autocast:  # which refuses it on a GPU
            with torch.autocast(device, enabled=False):
                return self._call_in(torch.float32, func, args, kwargs)
        elif func in functions.FP32 and dtypes != {torch.float32}:
            return self._call_in(torch.float32, func, args, kwargs)
        elif func in functions.FILLS and operands[0].dtype == torch.float16:
            return self._fill(func, args, kwargs)
        elif func in functions.WRITERS and len(dtypes) > 1 and operands[0] is args[0]:
            return self._call_in(operands[0].dtype, func, args, kwargs)
        elif func in functions.PROMOTED and len(dtypes) > 1:
            if autocast and func in functions.AUTOCAST:
                return self._attempt(func, args, kwargs)
            return self._call_in(torch.float32, func, args, kwargs)
        return self._attempt(func, args, kwargs)

    def _attempt(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        try:
            return func(*args, **kwargs)
        except RuntimeError as error:
            has_half = any(x.dtype in HALF_DTYPES for x in _floats(args, kwargs))
            if not has_half or kwargs.get("out") is not None:
                raise
            if not _ABOUT_DTYPES.search(str(error)):
                raise
        in_place = kwargs.get("inplace") or _WRITES_FIRST_OPERAND.fullmatch(func.__name__)
        dtype = _floats(args, kwargs)[0].dtype if in_place else torch.float32
        return self._call_in(dtype, func, args, kwargs)

    def _fill(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """A finite value beyond fp16 becomes the largest that it has, and so still masks."""
        value = kwargs["value"] if "value" in kwargs else args[-1]
        if isinstance(value, Tensor) or not _FP16_MAX < abs(value) < math.inf:
            return func(*args, **kwargs)
        self._also_when_recomputed()
        value = _FP16_MAX if value > 0 else -_FP16_MAX
        return func(*args[:2], **(kwargs | {"value": value}))

    def _widen(self, half: torch.dtype, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """What half hardware computes: rounded operands, fp32 sums, and a rounded result."""
        with torch.autocast("cpu", enabled=False):
            result = self._call_in(torch.float32, func, cast(args, half), cast(kwargs, half))
        return cast(result, half)

    def _call_in(self, dtype: torch.dtype, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self._also_when_recomputed()
        return func(*cast(args, dtype), **cast(kwargs, dtype))

    def _also_when_recomputed(self) -> None:
        """Activation checkpointing runs this code again during backward, outside any forward."""
        frame = None if torch.compiler.is_compiling() else _torch.enclosing_checkpoint()
        if frame is not None and not isinstance(frame.recompute_fn, functools.partial):
            frame.recompute_fn = functools.partial(self.run, frame.recompute_fn)

    def run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if operands_are_on():
            return function(*args, **kwargs)
        with self:
            return function(*args, **kwargs)


def operands_are_on() -> bool:
    return any(isinstance(mode, Operands) for mode in _torch.function_modes())


def _autocast_dtype(device: str) -> torch.dtype | None:
    enabled = device != "meta" and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if enabled else None


def _floats(args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    found = []
    for value in (*args, *kwargs.values()):
        if isinstance(value, Tensor):
            if value.dtype in _CASTABLE:
                found.append(value)
        elif isinstance(value, (list, tuple)):
            found += _floats(value, {})
    return found


def cast(value: Any, dtype: torch.dtype) -> Any:
    """Casts the half and fp32 tensors in `value`. float64 is deliberate, and is left alone."""

    def one(x: Tensor) -> Tensor:
        return x.to(dtype) if x.dtype != dtype and x.dtype in _CASTABLE else x

    return map_tensors(one, value)
