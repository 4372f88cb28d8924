"""The functions through which a converted module's forward is entered.

They run for each module in each forward, so their usual path is kept to one frame.
"""

import functools
import weakref
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, float32, nn
from torch.compiler import is_dynamo_compiling
from torch.overrides import BaseTorchFunctionMode

from amp_kit._torch.dispatcher import SPARE_KEY, exclude_key
from amp_kit.model import dispatch, scope
from amp_kit.model.casting import Function
from amp_kit.model.casts import CASTS
from amp_kit.model.operands import thread

_FUSED_IN_EVAL = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)
# Each runs one operator on its input and its own weights, and has no side effect.
_ONE_OPERATOR = frozenset({nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.LayerNorm, nn.GroupNorm})
_entries: "weakref.WeakKeyDictionary[type, Function]" = weakref.WeakKeyDictionary()


def entry_for(kind: type) -> Function:
    """torch.compile keeps only a few graphs for each code object, so each class gets its own."""
    if kind not in _entries:
        entry = _enter_unfused if issubclass(kind, _FUSED_IN_EVAL) else _enter
        if kind in _ONE_OPERATOR and dispatch.is_usable():
            entry = _enter_layer
        _entries[kind] = FunctionType(entry.__code__.replace(co_name="forward"), globals())
    return _entries[kind]


def _enter(module: nn.Module, override: Function | None, /, *args: Any, **kwargs: Any) -> Any:
    """`override` is a forward that was set on the instance."""
    casts = getattr(module, CASTS, None)
    if casts is None or (
        casts.only_operands
        and (
            scope.traced_operands() is not None
            if is_dynamo_compiling()
            else casts.operands is thread.operands
        )
    ):
        if override is None:
            return type(module).forward(module, *args, **kwargs)
        return override(*args, **kwargs)
    if override is None:
        return casts.run(module, functools.partial(type(module).forward, module), args, kwargs)
    return casts.run(module, override, args, kwargs)


def _enter_layer(module: nn.Module, override: Function | None, /, *args: Any, **kwargs: Any) -> Any:
    """Most products come from these layers. Where no cast is due, they go around the kernel."""
    casts, kind = getattr(module, CASTS, None), type(module)
    if (
        not is_dynamo_compiling()
        and casts is not None
        and casts.only_operands
        and (operands := casts.operands) is thread.operands
        and override is None
        and kind in _ONE_OPERATOR
        and len(args) == 1
        and isinstance(x := args[0], Tensor)
        and (operands.autocast or x.dtype is not float32)
        and not (operands.widened and x.is_cpu)
    ):
        exclude_key(SPARE_KEY, True)
        try:
            return kind.forward(module, x, **kwargs)
        except RuntimeError:
            pass  # the kernel casts the weights, or raises the same again
        finally:
            exclude_key(SPARE_KEY, False)
    return _enter(module, override, *args, **kwargs)


def _enter_unfused(
    module: nn.Module, override: Function | None, /, *args: Any, **kwargs: Any
) -> Any:
    """Their fused path would bypass islands and all casting rules. Any function mode stops it."""
    if module.training or torch.compiler.is_compiling() or not hasattr(module, CASTS):
        return _enter(module, override, *args, **kwargs)
    with BaseTorchFunctionMode():
        return _enter(module, override, *args, **kwargs)
