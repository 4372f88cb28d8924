"""Decides on a step: the norm over all ranks, the clip, the skip, and what becomes of the scale."""

import functools
import math
import operator
import struct
from typing import NamedTuple

import torch
from torch import Tensor

from amp_kit.ops import reference
from amp_kit.ops.backend import launch
from amp_kit.ops.kernels.judge import (
    JUDGE,
    NEXT_SCALE,
    NORM,
    SCALE,
    SKIP,
    VERDICT_LENGTH,
    JudgeArgs,
)
from amp_kit.parallel.reduction import Reduction
from amp_kit.recipe import Recipe
from amp_kit.step.gradients import Gradients
from amp_kit.step.loss_scale import LossScale
from amp_kit.step.plan import Plan, Reading
from amp_kit.step.skips import NamedNorms, SkipCounter, StepReport


class Evidence(NamedTuple):
    """What the first pass and the ranks have found. Judging it again reads no gradient."""

    plan: Plan
    norms: Tensor
    is_total: bool  # whether they are one true norm, and not that of each gradient as it is stored
    carried: Tensor | None
    overflowed: Tensor | None
    named: tuple[NamedNorms, ...]


def agree(found: dict[Gradients, Evidence], reduction: Reduction) -> Evidence:
    """Adds up what was measured, over optimizers and ranks, in one all-reduce for each group."""
    (gradients, first), *others = found.items()
    squares = _true_squares(first)
    for _, evidence in others:
        squares = squares + _true_squares(evidence).to(squares)
    flags = [e.overflowed.to(squares.device) for e in found.values() if e.overflowed is not None]
    overflowed = functools.reduce(operator.or_, flags) if flags else None
    passes = gradients.guard.passes_seen
    if reduction.has_groups:
        gradients.loss_scale.losses.settle(reduction.size)
        losses = gradients.loss_scale.losses.total
        terms = overflowed is not None and overflowed, losses is not None and losses, *passes
        squares, *sums = reduction.sum([squares, *terms])
        overflowed, passes = sums[0] > 0, (sums[2], sums[3])
        if losses is not None:
            losses.copy_(sums[1])
    gradients.guard.check_passes(*passes)
    named = tuple(each for evidence in found.values() for each in evidence.named)
    return Evidence(first.plan, squares.sqrt().reshape(1), True, first.carried, overflowed, named)


def _true_squares(evidence: Evidence) -> Tensor:
    """True ones, since one rank may have unscaled its gradients and another not."""
    norms, carried, shares = evidence.norms, evidence.carried, evidence.plan.shares
    squares = (norms if carried is None else norms / carried).square()
    return (squares if shares is None else squares * shares).sum()


class Judge:
    def __init__(self, recipe: Recipe, gradients: Gradients, scale: LossScale) -> None:
        self.recipe, self._gradients, self._scale = recipe, gradients, scale
        self.skips = SkipCounter()
        self._named: tuple[NamedNorms, ...] = ()  # behind the latest verdict

    def measure(self, reading: Reading) -> Evidence:
        """One pass over this rank's gradients."""
        plan, gradients = reading.plan, self._gradients
        norms, carried = reading.norms(), gradients.carried_scale(plan.device)
        named = gradients.named_before_clipping
        if named is None:
            named = NamedNorms(plan.names, norms, carried, reading.absent())
        return Evidence(plan, norms, False, carried, gradients.overflowed, (named,))

    def examine(self, reading: Reading) -> Evidence:
        """Of all gradients that decide on this step."""
        return self._over_ranks(self.measure(reading))

    def examine_own(self, reading: Reading, *, ignore_gradients: bool) -> Evidence:
        """Of this optimizer's alone. `widen_to_all` makes it fit for a final verdict."""
        if not ignore_gradients:
            return self._over_ranks(self.measure(reading))
        zeros = reading.plan.new_vector(max(reading.plan.size, 1), zeroed=True)
        return self._over_ranks(Evidence(reading.plan, zeros, False, None, None, ()))

    def widen_to_all(self, evidence: Evidence, reading: Reading) -> Evidence:
        return evidence

    def _over_ranks(self, evidence: Evidence) -> Evidence:
        gradients, reduction = self._gradients, evidence.plan.reduction
        if reduction.has_groups:
            return agree({gradients: evidence}, reduction)
        gradients.guard.check_passes(*gradients.guard.passes_seen)
        return evidence

    def decide(self, evidence: Evidence, *, final: bool) -> Tensor:
        """One small launch. A final verdict also counts the step, and moves the scale."""
        plan, device, limit = evidence.plan, evidence.plan.device, self.recipe.max_grad_norm
        scale = self._gradients.backward_scale
        if final and not plan.reduction.has_groups:
            self._scale.losses.settle(1)
        schedule = self._scale.schedule_for_lone_member(device) if final else None
        args = JudgeArgs(
            plan.new_vector(VERDICT_LENGTH),
            evidence.carried,
            evidence.is_total,
            None if evidence.overflowed is None else evidence.overflowed.to(device),
            math.inf if limit is None else limit,
            self._scale.current(device) if scale is None else scale.to(device),
            self.skips.counts_on(device) if final else None,
            self.skips.next_number() if final else 0,
            schedule,
        )
        self._named = evidence.named
        table = plan.total_table if evidence.is_total else plan.judge_table
        if not launch(table, 0, struct.pack("=Q", evidence.norms.data_ptr()), args):
            shares = None if evidence.is_total else plan.shares
            reference.run(JUDGE, [[evidence.norms], [shares]], [0], args)
        if schedule is not None:
            self._scale.note_move()
        elif final:
            self._report_to_scale(args.verdict)
        return args.verdict

    def _report_to_scale(self, verdict: Tensor) -> None:
        moves = [self._scale.report_step(each, verdict[SKIP]) for each in self._stepped_with()]
        if any(moves):
            with torch.no_grad():
                verdict[NEXT_SCALE] = self._scale.scaler.scale.reshape(())

    def _stepped_with(self) -> list[Gradients]:
        """The members of the loss scale that a final verdict speaks for."""
        return [self._gradients]

    def note_failed_step(self) -> None:
        """It has clipped the gradients, and may be called again."""
        self._gradients.note_named_norms(*self._named)

    def report(self, verdict: Tensor) -> StepReport:
        noted = self._gradients.norm_before_clipping
        norm = verdict[NORM] if noted is None else noted
        return StepReport(verdict[SKIP], norm, verdict[SCALE], self._named)
