"""Shows arithmetic in place on a weight to a listener, before it runs.

A write that rounding has swallowed whole looks just like a clamp that had nothing to do. Only the
operation tells them apart.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from amp_kit._torch import dispatcher
from amp_kit.model.casting import cast_operands

# It gets the weight, and a function that applies the operation to an fp32 tensor.
Listener = Callable[[Tensor, Callable[[Tensor], Tensor]], None]
_METHODS = "mul_ div_ add_ sub_ lerp_ addcmul_ addcdiv_ __imul__ __itruediv__ __iadd__ __isub__"


@functools.cache
def listen(kind: type, listener: Listener) -> None:
    """To the methods of this subclass of `Tensor`, for good."""
    for name in _METHODS.split():
        setattr(kind, name, _heard(getattr(kind, name), listener))


def _heard(method: Any, listener: Listener) -> Any:
    @dispatcher.never_compiled_at_all
    @functools.wraps(method)
    def call(weight: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        listener(
            weight,
            lambda wide: method(
                wide, *cast_operands(args, wide.dtype), **cast_operands(kwargs, wide.dtype)
            ),
        )
        return method(weight, *args, **kwargs)

    return call


class HeardView(Tensor):
    """What `.data` gives for a weight under suspicion. All that comes of it is a plain tensor."""

    __torch_function__ = torch.nn.Parameter.__torch_function__
    weight: Tensor

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.clone()
