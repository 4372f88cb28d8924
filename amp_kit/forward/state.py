"""What the running thread knows of the converted forward that it is in.

A forward asks for fp32 with `torch.autocast(enabled=False)`. With half weights autocast is off
anyway, so all that such a region changes is how deeply autocast's contexts are nested.
torch.compile reads that depth while it traces.
"""

import threading
import warnings
from typing import Any

import torch

from amp_kit import _torch


class _Thread(threading.local):
    def __init__(self) -> None:
        # Not on the class, where torch 2.11's compiler would read them in place of a thread's own.
        self.mode: Any = None  # the `CastingMode` of the innermost forward that runs eagerly
        self.depth_at_start: int | None = None  # of the running forward, or the last one traced
        self.copies: dict[int, Any] | None = None  # a selective forward's casts, by source id
        self.packer: Any = None  # of the outermost forward that packs its activations

    def __reduce__(self) -> str:
        return "thread"


thread = _Thread()
_noted: set[str] = set()


@_torch.constant_when_compiled
def note_compiled_part(option: str) -> bool:
    if option not in _noted:
        _noted.add(option)
        warnings.warn(
            f"{option} leaves the compiled part of a model alone, since torch.compile plans the "
            "memory of its own graphs. It acts on the parts that run eagerly.",
            stacklevel=1,
        )
    return True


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


def is_in_fp32_region() -> bool:
    """For an operation on whose device autocast is not on."""
    return regions_entered() > 0
