"""Puts fp32 stand-ins in place of the half weights, wherever an optimizer looks for those.

Changing a weight's own dtype, even briefly, would drop DDP's hooks.
"""

import collections
import inspect
import operator
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeVar

from torch import Tensor
from torch.optim import Optimizer

from amp_kit.step.search import Doubled, Search
from amp_kit.step.slot import MASTER, Slot

_T = TypeVar("_T")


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
        self._doubled: Doubled = {}

    def run(self, work: Callable[[], _T]) -> _T:
        """For work that shows stand-ins. `running_exchanges` looks for this frame."""
        return work()

    @property
    def is_running(self) -> bool:
        """If not, any stand-ins that are shown were left there by an interrupt."""
        return self in running_exchanges()

    def weight_for(self, value: Any) -> Any:
        return value if self.shown is None else self.shown.to_weights.get(id(value), value)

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
        search = Search(replacements, self._doubled if shown is None else None)
        if replacements:
            search.through_optimizer(self._optimizer)
        own = partial(vars(self).update, shown=shown, _doubled=search.doubled)
        _call_each([own, *search.edits])


def running_exchanges() -> Iterator[Exchange]:
    """From the stack, since an interrupt can keep any flag from being cleared."""
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    return (frame.f_locals["self"] for frame in frames if frame.f_code is Exchange.run.__code__)


def swapped(value: Any, replacements: dict[int, Tensor]) -> Any:
    """For a method's arguments or its result. Lists, dicts and sets are changed in place."""
    search = Search(replacements)
    value = search.through(value)
    _call_each(search.edits)
    return value


def _call_each(edits: list[Callable[[], object]]) -> None:
    collections.deque(map(operator.methodcaller("__call__"), edits), maxlen=0)
