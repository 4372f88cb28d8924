"""Tells all of DDP's ranks of a loss that was inf or NaN on one, so that their scales stay alike.

The averaged gradients cannot tell them: a bad loss and an overflow leave the same marks.
"""

import functools
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from amp_kit._torch import dispatcher
from amp_kit._torch.distributed import ddp_allows_uneven_inputs
from amp_kit.parallel.groups import size_of
from amp_kit.parallel.wrappers import average_
from amp_kit.step.ddp import BeforeForward
from amp_kit.step.slot import slot_of

if TYPE_CHECKING:
    from amp_kit.step.conversion import Conversion


@dataclass(eq=False)
class Forward:
    """One that all ranks of this group have run, and so each is going to step."""

    group: Any


class SharedLosses:
    """For one optimizer."""

    def __init__(self, conversion: "Conversion") -> None:
        self._conversion = conversion
        self._used: Forward | None = None

    def share(self, losses: Tensor, ranks_heard: int) -> None:
        """Given the losses of the ranks that the norm is summed over, and how many those are."""
        forward, everyone = self._conversion.ddp_forward, dist.get_world_size()
        group = None if forward is None or forward is self._used else forward.group
        self._used = forward
        if ranks_heard * size_of(group) < everyone:  # the others may average gradients by hand
            losses.zero_()
        elif ranks_heard < everyone:
            average_([losses], group)


class NoteForward(BeforeForward, kind="note of DDP's forward"):
    _conversions: "list[Conversion] | None" = None

    @dispatcher.never_compiled_at_all
    def __call__(self, ddp: Any, _: Any) -> None:
        if self._conversions is None:
            self._conversions = _heeding_losses(ddp)
        # A rank that has run out of batches takes no step, and would miss the all-reduce.
        if torch.is_grad_enabled() and not ddp_allows_uneven_inputs(ddp):
            for conversion in self._conversions:
                conversion.ddp_forward = Forward(ddp.process_group)


def _heeding_losses(module: nn.Module) -> "list[Conversion]":
    conversions = {slot.conversion for slot in map(slot_of, module.parameters()) if slot}
    return [each for each in conversions if each.recipe.scaler._losses is not None]


def note_forwards(ddp: nn.Module, child: nn.Module | None) -> None:
    if isinstance(ddp, DistributedDataParallel) and child is not None and _heeding_losses(child):
        ddp.register_forward_pre_hook(NoteForward())


@functools.cache
def watch_for_replicas() -> None:
    hooks = nn.modules.module
    hooks.register_module_module_registration_hook(lambda ddp, _, child: note_forwards(ddp, child))
