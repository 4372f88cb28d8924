"""The optimizer that `convert` returns."""

import copy
import functools
import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from typing_extensions import Self

from amp_kit import _checks, _torch
from amp_kit._stored import Stored
from amp_kit._torch.interception import unintercepted, with_interception, without_interception
from amp_kit.checkpoint.blocks import update_pickled
from amp_kit.checkpoint.save_load import VERSION, Checkpointer, Progress, mark_groups
from amp_kit.checkpoint.validation import cast_state
from amp_kit.distributed.ddp import check_optimizer
from amp_kit.distributed.groups import ParallelGroups
from amp_kit.distributed.hand_shards import HandShards
from amp_kit.ops import formats
from amp_kit.ops.formats import HALF_DTYPES
from amp_kit.ops.rules import rule_for
from amp_kit.optim import release_limits
from amp_kit.optim.bucket_steps import BucketedStepper
from amp_kit.optim.buckets import steps_each_weight_alone
from amp_kit.optim.clipping import clip_gradients
from amp_kit.optim.gradients import Gradients
from amp_kit.optim.joint_clip import JointClipAndSkip, JointClipGroup, turn
from amp_kit.optim.loss_scale import LossScale
from amp_kit.optim.muon import MuonStepper
from amp_kit.optim.release import ReleasingStepper, ReleasingUnfusedStepper
from amp_kit.optim.report import EarlyFlag, StepReport
from amp_kit.optim.step import ClipAndSkip, FusedStepper, Stepper
from amp_kit.optim.unfused import TwoPhaseStepper, UnfusedStepper, has_two_phases
from amp_kit.optim.wrapping import OptimizerWrapper, as_optimizer, check_wrappable, wrapper_of
from amp_kit.options import HELD_TWICE, Config, LossScaleOption, find_policy
from amp_kit.weights.exchange import ParamExchange
from amp_kit.weights.masters import keeper_of
from amp_kit.weights.proxies import (
    Fp32Proxy,
    open_proxies,
    paused,
    present_value,
    proxies_among,
    refuse_expired_proxies,
    refuse_proxies,
)
from amp_kit.weights.records import Conversion, ParamLocation, ParamRecord, record_of
from amp_kit.weights.replicas import watch_for_wrapping
from amp_kit.weights.state_dict import in_full_precision

_F = TypeVar("_F", bound=Callable[..., Any])
_ASSIGNABLE = ("max_grad_norm", "max_skipped_steps")
_FIXED = {"fp32_grads", "master_weights", "state_dtype", "sync_buffers"}
_FIXED |= {"release_grads", "clip_together", "lean", "dither"}


def on_own_weights(method: _F) -> _F:
    """Stand-ins may be in `param_groups`: an interrupt left them, or the caller is a step.

    Inside `full_precision` the method is refused.
    """

    @functools.wraps(method)
    def call(self: "AMPOptimizer", /, *args: Any, **kwargs: Any) -> Any:
        if open_proxies:
            refuse_proxies(
                self._gradients.parameters(),
                f"The optimizer's {method.__name__.strip('_').removeprefix('take_')}",
            )
        is_shown = self._stepper.exchange.shown is not None
        if not is_shown and self._clip_group is None:
            return method(self, *args, **kwargs)
        work = functools.partial(method, self, *args, **kwargs)
        with turn(self._clip_group, ours=True):
            return self._stepper.set_aside(work) if is_shown else work()

    return cast(_F, call)


class AMPOptimizer(Stored, OptimizerWrapper, kind="optimizer"):
    """Adds fp32 masters, loss scaling, an overflow check and clipping to any optimizer.

    `convert` makes one. Make one yourself to give a converted model a new optimizer.
    """

    @_checks.explains_keywords
    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        *,
        loss_scale: LossScaleOption = None,
        max_grad_norm: float | None = None,
        groups: ParallelGroups | None = None,
        max_skipped_steps: int | None = 50,
    ) -> None:
        check_wrappable(optimizer := as_optimizer(optimizer))
        params = [p for group in optimizer.param_groups for p in group["params"]]
        refuse_proxies(params, "AMPOptimizer")
        refuse_expired_proxies(params)
        check_optimizer(optimizer, any(p.dtype in HALF_DTYPES for p in params))
        conversion = next((record.conversion for record in map(record_of, params) if record), None)
        policy, half = find_policy("naive"), torch.bfloat16
        if any(p.dtype == torch.float16 for p in params):
            half = torch.float16
        elif conversion is not None:  # under autocast, weights do not show that they need a scale
            policy, half = conversion.config.policy, conversion.config.half
        scaler = policy.scaler(loss_scale, half)
        sums = None if conversion is None else conversion.config.fp32_grads
        policy = replace(policy, masters="fp32")
        config = Config(
            policy, half, scaler, max_grad_norm, max_skipped_steps, groups, fp32_grads=sums
        )
        self._start(optimizer, conversion or Conversion(config), config, HandShards(groups))

    @classmethod
    def _wrap_all(cls, inners: list[torch.optim.Optimizer], conversion: Conversion) -> list[Self]:
        config, optimizers = conversion.config, [cls.__new__(cls) for _ in inners]
        clip_group = JointClipGroup() if config.clip_together and len(inners) > 1 else None
        for place, (optimizer, inner) in enumerate(zip(optimizers, inners, strict=True)):
            optimizer._start(inner, conversion, config, conversion.shards, clip_group, place)
        return optimizers

    @without_interception
    def _start(
        self,
        inner: torch.optim.Optimizer,
        conversion: Conversion,
        config: Config,
        shards: HandShards,
        clip_group: JointClipGroup | None = None,
        place: int = 0,
    ) -> None:
        for p in (p for group in inner.param_groups for p in group["params"]):
            if (earlier := keeper_of(p)) is not None and earlier.hides_scale(p):
                earlier.show()  # this one takes the gradients that it finds to be true
        self._wrap(inner)
        self._conversion, self._shards = conversion, shards
        self._scale = LossScale.of(config.scaler)
        self._gradients = gradients = Gradients(inner, conversion, config, self._scale)
        self._clip_group, self._place = clip_group, place
        self._stepper = _choose_stepper(gradients, config, shards, clip_group)
        if clip_group is not None:
            clip_group.join(place, self._stepper)
            for peer in self._peers:
                peer._hold_inner()
        self._adopt_groups(inner.param_groups)
        watch_for_wrapping()

    @property
    def _config(self) -> Config:
        return self._stepper.clip_and_skip.config

    @property
    def _peers(self) -> list["AMPOptimizer"]:
        """Those that clip together, this one included."""
        if self._clip_group is None:
            return [self]
        return [wrapper_of(each.optimizer()) for each in self._clip_group.gradients]

    def _hold_inner(self) -> None:
        members = [self._gradients] if self._clip_group is None else self._clip_group.gradients
        self._held = [each.optimizer() for each in members]

    @property
    def last_step(self) -> StepReport | None:
        return self._stepper.clip_and_skip.last_step

    def _was_skipped(self) -> bool:
        """From its second call on, it waits for the step's verdict and not for its update."""
        clip_and_skip = self._stepper.clip_and_skip
        if clip_and_skip.early_skip is not None and clip_and_skip.early_skip.was_sent:
            return bool(clip_and_skip.early_skip)
        clip_and_skip.early_skip = EarlyFlag()
        return self.last_step is not None and self.last_step.skipped

    @property
    def _checkpointer(self) -> Checkpointer:
        return Checkpointer(
            self._inner,
            self._gradients.record,
            self._conversion,
            self._shards,
            self._stepper.exchange,
            self._scale.scaler,
            self._config.state_dtype,
        )

    @property
    def _progress(self) -> Progress:
        skipped = self._stepper.clip_and_skip.skips.in_a_row
        return Progress(self._scale.pending(self._gradients), skipped)

    def _resume(self, progress: Progress) -> None:
        self._scale.set_pending(self._gradients, progress.overflow_in_round)
        self._stepper.clip_and_skip.skips.set(progress.skipped_in_a_row)

    def _refuse_mid_round(self, action: str) -> None:
        if self._stepper in release_limits.open_rounds:
            raise release_limits.mid_round(action)

    def _adopt_groups(self, groups: list[dict[str, Any]]) -> None:
        records = [self._gradients.record(p) for group in groups for p in group["params"]]
        for record in records:
            record.master_option, record.has_copied_master = (
                self._config.policy.master_option,
                False,
            )
            record.skips = self._stepper.clip_and_skip.skips
            record.optimizer, record.keeper = weakref.ref(self._inner), weakref.ref(self._gradients)
        if (progress := self._checkpointer.take_up_earlier_load()) is not None:
            self._resume(progress)
        for record in records:
            if record.param.requires_grad:
                record.fit()
        cast_state(self._inner, self._config.state_dtype)
        self._shards.survey(self._gradients.parameters())
        mark_groups(self._inner)
        self._gradients.adopt_parameters()

    @on_own_weights
    @without_interception
    def _add_group(self, param_group: dict[str, Any]) -> None:
        self._refuse_mid_round("add_param_group")
        known, guard = len(self.param_groups), self._gradients.guard
        type(self._inner).add_param_group(self._inner, param_group)
        added = self.param_groups[known:]
        params = [p for group in added for p in group["params"]]
        try:
            if self._config.needs_one_optimizer_a_weight and guard.another_holds(params):
                raise ValueError(HELD_TWICE)
            guard.check_new_group(params)
        except ValueError:
            del self.param_groups[known:]
            raise
        self._adopt_groups(added)

    @without_interception
    def __getstate__(self) -> dict[str, Any]:
        refuse_proxies(self._gradients.parameters(), "Copying or pickling the optimizer")
        self._refuse_mid_round("Copying or pickling the optimizer")
        exchange = self._stepper.exchange
        return {
            "version": VERSION,
            "inner": self._inner,
            "conversion": self._conversion,
            "recipe": self._config,
            "guards": self._conversion.guards,
            **_weights_state(self._gradients.parameters(), exchange, self._conversion),
            "slices": self._shards.lengths,  # or making a copy would be a collective
            "skipped": self._progress.skipped_in_a_row,
            "pending": self._progress.overflow_in_round,
            # The peers come along, or a copy of one would clip alone.
            "cohort": (self._clip_group, self._place) if self._clip_group else (),
            "peers": self._peers if self._clip_group else [],
        }

    @without_interception
    def __setstate__(self, state: dict[str, Any]) -> None:
        if "setup" in state:  # from 0.1.0; see _stored/earlier.py
            state = state["setup"].migrate(state)
        conversion, config = state["conversion"], state["recipe"]
        conversion.guards = state["guards"]
        _restore_weights(state, conversion)
        update_pickled(state["inner"].state.values(), state.get("version", 2))
        shards = conversion.shards = HandShards(config.groups, state.get("slices"))
        self._start(state["inner"], conversion, config, shards, *state.get("cohort", ()))
        self._resume(Progress(state["pending"], state["skipped"]))

    def _set_own(self, name: str, value: Any) -> None:
        if name in _FIXED:
            raise AttributeError(f"{name} cannot be changed later. Pass it to amp_kit.convert.")
        for peer in self._peers if name in _ASSIGNABLE else ():
            peer._stepper.clip_and_skip.config = replace(peer._config, **{name: value})
            vars(peer)[name] = value
        super()._set_own(name, value)

    @property
    def loss_scale(self) -> float:
        return float(self._scale.read())

    @on_own_weights
    def scale_loss(self, loss: Tensor) -> Tensor:
        """The loss times the scale, for a backward pass that you start yourself."""
        return self._scale.scale_loss(loss)

    @_torch.outside_compile
    @on_own_weights
    def backward(self, loss: Tensor, **kwargs: Any) -> None:
        """`loss.backward(**kwargs)`, with the loss scale."""
        self._run_backward(self.scale_loss(loss).backward, **kwargs)

    @_torch.outside_compile
    @on_own_weights
    def backward_by_grad(self, tensor: Tensor, grad: Tensor | None, **kwargs: Any) -> None:
        """A pipeline stage's backward pass. `grad` comes from the next stage, already scaled."""
        if grad is None:
            return self.backward(tensor, **kwargs)
        return self._run_backward(torch.autograd.backward, tensor, grad, **kwargs)

    def _run_backward(self, backward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        if self._stepper in release_limits.open_rounds:
            raise RuntimeError(release_limits.SECOND_BACKWARD)
        try:
            with self._scale.scaled_backward():
                backward(*args, **kwargs)
        except RuntimeError as error:
            release_limits.explain_stale_read(error)
            raise

    def zero_grad(self, set_to_none: bool = True) -> None:
        if self._config.release_grads:
            self._refuse_mid_round("zero_grad")
            if not set_to_none:
                raise ValueError(release_limits.ZEROS_KEPT)
        if not (proxies := self._proxies()):
            return self._zero_grad(set_to_none)
        self._inner.zero_grad(set_to_none)
        with paused(proxies):
            return self._zero_grad(set_to_none)

    def _proxies(self) -> list[Fp32Proxy]:
        return proxies_among(self._gradients.parameters()) if open_proxies else []

    @on_own_weights
    @without_interception
    def _zero_grad(self, set_to_none: bool) -> None:
        self._gradients.zero(set_to_none)

    @on_own_weights
    @torch.no_grad()
    @without_interception
    def unscale_(self) -> None:
        """Make each `p.grad` the true gradient, in fp32 if it was scaled. Safe to repeat."""
        for gradients in self._whole_gradients("unscale_"):
            gradients.unscale()

    @on_own_weights
    @torch.no_grad()
    @without_interception
    def clip_grad_norm_(self, max_norm: float, norm_type: float = 2.0) -> Tensor:
        """Clip the true gradients, and return their norm. `max_grad_norm` does it at less cost."""
        max_norm = _checks.positive("max_norm", max_norm, allow_inf=True)
        order, members = _checks.norm_order(norm_type), self._whole_gradients("clip_grad_norm_")
        if self._clip_group is not None:
            self._clip_group.refuse_late_clip(self._gradients)
        return clip_gradients(members, self._config.groups, max_norm, order)

    def _whole_gradients(self, method: str) -> list[Gradients]:
        if self._config.release_grads:
            raise RuntimeError(release_limits.NO_WHOLE_GRADIENT.format(method))
        return [peer._gradients for peer in self._peers]

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the weights, unless a gradient holds inf or NaN. Returns the closure's loss."""
        return self._step(closure)  # a subclass calls that too: torch runs hooks around each step()

    @_torch.outside_compile
    def _step(self, closure: Callable[[], Any] | None) -> Any:
        closure = closure and with_interception(closure)
        if closure is not None and self._clip_group is not None:
            closure = turn(self._clip_group, ours=False)(closure)
        return self._take_step(self._stepper.step, closure)

    @on_own_weights
    @torch.no_grad()
    @without_interception
    def _take_step(self, step: Callable[..., tuple[Any, Tensor]], /, *args: Any) -> Any:
        vars(self)[_torch.STEP_WAS_CALLED] = True  # as schedulers expect
        vars(self._gradients.optimizer())[_torch.STEP_WAS_CALLED] = True
        return self._stepper.run(step, *args)

    def _call_own(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """For a method that the optimizer's class adds to torch's."""
        refuse_proxies(self._gradients.parameters(), f"The optimizer's {method.__name__}")
        stepper = self._stepper
        if not isinstance(stepper, UnfusedStepper) or stepper.is_called_from_within():
            return method(*args, **kwargs)
        if stepper.is_step(method):
            return self._take_step(stepper.step_by, method, args, kwargs)
        with unintercepted(), turn(self._clip_group, ours=True):
            return stepper.call_own_method(method, args, kwargs)

    def master(self, p: Tensor) -> Tensor:
        """A copy of one weight in full precision."""
        if not isinstance(p, Tensor):
            raise TypeError(f"master takes one of the model's parameters, not {type(p).__name__}.")
        return present_value(p, self._conversion)

    def fp32_state_dict(self, model: nn.Module, *, gather: bool = False) -> dict[str, Any]:
        """A copy of `model.state_dict()` in full precision, which an unconverted model loads.

        With `gather`, which all ranks must then call, sharded weights come back whole.
        """
        return in_full_precision(model, self._conversion, self._shards if gather else None)

    @without_interception
    def state_dict(self) -> dict[str, Any]:
        self._refuse_mid_round("state_dict")
        # A signal handler may call this in the middle of a step, which must then go on.
        if not self._stepper.exchange.is_running:
            self._stepper.exchange.hide()
        _torch.call_hooks(self, "state_dict_pre")
        with paused(self._proxies()):
            saved = self._checkpointer.save(self._progress)
        return cast(dict[str, Any], _torch.call_hooks(self, "state_dict_post", saved))

    @on_own_weights
    @torch.no_grad()
    @without_interception
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._refuse_mid_round("load_state_dict")
        saved = _torch.call_hooks(self, "load_state_dict_pre", copy.copy(state_dict))
        self._resume(self._checkpointer.load(saved))
        if self._config.state_dtype != torch.float32:  # such a run has no room for fp32 moments
            cast_state(self._inner, self._config.state_dtype)
        self._stepper.graph_buffers.take_in_load(self._gradients.records())
        _torch.call_hooks(self, "load_state_dict_post")


def _choose_stepper(
    gradients: Gradients, config: Config, shards: HandShards, clip_group: JointClipGroup | None
) -> Stepper:
    optimizer, clip_and_skip = gradients.optimizer(), ClipAndSkip(config, gradients)
    if clip_group is not None:
        clip_and_skip = JointClipAndSkip(config, gradients, clip_group)
    if (rule := rule_for(optimizer)) is None:
        if steps_each_weight_alone(optimizer):
            bucketed = ReleasingUnfusedStepper if config.release_grads else BucketedStepper
            return bucketed(gradients, clip_and_skip)
        unfused = TwoPhaseStepper if has_two_phases(optimizer) else UnfusedStepper
        return unfused(gradients, clip_and_skip)
    if not rule.is_elementwise:
        return MuonStepper(gradients, clip_and_skip, rule, shards)
    fused = ReleasingStepper if config.release_grads else FusedStepper
    return fused(gradients, clip_and_skip, rule)


def _weights_state(
    listed: list[Tensor], exchange: ParamExchange, conversion: Conversion
) -> dict[str, Any]:
    """`listed` are what the groups hold, and those are stand-ins in the middle of a step."""
    weights = list(map(exchange.weight_for, listed))
    return {
        "slots": [_record_state(conversion.passing_record(p)) for p in weights],
        "stand_ins": [
            (p, shown) for p, shown in zip(weights, listed, strict=True) if p is not shown
        ],
    }


def _record_state(record: ParamRecord) -> dict[str, Any]:
    record.follow_cast()
    return {
        "param": record.param,
        "home": record.location and tuple(record.location),
        "format": record.format.master_option,
        "master": record.master,
    }


def _restore_weights(state: dict[str, Any], conversion: Conversion) -> None:
    for saved in state["slots"]:
        record = conversion.record(saved["param"])
        record.location = saved["home"] and ParamLocation(*saved["home"])
        if saved["master"] is not None:
            record.format = formats.for_weight(saved["format"], record.param.dtype)
            record.master = saved["master"]
    ParamExchange(state["inner"]).replace({id(shown): p for p, shown in state["stand_ins"]})
