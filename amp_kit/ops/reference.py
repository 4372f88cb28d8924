"""Runs a kernel's reference in plain torch, on any device and kind of tensor. It never waits."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from amp_kit import _torch
from amp_kit.ops import abi
from amp_kit.ops.formats.base import PIECE, widened
from amp_kit.ops.rows import is_dense, same_layout

# Rows go through in batches of about this many elements, which bounds the temporaries.
_BATCH_ELEMENTS = 1 << 22


def widest_dtype(device: torch.device) -> torch.dtype:
    narrow = device.type == "mps" or (
        device.type == "xpu" and not torch.xpu.get_device_properties(device).has_fp64
    )
    return torch.float32 if narrow else torch.float64


def run(kernel: abi.Kernel, columns: abi.Columns, indices: Iterable[int], args: Any) -> None:
    for batch in _batches(columns, indices):
        kind = columns[0][batch[0]].device.type
        # Autocast refuses to stack tensors of the half dtype that it is not set to.
        casting = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
        with torch.no_grad(), torch.autocast(kind, enabled=False) if casting else nullcontext():
            kernel.reference([[column[i] for i in batch] for column in columns], batch, args)


def _batches(columns: abi.Columns, indices: Iterable[int]) -> Iterator[list[int]]:
    """Rows that have the same operands and dtypes, as the fast foreach paths need."""
    alike = defaultdict(list)
    for i in indices:
        alike[tuple([getattr(column[i], "dtype", None) for column in columns])].append(i)
    for group in alike.values():
        batch, size = [], 0
        for i in group:
            batch.append(i)
            size += columns[0][i].numel()
            if size >= _BATCH_ELEMENTS or i == group[-1]:
                yield batch
                batch, size = [], 0


def pieces(*tensors: Any) -> Iterator[tuple[int, list[Any]]]:
    """Parts of tensors that have one shape, so that temporaries have a fixed size.

    Each comes with its place in memory. Unless all are dense and laid out alike, there is one part.
    """
    first, present = tensors[0], [x for x in tensors if x is not None]
    if first.numel() <= PIECE or not all(is_flat_like(first, x) for x in present):
        yield 0, list(tensors)
        return
    flat = [None if x is None else x.as_strided([x.numel()], [1]) for x in tensors]
    for start in range(0, first.numel(), PIECE):
        yield start, [None if x is None else x[start : start + PIECE] for x in flat]


def is_flat_like(first: Tensor, x: Tensor) -> bool:
    return type(x) in _torch.PLAIN_TYPES and is_dense(x) and same_layout(first, x)


def dense(tensor: Tensor) -> Tensor:
    # Widened first: repeated rows of a sparse tensor are summed, and a half sum may overflow.
    return widened(tensor).to_dense()


def stored_values(tensor: Tensor) -> Tensor:
    """A dense tensor with the same non-zero elements."""
    if tensor.layout == torch.strided:
        return tensor
    values: Tensor = widened(tensor).to_sparse_coo().coalesce().values()
    return values


def store(targets: list[Tensor], values: list[Tensor]) -> None:
    if not any(x.is_neg() or x.is_conj() or x.is_inference() for x in targets):
        _torch.foreach_copy_(targets, values)
        return
    for target, value in zip(targets, values, strict=True):
        # The native kernels write to inference tensors too. No graph can depend on one.
        with torch.inference_mode() if target.is_inference() else nullcontext():
            target.copy_(value)
