"""Finds which of a model's FP8 layers can stay in FP8, and which spoil the gradient."""

import glob
import math
from dataclasses import replace
from typing import NamedTuple

from torch import nn

from amp_kit.diagnosis.agreement import Agreement
from amp_kit.diagnosis.findings import MOST_CULPRITS, Culprit
from amp_kit.diagnosis.trials import Options, Trials

# FP8 never comes as near to fp32 as a cure in half does. Sound language models with all their
# blocks in FP8 have errors of 0.11 to 0.25.
_TOLERATED = 0.25
_RUNS_PER_DOUBLING = 8  # of the number of layers


class Sorting(NamedTuple):
    options: Options  # with the layers that can stay
    culprits: list[Culprit]  # the worst comes first


def is_harmed_by_fp8(trials: Trials, present: Options) -> bool:
    if not present.fp8 or trials.agreement(present.in_half()).is_harmed:
        return False
    return trials.agreement(present).is_harmed and trials.is_repeatable


def sort_layers(trials: Trials, in_half: Options) -> Sorting:
    """It gives FP8 back to a whole group if that works, and else to its halves."""
    in_fp32 = trials.outcome(in_half).fp32
    layers = [x for x in trials.fp8_layers if in_fp32.isdisjoint([x, *x.parameters()])]
    with_all = replace(in_half, fp8=frozenset(layers))
    if not trials.agreement(with_all).is_harmed:
        return Sorting(_nameable(trials, with_all), [])
    options, waiting = in_half, [layers]
    rejected: dict[nn.Module, Agreement] = {}
    for _ in range(int(_RUNS_PER_DOUBLING * math.log2(1 + len(layers)))):
        if not waiting:
            break
        tried = replace(options, fp8=options.fp8.union(group := waiting.pop()))
        if (agreement := trials.agreement(tried)).error <= _TOLERATED:
            options = tried
        elif len(group) == 1:
            rejected[group[0]] = agreement
        else:
            waiting += [group[len(group) // 2 :], group[: len(group) // 2]]
    culprits = [Culprit("fp8", trials.names[layer], *each) for layer, each in rejected.items()]
    culprits.sort(key=lambda each: -each.error)
    return Sorting(_nameable(trials, options), culprits[:MOST_CULPRITS])


def _nameable(trials: Trials, options: Options) -> Options:
    """Among several models, a name stands for each part that has it."""
    if options.fp8.issuperset(trials.fp8_layers):  # then the user's own option stays as it is
        return options
    parts = trials.parts
    namesakes = {x: parts.matching(glob.escape(parts.modules.members[x])) for x in options.fp8}
    return replace(options, fp8=frozenset(x for x in options.fp8 if options.fp8 >= {*namesakes[x]}))
