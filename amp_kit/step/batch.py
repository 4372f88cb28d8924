"""Weights of one kind on one device: what one launch works on."""

import operator
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor

from amp_kit.ops import abi, reference
from amp_kit.ops.backend import launch
from amp_kit.ops.kernels.norm import NORM, NormArgs
from amp_kit.ops.table import Table
from amp_kit.ops.watch import watch
from amp_kit.parallel.shards import all_local, locals_of
from amp_kit.step.slot import Slot

State = Mapping[Tensor, Any]
gradient_of = operator.attrgetter("grad")
_master_of = operator.attrgetter("master")


class Kind(NamedTuple):
    """What a stepper needs of a weight."""

    kernel: abi.Kernel  # its columns are the gradient, the weight's two buffers, and then these:
    keys: tuple[str | None, ...]  # in the optimizer's state; None for an absent column


class Member(NamedTuple):
    slot: Slot
    group: int


def gather(kind: Kind, slots: list[Slot], params: list[Tensor], state: State) -> abi.Columns:
    """The weights, their masters, and a column for each key that is in use."""
    columns: abi.Columns = [params, list(map(_master_of, slots))]
    if any(kind.keys):
        states: list[Any] = list(map(state.get, params))
        columns += [list(map(operator.itemgetter(key), states)) for key in kind.keys if key]
    return columns


def spread(kind: Kind, grads: list[Any], gathered: abi.Columns) -> abi.Columns:
    """All of the kernel's columns."""
    in_use, absent = iter(gathered[2:]), [None] * len(grads)
    return [grads, *gathered[:2], *(next(in_use) if key else absent for key in kind.keys)]


class Batch:
    """It holds no moments and no storages, so what the user lets go of is freed at once."""

    def __init__(
        self, kind: Kind, members: list[Member], rows: abi.Rows, state: State, start: int
    ) -> None:
        self.kind, self.members, self.rows = kind, members, rows
        self.places = slice(start, start + len(members))  # among the plan's norms
        self.slots = [member.slot for member in members]
        self.params = [slot.param for slot in self.slots]
        self.device = locals_of(self.params[:1])[0].device
        self._sharded = not all_local(self.params)
        self._watch = watch(self._gather(state), self.device)
        rows[:, abi.INDEX] = range(len(members))
        self._norm_table = Table(NORM, self.device, rows[:, : abi.ROW_HEADER + 1])

    def _gather(self, state: State) -> abi.Columns:
        columns = gather(self.kind, self.slots, self.params, state)
        return list(map(locals_of, columns)) if self._sharded else columns

    def columns_if_unchanged(self, state: State) -> abi.Columns | None:
        try:
            columns = self._gather(state)
        except (KeyError, TypeError):  # some state is gone
            return None
        return columns if self._watch.holds(columns) else None

    def locate(self, columns: abi.Columns, grads: list[Any] | None = None) -> "Located":
        grads = list(map(gradient_of, self.params)) if grads is None else grads
        grads = locals_of(grads) if self._sharded else grads
        return Located(self, columns, grads, *self._watch.locate(grads))

    def measure(self, located: "Located", norms: Tensor) -> None:
        args = NormArgs(norms, 2)
        for code, addresses in located.addresses.items():
            if not launch(self._norm_table, code, addresses, args):
                reference.run(NORM, [located.grads], rows_in(addresses), args)


class Located(NamedTuple):
    """A batch's tensors in one step. Holding them keeps their memory where the tables say."""

    batch: Batch
    columns: abi.Columns
    grads: list[Any]
    addresses: dict[int, bytes]  # of the gradients in each format, with 0 for the other rows
    missing: list[int]
    odd: list[int]  # the rows whose gradient no kernel can take: sparse, or with other strides

    def weights_with_gradients(self) -> list[Tensor]:
        pairs = zip(self.batch.params, self.grads, strict=True)
        return [p for p, grad in pairs if grad is not None] if self.missing else self.batch.params


def rows_in(addresses: bytes) -> list[int]:
    return [row for row, address in enumerate(memoryview(addresses).cast("q")) if address]
