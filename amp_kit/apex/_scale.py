"""The scale of one loss."""

import weakref

from torch import Tensor

from amp_kit.scalers import BaseGradScaler
from amp_kit.step.loss_scale import LossScale, Member


class ApexScale(LossScale, kind="apex scale"):
    """Moves after each backward pass or, among several processes, after the steps that follow.

    An overflow may at first be one rank's alone. Only a step's verdict is the same on all.
    """

    def __init__(self, scaler: BaseGradScaler) -> None:
        super().__init__(scaler)
        self._awaited: weakref.WeakSet[Member] = weakref.WeakSet()

    def await_step(self, member: Member) -> None:
        self._awaited.add(member)

    def report_step(self, member: Member, overflow: Tensor) -> bool:
        """A round ends when all that used this scale have stepped, or when one steps again."""
        if member not in self._awaited:
            return False
        self._awaited.remove(member)
        if member in self._round:
            self._end_round()
        self._round[member] = overflow
        if not self._awaited:
            self._end_round()
        return True
