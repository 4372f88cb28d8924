"""A point that an optimizer's own code can be taken back to, should its gradients overflow."""

import copy
import itertools
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from amp_kit.step.slot import MASTER, Slot


class UndoPoint:
    def __init__(self, slots: list[list[Slot]], with_state_of: Optimizer | None = None) -> None:
        trained = (slot for slot in itertools.chain(*slots) if slot.param.requires_grad)
        self._weights = {slot: slot.value() for slot in trained}
        self._optimizer = with_state_of
        state = {} if with_state_of is None else with_state_of.state
        self._states = {p: _copied(own) for p, own in state.items()}

    def go_back(self) -> None:
        for slot, values in self._weights.items():
            slot.param.detach().copy_(values)
            if slot.master is not None:
                slot.master.copy_(values)
        if self._optimizer is not None:
            self._optimizer.state.clear()
            self._optimizer.state.update(self._states)


def _copied(state: Any) -> Any:
    """No list is copied in depth: LBFGS's history is large, and it only adds and drops entries."""
    if not isinstance(state, dict):
        return state.clone() if isinstance(state, Tensor) else copy.copy(state)
    return {key: _copied(value) for key, value in state.items() if key != MASTER}
