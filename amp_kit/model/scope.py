"""Turns the casting rules on and off for the running thread."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch

from amp_kit import _torch
from amp_kit._torch import dispatcher
from amp_kit.model import dispatch
from amp_kit.model.casting import Function
from amp_kit.model.operands import Operands, thread


def traced_operands() -> Operands | None:
    """Those of the innermost forward that torch.compile traces."""
    modes = [mode for mode in _torch.function_modes() if isinstance(mode, Operands)]
    return modes[-1] if modes else None


def current_operands() -> Operands | None:
    traced = traced_operands()
    return thread.operands if traced is None else traced


@contextlib.contextmanager
def eagerly(operands: Operands) -> Iterator[None]:
    has_key, outer = dispatch.is_usable(), thread.operands
    earlier = dispatcher.spare_key_state() if has_key else dispatcher.OFF
    try:
        thread.operands = operands
        if has_key:
            dispatcher.set_spare_key(dispatcher.ON)
        with contextlib.nullcontext() if has_key else operands:
            yield
    finally:
        thread.operands = outer
        if has_key:
            dispatcher.set_spare_key(earlier)


def run(operands: Operands, function: Function, /, *args: Any, **kwargs: Any) -> Any:
    if not torch.compiler.is_compiling():
        with eagerly(operands):
            return function(*args, **kwargs)
    if traced_operands() is not None:
        return function(*args, **kwargs)
    with operands:
        return function(*args, **kwargs)


def carried(function: Function) -> Function:
    """For a call during backward, under the rules that hold now."""
    operands = current_operands()
    return function if operands is None else functools.partial(run, operands, function)
