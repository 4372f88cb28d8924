"""Stops an optimizer that is not converted from training a converted model quietly, and badly."""

import functools
import warnings
import weakref
from typing import Any

from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from amp_kit import _torch
from amp_kit.formats import HALF_DTYPES
from amp_kit.rules import rule_for
from amp_kit.step.exchange import running_exchanges
from amp_kit.step.header import HEADER
from amp_kit.step.saved_blocks import decode_loaded
from amp_kit.step.slot import slot_of
from amp_kit.step.twins import refuse_expired_twins
from amp_kit.step.wrapper import OptimizerWrapper, is_wrapped

_cleared: "weakref.WeakSet[Optimizer]" = weakref.WeakSet()  # so that each pays only once


def watch_plain_optimizers() -> None:
    """After each conversion, and each `full_precision` block."""
    _cleared.clear()
    _install_hook()


@functools.cache
def _install_hook() -> None:
    register_optimizer_step_pre_hook(_torch.outside_compile(_before_step))


def _before_step(optimizer: Optimizer, *_: Any) -> None:
    if isinstance(optimizer, OptimizerWrapper):
        return
    if is_wrapped(optimizer):
        if rule_for(optimizer) is None:  # its own step, by way of its base class's
            return
        raise RuntimeError(
            "This step was taken from the optimizer before convert, and knows nothing of masters "
            "or the loss scale. Take it from the optimizer that convert returned."
        )
    # A converted optimizer's groups are marked, also when seen through a trainer's wrapper.
    plain = [group for group in optimizer.param_groups if group.get(HEADER, ()) is not None]
    if not plain or optimizer in _cleared:
        return
    refuse_expired_twins(p for group in plain for p in group["params"])
    trained = (slot_of(p) for group in plain for p in group["params"] if p.requires_grad)
    slots = [slot for slot in trained if slot is not None and slot.conversion.by_convert]
    if any(slot.param.dtype in HALF_DTYPES and slot.master_option for slot in slots):
        raise RuntimeError(
            f"A plain {type(optimizer).__name__} is about to update half weights of a converted "
            "model, without masters. Use the optimizer that convert returned, or for a new one "
            "amp_kit.AMPOptimizer(optimizer). With Hugging Face's Trainer, call "
            "amp_kit.integrations.transformers.attach(trainer) in place of convert, or pass "
            "optimizers=(optimizer, None)."
        )
    if any(HEADER in group for group in plain):
        decode_loaded(optimizer)
    _cleared.add(optimizer)
    if any(running_exchanges()):  # it works for a converted optimizer, which has unscaled
        return
    if any(conversion.recipe.scales_loss for conversion in {slot.conversion for slot in slots}):
        warnings.warn(  # no error, since it may have a loss of its own
            f"A plain {type(optimizer).__name__} is about to update weights of a converted model "
            "or criterion. Gradients from optimizer.backward(loss) carry the loss scale, and it "
            "will not remove that. Without it, fp16 loses small gradients. Use the optimizer "
            "that convert returned, and convert all optimizers together: convert(model, [a, b]).",
            stacklevel=2,
        )
