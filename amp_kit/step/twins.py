"""The fp32 tensors that take the places of a model's own inside `full_precision`.

Casting a weight itself would drop DDP's hooks, and outdate its gradient and the step's tables.
"""

import contextlib
import functools
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from amp_kit import _torch
from amp_kit.formats import HALF_DTYPES
from amp_kit.model.weights import set_values
from amp_kit.parallel.shards import is_dtensor, local, note_writes
from amp_kit.step.slot import slot_of

# Each is here twice: by the id of the original, and by that of the tensor in its place.
open_twins: dict[int, "Twin"] = {}


def is_plain_float(tensor: Tensor) -> bool:
    """Unlike a quantized weight, which wraps other tensors."""
    wraps_others = hasattr(tensor, "__tensor_flatten__") and not is_dtensor(tensor)
    return (tensor.is_floating_point() or tensor.is_complex()) and not wraps_others


def can_have_twin(tensor: Tensor) -> bool:
    if id(tensor) in open_twins or nn.parameter.is_lazy(tensor) or not is_plain_float(tensor):
        return False
    return tensor.dtype in HALF_DTYPES or isinstance(tensor, nn.Parameter)


def original_of(tensor: Tensor) -> Tensor:
    return twin.original if (twin := open_twins.get(id(tensor))) else tensor


def twins_among(tensors: Iterable[Tensor]) -> list["Twin"]:
    return list(filter(None, map(open_twins.get, map(id, tensors)))) if open_twins else []


def refuse_twins(tensors: Iterable[Tensor], action: str) -> None:
    if twins_among(tensors):
        raise RuntimeError(
            f"{action} cannot run inside full_precision, where the model is plain fp32. "
            "Call it before or after the with block."
        )


class Twin:
    def __init__(self, original: Tensor) -> None:
        self.original, self._kind, self._slot = original, type(original), slot_of(original)
        values = original.detach()
        if self._slot is not None:
            self._slot.follow_cast()
        if original.dtype in HALF_DTYPES:
            values = values.float() if self._slot is None else self._slot.writable_value()
        self.tensor = values
        if isinstance(original, nn.Parameter):
            is_subclass = type(original) is not nn.Parameter and not is_dtensor(original)
            self.tensor = (
                values.as_subclass(self._kind) if is_subclass else nn.Parameter(values, False)
            )
            self.tensor.__dict__ = vars(original)
            self.tensor.requires_grad_(original.requires_grad)
        self._version = _torch.version(self.tensor)
        self._shows_gradient = original.is_leaf and original.grad is not None
        self._drops_gradient = False
        if self._shows_gradient:
            self.tensor.grad_dtype = None
            self.tensor.grad = original.grad
            if self.tensor.requires_grad:
                self.tensor.register_hook(self._hide_gradient)

    def _hide_gradient(self, _: Any = None) -> None:
        """The original's may carry the loss scale, so a backward pass inside must not add to it."""
        if self._shows_gradient:
            self._shows_gradient, self._drops_gradient = False, self.tensor.grad is None
            self.tensor.grad = None
            self.tensor.grad_dtype = self.tensor.dtype

    def open(self) -> None:
        """From now on, whoever has kept the original acts on the twin."""
        open_twins[id(self.original)] = open_twins[id(self.tensor)] = self
        object.__setattr__(self.original, "__class__", _forwarding(self._kind))

    def adopt(self, successor: Tensor) -> bool:
        """Takes its values, if it is of the same kind and shape."""
        mine = self.tensor
        if (type(successor), successor.shape) != (type(mine), mine.shape) or not is_plain_float(
            successor
        ):
            return False
        with torch.no_grad():
            mine.copy_(successor)
        if isinstance(mine, nn.Parameter):
            mine.requires_grad_(successor.requires_grad)
        return True

    def pause(self) -> None:
        object.__setattr__(self.original, "__class__", self._kind)
        for tensor in (self.original, self.tensor):
            open_twins.pop(id(tensor), None)

    @torch.no_grad()
    def write_back(self) -> None:
        """While it is paused."""
        original, values = self.original, self.tensor.detach()
        if (values.shape, values.device) != (original.shape, original.device):
            set_values(original, values.to(original.dtype))
            if self._slot is not None and self._slot.master is not None:
                self._slot.assign(values)
                self._slot.fit()
        elif self._slot is not None and original.dtype in HALF_DTYPES:
            self._slot.store(values.float())
        elif not local(values).is_set_to(local(original)):
            local(original).data.copy_(local(values))
        # Merely entering the block must not void a graph that is waiting for its backward pass.
        if _torch.version(self.tensor) != self._version:
            note_writes([original])
            self._version = _torch.version(self.tensor)

    def close(self) -> None:
        self.pause()
        self._hide_gradient()
        if self._drops_gradient:
            self.original.grad = None
        if isinstance(self.original, nn.Parameter):
            self.original.requires_grad_(self.tensor.requires_grad)
        self.write_back()


@contextlib.contextmanager
def paused(twins: list[Twin]) -> Iterator[None]:
    """Inside, these originals are themselves again, and have all that was written so far."""
    with contextlib.ExitStack() as undo:
        for twin in twins:
            undo.callback(twin.open)
            twin.pause()
            twin.write_back()
        yield


@functools.cache
def _forwarding(kind: type) -> type:
    def twin_of(original: Tensor) -> Tensor:
        return open_twins[id(original)].tensor

    class Forwarding(kind):  # type: ignore[misc]
        __slots__ = ()

        def __getattribute__(self, name: str) -> Any:
            return getattr(Forwarding if name == "__torch_function__" else twin_of(self), name)

        def __setattr__(self, name: str, value: Any) -> None:
            setattr(twin_of(self), name, value)

        @classmethod
        def __torch_function__(cls, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            args, kwargs = _torch.tree_map_only(cls, twin_of, (args, kwargs or {}))
            return func(*args, **kwargs)

    return Forwarding
