"""Clipping and counting over all ranks, with or without `convert`."""

import warnings
from collections.abc import Iterable

import torch
from torch import Tensor

from amp_kit import _checks
from amp_kit.ops.kernels.judge import clip_coefficient
from amp_kit.parallel.groups import ParallelGroups, check_groups
from amp_kit.parallel.reduction import Reduction
from amp_kit.parallel.shards import scale_into, writable_gradients


@torch.no_grad()
def clip_grad_norm_fp32(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    *,
    groups: ParallelGroups | None = None,
) -> Tensor:
    """Clip gradients in place to a norm over all ranks, and return that norm in fp32."""
    max_norm = _checks.positive("max_norm", max_norm, allow_inf=True)
    order = _checks.norm_order(norm_type)
    params = _as_parameters(parameters, groups)
    norm = Reduction(params, groups).norm(order).value
    grads = writable_gradients(params)[1]
    scale_into(grads, grads, clip_coefficient(norm, max_norm))
    return norm.float()


@torch.no_grad()
def count_zeros_fp32(
    parameters: Tensor | Iterable[Tensor], *, groups: ParallelGroups | None = None
) -> int:
    """How many gradient elements are zero, over all ranks."""
    return int(Reduction(_as_parameters(parameters, groups), groups).zeros())


def _as_parameters(parameters: Tensor | Iterable[Tensor], groups: object) -> list[Tensor]:
    check_groups(groups)
    if not isinstance(parameters, Iterable) or isinstance(parameters, torch.nn.Module):
        raise TypeError(f"Pass model.parameters(), not a {type(parameters).__name__}.")
    params = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    for p in params:
        if not isinstance(p, Tensor):
            raise TypeError(f"Pass model.parameters(), not a list with a {type(p).__name__} in it.")
    if not params and groups is None:
        warnings.warn(
            "There are no parameters. If this is a generator that was used up before, "
            "make it a list.",
            stacklevel=4,
        )
    return list(dict.fromkeys(params))  # a tied weight counts once
