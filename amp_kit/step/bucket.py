"""Some of an optimizer's weights, stepped by themselves at a cost that is theirs alone."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from amp_kit.parallel.shards import is_offloaded
from amp_kit.step.batch import Kind, Member
from amp_kit.step.fused_step import FusedStepper
from amp_kit.step.judge import Evidence
from amp_kit.step.plan import Plan
from amp_kit.step.slot import Slot


class _Part:
    """Shows an optimizer's present settings and state, as if it had no other weights."""

    def __init__(self, optimizer: Optimizer, members: list[Member]) -> None:
        self._optimizer = optimizer
        self.params = [member.slot.param for member in members]
        self._listed: dict[int, list[Tensor]] = defaultdict(list)
        for slot, group in members:
            self._listed[group].append(slot.param)

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        groups = self._optimizer.param_groups
        return [{**groups[number], "params": own} for number, own in self._listed.items()]

    @property
    def state(self) -> dict[Tensor, Any]:
        state = self._optimizer.state
        return {p: own for p in self.params if (own := state.get(p)) is not None}


class Bucket(FusedStepper):
    def __init__(self, whole: FusedStepper, members: list[Member]) -> None:
        part: Any = _Part(whole._optimizer, members)
        super().__init__(part, whole._gradients, whole._judge, whole._rule)
        self._whole, self.captures = whole, whole.captures  # a graph may outlast the bucket
        self.params: list[Tensor] = part.params
        self._is_offloaded = any(map(is_offloaded, self.params))

    def run(self, overflowed: Tensor | None) -> tuple[Evidence, Tensor]:
        """It writes nothing if an earlier bucket has `overflowed`, or if it does so itself."""
        if self._is_offloaded:  # torch 2.10 calls hooks while a gradient is on its way to the host
            torch.accelerator.synchronize()
        reading = self._ready()
        evidence = self._judge.examine(reading)._replace(overflowed=overflowed)
        verdict = self._judge.decide(evidence, final=False)
        self._apply(reading, verdict)
        return evidence, verdict

    def _settle_gradients(self) -> None:
        """A gradient that needs it never gets into a bucket."""

    def _build(self) -> Plan:
        gradients, groups = self._gradients, self._optimizer.param_groups
        slots = [list(map(gradients.slot, group["params"])) for group in groups]
        return Plan(self._optimizer, slots, self._prepare, None, gradients.names)

    def _prepare(self, slot: Slot, group: dict[str, Any]) -> Kind | None:
        return self._whole._prepare(slot, group)
