"""Refuses operands that no backend can take, before anything is written."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from amp_kit import _torch
from amp_kit.ops import abi, overlap
from amp_kit.ops.kernels.axpby import AXPBY
from amp_kit.ops.rows import storage_is_short

_SPARSE = (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc)


def check_tensor(tensor: Any, index: int) -> None:
    where = f"Entry {index} of the list"
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{where} is {type(tensor).__name__}, not a tensor. Leave it out.")
    if not (tensor.is_floating_point() or tensor.is_complex()) or tensor.itemsize == 1:
        raise TypeError(f"{where} has dtype {tensor.dtype}. Cast it to a float of 16 bits or more.")
    check_readable(tensor, where)


def check_readable(tensor: Tensor, where: str) -> None:
    """torch itself crashes on some of these."""
    if tensor.is_meta:
        raise ValueError(f"{where} is on the meta device and has no data. Materialize it first.")
    if torch.nn.parameter.is_lazy(tensor):
        raise ValueError(f"{where} is uninitialized. Run its lazy module once first.")
    if hasattr(tensor, "device_mesh"):
        raise TypeError(f"{where} is a DTensor. Pass its .to_local().")
    if tensor.is_nested or tensor.layout not in (torch.strided, *_SPARSE):
        raise TypeError(f"{where} is a nested or mkldnn tensor. Pass dense or sparse tensors.")
    if _torch.is_transformed(tensor):
        raise TypeError(f"{where} belongs to a torch.func transform. Call amp_kit outside it.")
    parts = _torch.inner_tensors(tensor)
    for part in parts:
        check_readable(part, where)
    if parts or not tensor.numel():
        return
    if type(tensor) not in _torch.PLAIN_TYPES and tensor.untyped_storage().device.type == "meta":
        raise ValueError(f"{where} is a fake tensor and has no data. Pass a real one.")
    check_storage(tensor, where)


def check_storage(tensor: Tensor, where: str) -> None:
    extent = tensor.numel() if tensor.is_contiguous() else overlap.extent(tensor)
    if extent and storage_is_short(tensor, extent):
        raise ValueError(f"{where} has had its storage freed or shrunk. Restore it first.")


def check_args(args: Iterable[Any]) -> None:
    """amp_kit made these tensors, but an active mode may have turned them into stand-ins."""
    for value in args:
        if isinstance(value, Tensor) and (
            type(value) not in _torch.PLAIN_TYPES or _torch.is_transformed(value)
        ):
            raise TypeError(
                "amp_kit's kernels need real memory. "
                "Call them outside FakeTensorMode and torch.func transforms."
            )


def check_row(kernel: abi.Kernel, columns: abi.Columns, index: int) -> None:
    first = columns[0][index]
    for column, mask in enumerate(kernel.accepts):
        tensor = columns[column][index]
        if tensor is None and mask & abi.OPTIONAL:
            continue
        if mask & abi.ANY_DTYPE and column not in kernel.writes and isinstance(tensor, Tensor):
            check_readable(tensor, f"Entry {index} of the list")
        else:
            check_tensor(tensor, index)
        if mask & abi.APART != abi.APART:
            _check_alike(first, tensor, index)
        if column in kernel.writes or mask & abi.ANY_DTYPE:
            _check_output(kernel, tensor, [columns[c][index] for c in range(column)], index)


def _check_alike(first: Tensor, tensor: Tensor, index: int) -> None:
    for what in ("shape", "device"):
        ours, theirs = getattr(first, what), getattr(tensor, what)
        if ours != theirs:
            raise ValueError(
                f"The tensors at entry {index} differ in {what}: {ours} and {theirs}. "
                f"Give them the same {what}."
            )
    if tensor.is_complex() != first.is_complex():
        raise TypeError(f"Entry {index} mixes real and complex tensors. Use one kind.")


def _check_output(kernel: abi.Kernel, output: Tensor, inputs: list[Any], index: int) -> None:
    where = f"The output at entry {index}"
    updated = kernel is not AXPBY
    if _torch.is_constant_zero(output):
        raise ValueError(f"{where} is a constant zero made by autograd. Pass a clone.")
    if updated and output.is_conj():
        raise ValueError(f"{where} is a conjugate view. Call .resolve_conj() on it.")
    if output.layout == torch.strided:
        if overlap.overlaps_itself(output):
            raise ValueError(f"{where} has elements that share memory. Pass a clone.")
    elif updated:
        raise TypeError(f"{where} is a sparse weight or state. Make it dense.")
    elif not output.is_sparse or not all(
        x is None or (x.is_sparse and x.sparse_dim() == output.sparse_dim()) for x in inputs
    ):
        raise TypeError(
            f"{where} is sparse, which needs COO tensors of one sparse_dim throughout. "
            "Make it dense."
        )
