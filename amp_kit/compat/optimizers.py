"""`AMPOptimizer` with the methods of ColossalAI's optimizers."""

import copy
import dataclasses
import math
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from amp_kit import _checks
from amp_kit._torch.interception import without_interception
from amp_kit.compat.checkpoints import with_masters
from amp_kit.distributed.ddp import average_
from amp_kit.distributed.groups import ParallelGroups, as_group, device_for, size_of
from amp_kit.distributed.marks import sharding
from amp_kit.distributed.shards import is_dtensor
from amp_kit.optim.clipping import true_norm
from amp_kit.optim.optimizer import AMPOptimizer, on_own_weights
from amp_kit.scalers import BaseGradScaler, ConstantGradScaler


def clip_limit(clip_grad_norm: float | None) -> float | None:
    """ColossalAI writes 0 for no clipping."""
    if clip_grad_norm is None or _checks.number("clip_grad_norm", clip_grad_norm) == 0:
        return None
    return _checks.positive("clip_grad_norm", clip_grad_norm, allow_inf=True)


class ColossalOptimizer(AMPOptimizer, kind="ColossalAI optimizer"):
    """Every clip and norm here works on the true gradients."""

    @property
    def optim(self) -> torch.optim.Optimizer:
        return self.unwrap()

    def unwrap(self) -> torch.optim.Optimizer:
        inner: torch.optim.Optimizer = self._inner
        return inner

    def clip_grad_norm(self, model: nn.Module, max_norm: float) -> Tensor | None:
        """Clips this optimizer's gradients; `model` is not needed. 0 means no clipping."""
        limit = clip_limit(max_norm)
        return None if limit is None else self.clip_grad_norm_(limit)

    def clip_grad_by_norm(
        self, max_norm: float, norm_type: float = 2.0, error_if_nonfinite: bool = False
    ) -> Tensor:
        norm = self.clip_grad_norm_(max_norm, norm_type)
        if error_if_nonfinite and not norm.isfinite():
            raise RuntimeError(
                "The gradient norm is not finite. With error_if_nonfinite=False, "
                "the step is skipped instead."
            )
        return norm

    @torch.no_grad()
    @without_interception
    def clip_grad_by_value(self, clip_value: float) -> None:
        limit = _checks.positive("clip_value", clip_value, allow_inf=True)
        self.unscale_()
        true_norm([self._gradients], self._config.groups, 2.0, will_clip=True)
        if params := [p for p in self._gradients.parameters() if p.grad is not None]:
            nn.utils.clip_grad_value_(params, limit)

    @on_own_weights
    @torch.no_grad()
    @without_interception
    def get_grad_norm(self, norm_type: float = 2.0) -> float:
        """Of the present gradients or, once those are used up, of the last step's."""
        order = _checks.norm_order(norm_type)
        gradients = self._gradients
        gradients.collect()
        # A rank that its backward pass left without gradients must still join the others.
        used_up = gradients.used_up and gradients.backward_scale is None
        if order == 2 and self.last_step is not None and used_up:
            return self.last_step.grad_norm
        return float(true_norm([gradients], self._config.groups, order, will_clip=False))

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if "optimizer" not in state_dict:
            return super().load_state_dict(state_dict)
        scaler = self._config.scaler
        resumes = "grad_scaler" in state_dict and type(scaler) is not ConstantGradScaler
        if resumes:
            copy.deepcopy(scaler).load_state_dict(state_dict["grad_scaler"])  # refuse it early
        super().load_state_dict(with_masters(state_dict, self.param_groups))
        return scaler.load_state_dict(state_dict["grad_scaler"]) if resumes else None


class ColossalApexOptimizer(ColossalOptimizer, kind="ColossalAI apex optimizer"):
    """Their backward ran inside apex's `scale_loss`, which leaves true gradients."""

    def _run_backward(self, backward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        super()._run_backward(backward, *args, **kwargs)
        with torch.no_grad():
            members: Any = self._scale.members  # one backward pass reaches them all
            for gradients in members:
                gradients.unscale_for_torch()


def _layout(dp_process_group: Any, mp_process_group: Any) -> ParallelGroups | None:
    data = as_group("dp_process_group", dp_process_group)
    if isinstance(groups := mp_process_group, ParallelGroups):
        return groups if data is None else dataclasses.replace(groups, data=data)
    tensor = as_group("mp_process_group", mp_process_group)
    return None if data is None and tensor is None else ParallelGroups(tensor=tensor, data=data)


def _warn_of_stages(params: list[Tensor], groups: ParallelGroups) -> None:
    """Their model-parallel group could span pipeline stages, which it cannot tell us of."""
    if size_of(groups.tensor) == 1:
        return
    replicas = [p.detach() for p in params if not is_dtensor(p) and not sharding(p, groups)]
    here = sum(p.real.sum(dtype=torch.float32).item() for p in replicas)
    mean = torch.tensor(float(here), device=device_for(groups.tensor, params))
    average_([mean], groups.tensor)
    if not math.isclose(here, mean.item(), rel_tol=1e-4):
        warnings.warn(
            "Unmarked weights differ between the ranks of mp_process_group, yet the gradient norm "
            "counts them as copies of one another. Mark shards with mark_sharded, and for pipeline "
            "stages pass mp_process_group=ParallelGroups(tensor=..., pipeline=...).",
            stacklevel=4,
        )


class FP16Optimizer(ColossalOptimizer, kind="FP16Optimizer"):
    """Masters and loss scaling for a model that is already half."""

    @_checks.explains_keywords
    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        grad_scaler: BaseGradScaler,
        verbose: bool = False,
        clip_grad_norm: float = 0,
        dp_process_group: Any = None,
        mp_process_group: Any = None,
    ) -> None:
        if not isinstance(grad_scaler, BaseGradScaler):
            raise TypeError(
                "grad_scaler must be amp_kit's DynamicGradScaler or ConstantGradScaler, "
                f"not {type(grad_scaler).__name__}."
            )
        limit = clip_limit(clip_grad_norm)
        groups = _layout(dp_process_group, mp_process_group)
        super().__init__(optimizer, loss_scale=grad_scaler, max_grad_norm=limit, groups=groups)
        if groups is not None and not isinstance(mp_process_group, ParallelGroups):
            _warn_of_stages(self._gradients.parameters(), groups)
        if verbose:
            print(
                f"amp_kit: {type(optimizer).__name__}, {type(grad_scaler).__name__}, clip {limit}"
            )

    @property
    def optim(self) -> "FP16Optimizer":
        """Their naive conversion returned a second wrapper, with this one as its `optim`."""
        return self

    @property
    def optimizer(self) -> torch.optim.Optimizer:
        return self.unwrap()

    @property
    def grad_scaler(self) -> BaseGradScaler:
        return self._config.scaler

    @property
    def max_norm(self) -> float:
        return self._config.max_grad_norm or 0.0

    @property
    def loss_scale(self) -> Tensor:  # type: ignore[override]
        return self._scale.read()

    def step(self, closure: Callable[[], Any] | None = None) -> tuple[bool, float | None]:  # type: ignore[override]
        """(True, the norm before clipping), or (False, None) if the step was skipped."""
        self._step(closure)
        assert self.last_step is not None
        if self.last_step.skipped:
            self.zero_grad()
            return False, None
        return True, self.last_step.grad_norm
