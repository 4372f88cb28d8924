"""Adds up the losses behind a step, for a scale that does not back off after a bad one.

Ranks that average gradients must move their scales alike, and the gradients cannot tell them of a
bad loss: an overflow leaves the same marks. So a loss counts only if every rank hears of it.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from amp_kit._torch.distributed import collectives_so_far, ddp_allows_uneven_inputs
from amp_kit.parallel.groups import is_distributed, size_of
from amp_kit.parallel.shards import local
from amp_kit.parallel.wrappers import average_, ddps_around
from amp_kit.scalers import BaseGradScaler

_have_searched: "weakref.WeakSet[Losses]" = weakref.WeakSet()  # since the latest DDP was built


class Losses:
    def __init__(self, scaler: BaseGradScaler) -> None:
        self._scaler = scaler
        self._is_zero = True  # the scaler's sum
        self._own: Tensor | None = None  # of which no other rank has heard
        self._shared: tuple[Tensor, int] | None = None  # and among how many ranks
        self._ddps: list[weakref.ref[Any]] = []
        self._counts: dict[Any, int | None] = {}  # of their groups' collectives, as a pass began

    @property
    def total(self) -> Tensor | None:
        """What the scale's next move looks at. None if it heeds no loss."""
        return self._scaler._losses

    @property
    def are_waiting(self) -> bool:
        return not self._is_zero or self._own is not None or self._shared is not None

    def begin_pass(self, loss: Tensor, weights: Callable[[], list[Tensor]]) -> None:
        if self.total is None:
            return
        here = local(loss).real
        here = here.sum(dtype=torch.float32) if here.dim() else here
        if not is_distributed() or dist.get_world_size() == 1:
            self._add(here)
            return
        self._own = here.to(torch.float32, copy=True) if self._own is None else self._own + here
        self._counts = {group: collectives_so_far([group]) for group in self._ddp_groups(weights)}

    def end_pass(self) -> None:
        """If DDP has just averaged, all its ranks are here. A step is each one's own affair."""
        if not self._counts:
            return
        counts, self._counts = self._counts, {}
        used = [group for group, count in counts.items() if collectives_so_far([group]) != count]
        if used and self._own is not None:
            group = max(used, key=lambda each: (size_of(each), each.group_name))
            own, self._own = self._own, None
            average_([own], group)
            self._shared = (own if self._shared is None else own + self._shared[0]), size_of(group)

    def _ddp_groups(self, weights: Callable[[], list[Tensor]]) -> set[Any]:
        if self not in _have_searched:
            _hear_of_new_ddps()
            _have_searched.add(self)
            self._ddps = list(map(weakref.ref, ddps_around([], set(weights()))))
        ddps = [ddp for reference in self._ddps if (ddp := reference()) is not None]
        # A rank that has run out of batches joins in DDP's own collectives alone.
        return {ddp.process_group for ddp in ddps if not ddp_allows_uneven_inputs(ddp)}

    def settle(self, ranks: int) -> None:
        """Before a step, whose own collectives spread the total over this many ranks."""
        for losses, heard in (self._own, 1), self._shared or (None, 1):
            if losses is not None and heard * ranks >= dist.get_world_size():
                self._add(losses)
        self._own = self._shared = None

    def _add(self, losses: Tensor) -> None:
        assert self.total is not None
        self.total.add_(losses.to(self.total.device))
        self._is_zero = False

    def note_move(self) -> None:
        self._is_zero = True

    def forget(self) -> None:
        """Their gradients were dropped without a step."""
        if not self._is_zero and self.total is not None:
            self.total.zero_()
        self._is_zero, self._own, self._shared, self._counts = True, None, None, {}


@functools.cache
def _hear_of_new_ddps() -> None:
    nn.modules.module.register_module_module_registration_hook(_on_new_child)


def _on_new_child(parent: nn.Module, *_: Any) -> None:
    if isinstance(parent, DistributedDataParallel):
        _have_searched.clear()
