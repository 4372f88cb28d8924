"""Turns the casting rules on and off, also where torch runs a part of a forward by itself."""

import contextlib
import functools
import sys
from collections.abc import Generator, Iterator
from typing import Any

import torch

from amp_kit import _torch
from amp_kit._torch import dispatcher, hooks
from amp_kit.forward import casting, dispatch, fp32_results, operations
from amp_kit.forward.casting import Function, Keywords, cast_operands
from amp_kit.forward.containers import tensors_in
from amp_kit.forward.mode import CastingMode
from amp_kit.forward.state import begin_forward, regions_entered, thread
from amp_kit.ops.formats import HALF_DTYPES
from amp_kit.weights import calls

_MODE = "_amp_kit_mode"
_TRACED_AS_FUNCTION = (
    "torch.jit.trace cannot make a constant of a weight that requires a gradient. Pass it the "
    "model itself, and not its forward or a function that calls it."
)


def traced_mode() -> CastingMode | None:
    """That of the innermost forward that torch.compile traces."""
    modes = [mode for mode in _torch.function_modes() if isinstance(mode, CastingMode)]
    return modes[-1] if modes else None


def current_mode() -> CastingMode | None:
    traced = traced_mode()
    return thread.mode if traced is None else traced


@contextlib.contextmanager
def rules_on(mode: CastingMode, entered: int | None = None) -> Iterator[None]:
    """For eager code. A recomputation gives the number of fp32 regions that it begins in."""
    key, outer, depth = dispatch.spare_key(), thread.mode, thread.depth_at_start
    earlier = dispatcher.spare_key_state() if key else dispatcher.OFF
    copies, was_in_forward = thread.copies, calls.thread.is_in_forward
    if key and mode.rules:
        dispatch.register_rules(key, mode.rules)
    try:
        thread.mode, thread.copies = mode, {} if mode.selective else None
        calls.thread.is_in_forward = True
        if outer is not mode or entered is not None:
            begin_forward(entered or 0)
        if key:
            dispatcher.set_spare_key(dispatcher.ON)
        with contextlib.nullcontext() if key else mode:
            yield
    finally:
        thread.mode, thread.depth_at_start = outer, depth
        thread.copies, calls.thread.is_in_forward = copies, was_in_forward
        if key:
            dispatcher.set_spare_key(earlier)


def run_with_rules(mode: CastingMode, function: Function, /, *args: Any, **kwargs: Any) -> Any:
    if not torch.compiler.is_compiling():
        was_tracing = _torch.is_jit_tracing()
        with rules_on(mode):
            result = function(*args, **kwargs)
        if was_tracing and not _torch.is_jit_tracing():  # a rule's retry has hidden why it stopped
            raise RuntimeError(_TRACED_AS_FUNCTION)
        return result
    if traced_mode() is not None:
        return function(*args, **kwargs)
    _begin_traced_forward()
    _torch.permit_traced_mode(mode)
    with mode:
        return function(*args, **kwargs)


def stepwise(mode: CastingMode, generator: Generator[Any, Any, Any]) -> Generator[Any, Any, Any]:
    """The rules hold while it runs, and not while its caller does."""
    resume, given = generator.send, None
    while True:
        try:
            item = run_with_rules(mode, resume, given)
        except StopIteration as end:
            return end.value
        try:
            resume, given = generator.send, (yield item)
        except BaseException as error:
            resume, given = generator.throw, error


@_torch.constant_when_compiled
def _begin_traced_forward() -> bool:
    """Unless it is a compiled part of a forward that runs eagerly."""
    unlisted = *operations.BINDINGS, *fp32_results.RANGES, *_torch.FOREACH_WRITES
    hooks.show_to_compiler(unlisted, CastingMode)
    if is_outermost := thread.mode is None:
        begin_forward(0)
    return is_outermost


def with_present_rules(function: Function) -> Function:
    """For a call during backward, under the rules that hold now."""
    mode = current_mode()
    if mode is None:
        return function
    return functools.partial(_run_again, mode, regions_entered(), function)


def _run_again(
    mode: CastingMode, entered: int, function: Function, /, *args: Any, **kwargs: Any
) -> Any:
    if torch.compiler.is_compiling():
        return run_with_rules(mode, function, *args, **kwargs)
    with rules_on(mode, entered):
        return function(*args, **kwargs)


@functools.cache
@dispatcher.never_compiled_at_all
def install_hooks() -> None:
    if dispatch.spare_key():
        hooks.intercept_functions(operations.WHOLE_FUNCTIONS, _is_in_eager_forward, _apply_rule)
    if "torch._dynamo" in sys.modules:  # as any optimizer sees to. A weight's class must see them.
        hooks.show_to_compiler(_torch.FOREACH_WRITES, CastingMode)
    hooks.wrap_recomputations(with_present_rules)
    hooks.wrap_custom_functions(_custom_forward, _custom_backward)


def _is_in_eager_forward() -> bool:
    """Also while a backend traces a compiled function that such a forward has called."""
    return (
        not torch.compiler.is_dynamo_compiling() and dispatcher.spare_key_state() == dispatcher.ON
    )


def _apply_rule(func: Function, args: Any, kwargs: Keywords) -> Any:
    rule = operations.FUNCTIONS[func] if kwargs.get("out") is None else casting.as_given
    return dispatch.apply_rule(rule, func, args, kwargs)


def _custom_forward(own: Function, options: Any) -> Function:
    """Of an autograd Function. Without options, it always needs fp32."""
    device: Any = options["device_type"] if options and options["cast_inputs"] else None

    @functools.wraps(own)
    def forward(ctx: Any, *args: Any, **kwargs: Any) -> Any:
        if (mode := current_mode()) is None:
            return own(ctx, *args, **kwargs)
        if options is None:
            return own(ctx, *cast_operands(args, torch.float32), **kwargs)
        if not torch.compiler.is_compiling():
            setattr(ctx, _MODE, mode)
        given = tensors_in((args, kwargs)) if device and mode.autocast is None else ()
        if any(x.dtype in HALF_DTYPES and x.device.type == device for x in given):
            with torch.autocast(device):  # the decorator then casts, and turns it off again
                return own(ctx, *args, **kwargs)
        return own(ctx, *args, **kwargs)

    return forward


def _custom_backward(own: Function) -> Function:
    @functools.wraps(own)
    def backward(ctx: Any, *grads: Any) -> Any:
        if torch.compiler.is_compiling() or not hasattr(ctx, _MODE):
            return own(ctx, *grads)
        return run_with_rules(getattr(ctx, _MODE), own, ctx, *grads)

    return backward
