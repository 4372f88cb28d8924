"""Puts fp32 stand-ins in place of the half weights, wherever an optimizer looks for those.

Changing a weight's own dtype, even briefly, would drop DDP's hooks.
"""

import collections
import inspect
import operator
import traceback
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.optim import Optimizer

from amp_kit.step.contents import is_torchs
from amp_kit.step.slot import MASTER, Slot

_T = TypeVar("_T")
_Edit = Callable[[], object]
_DEPTH = 4  # of the containers that are searched


class Pairing:
    def __init__(self, slots: list[Slot], stand_ins: list[Tensor]) -> None:
        weights = [slot.param for slot in slots]
        self.slots = dict(zip(map(id, stand_ins), slots, strict=True))
        self.to_stand_ins = dict(zip(map(id, weights), stand_ins, strict=True))
        self.to_weights = dict(zip(map(id, stand_ins), weights, strict=True))


class Exchange:
    """Each way takes one call into C, so Ctrl-C or a signal handler never sees it half done."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self.shown: Pairing | None = None
        self._emptied: list[Tensor] = []

    def run(self, work: Callable[[], _T]) -> _T:
        """For work that shows stand-ins. `running_exchanges` looks for this frame."""
        return work()

    @property
    def is_running(self) -> bool:
        """If not, any stand-ins that are shown were left there by an interrupt."""
        return self in running_exchanges()

    def weight_for(self, value: Any) -> Any:
        return value if self.shown is None else self.shown.to_weights.get(id(value), value)

    def stand_in_for(self, value: Any) -> Any:
        return value if self.shown is None else self.shown.to_stand_ins.get(id(value), value)

    def show(self, pairing: Pairing) -> None:
        self.replace(pairing.to_stand_ins, pairing)
        # Optimizers take an empty state as the sign to initialize it.
        state, self._emptied = self._optimizer.state, []
        for key, entries in state.items():
            if type(entries) is dict:
                entries.pop(MASTER, None)
                if not entries and isinstance(key, Tensor):
                    self._emptied.append(key)
        for key in self._emptied:
            del state[key]

    def hide(self) -> None:
        if (pairing := self.shown) is None:
            return
        state = self._optimizer.state
        # Left without any state, torch.distributed.checkpoint would take a dummy step.
        for key in self._emptied:
            state.setdefault(key, {})
        slots = map(pairing.slots.get, map(id, state))
        for slot, entries in zip(slots, state.values(), strict=True):
            if slot is not None and slot.master is not None:
                entries[MASTER] = slot.master
        self._emptied = []
        self.replace(pairing.to_weights)

    def replace(self, replacements: dict[int, Tensor], shown: Pairing | None = None) -> None:
        """Each tensor whose id is a key."""
        edits: list[_Edit] = [partial(setattr, self, "shown", shown)]
        if replacements:
            edits += _Search(replacements).edits(self._optimizer)
        collections.deque(map(operator.methodcaller("__call__"), edits), maxlen=0)


def running_exchanges() -> Iterator[Exchange]:
    """From the stack, since an interrupt can keep any flag from being cleared."""
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    return (frame.f_locals["self"] for frame in frames if frame.f_code is Exchange.run.__code__)


class _Search:
    """Finds the groups, the state, and the tables of its own in which an optimizer has weights."""

    def __init__(self, replacements: dict[int, Tensor]) -> None:
        self._replacements = replacements
        self._seen: set[int] = set()
        self._with_lists = True

    def edits(self, optimizer: Optimizer, depth: int = _DEPTH) -> Iterator[_Edit]:
        groups = optimizer.param_groups
        for table in (optimizer.state, *(group["params"] for group in groups)):
            yield from self._edits_to(table)
        if not is_torchs(optimizer):
            attributes = vars(optimizer).values()
            # One that runs the model itself must go on writing to the weights that it has listed.
            self._with_lists &= not any(isinstance(each, nn.Module) for each in attributes)
            yield from self._within(attributes, depth)

    def _within(self, values: Iterable[Any], depth: int) -> Iterator[_Edit]:
        for value in values:
            if not depth or id(value) in self._seen:
                continue
            if isinstance(value, Optimizer) and "param_groups" in vars(value):
                self._seen.add(id(value))
                yield from self.edits(value, depth - 1)
            elif isinstance(value, dict | list | set | tuple):
                if isinstance(value, dict | set) or (self._with_lists and isinstance(value, list)):
                    yield from self._edits_to(value, by_id_too=True)
                yield from self._within(
                    value.values() if isinstance(value, dict) else value, depth - 1
                )

    def _edits_to(self, table: Any, *, by_id_too: bool = False) -> Iterator[_Edit]:
        if id(table) in self._seen:
            return
        self._seen.add(id(table))
        find = self._replacements.get
        members: list[Any] = list(map(find, map(id, table), table))
        if by_id_too:
            members = [
                id(find(x)) if type(x) is int and find(x) is not None else x for x in members
            ]
            if all(map(operator.is_, members, table)):
                return
        if isinstance(table, list):
            yield partial(table.__setitem__, slice(None), members)
            return
        yield table.clear
        if isinstance(table, dict):
            yield partial(table.update, dict(zip(members, table.values(), strict=True)))
        else:
            yield partial(table.update, set(members))
