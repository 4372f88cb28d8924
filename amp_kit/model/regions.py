"""Finds the regions in which a forward asks for fp32, with `torch.autocast(enabled=False)`.

With half weights autocast is off anyway, so all that such a region changes is how deeply autocast's
contexts are nested. torch.compile reads that depth while it traces.
"""

import threading

import torch

from amp_kit import _torch


class _Thread(threading.local):
    depth_at_start: int | None = None  # of the running forward, or of the last that was traced

    def __reduce__(self) -> str:
        return "thread"


thread = _Thread()


def _depth() -> int:
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()


@_torch.constant_when_compiled
def regions_entered() -> int:
    """Since the forward began. A context around the whole model is not among them."""
    return 0 if thread.depth_at_start is None else _depth() - thread.depth_at_start


def begin_forward(entered: int) -> None:
    """A recomputation begins inside the regions that its first run had entered."""
    thread.depth_at_start = _depth() - entered


def is_turned_off() -> bool:
    """For an operation on whose device autocast is not on."""
    return regions_entered() > 0
