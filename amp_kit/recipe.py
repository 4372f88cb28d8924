"""Every option of a conversion, checked once."""

from dataclasses import dataclass
from typing import Any

import torch

from amp_kit import _checks
from amp_kit._stored import Stored
from amp_kit.parallel.groups import ParallelGroups, check_groups
from amp_kit.policy import Policy
from amp_kit.scalers import BaseGradScaler, ConstantGradScaler


@dataclass(frozen=True)
class Recipe(Stored, kind="recipe"):
    policy: Policy
    half: torch.dtype
    scaler: BaseGradScaler
    max_grad_norm: float | None = None
    max_skipped_steps: int | None = None
    groups: ParallelGroups | None = None
    sync_buffers: bool = False
    fp32_grads: bool = False
    state_dtype: torch.dtype = torch.float32

    def __post_init__(self) -> None:
        checked = vars(self)  # which is how a frozen class takes them
        if (limit := self.max_grad_norm) is not None:
            checked["max_grad_norm"] = _checks.positive("max_grad_norm", limit, allow_inf=True)
        if (skips := self.max_skipped_steps) is not None:
            checked["max_skipped_steps"] = _checks.count("max_skipped_steps", skips)
        checked["fp32_grads"] = _checks.flag("fp32_grads", self.fp32_grads)
        has_replicas = (groups := check_groups(self.groups)) and groups.data is not None
        if _checks.flag("sync_buffers", self.sync_buffers) and not has_replicas:
            raise ValueError("sync_buffers needs a group: pass groups=ParallelGroups(data=...).")

    @property
    def scales_loss(self) -> bool:
        return type(self.scaler) is not ConstantGradScaler or self.scaler.scale.item() != 1

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "policy": dict(vars(self.policy))}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, policy=Policy(**state["policy"]))
