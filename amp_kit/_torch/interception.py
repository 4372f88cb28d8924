"""Turns a tensor subclass's `__torch_function__` off and on, and says who is calling."""

import functools
import itertools
import sys
import traceback
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from amp_kit._torch.dispatcher import never_compiled

_F = TypeVar("_F", bound=Callable[..., Any])

# Inside, a converted weight is the half tensor that it is in memory, with its gradient as stored.
unintercepted: Any = torch._C.DisableTorchFunctionSubclass
without_modes_either: Any = torch._C.DisableTorchFunction
is_intercepting: Callable[[], bool] = torch._C._is_torch_function_enabled
tracing_context: Callable[[], Any] = torch._guards.TracingContext.try_get  # while it compiles
_PARAMETRIZING = {f"torch.nn.utils.{x}" for x in ("parametrize", "weight_norm", "spectral_norm")}
_NEAR_FRAMES = 16
IS_PARAMETER = "_is_param"  # the attribute that makes any tensor an instance of nn.Parameter


def without_interception(function: _F) -> _F:
    """For amp_kit's own work on weights and gradients."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        with unintercepted():
            return function(*args, **kwargs)

    return cast(_F, never_compiled(call))


def with_interception(function: _F) -> _F:
    """For the user's code, which that work calls."""

    def call(*args: Any, **kwargs: Any) -> Any:
        with torch._C._EnableTorchFunction():
            return function(*args, **kwargs)

    return cast(_F, never_compiled(call))


def call_past(func: Callable[..., Any], types: Any, args: Any, kwargs: Any) -> Any:
    """From a `__torch_function__`, which goes on serving all that `func` calls, if torch can."""
    if hasattr(torch.overrides, "redispatch_function"):
        return torch.overrides.redispatch_function(func, types, args, kwargs)
    return without_interception(func)(*args, **kwargs)


def has_own_torch_function(kind: Any) -> bool:
    return kind.__torch_function__ is not torch._C._disabled_torch_function_impl


def as_instance_of(kind: type[Tensor], tensor: Tensor) -> Tensor:
    """A leaf on the same memory."""
    if hasattr(kind, "__tensor_flatten__"):
        return tensor.detach().requires_grad_(tensor.requires_grad)
    return Tensor._make_subclass(kind, tensor.detach(), tensor.requires_grad)


def is_view(tensor: Tensor) -> bool:
    return tensor._base is not None


def is_operator(func: Any) -> bool:
    """As compiled code calls them."""
    return isinstance(func, (torch._ops.OperatorBase, torch._ops.OpOverloadPacket))


def is_compilers_call() -> bool:
    """Whether this thread is compiling, exporting or tracing, and only inspects real tensors."""
    return tracing_context() is not None or torch._C._is_tracing()


def is_schedules_call() -> bool:
    """Between a pipeline's passes, it and FSDP add to gradients, and have no hook there."""
    return _caller().startswith(("torch.distributed.pipelining", "torch.distributed.fsdp"))


def is_pipelines_call() -> bool:
    return _caller().startswith("torch.distributed.pipelining")


def is_averages_call() -> bool:
    """`AveragedModel` sorts tensors by dtype in C++, which refuses fp32 beside fp16."""
    return _caller() == "torch.optim.swa_utils"


def is_inits_call() -> bool:
    return _caller() == "torch.nn.init"


def is_parametrizations_call() -> bool:
    """As one is registered, it computes the weight for the forward, and must keep its dtype."""
    frames = itertools.islice(traceback.walk_stack(sys._getframe()), _NEAR_FRAMES)
    names = (
        frame.f_code.co_name
        for frame, _ in frames
        if frame.f_globals.get("__name__") in _PARAMETRIZING
    )
    return not {"register_parametrization", "apply"}.isdisjoint(names)


def _caller() -> str:
    """The module that has called amp_kit."""
    frame: Any = sys._getframe()
    while (name := frame.f_globals.get("__name__", "")).startswith("amp_kit.") and frame.f_back:
        frame = frame.f_back
    return str(name)


def break_graph(reason: str) -> None:
    """From code that torch.compile traces. With `fullgraph`, the reason becomes an error."""
    torch._dynamo.graph_break(msg=reason)
