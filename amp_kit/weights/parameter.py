"""The class of a converted weight: outside a forward it is its master, with a true gradient.

It is given to a parameter in place, so optimizers, hooks and DDP keep the object that they know.
"""

import copy
import functools
from typing import Any

import torch
from torch import Tensor, float32, nn
from torch.compiler import is_dynamo_compiling

from amp_kit import _torch
from amp_kit._torch import dispatcher, graph, interception
from amp_kit._torch.interception import (
    IS_PARAMETER,
    is_intercepting,
    tracing_context,
    unintercepted,
)
from amp_kit.ops.formats import HALF_DTYPES
from amp_kit.weights import calls, views
from amp_kit.weights.masters import keeper_of, registered, with_scaled_grads
from amp_kit.weights.uses import ARITHMETIC, Use, use_of
from amp_kit.weights.views import IS_ENTRY, LINK, PLAIN_KINDS, stored_behind

_get_gradient, _set_gradient = _torch.gradient_of, _torch.set_gradient
_PRODUCTS = torch.mm, torch.addmm, torch.bmm


class Weight(Tensor):
    """Its views have this class too, since `nn.Parameter(p)` insists that `p.detach()` does."""

    __slots__ = ()
    _is_updated = False

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """Libraries replace a parameter by calling its type."""
        kind = PLAIN_KINDS[cls]
        return (nn.Parameter if kind is Tensor else kind)(*args, **kwargs)

    @classmethod
    @dispatcher.never_compiled_at_all
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if is_dynamo_compiling():
            return calls.trace_call(func, types, args, kwargs or {})
        use = use_of(func)
        is_forwards = use in ARITHMETIC and calls.thread.is_in_forward and not cls._is_updated
        if (is_forwards or use is Use.AS_STORED) and len(types) == 1 and not kwargs:
            with unintercepted():  # the short way, for most calls
                return func(*args)
        if func in _PRODUCTS and len(types) == 1 and _is_compiled_backwards_call(kwargs):
            with unintercepted():
                return func(*args, **kwargs)
        if use is Use.AS_STORED:
            return calls.as_stored(func, types, args, kwargs or {})
        return calls.run_call(use, func, types, args, kwargs or {})

    @property
    @dispatcher.never_compiled_at_all
    def grad(self) -> Tensor | None:
        with unintercepted():
            grad: Tensor | None = _get_gradient(self)
        # A clip reads each gradient four times, so the usual way is short.
        if grad is None or not (with_scaled_grads or (grad.dtype is float32 and tracing_context())):
            return grad
        return _shown(self, grad) if is_intercepting() else grad

    @grad.setter
    @dispatcher.never_compiled_at_all
    def grad(self, grad: Tensor | None) -> None:
        if not is_intercepting():
            _set_gradient(self, grad)
            return
        with unintercepted():
            if (keeper := keeper_of(self)) is not None and (grad is None or not _is_torchs_call()):
                keeper.assign(self, grad)
            elif keeper is not None and grad is not None and interception.is_pipelines_call():
                keeper.assign_for_schedule(self, fitted_gradient(self, grad))
            else:
                _set_gradient(self, fitted_gradient(self, grad))

    @grad.deleter
    def grad(self) -> None:
        self.grad = None

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _plain_alias(self).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        """That of a view keeps the master. That of a weight leaves it to the optimizer's copy."""
        copied = copy.deepcopy(_plain_alias(self), memo)
        with unintercepted():
            if (stored := stored_behind(self)) is None:
                return copied
            if not isinstance(self, nn.Parameter) and id(self) not in registered:
                return views.as_copy(copied, self, stored, with_master=True)
        intercept(copied)
        return copied

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        with unintercepted():
            return repr(_plain_alias(self) if self.is_leaf else self.view_as(self))

    @staticmethod
    def _class_for(kind: type, is_updated: bool) -> type:
        return _combined(kind, UpdatedWeight if is_updated else Weight)

    @classmethod
    def _view_class(cls, is_data: bool) -> "type[Weight]":
        return UpdatedWeight if is_data or cls._is_updated else Weight


class UpdatedWeight(Weight):
    """`.data` of any weight, and each weight of a model whose forward has written to one.

    Its sums and multiples have full precision in a forward too, unless a graph records them.
    """

    __slots__ = ()
    _is_updated = True


PLAIN_KINDS.update({Weight: Tensor, UpdatedWeight: Tensor})
_torch.PLAIN_TYPES.extend(PLAIN_KINDS)


@functools.cache
def _combined(kind: Any, base: type[Weight]) -> type[Weight]:
    """For a DTensor, or for a user's subclass of `nn.Parameter`."""
    if kind in (Tensor, nn.Parameter):
        return base

    def unflatten(*args: Any) -> Any:
        """The compiler expects what it traces to have the class of the real one."""
        rebuilt = kind.__tensor_unflatten__(*args)
        object.__setattr__(rebuilt, "__class__", combined)
        return rebuilt

    members: dict[str, Any] = {"__slots__": (), "__module__": kind.__module__}
    if hasattr(kind, "to_local"):
        members |= {"to_local": _to_local, "__tensor_unflatten__": staticmethod(unflatten)}
    combined = type(kind.__name__, (base, kind), members)
    PLAIN_KINDS[combined] = kind
    return combined


def _to_local(self: Any, **kwargs: Any) -> Any:
    """DTensor's own goes past `__torch_function__`."""
    shard = PLAIN_KINDS[type(self)].to_local(self, **kwargs)
    if is_dynamo_compiling() or not is_intercepting() or shard.requires_grad:
        return shard
    with unintercepted():
        stored = None if calls.is_computing() else stored_behind(self)
        return shard if stored is None else views.as_view(shard.detach(), self, stored)


def intercept(p: Tensor) -> None:
    """A subclass that has ways of its own, such as a quantized one, is left alone."""
    kind = type(p)
    is_wrapper = hasattr(kind, "__tensor_flatten__") and not hasattr(kind, "to_local")
    if kind is Tensor or not (
        is_wrapper or graph.is_fake(p) or interception.has_own_torch_function(kind)
    ):
        if kind is nn.Parameter:
            vars(p)[IS_PARAMETER] = True
        object.__setattr__(p, "__class__", _combined(kind, Weight))


def stop_intercepting(p: Tensor) -> None:
    if type(p) in PLAIN_KINDS:
        kind, attributes = plain_kind(p), _plain_attributes(p)
        object.__setattr__(p, "__class__", kind)
        for name in vars(p).keys() - attributes.keys():
            del vars(p)[name]


def plain_kind(x: Tensor) -> Any:
    """The class that it would have without amp_kit."""
    kind = next((PLAIN_KINDS[each] for each in type(x).__mro__ if each in PLAIN_KINDS), type(x))
    return nn.Parameter if kind is Tensor and isinstance(x, nn.Parameter) else kind


def _plain_attributes(x: Tensor) -> dict[str, Any]:
    ours = {LINK, IS_ENTRY, *([IS_PARAMETER] if plain_kind(x) is nn.Parameter else [])}
    return {name: value for name, value in vars(x).items() if name not in ours}


@interception.without_interception
def _plain_alias(x: Tensor) -> Tensor:
    alias = interception.as_instance_of(plain_kind(x), x)
    vars(alias).update(_plain_attributes(x))
    return alias


def fitted_gradient(p: Tensor, grad: Any) -> Any:
    """One that was computed from the master is fp32."""
    is_wide = isinstance(grad, Tensor) and grad.dtype == torch.float32
    return grad.to(p.grad_dtype) if is_wide and p.grad_dtype in HALF_DTYPES else grad


@interception.without_interception
def _shown(p: Tensor, grad: Tensor) -> Tensor | None:
    if grad.dtype is not p.dtype and interception.is_compilers_call():
        return None  # it refuses a widened one, and has no use for it
    if (keeper := keeper_of(p)) is not None and keeper.hides_scale(p) and not _is_torchs_call():
        keeper.show()
    return _get_gradient(p)  # type: ignore[no-any-return]


def _is_compiled_backwards_call(kwargs: Any) -> bool:
    """Inductor multiplies into buffers of its own, for which no weight needs its master."""
    return bool(kwargs) and type(kwargs.get("out")) is Tensor and _torch.backward_id() != -1


def _is_torchs_call() -> bool:
    """From `grad`. Backward passes, the compiler and schedules need gradients as they are."""
    is_running = _torch.backward_id() != -1 or interception.is_compilers_call()
    return is_running or interception.is_schedules_call()
