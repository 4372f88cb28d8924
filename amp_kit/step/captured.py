"""Keeps alive the buffers that a CUDA graph has recorded, and brings what is loaded into them.

A replay runs no Python, so it would never notice a buffer that has taken another's place.
"""

import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from amp_kit.parallel.shards import local
from amp_kit.rules import rule_for
from amp_kit.rules.base import is_on_device
from amp_kit.step import moments
from amp_kit.step.held import are_alike, hold, is_held, restore_master
from amp_kit.step.judge import Judge
from amp_kit.step.plan import Plan
from amp_kit.step.slot import MASTER, STEP, Slot

# They only choose among torch's own implementations.
_WITHOUT_EFFECT = {"foreach", "fused", "capturable", "differentiable"}


def warn_of_frozen(names: Iterable[str], cure: str = "") -> None:
    warnings.warn(
        f"The checkpoint changes {', '.join(sorted(names))}, but a CUDA graph keeps the numbers "
        f"that it was captured with. Capture it again before the next replay.{cure}",
        stacklevel=1,
    )


class Captures:
    """Of one optimizer's steps. Loads go to the buffers of the latest, which most graphs share."""

    def __init__(self, optimizer: Optimizer, judge: Judge) -> None:
        self._optimizer, self._judge = optimizer, judge
        self._in_use: dict[Plan, list[object]] = {}
        self._states: dict[Slot, dict[str, Tensor]] = {}
        self._settings: list[dict[str, Any]] = []

    def add(self, plan: Plan) -> None:
        optimizer = self._optimizer
        names = optimizer.defaults.keys() - _WITHOUT_EFFECT
        self._settings = [
            {name: _frozen(group[name]) for name in names & group.keys()}
            for group in optimizer.param_groups
        ]
        in_use = self._in_use.setdefault(plan, [])
        in_use.append(self._settings)
        tabled = (member for batch in plan.batches for member in batch.members)
        for slot, _ in (*tabled, *plan.loose):
            state = optimizer.state.get(slot.param, {})
            self._states[slot] = {
                key: x for key, x in state.items() if isinstance(x, Tensor) and key != MASTER
            }
            in_use += [hold(slot), self._states[slot]]

    def take_in_load(self, slots: list[list[Slot]]) -> None:
        """Moves all that `load_state_dict` has made into the buffers that were there before."""
        optimizer = self._optimizer
        for group, members in zip(optimizer.param_groups, slots, strict=True):
            for slot in filter(is_held, members):
                if slot in self._states:
                    self._restore_moments(slot, group)
                if slot.master is not None and not slot.is_fit:  # the model may be loaded next
                    slot.conversion.displaced[slot] = local(slot.master).cpu()
                restore_master(slot)
                if MASTER in (state := optimizer.state.get(slot.param, {})):
                    state[MASTER] = slot.master
        if any(map(is_held, self._states)) and (frozen := self._restore_settings()):
            warn_of_frozen(frozen, " A setting that is a tensor on the GPU loads in place.")

    def _restore_moments(self, slot: Slot, group: Mapping[str, Any]) -> None:
        """Those that the checkpoint lacks start afresh, as they would in the next step."""
        if (rule := rule_for(self._optimizer)) is None:
            return
        buffers, keys = self._states[slot], rule.moments[: rule.moments_in_use(group)]
        stored = moments.formats_of(slot, rule, keys, self._judge.recipe.state_dtype)
        state = dict(
            moments.fitted(slot, self._optimizer.state[slot.param], stored, STEP in buffers)
        )
        for key, buffer in buffers.items():
            if are_alike(state.get(key), buffer):
                local(buffer).copy_(local(state[key]))
                state[key] = buffer
        if slot.master is not None:
            state[MASTER] = slot.master
        self._optimizer.state[slot.param] = state

    def _restore_settings(self) -> set[str]:
        """Returns the names of those that a replay will not follow."""
        pairs = [
            (group, name, before)
            for group, settings in zip(self._optimizer.param_groups, self._settings, strict=False)
            for name, before in settings.items()
            if name in group
        ]
        for group, name, before in pairs:
            _fill(before, group[name])
        frozen = set()
        # Only now, since groups that share a tensor may have loaded different values.
        for group, name, before in pairs:
            if _says_the_same(before, group[name]):
                group[name] = _with_buffers(before, group[name])
            else:
                frozen.add(name)
        return frozen


def _parts(setting: Any) -> list[Any] | None:
    """Of one such as `betas`."""
    has_parts = (
        setting.numel() > 1 if isinstance(setting, Tensor) else type(setting) in (list, tuple)
    )
    return list(setting) if has_parts else None


def _frozen(setting: Any) -> Any:
    """As a graph keeps it: a tensor on the device by its address, and all else by its value."""
    if (parts := _parts(setting)) is not None:
        return list(map(_frozen, parts))
    return setting.item() if isinstance(setting, Tensor) and not is_on_device(setting) else setting


def _fill(before: Any, loaded: Any) -> None:
    if isinstance(before, list):
        for pair in zip(before, _parts(loaded) or (), strict=False):
            _fill(*pair)
    elif isinstance(before, Tensor):
        before.fill_(float(loaded))


def _says_the_same(before: Any, loaded: Any) -> bool:
    if isinstance(before, list):
        parts = _parts(loaded) or []
        return len(parts) == len(before) and all(map(_says_the_same, before, parts))
    if isinstance(before, Tensor):
        return before.equal(torch.full_like(before, float(loaded)))
    return bool(before == loaded)


def _with_buffers(before: Any, loaded: Any) -> Any:
    if isinstance(before, list):
        return tuple(map(_with_buffers, before, loaded))
    return before if isinstance(before, Tensor) else loaded
