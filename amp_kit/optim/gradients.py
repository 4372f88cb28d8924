"""Keeps track of the scale that one optimizer's gradients carry, through any order of calls."""

import contextlib
import enum
import itertools
import logging
import math
import operator
import sys
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from amp_kit import _torch
from amp_kit._torch.interception import unintercepted, without_interception
from amp_kit.distributed.groups import is_distributed, is_pipelined
from amp_kit.distributed.shards import (
    largest_here,
    local,
    locals_of,
    scale_into,
    settle_gradients,
    sharded_like,
    writable_gradients,
)
from amp_kit.ops.formats import HALF_DTYPES
from amp_kit.optim.accumulation import Accumulation
from amp_kit.optim.fp32_grads import Fp32Grads, empty_like, set_gradients
from amp_kit.optim.loss_scale import LossScale
from amp_kit.optim.report import NamedNorms
from amp_kit.options import Config
from amp_kit.weights import parameter
from amp_kit.weights.backward import GradReadyListener, Passes, bookkeeping
from amp_kit.weights.masters import weakly, with_scaled_grads
from amp_kit.weights.records import Conversion, ParamRecord

_requires_grad = operator.attrgetter("requires_grad")

_log = logging.getLogger("amp_kit")


class Phase(enum.Enum):
    EMPTY = enum.auto()  # none is known of. Any that was assigned carries the present scale.
    SCALED = enum.auto()
    TRUE = enum.auto()
    SPENT = enum.auto()  # a step has used them. They keep their scale, in case they are not zeroed.


class Gradients:
    def __init__(
        self,
        optimizer: Optimizer,
        conversion: Conversion,
        config: Config,
        loss_scale: LossScale,
    ) -> None:
        self.optimizer, self.conversion, self.loss_scale = weakly(optimizer), conversion, loss_scale
        self.accumulation = Accumulation(False if config.release_grads else config.fp32_grads)
        self._releases = config.release_grads
        # On a pipeline stage, backward passes arrive already scaled, and nobody announces them.
        self._pipelined = is_pipelined(config.groups)
        self.guard = MisuseGuard(self, self._pipelined)
        self._widened = Fp32Grads()
        self._were_shown = False  # to the user, who may go on to assign true ones
        self._were_shown_earlier = False  # and that was before the last step
        # By a weight's id, the scale of its gradient that the user holds, from `autograd.grad`.
        self._taken: dict[int, Tensor] = {}
        # Whether a CUDA graph holds the latest backward pass, and the widening after it.
        self.is_replayed = self._replays_widening = False
        self._records: list[ParamRecord] = []  # of the weights in the groups
        self._met: dict[int, ParamRecord] = {}  # of all that were ever there
        self._without_hooks: list[ParamRecord] = []  # those whose gradients it would not hear of
        self.ready_listener: Callable[[], GradReadyListener | None] = lambda: None
        self.sharded_roots: weakref.WeakSet[nn.Module] = weakref.WeakSet()  # under FSDP
        # For a step that asks: the group that DDP averages each gradient over, and its place there.
        self.averaged_over: dict[ParamRecord, tuple[Any, int]] | None = None
        self.owner_name = ""  # tells a weight's number from another optimizer's
        self._names: dict[int, str] = {}
        self.epoch = 0  # goes up with each step, zero_grad and announced backward pass
        self._enter(Phase.TRUE)  # any that exist come from before the conversion
        self.mark_spent()
        loss_scale.join(self)

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        """The model may outlive its optimizer, and then nobody would know the scale."""
        if not is_finalizing() and id(self) in with_scaled_grads:
            with_scaled_grads.discard(id(self))
            if self._carried is not None:
                # The user may have freed a gradient's storage, which leaves nothing to unscale.
                with torch.no_grad(), unintercepted(), contextlib.suppress(ValueError):
                    self.multiply([record.param for record in self._records], 1 / self._carried)

    def _enter(self, phase: Phase, carried: Tensor | None = None) -> None:
        self.phase = phase
        self.epoch += 1
        self._note_phase()
        self._carried = carried  # None: they are true, or there are none
        self._first_spent: tuple[weakref.ref[Tensor], int] | None = None  # with its version
        self.backward_scale: Tensor | None = None  # what they were computed with, if known
        self.overflowed: Tensor | None = None  # as found before any clipping could hide it
        self.norm_before_clipping: Tensor | None = None
        self.named_before_clipping: NamedNorms | None = None
        self.inherited_overflow: Tensor | None = None  # from before the latest backward pass
        self._taken.clear()

    def _note_phase(self) -> None:
        is_unheard = self.phase is Phase.EMPTY and (
            self.is_replayed or self._pipelined or self._were_shown
        )
        may_hide = (self.phase is Phase.SCALED or is_unheard) and not self.loss_scale.is_one()
        (with_scaled_grads.add if may_hide and not self._releases else with_scaled_grads.discard)(
            id(self)
        )

    @property
    def _are_true(self) -> bool:
        return self.phase is not Phase.EMPTY and self._carried is None

    def parameters(self) -> list[Tensor]:
        return list(itertools.chain(*(group["params"] for group in self.optimizer().param_groups)))

    def record(self, p: Tensor) -> ParamRecord:
        record = self._met.get(id(p))
        if record is None:
            record = self._met[id(p)] = self.conversion.passing_record(p)
        return record

    def records(self) -> list[list[ParamRecord]]:
        return [list(map(self.record, group["params"])) for group in self.optimizer().param_groups]

    def names(self, params: list[Tensor]) -> list[str]:
        """One that has no name of its own in the model goes by its number in `state_dict`."""
        if not self._names.keys() >= set(map(id, params)):
            named: dict[str, int] = {}
            for number, record in enumerate(itertools.chain(*self.records())):
                name = record.location.name if record.location else None
                if name is None or name in named:
                    name = f"number {number}{self.owner_name}"
                named[name] = id(record.param)
            self._names = {key: name for name, key in named.items()}
        return list(map(self._names.__getitem__, map(id, params)))

    def present(self) -> list[Tensor]:
        return [grad for p in self.parameters() if (grad := p.grad) is not None]

    def drop(self) -> None:
        set_gradients(self.parameters(), itertools.repeat(None))
        self._widened.drop()

    def _first(self) -> Tensor | None:
        params = (p for group in self.optimizer().param_groups for p in group["params"])
        return next((x for x in map(_torch.gradient_of, params) if x is not None), None)

    def collect(self) -> None:
        """Makes them fit to be used."""
        if self.guard.strays:
            self.guard.refuse_strays()
        if self._first_spent is not None and not self._are_as_spent():
            self._enter(Phase.EMPTY)  # put there by hand since the last step
        if self.accumulation.is_on:
            self._widen_to_sums()
            self._forget_sums()

    def _are_as_spent(self) -> bool:
        if self._first_spent is None or (first := self._first()) is None:
            return False
        spent, writes = self._first_spent
        return first is spent() and _writes_to(first) == writes

    def _widen_to_sums(self) -> None:
        """One at a time, so that each takes the room of its half gradient and its remainder."""
        for record in self._records if self.accumulation.is_on else ():
            if record.sum.has_low_bits:
                self._widened.put_alone(
                    record.param, record.sum.take(), keeps_half=self.is_replayed
                )

    def _forget_sums(self) -> None:
        for record in self._records if self.accumulation.is_on else ():
            record.sum.forget()

    def hides_scale(self, p: Tensor) -> bool:
        """Whether `p.grad` is to be true for the user, and is not yet."""
        is_hidden = id(self) in with_scaled_grads and not (id(p) in self._taken or self._are_true)
        return is_hidden and not self.loss_scale.passes

    def note_scaled_loss(self) -> None:
        """What the user has seen of an earlier step says nothing of what this loss will bring."""
        if self._were_shown_earlier:
            self._were_shown = self._were_shown_earlier = False
            self._note_phase()

    @torch.inference_mode(False)
    @torch.no_grad()
    def show(self) -> None:
        """As `unscale`, but one rank may do it alone, and it refuses nothing."""
        if self.guard.has_strays:  # the step refuses them, unless they are being zeroed
            return
        self._were_shown, self._were_shown_earlier = True, False
        if (first := self._first()) is not None:
            self._widen_to_sums()
            if (carried := self.carried_scale(first.device)) is not None:
                self.make_true(carried.reciprocal())

    def assign(self, p: Tensor, grad: Tensor | None) -> None:
        """One that may have been computed from true gradients is true itself."""
        if self.accumulation.is_on:
            self.record(p).sum.let_go_of_node()
        if grad is None:
            _torch.set_gradient(p, None)
            self._widened.note_dropped(p)
            return
        if self._were_shown and not self._are_true and not self.loss_scale.passes:
            if self.phase is Phase.SCALED:
                self.show()
            self.mark_true()
        if (scale := self._taken.pop(id(p), None)) is not None and self._are_true:
            is_own = grad is _torch.gradient_of(p)  # a look at another weight has come between
            grad = grad if is_own else grad.float() / scale.to(grad.device)
        if self._are_true and not self.loss_scale.is_one() and grad.dtype == torch.float32:
            self.widen(p, grad)
        else:
            p.grad = parameter.fitted_gradient(p, grad)

    def assign_for_schedule(self, p: Tensor, grad: Tensor) -> None:
        _torch.set_gradient(p, grad)
        self.accumulation.note_assignment(p)
        if grad.dtype in HALF_DTYPES and self.accumulation.adds_in_fp32(p):
            kept = self.record(p).sum
            self._widened.put_alone(p, sharded_like(grad, kept.take()), keeps_half=False)

    def note_taken(self, params: list[Tensor]) -> None:
        """They are read and assigned with their scale, until each has been assigned."""
        self._taken = dict.fromkeys(map(id, params), self.loss_scale.current())
        self._were_shown = False

    def check_not_reverted(self) -> None:
        if self.conversion.has_released and any(
            record.is_released and record.param.requires_grad for record in self._records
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
            self._note_phase()
            self.guard.question_scale()
        return None if self._carried is None else self._carried.to(device)

    def unscale(self) -> None:
        self._taken.clear()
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
        if (
            self.loss_scale.is_one()
            and not self.used_up
            and any(x.has_master for x in self._records)
        ):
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
        self._replays_widening |= _torch.is_capturing_graph()
        self._note_overflow(self.multiply(self.parameters(), factor))
        self.mark_true()

    def multiply(self, params: list[Tensor], factor: Tensor) -> Tensor:
        """Into fp32, where no true gradient is too small. Returns whether one overflows."""
        params, grads = writable_gradients(params)
        outputs = [empty_like(x, torch.float32) if x.dtype in HALF_DTYPES else x for x in grads]
        overflow = scale_into(grads, outputs, factor)
        scaled = self._carried is not None and not self.loss_scale.is_one()
        for row in itertools.compress(itertools.count(), map(_requires_grad, grads)):
            if scaled or outputs[row] is not grads[row]:
                outputs[row] = without_graph(outputs[row], params[row])
        are_new = list(map(operator.is_not, outputs, grads))
        self._widened.put(*(list(itertools.compress(x, are_new)) for x in (params, outputs)))
        return overflow

    def mark_true(self) -> None:
        self.phase, self._carried, self._first_spent = Phase.TRUE, None, None
        self._note_phase()

    def widen(self, p: Tensor, grad: Tensor) -> None:
        self._widened.put([p], [grad])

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
        self.accumulation.reset()
        self._were_shown_earlier = self._were_shown
        if self._replays_widening and not _torch.is_capturing_graph():
            self._enter(Phase.TRUE)
            return
        # Otherwise the next backward pass is announced, and they are usually dropped before it.
        if self._widened.entries and (self.is_replayed or self.loss_scale.is_one()):
            self._widened.narrow()
        # A replay gives no sign that it has brought new ones.
        if (first := self._first()) is None or self.phase is Phase.EMPTY or self.is_replayed:
            self._enter(Phase.EMPTY)
        else:
            self._enter(Phase.SPENT, self._carried)
            self._first_spent = weakref.ref(first), _writes_to(first)

    def zero(self, set_to_none: bool) -> None:
        # A call between forward and backward finds none, or those of the last step.
        if self.averaged_over and self._first() is not None and not self._are_as_spent():
            self.averaged_over.clear()
        is_torchs = getattr(self.optimizer().zero_grad, "__func__", None) is Optimizer.zero_grad
        if is_torchs and set_to_none:
            self.drop()
        else:
            self._widened.narrow(keeps_values=not is_torchs)
            self.optimizer().zero_grad(set_to_none)
        self.mark_zeroed()

    def mark_zeroed(self) -> None:
        self.guard.forget_strays()
        self._forget_sums()
        self.accumulation.reset()
        self._replays_widening = False
        self._widened.narrow()
        self._enter(Phase.EMPTY)

    def switch(self, loss_scale: LossScale) -> None:
        """Take the backward passes that follow from another scale."""
        if self.is_replayed and not self._replays_widening and self.phase is Phase.EMPTY:
            pass  # a replay may follow, which announces nothing
        elif self.loss_scale.is_one():
            self.phase = Phase.SPENT if self.phase is Phase.SPENT else Phase.TRUE
            self._carried = None
        self.loss_scale.leave(self)
        self.loss_scale = loss_scale
        loss_scale.join(self)
        self._note_phase()
        if not loss_scale.is_one():
            self._intercept()

    def note_announcement(self, is_running: bool) -> None:
        self.accumulation.is_announced = is_running
        if is_running:
            self.accumulation.note_announced_pass()

    @without_interception
    def begin_backward(self, scale: Tensor) -> None:
        """Bring any gradients that are there to the scale of those to be added."""
        self.guard.refuse_strays()
        self.is_replayed, self._replays_widening = _torch.is_capturing_graph(), False
        carried, overflowed = self._carried, self.overflowed
        if self.phase is not Phase.EMPTY and carried is not scale and not self.loss_scale.is_one():
            grads = writable_gradients(self.parameters())[1]
            scale_into(grads, grads, scale if carried is None else scale / carried.to(scale.device))
        if is_distributed():  # DDP takes no other dtype. Elsewhere they go on adding up in fp32.
            self._widened.narrow(stays=self.accumulation.adds_in_fp32)
        self._widened.forget_halves()
        self._enter(Phase.SCALED, scale)
        self.backward_scale = scale
        self.guard.note_scaled_backward()
        if overflowed is not None and (grads := self.present()):
            # A clip by value may have hidden it. It counts unless they have been zeroed since.
            self.overflowed = overflowed & largest_here(grads).any().to(overflowed.device)
            self.inherited_overflow = self.overflowed

    def before_sharded_forward(self, root: nn.Module) -> None:
        """FSDP calls no hook before it adds to a gradient, so a pipeline's pass comes unheard."""
        self.sharded_roots.add(root)
        if self._pipelined and self.phase is Phase.TRUE:
            self.begin_backward(self.loss_scale.current())

    def adopt_parameters(self) -> list[list[ParamRecord]]:
        """After the groups have changed."""
        groups, known = self.records(), set(self._records)
        self._records, self._names = list(itertools.chain(*groups)), {}
        new = [record for record in self._records if record not in known]
        for record in new:
            record.grad_hooks.claim(record.param, self.ready_listener())
        self._stop_hearing(new)
        self.accumulation.adopt(self._records)
        if is_scaled := not self.loss_scale.is_one():
            self.listen()
        if is_scaled or self._releases:  # the latter must see a forward's use of `.data`
            self._intercept()
        return groups

    def _intercept(self) -> None:
        for record in self._records:
            parameter.intercept(record.param)

    def _stop_hearing(self, records: Iterable[ParamRecord]) -> None:
        with bookkeeping:
            self._without_hooks += records
            if self._without_hooks:
                LossScale.not_listening.add(self)

    @without_interception
    def listen(self) -> None:
        """Have each parameter report the backward passes that reach it."""
        with bookkeeping:
            unheard, self._without_hooks = self._without_hooks, []
            for record in unheard:
                record.grad_hooks.listen(record.param, self, early=self._pipelined)
            LossScale.not_listening.discard(self)

    @property
    def announced(self) -> Passes:
        return self.loss_scale.passes

    def on_arriving(self) -> None:
        if self._pipelined and not self.loss_scale.passes.include_this_one():
            self.guard.note_unannounced()
            if self.backward_scale is None or self._are_true:
                self.begin_backward(self.loss_scale.current())

    def on_accumulated(self, p: Tensor) -> bool:
        if self._pipelined:
            self.guard.note_unannounced()
            if self.phase is Phase.SPENT:  # under FSDP no earlier hook runs, so take them as zeroed
                self._enter(Phase.EMPTY)
            return True
        # Once is enough from here on, so an optimizer that is no longer used is soon left alone.
        if not self.loss_scale.is_one() or LossScale.passes_of_any.include_this_id():
            self.guard.note_stray(p)
            self._without_hooks.append(self.record(p))
            return False
        if self._are_true or self.overflowed is not None:
            self.overflowed = None  # too late to tell whether they were zeroed
            self.begin_backward(self.loss_scale.current())
        self._stop_hearing([self.record(p)])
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


class MisuseGuard:
    """Refuses gradients that do not carry the scale that they are taken to carry."""

    def __init__(self, gradients: Gradients, pipelined: bool) -> None:
        self._gradients, self.is_pipelined = weakly(gradients), pipelined
        self.strays: list[Tensor] = []  # reached by a backward pass without this scale
        self._unannounced = self._some_stage_scales = False
        self._scale_was_used = False

    @property
    def _is_scaled(self) -> bool:
        return not self._gradients().loss_scale.is_one()

    @property
    def has_strays(self) -> bool:
        return any(p.grad is not None and local(p.grad).any() for p in self.strays)

    def note_stray(self, p: Tensor) -> None:
        """No error yet: a GAN zeroes such gradients before it uses them."""
        self.strays.append(p)

    def forget_strays(self) -> None:
        if self.strays:
            self.strays = []
            self._gradients().listen()

    def refuse_strays(self) -> None:
        if not self.strays:
            return
        if self.has_strays:
            raise RuntimeError(
                "Some gradients come from a backward pass that did not use this optimizer's loss "
                "scale. Call optimizer.backward(loss) in place of loss.backward(). If one loss "
                "trains several optimizers, convert them together, as a list. If the gradients "
                "are not wanted, or are those that a new group brought along, call "
                "optimizer.zero_grad() first. Under a trainer that calls backward itself, convert "
                'with dtype="bf16", which needs no scale. For Hugging Face\'s Trainer, call '
                "amp_kit.integrations.transformers.attach(trainer) in place of convert."
            )
        self.forget_strays()

    def another_holds(self, params: list[Tensor]) -> bool:
        members = self._gradients().loss_scale.members
        others = (member for member in members if id(member) != id(self._gradients()))
        return any(not set(params).isdisjoint(other.parameters()) for other in others)

    def check_new_group(self, params: list[Tensor]) -> None:
        if not self._is_scaled:
            return
        if self.another_holds(params):
            raise ValueError(
                "Another optimizer with this loss scale holds one of these parameters, and "
                "each would unscale its gradient. Give it to one of them, or train in bf16."
            )
        # Nobody has kept track of the scale that their gradients carry.
        self.strays += [p for p in params if p.grad is not None]

    def note_scaled_backward(self) -> None:
        self._scale_was_used = True

    def question_scale(self) -> None:
        """No hook sees gradients that are assigned to `p.grad`, as from `autograd.grad`."""
        if self._scale_was_used:
            return
        loss_scale = self._gradients().loss_scale
        is_known = loss_scale.last_loss is not None or loss_scale.was_read
        if self.is_pipelined or loss_scale.is_one() or is_known:
            self._scale_was_used = True
        elif (grads := self._gradients().present()) and largest_here(grads).any():
            self._scale_was_used = True
            _log.warning(
                "Gradients are being divided by the loss scale, but no loss has been scaled. "
                "Compute those that you assign to p.grad from optimizer.scale_loss(loss)."
            )

    def note_unannounced(self) -> None:
        self._unannounced = True

    @property
    def passes_seen(self) -> tuple[Tensor | bool, Tensor | bool]:
        """Whether an unannounced backward pass has come, and whether a loss was scaled here."""
        return self._unannounced, self._gradients().loss_scale.last_loss is not None

    def check_passes(self, unannounced: Tensor | bool, scaled: Tensor | bool) -> None:
        """Given `passes_seen` over all stages. It reads the device only until a loss is scaled."""
        if self.is_pipelined and not self._some_stage_scales and self._is_scaled:
            self._some_stage_scales = bool(scaled)
            if unannounced and not scaled:
                raise RuntimeError(
                    "No stage of the pipeline has scaled its loss. Give the schedule "
                    "loss_fn=lambda out, target: optimizer.scale_loss(criterion(out, target))."
                )
