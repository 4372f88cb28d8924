"""What the two kinds of step share: a plan that is kept up to date."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from amp_kit.ops import validate
from amp_kit.ops.backend import is_capturing
from amp_kit.parallel.groups import is_distributed
from amp_kit.parallel.shards import local, settle_gradients
from amp_kit.step.batch import Kind
from amp_kit.step.captured import Captures
from amp_kit.step.exchange import Exchange
from amp_kit.step.gradients import Gradients
from amp_kit.step.header import mark_groups
from amp_kit.step.judge import Evidence, Judge
from amp_kit.step.plan import Plan, Reading
from amp_kit.step.sharing import check_masters_are_shared
from amp_kit.step.slot import Slot
from amp_kit.step.twins import refuse_twins
from amp_kit.step.wrapper import check_listed_once

Closure = Callable[[], Any]


class Stepper(ABC):
    def __init__(self, optimizer: Optimizer, gradients: Gradients, judge: Judge) -> None:
        self._optimizer, self._gradients, self._judge = optimizer, gradients, judge
        self.exchange = Exchange(optimizer)
        self._plan: Plan | None = None
        self._needs: object = None
        self.captures = Captures(optimizer, judge)

    @abstractmethod
    def step(self, closure: Closure | None) -> tuple[Any, Tensor]:
        """Returns the closure's loss, and the final verdict."""

    def measure(self) -> Evidence:
        """For another optimizer's step, which counts these gradients too."""
        if self.exchange.shown is not None:
            self.set_aside(lambda: None)
        refuse_twins(self._gradients.parameters(), "A step with clip_together")
        self._gradients.collect()
        return self._judge.measure(self._read())

    def call_own_method(self, method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """One that the optimizer's class adds to torch's."""
        return method(*args, **kwargs)

    def is_called_from_within(self) -> bool:
        """If so, one of those methods runs as it is."""
        return False

    def is_step(self, method: Callable[..., Any]) -> bool:
        """Whether one of those methods ends a step as `step()` does."""
        return False

    def step_by(self, method: Callable[..., Any], args: Any, kwargs: Any) -> tuple[Any, Tensor]:
        raise NotImplementedError

    def set_aside(self, work: Closure) -> Any:
        """Runs `work` on the model's own weights, while stand-ins are shown."""
        self.exchange.hide()
        return work()

    @abstractmethod
    def _prepare(self, slot: Slot, group: dict[str, Any]) -> Kind | None:
        """Makes a weight ready for a step. It may leave out one that has no gradient."""

    def _needs_of_groups(self) -> object:
        """Whatever in the groups' settings decides what `_prepare` returns."""
        return None

    def _adopt(self, plan: Plan) -> None:  # noqa: B027 (a stepper need not have tables of its own)
        """Build what this kind of step adds to a new plan."""

    def _read(self) -> Reading:
        """Finds this step's gradients. It makes all state first, so a failure changes no weight."""
        self._settle_gradients()
        plan, needs = self._plan, self._needs_of_groups()
        reading = plan.read() if plan is not None and needs == self._needs else None
        is_new = reading is None
        if reading is None:
            self._plan = None
            reading = self._build().read()
            assert reading is not None
            self._adopt(reading.plan)
        capturing = is_capturing(reading.plan.device)
        if capturing:
            self.captures.add(reading.plan)
        # Tables that are uploaded during a capture get there only when the graph is replayed.
        if is_new and not capturing:
            self._plan, self._needs = reading.plan, needs
        return reading

    def _settle_gradients(self) -> None:
        if is_distributed():
            settle_gradients(self._gradients.parameters())

    def _build(self) -> Plan:
        optimizer = self._optimizer
        check_listed_once(optimizer)
        self._gradients.conversion.shards.warn_of_lost_marks()
        mark_groups(optimizer)  # the groups may have been edited by hand
        slots, groups = self._gradients.adopt_parameters(), self._judge.recipe.groups
        plan = Plan(optimizer, slots, self._prepare, groups, self._gradients.names)
        check_masters_are_shared(itertools.chain(*slots))
        return plan


def check_weight(slot: Slot) -> None:
    """Before anything reads it, since torch would crash on a storage that was freed."""
    p = slot.param
    validate.check_readable(local(p), f"The weight {slot.name!r}")
    if slot.master is not None:
        validate.check_readable(local(slot.master), f"The master of {slot.name!r}")
    if p.grad is not None and (p.grad.shape, p.grad.device) != (p.shape, p.device):
        raise ValueError(
            f"The weight {slot.name!r} has another shape or device than its gradient. "
            "After replacing a weight's data, call zero_grad() and run the backward pass again."
        )
