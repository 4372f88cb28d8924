"""Operations on whole lists of tensors."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from amp_kit import _checks
from amp_kit.ops import reference, validate
from amp_kit.ops.dispatch import device_of, run
from amp_kit.ops.kernels.axpby import AXPBY, AxpbyArgs
from amp_kit.ops.kernels.norm import LARGEST, NONZEROS, NORM, NormArgs

_KERNEL_ORDERS = {1.0: 1, 2.0: 2, math.inf: LARGEST}


def multi_tensor_scale(
    inputs: Iterable[Tensor], outputs: Iterable[Tensor], scale: float | Tensor
) -> Tensor:
    """Set each output to `input * scale`. Returns 1 if a result is inf or NaN, else 0."""
    inputs, outputs = _lists(inputs=inputs, outputs=outputs)
    factor = scalar("scale", scale, device_of(inputs))
    return _axpby(factor, inputs, factor, [None] * len(inputs), outputs)


def multi_tensor_unscale_(tensors: Iterable[Tensor], scale: float | Tensor) -> Tensor:
    """Multiply each tensor by `1 / scale` in place. Returns 1 if a result is inf or NaN, else 0."""
    (tensors,) = _lists(tensors=tensors)
    if not isinstance(scale, Tensor):
        _checks.positive("scale", scale)
    inverse = scalar("scale", scale, device_of(tensors)).reciprocal()
    return _axpby(inverse, tensors, inverse, [None] * len(tensors), tensors)


def multi_tensor_axpby(
    a: float | Tensor,
    xs: Iterable[Tensor],
    b: float | Tensor,
    ys: Iterable[Tensor],
    outputs: Iterable[Tensor],
) -> Tensor:
    """Set each output to `a * x + b * y`. Returns 1 if a result is inf or NaN, else 0."""
    xs, ys, outputs = _lists(xs=xs, ys=ys, outputs=outputs)
    for index, y in enumerate(ys):
        if y is None:  # the kernel would take it for an absent operand
            validate.check_tensor(y, index)
    device = device_of(xs)
    return _axpby(scalar("a", a, device), xs, scalar("b", b, device), ys, outputs)


def multi_tensor_norm(
    tensors: Iterable[Tensor], norm_type: float = 2.0, per_tensor: bool = False
) -> Tensor:
    """The norm of all elements together, or a vector of each tensor's norm, in fp32."""
    order = _checks.norm_order(norm_type)
    per_tensor = _checks.flag("per_tensor", per_tensor)
    each = norms(_lists(tensors=tensors)[0], order)
    return (each if per_tensor else combine_norms(each, order)).float()


def norms(tensors: list[Tensor], order: float) -> Tensor:
    """Each tensor's norm, in the device's widest dtype: finite exactly if its elements are."""
    result = _measure(tensors, _KERNEL_ORDERS.get(order, LARGEST))
    if order not in _KERNEL_ORDERS:
        for index, tensor in enumerate(tensors):
            values = reference.stored_values(tensor.detach()).abs()
            largest = result[index].to(values.device)
            result[index] = _relative_norm(values.to(result.dtype), largest, order)
    return result


def count_zeros(tensors: list[Tensor]) -> Tensor:
    """For each tensor, in the device's widest dtype."""
    nonzeros = _measure(tensors, NONZEROS)
    return nonzeros.new_tensor([x.numel() for x in tensors]) - nonzeros


def _measure(tensors: list[Tensor], order: int) -> Tensor:
    device = device_of(tensors)
    result = torch.empty(len(tensors), dtype=reference.widest_dtype(device), device=device)
    run(NORM, [tensors], NormArgs(result, order))
    return result


def combine_norms(each: Tensor, order: float) -> Tensor:
    if not each.numel():
        return each.sum()
    if order in _KERNEL_ORDERS:
        total: Tensor = torch.linalg.vector_norm(each, order)
        return total
    return _relative_norm(each, each.max(), order)


def _relative_norm(values: Tensor, largest: Tensor, order: float) -> Tensor:
    # High powers overflow even float64, unless the largest term is 1.
    unit = torch.where((largest > 0) & largest.isfinite(), largest, 1)
    return (values / unit).pow_(order).sum().pow(1 / order) * unit


def scalar(name: str, value: float | Tensor, device: torch.device) -> Tensor:
    """A number or a tensor of one element as a kernel argument."""
    if not isinstance(value, Tensor):
        return torch.full((), _checks.number(name, value), dtype=torch.float32, device=device)
    validate.check_readable(value, name)
    if value.numel() != 1 or value.is_complex() or value.layout != torch.strided:
        raise ValueError(f"{name} must be a real number, or a dense tensor that holds just one.")
    # Kernels read raw memory, so they get a tensor made here, whatever kind the caller's is.
    result = torch.empty((), dtype=torch.float32, device=device)
    value = value.detach().reshape(())
    if value.is_cpu and not result.is_cpu:  # a copy from the host would wait for the device
        return result.fill_(value.float())
    return result.copy_(value)


def _axpby(a: Tensor, xs: list[Any], b: Tensor, ys: list[Any], outputs: list[Any]) -> Tensor:
    nonfinite = torch.zeros_like(a)
    run(AXPBY, [xs, ys, outputs], AxpbyArgs(a, b, nonfinite))
    return nonfinite


def _lists(**named: Iterable[Tensor]) -> list[list[Tensor]]:
    for name, value in named.items():
        if isinstance(value, Tensor) or not isinstance(value, Iterable):
            raise TypeError(f"{name} must be a list of tensors. For one tensor, pass [tensor].")
    lists = [list(value) for value in named.values()]
    if len({len(tensors) for tensors in lists}) > 1:
        found = ", ".join(f"{name} has {len(x)}" for name, x in zip(named, lists, strict=True))
        raise ValueError(f"The lists must have the same length, but {found}.")
    return lists
