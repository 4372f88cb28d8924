"""The weights and masters that a CUDA graph has recorded. New values must go to the same memory."""

from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from torch import Tensor

from amp_kit.parallel.shards import local
from amp_kit.step.slot import Slot


class Held(NamedTuple):
    weight: Tensor  # its memory, which the parameter may leave
    master: Tensor | None


_held: WeakKeyDictionary[Slot, Held] = WeakKeyDictionary()


def hold(slot: Slot) -> Held:
    """For a weight that a graph is recording. The caller keeps the result as long as its tables."""
    _held[slot] = held = Held(local(slot.param).detach(), slot.master)
    return held


def is_held(slot: Slot) -> bool:
    """One that was moved or cast has left its graph behind."""
    if (held := _held.get(slot)) is None:
        return False
    weight: Tensor = local(slot.param)
    return weight.device == held.weight.device and weight.is_set_to(held.weight)


def _held_master(slot: Slot) -> Tensor | None:
    return _held[slot].master if slot.master is not None and is_held(slot) else None


def restore_master(slot: Slot) -> None:
    """After `Slot.assign`: moves the master back to where a graph reads it, if one does."""
    if (buffer := _held_master(slot)) is None:
        return
    slot.fit()
    if slot.master is not None and are_alike(slot.master, buffer):
        local(buffer).copy_(local(slot.master))
        slot.master = buffer


def load_weight(slot: Slot, values: Tensor) -> Tensor:
    """After `Slot.expect`. Returns what torch's loader is to copy into the weight."""
    if _held_master(slot) is None:
        return values
    slot.param.detach().copy_(values)  # now, since a remainder depends on its weight
    restore_master(slot)
    return slot.param.detach()


def are_alike(value: Any, buffer: Tensor) -> bool:
    wanted = buffer.shape, buffer.dtype, buffer.device
    return isinstance(value, Tensor) and (value.shape, value.dtype, value.device) == wanted
