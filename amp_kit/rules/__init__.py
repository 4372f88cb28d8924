"""The update rules that run fused. Their twins are in kernels/rules, listed in kernels.h."""

from amp_kit.rules.adam import Adam
from amp_kit.rules.base import Rule
from amp_kit.rules.lion import LionRule
from amp_kit.rules.muon import Muon
from amp_kit.rules.sgd import Sgd

RULES: tuple[Rule, ...] = (Adam(), Sgd(), LionRule(), Muon())


def rule_for(optimizer: object) -> Rule | None:
    """By the exact type, since a subclass may step in its own way."""
    return next((rule for rule in RULES if type(optimizer) in rule.optimizers), None)


__all__ = ["RULES", "Rule", "rule_for"]
