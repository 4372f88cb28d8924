"""Decides on a step: the norm over all ranks, the clip, the skip, and what becomes of the scale."""

import math
import struct
from typing import NamedTuple

import torch
from torch import Tensor

from amp_kit.ops import reference
from amp_kit.ops.backend import launch
from amp_kit.ops.kernels.judge import JUDGE, NEXT_SCALE, SKIP, VERDICT_LENGTH, JudgeArgs
from amp_kit.recipe import Recipe
from amp_kit.step.gradients import Gradients
from amp_kit.step.loss_scale import LossScale
from amp_kit.step.plan import Plan, Reading
from amp_kit.step.skips import SkipCounter


class Evidence(NamedTuple):
    """What the first pass and the ranks have found. Judging it again reads no gradient."""

    plan: Plan
    norms: Tensor
    carried: Tensor | None
    overflowed: Tensor | None


class Judge:
    def __init__(self, recipe: Recipe, gradients: Gradients, scale: LossScale) -> None:
        self.recipe, self._gradients, self._scale = recipe, gradients, scale
        self.skips = SkipCounter()

    def examine(self, reading: Reading, *, ignore_gradients: bool = False) -> Evidence:
        """One pass over the gradients, and one all-reduce for each group."""
        plan, gradients = reading.plan, self._gradients
        if ignore_gradients:
            norms, carried, overflowed = plan.new_vector(max(plan.size, 1), zeroed=True), None, None
        else:
            norms, carried = reading.norms(), gradients.carried_scale(plan.device)
            overflowed = gradients.overflowed
        passes = gradients.guard.passes_seen
        if plan.reduction.has_groups:
            # Of true values, since one rank may have unscaled its gradients and another not.
            squares = (norms if carried is None else norms / carried).square()
            total = (squares if plan.shares is None else squares * plan.shares).sum()
            total, *sums = plan.reduction.sum(
                [total, overflowed is not None and overflowed, *passes]
            )
            norms, overflowed, passes = total.sqrt().reshape(1), sums[0] > 0, (sums[1], sums[2])
        gradients.guard.check_passes(*passes)
        if overflowed is not None:
            overflowed = overflowed.to(plan.device)
        return Evidence(plan, norms, carried, overflowed)

    def decide(self, evidence: Evidence, *, final: bool) -> Tensor:
        """One small launch. A final verdict also counts the step, and moves the scale."""
        plan, device, limit = evidence.plan, evidence.plan.device, self.recipe.max_grad_norm
        scale = self._gradients.backward_scale
        schedule = self._scale.schedule_for_lone_member(device) if final else None
        args = JudgeArgs(
            plan.new_vector(VERDICT_LENGTH),
            evidence.carried,
            plan.reduction.has_groups,
            evidence.overflowed,
            math.inf if limit is None else limit,
            self._scale.current(device) if scale is None else scale.to(device),
            self.skips.counts_on(device) if final else None,
            schedule,
        )
        if not launch(plan.judge_table, 0, struct.pack("=Q", evidence.norms.data_ptr()), args):
            shares = None if plan.reduction.has_groups else plan.shares
            reference.run(JUDGE, [[evidence.norms], [shares]], [0], args)
        if schedule is not None:
            self._scale.note_move()
        elif final:
            self._report_to_scale(args.verdict)
        return args.verdict

    def _report_to_scale(self, verdict: Tensor) -> None:
        if self._scale.report_step(self._gradients, verdict[SKIP]):
            with torch.no_grad():
                verdict[NEXT_SCALE] = self._scale.scaler.scale.reshape(())
