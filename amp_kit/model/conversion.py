"""Converts models and criteria in place. A wrapping module would change keys and types."""

import logging
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from amp_kit import _torch
from amp_kit.formats import HALF_DTYPES
from amp_kit.model.forward import Casts, Forward, is_island
from amp_kit.model.hardware import widens
from amp_kit.model.islands import Islands
from amp_kit.model.operands import Operands
from amp_kit.model.statistics import StatisticsGuard
from amp_kit.parallel.groups import ParallelGroups, is_last_stage, is_pipelined
from amp_kit.policy import CONVERTED, Policy

_log = logging.getLogger("amp_kit")


def unwrap(model: nn.Module) -> nn.Module:
    """The module to convert, after checking that it can be."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}.")
    model = _torch.uncompiled(model)
    if isinstance(model, (nn.parallel.DistributedDataParallel, nn.DataParallel)):
        return unwrap(model.module)
    for module in model.modules():
        if vars(module).get(CONVERTED):
            raise ValueError(
                "This model, or a part of it, is already converted. To train it with a new "
                "optimizer, wrap that one alone: amp_kit.AMPOptimizer(optimizer). Models that "
                "share a layer are converted together: convert([a, b], ...)."
            )
        if isinstance(module, torch.jit.ScriptModule):
            raise TypeError("A TorchScript module cannot be converted. Pass the eager module.")
    return model


def stage_policies(
    models: list[nn.Module], policy: Policy, groups: ParallelGroups | None
) -> dict[nn.Module, Policy]:
    """In a pipeline, what passes between stages stays half. Only the last output is cast."""
    if groups is None or not is_pipelined(groups):
        return dict.fromkeys(models, policy)
    chunks = [c for m in models for c in (m if type(m) is nn.ModuleList else [m])]
    policies = dict.fromkeys(chunks, replace(policy, outputs=None))
    if is_last_stage(groups):
        policies[chunks[-1]] = policy
    return policies


def convert_forwards(
    policies: dict[nn.Module, Policy], islands: Islands, half: torch.dtype
) -> list[StatisticsGuard]:
    """After the weights are cast. Returns the guards of the models' running statistics."""
    casts: dict[nn.Module, Casts] = {}
    for model, policy in policies.items():
        operands = _operands(model, policy, half)
        casts |= {module: _inner_casts(module, operands, islands) for module in model.modules()}
    guards = []
    for model, policy in policies.items():  # second, since one model may contain another
        guard = StatisticsGuard(model)
        guards += [guard] if guard.norms else []
        root = replace(casts[model], outputs=policy.outputs, guard=guard if guard.norms else None)
        if model not in islands and policy.autocast:
            root = replace(root, autocast=half)
        if model not in islands and policy.weights == "half" and policy.cast_inputs:
            root = replace(root, inputs=half, feeds_islands=bool(islands))
        _mark_root(model, root, casts)
        vars(model)[CONVERTED] = True
    for module, chosen in casts.items():
        # Not every module: separate models may well share an activation or a frozen part.
        if any(p.requires_grad for p in module.parameters(recurse=False)):
            vars(module)[CONVERTED] = True
        if chosen != Casts() and _has_forward(module):
            Forward.install(module, chosen)
    return guards


def _has_forward(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward or "forward" in vars(module)


def _mark_root(module: nn.Module, root: Casts, casts: dict[nn.Module, Casts]) -> None:
    """A ModuleList or ModuleDict is never called, so each of its members is a model."""
    if isinstance(module, (nn.ModuleList, nn.ModuleDict)) and not _has_forward(module):
        for child in module.children():
            _mark_root(child, root, casts)
    elif casts[module].autocast == torch.float32:  # an island
        casts[module] = replace(casts[module], outputs=root.outputs, guard=root.guard)
    else:
        casts[module] = replace(root, inputs=root.inputs or casts[module].inputs)


def _operands(model: nn.Module, policy: Policy, half: torch.dtype) -> Operands | None:
    """Autocast needs it too: it rejects many mixes, among them some in torch.nn's own layers."""
    has_half = policy.weights == "half" or any(p.dtype in HALF_DTYPES for p in model.parameters())
    if not (has_half or policy.autocast):
        return None
    if any(widens(p.device, half) for p in model.parameters()):
        _log.info("This CPU has no %s arithmetic, so products are computed in fp32.", half)
    return Operands()


def _inner_casts(module: nn.Module, operands: Operands | None, islands: Islands) -> Casts:
    if module in islands:
        return Casts(inputs=torch.float32, autocast=torch.float32, operands=operands)
    # One checks its input's dtype in Python, and the other must update its own buffers.
    if isinstance(module, (nn.RNNBase, _torch.NormWithStatistics)):
        for tensor in (*module.parameters(), *module.buffers()):
            if tensor.dtype in HALF_DTYPES:
                return Casts(inputs=tensor.dtype, operands=operands)
    return Casts(operands=operands)


def convert_criterion(criterion: Callable[..., Any], policy: Policy, half: torch.dtype) -> Any:
    """A loss gets fp32 inputs, so that a sum cannot overflow and a target is not rounded."""
    casts = Casts(inputs=torch.float32)
    if policy.autocast:
        casts = replace(casts, autocast=half, operands=Operands(), outputs=torch.float32)
    if not isinstance(criterion, nn.Module):
        return Forward(criterion.target if isinstance(criterion, Forward) else criterion, casts)
    # It may be a part of the model as well, as a margin head is.
    if any(x.dtype in HALF_DTYPES for x in (*criterion.parameters(), *criterion.buffers())):
        casts = replace(casts, operands=Operands())
    if not isinstance(criterion, torch.jit.ScriptModule) and not is_island(criterion):
        Forward.install(criterion, casts)
    return criterion
