"""Hears of additions to gradients through `.data`, which rounding may swallow without a trace.

A weight decay of 1e-4 changes no bit of a half gradient that carries a scale of 65536.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from amp_kit._torch import dispatcher, patches
from amp_kit.model import arithmetic

_listening: "weakref.WeakValueDictionary[int, Additions]" = weakref.WeakValueDictionary()


class _GradientData(arithmetic.HeardView):
    additions: "Additions"


class Additions:
    def __init__(self) -> None:
        self._gradients: dict[int, weakref.ref[Tensor]] = {}
        self.were_heard = False

    def listen(self, gradients: list[Any]) -> None:
        self._gradients |= {id(grad): weakref.ref(grad) for grad in gradients}
        self.were_heard = False
        _listening.update(dict.fromkeys(self._gradients, self))
        arithmetic.listen(_GradientData, _on_arithmetic)
        patches.set_data_listener(_on_data if _listening else None)

    def stop(self) -> None:
        if self._gradients:
            for key in self._gradients:
                _listening.pop(key, None)
            self._gradients = {}
            if not _listening:
                patches.set_data_listener(None)

    def holds(self, tensor: Tensor) -> bool:
        """Another may have taken the id of a gradient that was freed."""
        return self._gradients[id(tensor)]() is tensor


@dispatcher.never_compiled_at_all
def _on_data(tensor: Tensor, view: Tensor) -> Tensor:
    additions = _listening.get(id(tensor))
    if additions is None or type(view) is not Tensor or not additions.holds(tensor):
        return view
    heard = view.as_subclass(_GradientData)
    heard.weight, heard.additions = view, additions
    return heard


@torch.no_grad()
def _on_arithmetic(target: Any, operation: Callable[[Tensor], Tensor]) -> None:
    if not target.additions.were_heard:
        zeros = torch.zeros_like(target, dtype=torch.promote_types(target.dtype, torch.float32))
        target.additions.were_heard = bool(operation(zeros).nan_to_num().any())
