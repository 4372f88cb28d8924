"""The step of an optimizer that is not converted: the same kernel, with nothing to judge."""

import functools
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from amp_kit import formats
from amp_kit.formats import HALF_DTYPES
from amp_kit.ops import dispatch
from amp_kit.ops.kernels.judge import FACTOR, VERDICT_LENGTH
from amp_kit.ops.kernels.update import Update
from amp_kit.ops.reference import widest_dtype
from amp_kit.parallel.shards import laid_out_like, local, locals_of, note_writes, settle_gradients
from amp_kit.rules import Rule
from amp_kit.step.fused_step import update_args
from amp_kit.step.slot import MASTER, STEP

_kernel = functools.cache(Update)  # a GPU keeps a program for each such object


def weights_to_step(group: dict[str, Any]) -> list[list[Tensor]]:
    """Those that have a gradient, in one list for each device and dtype."""
    settle_gradients(group["params"])
    alike = defaultdict(list)
    for p in group["params"]:
        if p.grad is not None:
            alike[local(p).device, p.dtype].append(p)
    return list(alike.values())


def full_dtype(p: Tensor) -> torch.dtype:
    return torch.promote_types(p.dtype, torch.float32)


def moments_of(params: list[Tensor], state: dict[Tensor, Any], key: str) -> list[Tensor]:
    """Makes those that are missing, and fits those that were loaded or assigned."""
    states, dtype = [state[p] for p in params], full_dtype(params[0])
    for p, own in zip(params, states, strict=True):
        value = own.get(key)
        own[key] = (
            torch.zeros_like(p, dtype=dtype) if value is None else laid_out_like(p, value, dtype)
        )
    return [own[key] for own in states]


def plain_verdict(device: torch.device) -> Tensor:
    """No scale, no clip and no skip."""
    verdict = torch.zeros(VERDICT_LENGTH, dtype=widest_dtype(device), device=device)
    verdict[FACTOR].fill_(1)
    return verdict


def apply_rule(
    rule: Rule,
    group: dict[str, Any],
    params: list[Tensor],
    state: dict[Tensor, Any],
    with_masters: bool = False,
) -> None:
    """To one of the lists from `weights_to_step`."""
    dtype, device = params[0].dtype, local(params[0]).device
    absent: list[Any] = [None] * len(params)
    with_masters = with_masters and dtype in HALF_DTYPES
    masters = [_master(p, state[p]) for p in params] if with_masters else absent
    columns: list[list[Any]] = [[p.grad for p in params], list(params), masters]
    used = rule.moments[: rule.moments_in_use(group)]
    for key in rule.moments:
        columns += [moments_of(params, state, key) if key in used else absent, absent]
    columns.append(
        [_count(state[p], device) for p in params] if rule.counts_steps(group) else absent
    )

    stored = (formats.Plain(full_dtype(params[0])),) * len(used)
    kernel = _kernel(rule, formats.for_weight(with_masters and "fp32", dtype), stored)
    args = update_args(plain_verdict(device), [rule.settings(group)], device)
    dispatch.run(kernel, list(map(locals_of, columns)), args)
    note_writes(params)


def _master(p: Tensor, state: dict[str, Any]) -> Any:
    state[MASTER] = laid_out_like(p, state.get(MASTER, p), torch.float32)
    return state[MASTER]


def _count(state: dict[str, Any], device: torch.device) -> Any:
    count = state.get(STEP, 0)
    if isinstance(count, Tensor):
        state[STEP] = count.to(device, torch.float32)
    else:
        state[STEP] = torch.full((), count, dtype=torch.float32, device=device)
    return state[STEP]
