"""The casting rule of `embedding_bag`, a look-up that lacks some gradients in bf16 on CUDA."""

from typing import Any

import torch
import torch.nn.functional as F

from amp_kit import _torch
from amp_kit.formats import HALF_DTYPES
from amp_kit.model.casting import Function, Keywords, promote
from amp_kit.model.lookups import apply_max_norm, has_half_gradient, look_up, widened

_SHARED = "scale_grad_by_freq mode sparse per_sample_weights include_last_offset padding_idx"
_OF_FUNCTION = f"input weight offsets max_norm norm_type {_SHARED}".split()
_OF_OPERATOR = f"weight indices offsets {_SHARED}".split()
_MAX = ("max", 2)  # as the function and the operator name that mode


def embedding_bag(func: Function, args: Any, kwargs: Keywords) -> Any:
    if func is F.embedding_bag:
        apply_max_norm(func, args, kwargs)
    names = _OF_FUNCTION if func is F.embedding_bag else _OF_OPERATOR
    given = {names[position]: value for position, value in enumerate(args)} | kwargs
    weight, scales = given["weight"], given.get("per_sample_weights")
    is_sparse, lacks_gradient = given.get("sparse"), _lacks_gradient(given)
    if scales is not None and weight.dtype in HALF_DTYPES:
        # A sparse gradient cannot pass through a cast of the table, and a frozen table needs none.
        is_cast = lacks_gradient or scales.dtype != weight.dtype
        if is_cast and (is_sparse or not weight.requires_grad) and not scales.is_nested:
            return _from_rows(func, given)
    if lacks_gradient:
        return widened(func, args, kwargs)
    return (promote if is_sparse else look_up)(func, args, kwargs)


def _lacks_gradient(given: Keywords) -> bool:
    """CUDA has none in bf16 for a maximum, nor for the per-sample weights."""
    weight = given["weight"]
    trained = weight if given.get("mode") in _MAX else given.get("per_sample_weights")
    if trained is None or weight.dtype != torch.bfloat16 or weight.is_cpu:
        return False
    return has_half_gradient(trained) or _torch.is_jit_tracing()


def _from_rows(func: Function, given: Keywords) -> Any:
    """A weighted sum in fp32, over a table of just the rows that it reads."""
    name = "input" if func is F.embedding_bag else "indices"
    weight, index = given["weight"], given[name]
    skipped = -1 if given.get("padding_idx") is None else given["padding_idx"] % len(weight)
    by_frequency, is_sparse = given.get("scale_grad_by_freq", False), given.get("sparse", False)
    rows = torch.embedding(weight, index.flatten(), skipped, by_frequency, is_sparse)
    places = torch.arange(index.numel(), dtype=index.dtype, device=index.device)
    changed = {name: places.view(index.shape), "sparse": False, "scale_grad_by_freq": False}
    changed["weight"] = rows.masked_fill(index.reshape(-1, 1) == skipped, 0)
    changed |= {key: None for key in ("max_norm", "padding_idx") if key in given}
    return widened(func, (), given | changed)
