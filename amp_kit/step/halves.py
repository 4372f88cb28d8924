"""The step of an optimizer such as SAM, which has two halves with a gradient for each.

The first half moves the weights, and the second steps from there. An overflow skips both.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from amp_kit.ops.kernels.judge import SKIP
from amp_kit.step.gradients import Gradients
from amp_kit.step.judge import Evidence, Judge
from amp_kit.step.own_step import OwnStepper, Work
from amp_kit.step.plan import Reading
from amp_kit.step.stepper import Closure
from amp_kit.step.undo import UndoPoint

_FIRST_HALVES = ("first_step", "ascent_step", "extrapolation")
_SECOND_HALVES = ("second_step", "descent_step")  # `step` is one too


def has_halves(optimizer: Optimizer) -> bool:
    return any(hasattr(type(optimizer), name) for name in _FIRST_HALVES)


class HalvesStepper(OwnStepper):
    def __init__(self, optimizer: Optimizer, gradients: Gradients, judge: Judge) -> None:
        super().__init__(optimizer, gradients, judge)
        self._before_first_half: UndoPoint | None = None
        self._first_half_overflowed = False

    def call_own_method(self, method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if method.__name__ not in _FIRST_HALVES:
            return super().call_own_method(method, args, kwargs)
        self._lending.abandon()
        call = functools.partial(self._on_stand_ins, method, args, kwargs)
        return self._take_first_half(call, self._with_its_closure(method, args, kwargs))

    def _take_first_half(self, call: Closure, with_closure: Work | None) -> Any:
        gradients, result = self._gradients, None
        self._before_first_half, self._first_half_overflowed = None, False
        with torch.no_grad():
            overflowed = with_closure is None and self._overflow_before_closure() is not None
            gradients.unscale()
            reading = self._read()
            undo = None if overflowed else UndoPoint(gradients.slots())
            if with_closure is not None:
                result, evidence = with_closure()
                overflowed = bool(self._judge.decide(evidence, final=False)[SKIP])
        self._before_first_half, self._first_half_overflowed = undo, overflowed
        if overflowed:  # the half that is skipped may have been asked to zero them
            gradients.drop()
        elif with_closure is None:
            result = self._lend(reading, None, call, is_step=False)
        if not gradients.present():
            gradients.mark_zeroed()
        return result

    def is_step(self, method: Callable[..., Any]) -> bool:
        return method.__name__ in _SECOND_HALVES

    def step_by(self, method: Callable[..., Any], args: Any, kwargs: Any) -> tuple[Any, Tensor]:
        step = functools.partial(self._on_stand_ins, method, args, kwargs)
        work = self._with_its_closure(method, args, kwargs) or functools.partial(self._step, step)
        result, verdict = self._conclude(work)
        if verdict[SKIP]:
            self._gradients.drop()
        return result, verdict

    def _with_its_closure(self, method: Callable[..., Any], args: Any, kwargs: Any) -> Work | None:
        """For a half that was given one, whose gradients must be unscaled and checked."""
        call = inspect.signature(method).bind(*args, **kwargs)
        if (closure := call.arguments.get("closure")) is None:
            return None

        def step(evaluate: Closure) -> Any:
            call.arguments["closure"] = evaluate
            return self._on_stand_ins(method, call.args, call.kwargs)

        return functools.partial(self._step_with, step, closure)

    def _conclude(self, work: Work) -> tuple[Any, Tensor]:
        undo, self._before_first_half = self._before_first_half, None
        try:
            result, verdict = super()._conclude(work)
        finally:
            self._first_half_overflowed = False
        if undo is not None and verdict[SKIP]:
            undo.go_back()
        return result, verdict

    def measure(self) -> Evidence:
        self._heed_first_half()
        return super().measure()

    def _examine(self) -> tuple[Reading, Evidence, Tensor]:
        self._heed_first_half()
        return super()._examine()

    def _heed_first_half(self) -> None:
        if self._first_half_overflowed:
            self._gradients.collect()
            device = self._read().plan.device
            self._gradients.overflowed = torch.ones((), dtype=torch.bool, device=device)

    def _overflow_before_closure(self) -> Evidence | None:
        if self._first_half_overflowed:
            return self._examine()[1]
        return super()._overflow_before_closure()

    def _undo_point(self, step: Callable[[Closure], Any]) -> UndoPoint:
        return super()._undo_point(step) or UndoPoint(self._gradients.slots())
