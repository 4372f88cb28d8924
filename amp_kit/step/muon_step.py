"""Muon's step: two fused stages, and between them products over matrices of one shape."""

import functools
import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from amp_kit import _torch
from amp_kit.formats import CODES, Format, Plain
from amp_kit.model.hardware import widens
from amp_kit.ops import dispatch
from amp_kit.ops.kernels.judge import FACTOR
from amp_kit.ops.kernels.update import Update
from amp_kit.parallel.hand_shards import HandShards
from amp_kit.parallel.shards import laid_out_like, note_writes, sharded_like
from amp_kit.rules import Rule, muon
from amp_kit.rules.sgd import Sgd
from amp_kit.step.batch import Kind
from amp_kit.step.fused_step import FusedStepper, update_args
from amp_kit.step.gradients import Gradients
from amp_kit.step.judge import Judge
from amp_kit.step.plan import Reading
from amp_kit.step.slot import Slot

# In one stack of matrices. It fills a GPU, and keeps the products' temporaries near 300 MB.
_MOST_ELEMENTS = 1 << 25


class _Stack(NamedTuple):
    group: dict[str, Any]
    shape: tuple[int, ...]  # of each whole matrix
    slots: list[Slot]


@functools.cache
def _stages(kernel: Update) -> tuple[Update, Update, Format]:
    """With the format of the direction between them. torch's products take it in bf16."""
    between = Plain(torch.bfloat16) if kernel.weight in CODES else kernel.weight
    first = Update(kernel.rule, between, kernel.moments)
    return first, Update(Sgd(), kernel.weight, ()), between


class MuonStepper(FusedStepper):
    def __init__(
        self,
        optimizer: Optimizer,
        gradients: Gradients,
        judge: Judge,
        rule: Rule,
        shards: HandShards,
    ) -> None:
        super().__init__(optimizer, gradients, judge, rule)
        self._shards = shards
        for p in gradients.parameters():
            self._check(gradients.slot(p))

    def _check(self, slot: Slot) -> None:
        p = slot.param
        if p.grad is not None and (p.dim() != 2 or p.is_complex()):
            raise ValueError(
                f"Muon takes real matrices only, and {slot.description} is none. Give it to AdamW."
            )
        if p.requires_grad and not self._shards.can_join(p):
            raise ValueError(
                f"Muon needs the whole of {slot.description}, and its mark does not say how the "
                "slices join. Use mark_sharded(p, dim), with a different slice on each rank."
            )

    def _prepare(self, slot: Slot, group: dict[str, Any]) -> Kind | None:
        self._check(slot)
        return super()._prepare(slot, group)

    def _apply(self, reading: Reading, verdict: Tensor) -> None:
        kinds = {slot: batch.kind for batch in reading.plan.batches for slot in batch.slots}
        kinds |= {slot: kind for (kind, _, _), slots in self._loose.items() for slot in slots}
        unscaled = verdict.clone()
        unscaled[FACTOR].fill_(1)
        for stack in self._stacks():
            by_kind = defaultdict(list)
            for slot in stack.slots:
                by_kind[kinds[slot]].append(slot)
            settings = self._rule.settings(stack.group)
            directions: dict[Slot, Tensor] = {}
            for kind, slots in by_kind.items():
                directions |= zip(slots, self._aim(kind, slots, verdict, settings), strict=True)
            moves = self._orthogonalize(stack, directions)
            settings = muon.move_settings(settings, stack.group, stack.shape)
            for kind, slots in by_kind.items():
                self._move(kind, slots, [moves[slot] for slot in slots], unscaled, settings)

    def _stacks(self) -> Iterator[_Stack]:
        """In an order that all ranks share, since they gather each sharded matrix."""
        for group, slots in zip(self._optimizer.param_groups, self._gradients.slots(), strict=True):
            alike = defaultdict(list)
            for slot in slots:
                if (p := slot.param).grad is not None:
                    alike[self._shards.whole_shape(p), p.device].append(slot)
            for (shape, _), these in alike.items():
                if size := math.prod(shape):
                    count = max(_MOST_ELEMENTS // size, 1)
                    for start in range(0, len(these), count):
                        yield _Stack(group, shape, these[start : start + count])

    def _aim(self, kind: Kind, slots: list[Slot], verdict: Tensor, settings: Any) -> list[Tensor]:
        """Moves the momentum. Returns this rank's part of each direction."""
        first, _, between = _stages(kind.kernel)
        grads, weights, _, *state = self._columns(kind, slots)
        directions = [torch.empty_like(weight, dtype=between.dtype) for weight in weights]
        _torch.foreach_zero_(directions)  # the noise is drawn from what they hold
        args = update_args(verdict, [settings], weights[0].device)
        dispatch.run(first, [grads, directions, [None] * len(slots), *state], args)
        return directions

    def _orthogonalize(self, stack: _Stack, directions: dict[Slot, Tensor]) -> dict[Slot, Tensor]:
        """It empties `directions`, to free them before the products."""
        shards, params = self._shards, [slot.param for slot in stack.slots]
        parts = (sharded_like(slot.param, directions.pop(slot)) for slot in stack.slots)
        matrices = torch.stack(list(map(shards.whole, params, parts))).bfloat16()
        device = matrices.device
        compute = torch.float32 if widens(device, torch.bfloat16) else torch.bfloat16
        with torch.autocast(device.type, enabled=False):
            wholes = muon.orthogonalized(matrices, stack.group, compute)
        return dict(zip(stack.slots, map(shards.part, params, wholes), strict=True))

    def _move(
        self, kind: Kind, slots: list[Slot], moves: list[Tensor], verdict: Tensor, settings: Any
    ) -> None:
        _, weights, masters, *_, counts = self._columns(kind, slots)
        if counts[0] is not None:  # the first stage has counted this step
            counts = list(torch.stack(counts).unbind())
        moves = [laid_out_like(w, move, move.dtype) for w, move in zip(weights, moves, strict=True)]
        absent = [None] * len(slots)
        args = update_args(verdict, [settings], weights[0].device)
        dispatch.run(
            _stages(kind.kernel)[1], [moves, weights, masters, absent, absent, counts], args
        )
        note_writes([slot.param for slot in slots])
