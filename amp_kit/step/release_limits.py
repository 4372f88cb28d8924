"""What `release_grads` rules out in a model, optimizer or loop. `Recipe` checks the options."""

import weakref
from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from amp_kit import _torch
from amp_kit.parallel import wrappers
from amp_kit.recipe import HELD_TWICE
from amp_kit.rules import RULES, rule_for
from amp_kit.step.kinds import needs_one_of
from amp_kit.step.slot import slot_of

# The steppers that have had a gradient, and whose step() has not come yet.
open_rounds: "weakref.WeakSet[object]" = weakref.WeakSet()

SECOND_BACKWARD = (
    "With release_grads, weights are stepped during backward, so gradients cannot add up. Call "
    "step() after each backward pass, also after one that failed. For a weight that reentrant "
    "checkpoints share, pass use_reentrant=False. To accumulate, convert without release_grads."
)
_SKIPPED = "Calling step() again ends this round as a skipped one."
GRADIENTS_CHANGED = (
    "Gradients were dropped or assigned between backward and step(), as by model.zero_grad(), but "
    "release_grads had already used most of them. Change a gradient in weight.register_hook, or "
    f"convert without release_grads. {_SKIPPED}"
)
SETTINGS_CHANGED = (
    "The optimizer's settings were changed between backward and step(), but release_grads had "
    "stepped weights with the old ones. Step a scheduler after the optimizer, and change settings "
    f"before the backward pass. {_SKIPPED}"
)
NO_WHOLE_GRADIENT = (
    "{} needs all gradients at once, and release_grads frees them during backward. "
    "last_step.grad_norms has their norms. To clip, convert without release_grads."
)
ZEROS_KEPT = (
    "release_grads frees every gradient, so there are none to fill with zeros. "
    "Call zero_grad() without set_to_none=False."
)


def check_releasable(models: list[nn.Module], optimizers: list[Optimizer]) -> None:
    for optimizer in optimizers:
        rule = rule_for(optimizer)
        if rule is None or not rule.is_elementwise:
            needs = needs_one_of((each for each in RULES if each.is_elementwise), optimizer)
            raise ValueError(f"release_grads steps a few weights at a time, which {needs}")
        params = [p for group in optimizer.param_groups for p in group["params"]]
        if any(slot is not None and slot.is_trained for slot in map(slot_of, params)):
            raise ValueError(HELD_TWICE)
    trained = [p for each in optimizers for group in each.param_groups for p in group["params"]]
    wrappers.check_averaged_in_backward(models, trained)


def check_backward_pass() -> None:
    if torch.is_grad_enabled():
        raise RuntimeError(
            "backward(create_graph=True) builds a graph on weights that release_grads would step "
            "at once. Use torch.autograd.grad(..., create_graph=True), which steps nothing."
        )
    if _torch.is_in_compiled_autograd():
        raise RuntimeError(
            "Compiled autograd may reorder the reads of a weight and its step. Turn it off, or "
            "convert without release_grads. torch.compile by itself works."
        )


def refuse_mid_round(tensors: Iterable[Tensor], action: str) -> None:
    slots = filter(None, map(slot_of, tensors)) if open_rounds else ()
    if any(slot.arrivals.claimant in open_rounds for slot in slots):
        raise mid_round(action)


def mid_round(action: str) -> RuntimeError:
    return RuntimeError(
        f"{action} cannot come between backward and step(), since release_grads has stepped "
        "some of the weights by then. Call step() first, also after a backward pass that "
        "failed. To keep a backward pass from training a weight, freeze it or pass inputs=."
    )


def explain_stale_read(error: RuntimeError) -> None:
    """Autograd's own words would send the user looking for an operation in place."""
    if open_rounds and "modified by an inplace operation" in str(error):
        raise RuntimeError(
            "The backward pass needs a tensor that has been written to. If that is a weight which "
            "release_grads has stepped, the forward used weight.detach() before the weight itself. "
            "Use weight.detach().clone() there, or convert without release_grads."
        ) from error
