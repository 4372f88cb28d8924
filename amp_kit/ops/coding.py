"""Turns whole tensors into a format and back, with scratch memory of a fixed size.

Large ones go through a kernel, since torch takes many passes and several temporary copies.
"""

import torch
from torch import Tensor

from amp_kit import _torch
from amp_kit.ops import abi, dispatch, reference
from amp_kit.ops.abi import Table
from amp_kit.ops.backend import launch
from amp_kit.ops.formats import Format
from amp_kit.ops.formats.base import in_order_of
from amp_kit.ops.kernels.follow import Follow, FollowArgs
from amp_kit.ops.kernels.store import Store, StoreArgs, write_encoded
from amp_kit.ops.rows import describe
from amp_kit.ops.watch import Watch, watch

_FEWEST_FOR_KERNEL = 2**15  # elements


def decoded(stored: Format, first: Tensor, second: Tensor, out: Tensor | None = None) -> Tensor:
    if not _suit_kernel(first, second):
        values = stored.decode(first, second)
        return values if out is None else out.copy_(values)
    out = torch.empty_like(first, dtype=torch.float32) if out is None else out
    dispatch.run(Follow(stored), [[out], [first], [second]], FollowArgs(None, 1.0))
    return out


def encode_into(
    stored: Format, values: Tensor, first: Tensor, second: Tensor | None, seed: int | None = None
) -> None:
    """It moves no version. Without a seed for the noise, every format rounds to nearest."""
    if seed is None and stored.needs_noise:
        for _, (part, *buffers) in reference.pieces(values, first, second):
            part = in_order_of(buffers[1], part) if stored.is_dithered else part
            write_encoded(stored, part, buffers)
        return
    columns: abi.Columns = [[values], [first], [second]]
    if _suit_kernel(values, first, *([] if second is None else [second])):
        dispatch.run(Store(stored), columns, StoreArgs(seed or 0))
    else:
        reference.run(Store(stored), columns, [0], StoreArgs(seed or 0))


class Adder:
    """Adds to what the same two buffers hold, again and again, and so keeps its table."""

    def __init__(self, stored: Format) -> None:
        self._kernel, self._args = Store(stored), StoreArgs(adds=True)
        self._known: tuple[Table, Watch] | None = None

    def __call__(self, values: Tensor, first: Tensor, second: Tensor) -> None:
        if _torch.is_capturing_graph() or not self._launch(values, first, second):
            reference.run(self._kernel, [[values], [first], [second]], [0], self._args)

    def _launch(self, values: Tensor, first: Tensor, second: Tensor) -> bool:
        buffers = [[first], [second]]
        if self._known is None or not self._known[1].holds(buffers):
            rows, rejected = describe(self._kernel, [[first], *buffers], first.device)
            if rejected:
                return False
            self._known = Table(self._kernel, first.device, rows), watch(buffers, first.device)
        table, watched = self._known
        for code, addresses in watched.locate([values])[0].items():
            return launch(table, code | (self._kernel.codes or 0), addresses, self._args)
        return False


def holds_exactly(stored: Format, values: Tensor) -> bool:
    parts = (part for _, (part,) in reference.pieces(values))
    return all(stored.decode(*stored.encode(part)).equal(part) for part in parts)


def _suit_kernel(first: Tensor, *others: Tensor) -> bool:
    """A capture cannot compile one."""
    if first.numel() < _FEWEST_FOR_KERNEL or _torch.is_capturing_graph():
        return False
    return all(reference.is_flat_like(first, each) for each in (first, *others))
