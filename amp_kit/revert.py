"""`revert`: takes out of a model all that `convert` has put in."""

from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from amp_kit import _torch
from amp_kit.model import forward
from amp_kit.model.conversion import is_converted
from amp_kit.model.weights import GIVEN_DTYPES, Plan, flatten_rnns, plan_revert, set_values
from amp_kit.parallel import wrappers
from amp_kit.policy import CONVERTED
from amp_kit.step import ddp
from amp_kit.step.slot import slot_of

_Models = TypeVar("_Models")


def revert(model: _Models) -> _Models:
    """Undoes `convert` in place, and returns the model or the list of models.

    Each weight goes back to the dtype that it had, with the values of its master. One that has no
    master, such as a frozen one, comes back rounded. Gradients are dropped.
    """
    models: list[Any] = list(model) if isinstance(model, (list, tuple)) else [model]
    for each in models:
        if not isinstance(each, nn.Module):
            raise TypeError(
                f"revert takes a model or a list of models, not {type(each).__name__}. "
                "Pass the first of the three things that convert returned."
            )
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
    modules = list(dict.fromkeys(module for model in models for module in model.modules()))
    tensors = dict.fromkeys([*plan, *(p for model in models for p in model.parameters())])
    conversions = {slot.conversion for slot in map(slot_of, tensors) if slot is not None}
    for tensor in tensors:
        _give_back(tensor, plan.get(tensor, tensor.dtype))
    for conversion in conversions:
        conversion.release_rest_if_no_model_is_left()
    flatten_rnns(modules)
    for module in reversed(modules):
        _torch.remove_hooks(module, _is_ours)
        vars(module).pop(GIVEN_DTYPES, None)
        forward.uninstall(module)
        vars(module).pop(CONVERTED, None)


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


def _is_ours(hook: object) -> bool:
    return getattr(hook, "__module__", "").startswith("amp_kit.")
