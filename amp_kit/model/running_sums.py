"""Casting rules for other operations whose kernels keep a long sum in half, as look-ups do.

A GPU rounds a cumulative sum after each term. It does the same in the backward pass of an
interpolation, and every device does in that of a sampled grid or a replicated edge.
"""

from typing import Any

from amp_kit.formats import HALF_DTYPES
from amp_kit.model.casting import (
    Function,
    Keywords,
    attempt,
    autocast_dtype,
    floats_in,
    in_fp32,
)
from amp_kit.model.lookups import FEW, argument, has_half_gradient, widened


def scan(func: Function, args: Any, kwargs: Keywords) -> Any:
    if _scans_in_half(args, kwargs):
        return rounded_once(func, args, kwargs)
    return func(*args, **kwargs)


def scan_in_place(func: Function, args: Any, kwargs: Keywords) -> Any:
    if _scans_in_half(args, kwargs):
        return args[0].copy_(in_fp32(func, args, kwargs))
    return func(*args, **kwargs)


def _scans_in_half(args: Any, kwargs: Keywords) -> bool:
    is_half = any(x.dtype in HALF_DTYPES and not x.is_cpu for x in floats_in(args, kwargs))
    return is_half and kwargs.get("dtype") is None


def upsample(func: Function, args: Any, kwargs: Keywords) -> Any:
    x = argument(args, kwargs, 0, "input")
    return (rounded_once if not x.is_cpu and has_half_gradient(x) else attempt)(func, args, kwargs)


def interpolate(func: Function, args: Any, kwargs: Keywords) -> Any:
    blends = argument(args, kwargs, 3, "mode") in ("linear", "bilinear", "trilinear", "bicubic")
    return (upsample if blends else attempt)(func, args, kwargs)


def pad(func: Function, args: Any, kwargs: Keywords) -> Any:
    replicates = argument(args, kwargs, 2, "mode") == "replicate"
    if replicates and any(width > FEW for width in argument(args, kwargs, 1, "pad")):
        return rounded_once(func, args, kwargs)
    return attempt(func, args, kwargs)


def rounded_once(func: Function, args: Any, kwargs: Keywords) -> Any:
    """Or not at all under autocast, which returns most of these in fp32."""
    floats = floats_in(args, kwargs)
    return (widened if floats and not autocast_dtype(floats[0]) else in_fp32)(func, args, kwargs)
