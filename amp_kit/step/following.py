"""The tables with which averages follow a model's tensors. They are kept while they are right."""

import operator
from collections import defaultdict
from typing import Any, NamedTuple

import torch
from torch import Tensor

from amp_kit.formats import Format, Plain
from amp_kit.ops import abi, reference, validate
from amp_kit.ops.backend import is_capturing, launch
from amp_kit.ops.kernels.follow import Follow, FollowArgs
from amp_kit.ops.rows import describe
from amp_kit.ops.table import Table
from amp_kit.ops.watch import watch
from amp_kit.parallel.shards import local, locals_of, note_writes
from amp_kit.step.skips import SkipCounter
from amp_kit.step.slot import slot_of
from amp_kit.step.twins import original_of

_NO_SLOT = {"master": None, "skips": None}
_master_in, _skips_in = operator.itemgetter("master"), operator.itemgetter("skips")


class Pair(NamedTuple):
    average: Tensor
    source: Tensor
    is_copied: bool  # as a buffer is


class _Operands:
    def __init__(self, pairs: list[Pair]) -> None:
        self._averages, self._sources = [x.average for x in pairs], [x.source for x in pairs]
        self._slots = list(map(_slot_attributes, self._sources))

    def columns(self) -> abi.Columns:
        masters = list(map(_master_in, self._slots))
        return [locals_of(column) for column in (self._averages, self._sources, masters)]


class _Launch:
    """Tensors in one format, on one device, that one optimizer trains."""

    def __init__(self, table: Table, pairs: list[Pair], skips: SkipCounter | None) -> None:
        self.table, self.pairs, self.skips = table, pairs, skips
        self._operands = _Operands(pairs)
        self._watch = watch(self._operands.columns(), table.device)

    def holds(self) -> bool:
        return self._watch.holds(self._operands.columns())

    def run(self, args: FollowArgs) -> bool:
        formats = abi.PLAIN_CODES[torch.float32] | (self.table.kernel.codes or 0)
        return launch(self.table, formats, self.table.first_addresses(), args)


class Following:
    def __init__(self, pairs: list[Pair]) -> None:
        self._averages = [pair.average for pair in pairs]
        originals = [original_of(pair.source) for pair in pairs]
        self._slots = list(map(_slot_attributes, originals))
        self._unconverted = [
            x.source for x in pairs if not x.is_copied and not slot_of(original_of(x.source))
        ]
        self._counters = list(map(_skips_in, self._slots))
        usual = next(filter(None, self._counters), None)  # for buffers and frozen weights
        alike = defaultdict(list)
        for pair, skips in zip(pairs, self._counters, strict=True):
            validate.check_readable(local(pair.source), "One of the model's tensors")
            alike[_format(pair.source), local(pair.average).device, skips or usual].append(pair)
        self._launches: list[_Launch] = []
        self._loose: list[tuple[Pair, SkipCounter | None]] = []  # such as integer buffers
        for (stored, device, skips), members in alike.items():
            for start in range(0, len(members), abi.CAPACITY):
                self._add(Follow(stored), device, skips, members[start : start + abi.CAPACITY])
        # Tables that are uploaded during a capture get there only when the graph is replayed.
        self.is_captured = any(is_capturing(each.table.device) for each in self._launches)

    def _add(
        self, kernel: Follow, device: torch.device, skips: SkipCounter | None, pairs: list[Pair]
    ) -> None:
        columns = _Operands(pairs).columns()
        columns[0] = [x if x.dtype == torch.float32 else None for x in columns[0]]
        rows, rejected = describe(kernel, columns, device)
        self._loose += [(pairs[index], skips) for index in rejected]
        if taken := [pairs[index] for index in rows[:, abi.INDEX].tolist()]:
            rows = rows.copy()
            rows[:, abi.SETTINGS] = [pair.is_copied for pair in taken]
            self._launches.append(_Launch(Table(kernel, device, rows), taken, skips))

    def holds(self) -> bool:
        if self.is_captured or not self._launches or any(map(slot_of, self._unconverted)):
            return False
        is_trained_alike = list(map(_skips_in, self._slots)) == self._counters
        return is_trained_alike and all(each.holds() for each in self._launches)

    def run(self, rate: float, *, heeds_skips: bool) -> None:
        def args(skips: SkipCounter | None, device: torch.device) -> FollowArgs:
            return FollowArgs(skips.counts.to(device) if skips and heeds_skips else None, rate)

        loose = list(self._loose)
        for each in self._launches:
            if not each.run(args(each.skips, each.table.device)):
                loose += [(pair, each.skips) for pair in each.pairs]
        for (average, source, is_copied), skips in loose:
            values = local(source if (slot := slot_of(source)) is None else slot.value())
            own = args(skips, values.device)
            own = own._replace(rate=1.0) if is_copied else own
            reference.run(
                Follow(Plain(values.dtype)), [[local(average)], [values], [None]], [0], own
            )
        note_writes(self._averages)


def _slot_attributes(source: Tensor) -> dict[str, Any]:
    return _NO_SLOT if (slot := slot_of(source)) is None else vars(slot)


def _format(source: Tensor) -> Format:
    if (slot := slot_of(source)) is None:
        return Plain(source.dtype)
    slot.follow_cast()
    return Plain(source.dtype) if slot.master is None else slot.format
