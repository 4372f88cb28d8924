"""Keeps track of the scale that one optimizer's gradients carry, through any order of calls."""

import enum
import itertools
import math
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from amp_kit import _torch
from amp_kit.formats import HALF_DTYPES
from amp_kit.parallel.groups import is_distributed, is_pipelined
from amp_kit.parallel.shards import (
    largest_here,
    locals_of,
    scale_into,
    settle_gradients,
    writable_gradients,
)
from amp_kit.recipe import Recipe
from amp_kit.step.arrivals import Claimant
from amp_kit.step.conversion import Conversion
from amp_kit.step.edits import EditWatch
from amp_kit.step.loss_scale import LossScale
from amp_kit.step.misuse import MisuseGuard
from amp_kit.step.passes import bookkeeping, for_this_pass
from amp_kit.step.skips import NamedNorms
from amp_kit.step.slot import Slot


class Phase(enum.Enum):
    EMPTY = enum.auto()  # none is known of. Any that was assigned carries the present scale.
    SCALED = enum.auto()
    TRUE = enum.auto()
    SPENT = enum.auto()  # a step has used them. They keep their scale, in case they are not zeroed.


class Gradients:
    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        conversion: Conversion,
        recipe: Recipe,
        loss_scale: LossScale,
    ) -> None:
        self._optimizer, self.conversion, self.loss_scale = optimizer, conversion, loss_scale
        self._keeps_sums = recipe.fp32_grads
        # On a pipeline stage, backward passes arrive already scaled, and nobody announces them.
        self._pipelined = is_pipelined(recipe.groups)
        self.guard = MisuseGuard(self, self._pipelined)
        # A pipeline schedule divides by the microbatches, which moves every version.
        self._edits = EditWatch(
            trusts_versions=not self._pipelined, may_read=not recipe.release_grads
        )
        self._widened: dict[Tensor, torch.dtype | None] = {}  # and their earlier grad_dtype
        self._slots: list[Slot] = []  # of the weights in the groups
        self._met: dict[int, Slot] = {}  # of all that were ever there
        self._unheard: list[Slot] = []  # those whose gradients it would not hear of
        self.claimant: Claimant | None = None  # is told of each gradient that arrives
        self.owner_name = ""  # tells a weight's number from another optimizer's
        self._names: dict[int, str] = {}
        self.epoch = 0  # goes up with each step, zero_grad and announced backward pass
        self._enter(Phase.TRUE)  # any that exist come from before the conversion
        self.mark_spent()
        loss_scale.join(self)

    def _enter(self, phase: Phase, carried: Tensor | None = None) -> None:
        self.phase = phase
        self.epoch += 1
        self._carried = carried  # None: they are true, or there are none
        self._first_spent: tuple[weakref.ref[Tensor], int] | None = None  # with its version
        self.backward_scale: Tensor | None = None  # what they were computed with, if known
        self.overflowed: Tensor | None = None  # as found before any clipping could hide it
        self.norm_before_clipping: Tensor | None = None
        self.named_before_clipping: NamedNorms | None = None
        self._edits.forget()

    @property
    def _are_true(self) -> bool:
        return self.phase is not Phase.EMPTY and self._carried is None

    def parameters(self) -> list[Tensor]:
        return list(itertools.chain(*(group["params"] for group in self._optimizer.param_groups)))

    def slot(self, p: Tensor) -> Slot:
        slot = self._met.get(id(p))
        if slot is None:
            slot = self._met[id(p)] = self.conversion.passing_slot(p)
        return slot

    def slots(self) -> list[list[Slot]]:
        return [list(map(self.slot, group["params"])) for group in self._optimizer.param_groups]

    def names(self, params: list[Tensor]) -> list[str]:
        """One that has no name of its own in the model goes by its number in `state_dict`."""
        if not self._names.keys() >= set(map(id, params)):
            named: dict[str, int] = {}
            for number, slot in enumerate(itertools.chain(*self.slots())):
                name = slot.home.name if slot.home else None
                if name is None or name in named:
                    name = f"number {number}{self.owner_name}"
                named[name] = id(slot.param)
            self._names = {key: name for name, key in named.items()}
        return list(map(self._names.__getitem__, map(id, params)))

    def present(self) -> list[Tensor]:
        return [grad for p in self.parameters() if (grad := p.grad) is not None]

    def drop(self) -> None:
        for p in self.parameters():
            p.grad = None

    def _first(self) -> Tensor | None:
        params = (p for group in self._optimizer.param_groups for p in group["params"])
        return next((p.grad for p in params if p.grad is not None), None)

    def collect(self) -> None:
        """Makes them fit to be used."""
        self.guard.refuse_strays()
        if self._first_spent is not None:
            first, (spent, writes) = self._first(), self._first_spent
            if first is None or first is not spent() or _writes_to(first) != writes:
                self._enter(Phase.EMPTY)  # put there by hand since the last step
        self._edits.check(self.loss_scale, self._carried, ends_step=True)
        for slot in self._slots if self._keeps_sums else ():
            if (total := slot.sum.take()) is not None:
                self.widen(slot.param, total)

    def check_not_reverted(self) -> None:
        if self.conversion.has_released and any(
            slot.is_released and slot.param.requires_grad for slot in self._slots
        ):
            raise RuntimeError(
                "This optimizer's model was reverted, so it has no masters and no loss scale. "
                "Build a new optimizer. To keep the moments, load this one's state_dict into it."
            )

    def are_new(self) -> bool:
        """Whether there are any from a backward pass since the last step."""
        return self.phase in (Phase.SCALED, Phase.TRUE) and self._first() is not None

    def are_accumulating(self) -> bool:
        """As `are_new`, but FSDP keeps those that it has yet to reduce elsewhere."""
        return (self.phase is Phase.SCALED and is_distributed()) or self.are_new()

    @property
    def used_up(self) -> bool:
        """Whether nothing has been added since the last step or `zero_grad`."""
        return self.phase is Phase.SPENT or self._first() is None

    def carried_scale(self, device: torch.device) -> Tensor | None:
        """What the collected gradients must be divided by. None stands for 1."""
        if self.phase is Phase.EMPTY:
            self.phase, self._carried = Phase.SCALED, self.loss_scale.current(device)
            self.guard.question_scale()
        return None if self._carried is None else self._carried.to(device)

    def unscale(self) -> None:
        self.collect()
        settle_gradients(self.parameters())
        if self._are_true or (first := self._first()) is None:
            return
        if self.loss_scale.is_one():  # nothing to rewrite, but a clip by value may follow
            self._note_overflow(~largest_here(self.present()).isfinite().all())
        elif (carried := self.carried_scale(first.device)) is not None:
            self.make_true(carried.reciprocal())

    def unscale_for_torch(self) -> None:
        """As in apex, masters get fp32 gradients at a scale of 1 too: a half norm can overflow."""
        self.unscale()
        if self.loss_scale.is_one() and not self.used_up and any(x.has_master for x in self._slots):
            self.make_true(self.loss_scale.current(self.parameters()[0].device))

    def spoil(self, overflow: Tensor) -> None:
        """If `overflow` is set, the step is skipped as if these gradients had overflowed too.

        One of them gets the inf itself, so that it reaches all ranks when they are next averaged.
        """
        grads = locals_of(writable_gradients(self.parameters())[1])
        if dense := [grad for grad in grads if grad.layout == torch.strided and grad.numel()]:
            smallest = min(dense, key=Tensor.numel)
            smallest.masked_fill_(overflow.to(smallest.device), math.inf)
        if grads:
            self._note_overflow(overflow.to(grads[0].device))

    def make_true(self, factor: Tensor) -> None:
        self._note_overflow(self.multiply(self.parameters(), factor))
        self.mark_true()

    def multiply(self, params: list[Tensor], factor: Tensor) -> Tensor:
        """Into fp32, where no true gradient is too small. Returns whether one overflows."""
        params, grads = writable_gradients(params)
        outputs = [
            torch.empty_like(grad, dtype=torch.float32) if grad.dtype in HALF_DTYPES else grad
            for grad in grads
        ]
        overflow = scale_into(grads, outputs, factor)
        scaled = self._carried is not None and not self.loss_scale.is_one()
        for p, grad, output in zip(params, grads, outputs, strict=True):
            if grad.requires_grad and (scaled or output is not grad):
                output = without_graph(output, p)
            if output is not grad:
                self.widen(p, output)
        return overflow

    def mark_true(self) -> None:
        self.phase, self._carried, self._first_spent = Phase.TRUE, None, None
        self._edits.forget()

    def widen(self, p: Tensor, grad: Tensor) -> None:
        self._widened.setdefault(p, p.grad_dtype)
        p.grad_dtype = None
        p.grad = grad

    def _narrow(self) -> None:
        sources, targets = [], []
        for p, dtype in self._widened.items():
            grad, p.grad = p.grad, None
            p.grad_dtype = dtype
            if grad is not None and dtype not in (None, grad.dtype):
                if grad.is_sparse:
                    grad = grad.to(dtype)
                else:
                    sources.append(grad.detach())
                    targets.append(grad := torch.empty_like(grad, dtype=dtype))
            p.grad = grad
        self._widened.clear()
        if sources:
            scale_into(sources, targets, 1.0)

    def note_norm(self, norm: Tensor | None) -> None:
        """Before a clip, so that the step can report it."""
        if self.norm_before_clipping is None:
            self.norm_before_clipping = norm
        self.listen()

    def note_named_norms(self, named: NamedNorms) -> None:
        if self.named_before_clipping is None:
            self.named_before_clipping = named

    def _note_overflow(self, overflow: Tensor) -> None:
        self.overflowed = overflow if self.overflowed is None else self.overflowed | overflow
        self.listen()  # the next backward pass, even a plain one, must put things back

    def mark_spent(self) -> None:
        self._narrow()  # torch.compile refuses a weight whose gradient has another dtype
        if (first := self._first()) is None or self.phase is Phase.EMPTY:
            self._enter(Phase.EMPTY)
        else:
            self._enter(Phase.SPENT, self._carried)
            self._first_spent = weakref.ref(first), _writes_to(first)

    def mark_zeroed(self) -> None:
        self.guard.forget_strays()
        self._edits.note_zeroed()
        for slot in self._slots if self._keeps_sums else ():
            slot.sum.forget()
        self._narrow()
        self._enter(Phase.EMPTY)

    def switch(self, loss_scale: LossScale) -> None:
        """Take the backward passes that follow from another scale."""
        if self.loss_scale.is_one():
            self.phase = Phase.SPENT if self.phase is Phase.SPENT else Phase.TRUE
            self._carried = None
        self.loss_scale.leave(self)
        self.loss_scale = loss_scale
        loss_scale.join(self)

    def begin_backward(self, scale: Tensor) -> None:
        """Bring any gradients that are there to the scale of those to be added."""
        self.guard.refuse_strays()
        self._edits.check(self.loss_scale, self._carried, ends_step=False)
        carried, overflowed = self._carried, self.overflowed
        if self.phase is not Phase.EMPTY and carried is not scale and not self.loss_scale.is_one():
            grads = writable_gradients(self.parameters())[1]
            scale_into(grads, grads, scale if carried is None else scale / carried.to(scale.device))
        if is_distributed():  # DDP takes no other dtype. Elsewhere they go on adding up in fp32.
            self._narrow()
        self._enter(Phase.SCALED, scale)
        self.backward_scale = scale
        self.guard.note_scaled_backward()
        if overflowed is not None and (grads := self.present()):
            # A clip by value may have hidden it. It counts unless they have been zeroed since.
            self.overflowed = overflowed & largest_here(grads).any().to(overflowed.device)

    def end_backward(self) -> None:
        if not self.loss_scale.is_one():
            self._edits.remember(self.parameters())

    def adopt_parameters(self) -> list[list[Slot]]:
        """After the groups have changed."""
        groups, known = self.slots(), set(self._slots)
        self._slots, self._names = list(itertools.chain(*groups)), {}
        new = [slot for slot in self._slots if slot not in known]
        for slot in new:
            slot.arrivals.claim(slot.param, self.claimant)
        self._stop_hearing(new)
        if self._keeps_sums:
            for slot in self._slots:
                slot.sum.start()
        if not self.loss_scale.is_one():
            self.listen()
        return groups

    def _stop_hearing(self, slots: Iterable[Slot]) -> None:
        with bookkeeping:
            self._unheard += slots
            if self._unheard:
                LossScale.not_listening.add(self)

    def listen(self) -> None:
        """Have each parameter report the backward passes that reach it."""
        with bookkeeping:
            unheard, self._unheard = self._unheard, []
            for slot in unheard:
                slot.arrivals.listen(slot.param, self, early=self._pipelined)
            LossScale.not_listening.discard(self)

    def on_arriving(self) -> None:
        if self._pipelined and not self.loss_scale.passes.include_this_one():
            self._note_unannounced()
            if self.backward_scale is None or self._are_true:
                self.begin_backward(scale := self.loss_scale.current())
                for_this_pass(self.loss_scale.following_hooks(scale))

    def _note_unannounced(self) -> None:
        self.guard.note_unannounced()
        self._edits.forget()

    def on_accumulated(self, p: Tensor) -> bool:
        if self._pipelined:
            self._note_unannounced()
            if self.phase is Phase.SPENT:  # under FSDP no earlier hook runs, so take them as zeroed
                self._enter(Phase.EMPTY)
            return True
        # Once is enough from here on, so an optimizer that is no longer used is soon left alone.
        if not self.loss_scale.is_one() or LossScale.passes_of_any.include_this_id():
            self.guard.note_stray(p)
            self._unheard.append(self.slot(p))
            return False
        if self._are_true or self.overflowed is not None:
            self.overflowed = None  # too late to tell whether they were zeroed
            self.begin_backward(self.loss_scale.current())
        self._stop_hearing([self.slot(p)])
        return False


def _writes_to(grad: Tensor) -> int:
    return 0 if grad.is_inference() else _torch.version(grad)


class _NoGraph(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, grad: Tensor, weight: Tensor) -> Tensor:
        return grad.detach()

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> None:
        raise RuntimeError(
            "This gradient cannot be differentiated, since amp_kit has unscaled it or widened it "
            "to fp32. For an optimizer that does so, such as Adahessian, convert with "
            'mode="torch", dtype="bf16". For a gradient penalty, use torch.autograd.grad.'
        )


def without_graph(grad: Tensor, weight: Tensor) -> Tensor:
    """For a gradient from `create_graph=True` whose graph no longer computes it."""
    with torch.enable_grad():
        result: Tensor = _NoGraph.apply(grad.detach(), weight)  # type: ignore[no-untyped-call]
    return result
