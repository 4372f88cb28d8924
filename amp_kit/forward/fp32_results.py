"""The casting rules under which sums, exponentials and logarithms return fp32.

Each table maps an operation's name to the rule that takes the place of its usual one. By name,
since torch.compile cannot guard on the function behind `**`.
"""

from typing import Any

import torch
from torch import Tensor

from amp_kit import _torch
from amp_kit._torch import dispatcher
from amp_kit.forward import running_sums
from amp_kit.forward.casting import (
    CastingRule,
    Function,
    Keywords,
    argument,
    autocast_dtype,
    autocast_promote,
    floats_in,
    in_fp32,
    is_recorded,
    names_dtype,
    promote,
)
from amp_kit.forward.state import is_in_fp32_region
from amp_kit.ops.formats import HALF_DTYPES

# These take a `dtype`, with which a GPU needs no fp32 copy of the operand.
_WITH_DTYPE = "sum nansum prod cumsum cumprod log_softmax vector_norm"
_SUMS = """logsumexp logcumsumexp std var norm matrix_norm frobenius_norm dist pairwise_distance
    renorm"""
_EXPONENTIALS = """exp expm1 log log10 log2 log1p softplus cosh sinh tan acos arccos asin arcsin
    erfinv __rpow__"""
_POWERS = "pow __pow__ square"
_RECIPROCALS = "reciprocal __rtruediv__ __rdiv__"
# Autocast does not list these, but they get fp32 there from an embedding or a norm.
_MEANS = "mean nanmean"
_KIN = """std_mean var_mean trace exp2 logaddexp logaddexp2 xlogy xlog1py entr logit log_sigmoid
    logsigmoid lgamma gammaln digamma psi atanh arctanh acosh arccosh asinh arcsinh
    sum_to_size mvlgamma multigammaln trapz trapezoid cumulative_trapezoid"""
_SOFTMAXES = "softmax softmin gumbel_softmax"
_POOLED_POWERS = "local_response_norm lp_pool1d lp_pool2d lp_pool3d"
# apex also has gelu, which cannot overflow, and CUDA's autocast has not.
_ONLY_IN_O1 = """rsqrt layer_norm group_norm rms_norm grid_sample grid_sampler interpolate
    upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_linear1d upsample_bilinear2d
    upsample_trilinear3d upsample_bicubic2d"""


def _has_half(args: Any, kwargs: Keywords) -> bool:
    """A call that names a dtype gets what it asks for."""
    has_half = any(x.dtype in HALF_DTYPES for x in floats_in(args, kwargs))
    return has_half and not names_dtype(args, kwargs)


def _widened(func: Function, args: Any, kwargs: Keywords) -> Any:
    return in_fp32(func, args, kwargs) if _has_half(args, kwargs) else func(*args, **kwargs)


def _summed_in_fp32(func: Function, args: Any, kwargs: Keywords) -> Any:
    if argument(args, kwargs, 0, "input" if "x" not in kwargs else "x").dtype not in HALF_DTYPES:
        return func(*args, **kwargs)
    if names_dtype(args, kwargs) or (len(args) > 2 and args[-1] is None):
        return _widened(func, args, kwargs)
    return func(*args, **(kwargs | {"dtype": torch.float32}))


def _widened_from_fp16(func: Function, args: Any, kwargs: Keywords) -> Any:
    """It rounds once, as a multiplication does, so only fp16's range is at stake."""
    is_fp16 = argument(args, kwargs, 0, "input").dtype == torch.float16
    return in_fp32(func, args, kwargs) if is_fp16 else func(*args, **kwargs)


def _power(func: Function, args: Any, kwargs: Keywords) -> Any:
    """With a tensor in the exponent, it is an exponential."""
    is_exponential = isinstance(argument(args, kwargs, 1, "exponent"), Tensor)
    return (_widened if is_exponential else _widened_from_fp16)(func, args, kwargs)


def _softmax(func: Function, args: Any, kwargs: Keywords) -> Any:
    """Attention's scores are a large stack of matrices, which a product would round next."""
    if argument(args, kwargs, 0, "input" if "logits" not in kwargs else "logits").dim() > 2:
        return func(*args, **kwargs)
    return _widened(func, args, kwargs)


def _positions(func: Function, args: Any, kwargs: Keywords) -> Any:
    """The dtype is copied from an activation that autocast has in fp32. bf16 counts only to 256."""
    is_half = kwargs.get("dtype") in HALF_DTYPES
    return func(*args, **(kwargs | {"dtype": torch.float32} if is_half else kwargs))


def _under_cpu_autocast(func: Function, args: Any, kwargs: Keywords) -> Any:
    floats = floats_in(args, kwargs)
    if floats and floats[0].is_cpu and autocast_dtype(floats[0]) and _has_half(args, kwargs):
        return in_fp32(func, args, kwargs)
    return autocast_promote(func, args, kwargs)


def _norm_to_half(func: Function, args: Any, kwargs: Keywords) -> Any:
    half, result = _half_to_return(args, kwargs), promote(func, args, kwargs)
    return result if half is None else result.to(half)


def _layer_norm_to_half(func: Function, args: Any, kwargs: Keywords) -> Any:
    """It ignores a shift, so an input that is centred first can be rounded without harm.

    Backward then saves and reads half as much. In fp16 that input might not fit.
    """
    half = _half_to_return(args, kwargs)
    if half is None:
        return running_sums.layer_norm(func, args, kwargs)
    if half == torch.float16 or len(args) < 2 or args[0].is_nested:
        return _norm_to_half(func, args, kwargs)
    x, dims = args[0], len(args[1]) if isinstance(args[1], (list, tuple)) else 1
    return running_sums.layer_norm(func, (_centred(x, dims), *args[1:]), kwargs)


def _centred(x: Tensor, dims: int) -> Any:
    mean = x.detach().mean(tuple(range(-dims, 0)), keepdim=True)
    is_traced = is_recorded() or dispatcher.is_in_transform() or _torch.is_in_forward_ad()
    if is_traced or hasattr(x, "device_mesh"):
        return (x - mean).bfloat16()
    return _Centred.apply(x, mean)  # type: ignore[no-untyped-call]


def _half_to_return(args: Any, kwargs: Keywords) -> torch.dtype | None:
    """For an fp32 input, unless the forward has turned autocast on or off by itself."""
    x, weight = argument(args, kwargs, 0, "input"), argument(args, kwargs, 2, "weight")
    if x.dtype != torch.float32 or weight is None or weight.dtype not in HALF_DTYPES:
        return None
    return None if autocast_dtype(x) or is_in_fp32_region() else weight.dtype


class _Centred(torch.autograd.Function):
    """`(x - mean).bfloat16()` in one pass over the memory."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, mean: Tensor) -> Tensor:
        out = torch.empty_like(x, dtype=torch.bfloat16, memory_format=torch.contiguous_format)
        return torch.sub(x, mean, out=out)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad.float(), None


def _table(names: dict[CastingRule, str]) -> dict[str, CastingRule]:
    return {
        family + name: rule
        for rule, listed in names.items()
        for name in listed.split()
        for family in ("", "linalg_", "special_")
    }


RANGES = torch.arange, torch.linspace, torch.logspace
SELECTIVE = _table(
    {
        _summed_in_fp32: f"{_WITH_DTYPE} {_MEANS}",
        _widened: f"{_SUMS} {_EXPONENTIALS} {_KIN}",
        _power: _POWERS,
        _widened_from_fp16: f"{_RECIPROCALS} {_POOLED_POWERS}",
        _softmax: _SOFTMAXES,
        _positions: " ".join(make.__name__ for make in RANGES),
        _layer_norm_to_half: "layer_norm",
        _norm_to_half: "group_norm rms_norm",
    }
)
# What apex and CUDA's autocast compute in fp32, and the CPU's autocast does not.
_IN_O1 = _WITH_DTYPE, _SUMS, _EXPONENTIALS, _POWERS, _RECIPROCALS, _POOLED_POWERS, _SOFTMAXES
O1 = _table({_under_cpu_autocast: " ".join([*_IN_O1, _ONLY_IN_O1])})
