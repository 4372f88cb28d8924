"""Picks the kind of step that an optimizer and a recipe need."""

from torch.optim import Optimizer

from amp_kit.parallel.hand_shards import HandShards
from amp_kit.rules import rule_for
from amp_kit.step.fused_step import FusedStepper
from amp_kit.step.gradients import Gradients
from amp_kit.step.halves import HalvesStepper, has_halves
from amp_kit.step.judge import Judge
from amp_kit.step.muon_step import MuonStepper
from amp_kit.step.own_step import OwnStepper
from amp_kit.step.release import ReleasingStepper
from amp_kit.step.stepper import Stepper


def choose_stepper(
    optimizer: Optimizer, gradients: Gradients, judge: Judge, shards: HandShards
) -> Stepper:
    if (rule := rule_for(optimizer)) is None:
        return (HalvesStepper if has_halves(optimizer) else OwnStepper)(optimizer, gradients, judge)
    if not rule.is_elementwise:
        return MuonStepper(optimizer, gradients, judge, rule, shards)
    kind = ReleasingStepper if judge.recipe.release_grads else FusedStepper
    return kind(optimizer, gradients, judge, rule)
