"""`revert`: takes out of a model all that `convert` has put in."""

from typing import TypeVar

import torch
from torch import Tensor, nn

from amp_kit.model.conversion import is_converted, listed_models, modules_of
from amp_kit.model.plain import strip
from amp_kit.model.weights import Plan, flatten_rnns, plan_revert, set_values
from amp_kit.parallel import wrappers
from amp_kit.step import ddp
from amp_kit.step.release_limits import refuse_mid_round
from amp_kit.step.slot import slot_of
from amp_kit.step.twins import refuse_twins

_Models = TypeVar("_Models")


def revert(model: _Models) -> _Models:
    """Undoes `convert` in place, and returns the model or the list of models.

    Each weight goes back to the dtype that it had, with the values of its master. One that has no
    master, such as a frozen one, comes back rounded. Gradients are dropped.
    """
    models = listed_models(model, "revert")
    for each in models:
        refuse_twins(each.parameters(), "revert")
        refuse_mid_round(each.parameters(), "revert")
        if not is_converted(each):
            raise ValueError(
                f"This {type(each).__name__} is not converted, so there is nothing to revert."
            )
    plan = plan_revert(models)
    wrappers.check_revertible(models, plan, ddp.BeforeForward)
    undo(models, plan)
    wrappers.rebuild_ddp(models, plan)
    return model


@torch.inference_mode(False)
def undo(models: list[nn.Module], plan: Plan) -> None:
    """A model's own marks go last, so that a call that was interrupted can be made again."""
    modules = modules_of(models)
    tensors = dict.fromkeys([*plan, *(p for model in models for p in model.parameters())])
    conversions = {slot.conversion for slot in map(slot_of, tensors) if slot is not None}
    for tensor in tensors:
        _give_back(tensor, plan.get(tensor, tensor.dtype))
    for conversion in conversions:
        conversion.release_rest_if_no_model_is_left()
    flatten_rnns(modules)
    for module in reversed(modules):
        strip(module)


def _give_back(tensor: Tensor, dtype: torch.dtype) -> None:
    tensor.grad = None  # it may carry the loss scale
    if (slot := slot_of(tensor)) is not None:
        slot.follow_cast()
    if dtype != tensor.dtype or tensor.grad_dtype != dtype:
        set_values(tensor, (tensor.detach() if slot is None else slot.value()).to(dtype))
        if tensor.grad_dtype is None and slot is not None:  # as `unscale_` leaves it
            tensor.grad_dtype = dtype
    if slot is not None:
        slot.conversion.release(slot)
