"""A fused rule's state for one weight, under torch's own keys in `optimizer.state`."""

from typing import Any

import torch
from torch import Tensor

from amp_kit.formats import Format
from amp_kit.ops import validate
from amp_kit.ops.backend import is_capturing
from amp_kit.parallel.shards import is_laid_out_like, laid_out_like, local
from amp_kit.step.slot import Slot

STEP = "step"


def is_fit(slot: Slot, state: dict[str, Any], keys: list[str], stored: Format) -> bool:
    """Whether a kernel can take this state as it is."""
    return all(_is_fit(slot.param, key, state.get(key), stored) for key in keys)


def _is_fit(p: Tensor, key: str, value: Any, stored: Format) -> bool:
    if not isinstance(value, Tensor):
        return False
    if key == STEP:
        return (value.shape, value.dtype, value.device) == ((), torch.float32, p.device)
    return is_laid_out_like(p, value, stored.dtype)


def fitted(slot: Slot, state: dict[str, Any], keys: list[str], stored: Format) -> dict[str, Tensor]:
    """What is missing from `state`, and what was loaded or edited, as the kernel needs it."""
    p, entries = slot.param, {}
    for key in keys:
        value = state.get(key)
        if isinstance(value, Tensor):
            _check(slot, key, value)
        if _is_fit(p, key, value, stored):
            continue
        if is_capturing(local(p).device):
            raise RuntimeError(
                "This step must make the optimizer's state, and each replay of a CUDA graph would "
                "make it again. Run the same step once before the capture."
            )
        if key == STEP:
            under_way = keys[0] != STEP and state.get(keys[0]) is not None
            count = torch.as_tensor(float(under_way) if value is None else value)
            entries[key] = count.to(p.device, torch.float32).reshape(())
        elif value is None:
            entries[key] = torch.zeros_like(p, dtype=stored.dtype)
        else:  # a moment that was reset to zeros_like(p) is half, where squares underflow
            entries[key] = laid_out_like(p, torch.as_tensor(value), stored.dtype)
    return entries


def _check(slot: Slot, key: str, value: Tensor) -> None:
    where = f"The optimizer's {key} for {slot.name!r}"
    validate.check_readable(local(value), where)
    if value.numel() != 1 if key == STEP else value.shape != slot.param.shape:
        raise ValueError(
            f"{where} has shape {tuple(value.shape)}, and the weight {tuple(slot.param.shape)}. "
            "After resizing a weight, resize its state too, or drop it: del optimizer.state[p]."
        )
