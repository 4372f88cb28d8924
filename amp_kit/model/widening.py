"""Computes half products in fp32, on a CPU that has no half arithmetic."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from amp_kit import _torch
from amp_kit.model.casting import Function, Keywords, cast_operands, is_recorded, map_operands


def widened_product(half: torch.dtype, func: Function, args: Any, kwargs: Keywords) -> Any:
    """What half hardware computes: rounded operands, fp32 sums, and a rounded result."""
    args, kwargs = cast_operands((args, kwargs), half)
    if torch.is_autocast_enabled("cpu"):
        with torch.autocast("cpu", enabled=False):
            return widened_product(half, func, args, kwargs)
    if is_recorded() or not _torch.can_hook_saved_tensors():
        args, kwargs = cast_operands((args, kwargs), torch.float32)
        return cast_operands(func(*args, **kwargs), half)
    saver = _HalfSaver()
    try:
        args, kwargs = map_operands(saver.widen, args), map_operands(saver.widen, kwargs)
        with torch.autograd.graph.saved_tensors_hooks(saver.pack, saver.unpack):
            return cast_operands(func(*args, **kwargs), half)
    finally:
        saver.operands.clear()  # the graph holds on to the hooks


class _Saved(NamedTuple):
    packed: Any
    version: int
    strides: tuple[int, ...]  # of the packed operand's fp32 copy
    view: tuple[Any, ...] | None  # how the tensor lay in that copy


class _HalfSaver:
    """Where autograd would save an operand's fp32 copy, it saves the operand."""

    def __init__(self) -> None:
        self.operands: dict[Tensor, Tensor] = {}  # by their copies
        self._outer = _torch.saved_tensor_hooks()  # as of a checkpoint; only the innermost act

    def widen(self, x: Tensor) -> Tensor:
        wide = x.float()
        is_plain = type(x) in _torch.PLAIN_TYPES and x.layout == torch.strided and not x.is_nested
        if is_plain and not x.is_inference():
            self.operands[wide] = x
        return wide

    def pack(self, tensor: Tensor) -> _Saved:
        base, view = _torch.base_of(tensor), None
        strides: tuple[int, ...] = ()
        if (operand := self.operands.get(base)) is not None:
            view = tensor.shape, tensor.stride(), tensor.storage_offset()
            tensor, strides = operand, base.stride()
        packed = self._outer[0](tensor) if self._outer else tensor.detach()
        return _Saved(packed, _torch.version(tensor), strides, view)

    def unpack(self, saved: _Saved) -> Tensor:
        tensor: Tensor = self._outer[1](saved.packed) if self._outer else saved.packed
        # Autograd leaves this check to the hooks.
        if not self._outer and _torch.version(tensor) != saved.version:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an "
                f"inplace operation: a product's operand of shape {tuple(tensor.shape)}. Run the "
                "backward pass before the optimizer's step, or write to a clone."
            )
        if saved.view is None:
            return tensor
        # An outer hook may give the operand back in another layout.
        wide = tensor.new_empty_strided(tensor.shape, saved.strides, dtype=torch.float32)
        return wide.copy_(tensor).as_strided(*saved.view)
