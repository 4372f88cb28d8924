"""An output may be its own row's input. Any other overlap makes the result depend on timing."""

import math
from collections import defaultdict
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from amp_kit.ops import abi

# Elsewhere data_ptr() may be a handle, and says nothing about overlap.
_ADDRESSED_DEVICES = ("cpu", "cuda")
_FP32 = abi.PLAIN_CODES[torch.float32]


class _Span(NamedTuple):
    start: int
    end: int
    row: int
    written: bool
    tensor: Tensor


def extent(tensor: Tensor) -> int:
    """How many elements of storage lie from a tensor's first element to its last."""
    return 1 + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))


def overlaps_itself(tensor: Tensor) -> bool:
    if tensor.is_contiguous():
        return False
    axes = sorted(zip(tensor.stride(), tensor.shape, strict=True))
    reach = 0
    for step, n in axes:
        if n > 1 and step <= reach:
            break
        reach += (n - 1) * step
    else:
        return False
    if tensor.numel() > extent(tensor):
        return True
    # The dimensions interleave, so only listing the offsets can tell.
    offsets = sum(np.ix_(*(np.arange(n) * step for step, n in axes)))
    return len(np.unique(offsets)) < tensor.numel()


def check_rows(table: abi.Rows) -> None:
    """For an axpby whose rows are all in the table, and so dense."""
    if _in_place_and_apart(table):
        return
    table = table[table[:, abi.SIZE] > 0]
    table = table[table[:, -1].argsort()]
    formats = table[:, [abi.ROW_FORMATS]] >> abi.CODE_BITS * np.arange(3) & 15
    starts = table[:, abi.ROW_HEADER :]
    ends = starts + table[:, [abi.SIZE]] * np.where(formats == _FP32, 4, 2) * (starts != 0)
    # With the outputs in order, the difference of the two searches counts those that a range meets.
    met = starts[:, 2].searchsorted(ends) - ends[:, 2].searchsorted(starts, "right")
    clashes = met > ((starts == starts[:, 2:]) & (ends == ends[:, 2:]))
    if clashes.any():
        raise _clash(table[clashes.any(1), abi.INDEX].min())


def _in_place_and_apart(table: abi.Rows) -> bool:
    """The usual case, at a fraction of the cost of the general test."""
    size, formats, _, _, x, y, out = table.T
    kind = formats & 15
    if y.any() or (x != out).any() or (formats >> 2 * abi.CODE_BITS != kind).any():
        return False
    return are_apart(out, size * np.where(kind == _FP32, 4, 2))


def are_apart(starts: NDArray[np.int64], lengths: NDArray[np.int64]) -> bool:
    return bool((np.sort(starts + lengths)[:-1] <= np.sort(starts)[1:]).all())


def check_tensors(columns: abi.Columns) -> None:
    """For any other axpby. Views with gaps may interleave, as the columns of a matrix do."""
    writer = {id(output): row for row, output in enumerate(columns[-1])}
    spans = defaultdict(list)
    for column, tensors in enumerate(columns):
        for row, tensor in enumerate(tensors):
            if tensor is None or not tensor.numel():
                continue
            if writer.get(id(tensor), row) != row:
                raise _clash(row)
            addressed = tensor.layout == torch.strided and tensor.device.type in _ADDRESSED_DEVICES
            if addressed and (start := _address(tensor)):
                end = start + extent(tensor) * tensor.itemsize
                written = column == len(columns) - 1
                spans[tensor.device].append(_Span(start, end, row, written, tensor))
    for on_device in spans.values():
        for cluster in _clusters(on_device):
            _sweep(_folded(cluster))


def _address(tensor: Tensor) -> int:
    """0 for a tensor without memory of its own."""
    offset = int(tensor.storage_offset()) * tensor.itemsize
    try:
        address = tensor.data_ptr()
    except RuntimeError:
        return 0
    return address if address > offset else 0


def _clusters(spans: list[_Span]) -> Iterator[list[_Span]]:
    """Those whose ranges of addresses form one unbroken stretch."""
    cluster: list[_Span] = []
    end = 0
    for span in sorted(spans, key=lambda span: span.start):
        if cluster and span.start >= end:
            yield cluster
            cluster = []
        cluster.append(span)
        end = max(end, span.end)
    yield cluster


def _folded(spans: list[_Span]) -> list[tuple[int, int, _Span]]:
    """Each span's range of addresses, modulo the period at which views with gaps repeat.

    The ranges of a matrix's columns all overlap, and comparing each pair would take minutes.
    Folded, they lie side by side.
    """
    patterns = [_pattern(span.tensor) for span in spans]
    period = math.gcd(*(each for _, each in patterns))
    if not period:
        return [(span.start, span.end, span) for span in spans]
    ranges = []
    for span, (run, _) in zip(spans, patterns, strict=True):
        start = span.start % period
        ranges.append((start, start + run, span))
        if start + run > period:  # it wraps around
            ranges.append((0, start + run - period, span))
    return ranges


def _pattern(tensor: Tensor) -> tuple[int, int]:
    """In bytes: the length of each unbroken run, and what divides the distances between runs."""
    run, period = 1, 0
    for step, n in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if n > 1 and step <= run:
            run += (n - 1) * step
        elif n > 1:
            period = math.gcd(period, step)
    return run * tensor.itemsize, period * tensor.itemsize


def _sweep(ranges: list[tuple[int, int, _Span]]) -> None:
    reads: list[tuple[int, _Span]] = []
    writes: list[tuple[int, _Span]] = []
    for start, end, span in sorted(ranges, key=lambda each: each[0]):
        writes = [pair for pair in writes if pair[0] > start]
        if span.written:
            reads = [pair for pair in reads if pair[0] > start]
        for _, other in writes + reads if span.written else writes:
            if not _in_place(span, other) and np.shares_memory(_outline(span), _outline(other)):
                raise _clash(min(span.row, other.row))
        (writes if span.written else reads).append((end, span))


def _in_place(a: _Span, b: _Span) -> bool:
    if (a.row, a.start, a.end) != (b.row, b.start, b.end):
        return False
    steps = zip(a.tensor.shape, a.tensor.stride(), b.tensor.stride(), strict=True)
    return all(n == 1 or ours == theirs for n, ours, theirs in steps)


def _outline(span: _Span) -> Any:
    """An array with the tensor's addresses, for numpy to compare. It is never read."""
    tensor = span.tensor
    interface = {
        "version": 3,
        "data": (span.start, True),
        "typestr": f"|V{tensor.itemsize}",
        "shape": tuple(tensor.shape),
        "strides": tuple(step * tensor.itemsize for step in tensor.stride()),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def _clash(row: int) -> ValueError:
    return ValueError(
        f"A tensor at entry {row} shares memory with an output other than itself. "
        "List each tensor once, and clone views that overlap."
    )
