"""Gives O1 on a CPU the operations that apex and CUDA's autocast compute in fp32.

The CPU's autocast leaves them in half. A function mode does it, and only in such a forward, since
kernels on the spare key would slow every power and sum of every other converted model.
"""

import contextlib
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from amp_kit import _torch
from amp_kit._torch import dispatcher
from amp_kit.formats import HALF_DTYPES
from amp_kit.model import operations
from amp_kit.model.casting import Function, Keywords, map_operands


def widened_if_listed(func: Function, args: Any, kwargs: Keywords) -> tuple[Any, Keywords]:
    """A call that names a dtype or an output keeps its operands."""
    is_listed = getattr(func, "__name__", None) in operations.FP32_LIST
    if not is_listed or not torch.is_autocast_enabled("cpu"):
        return args, kwargs
    names_dtype = any(isinstance(value, torch.dtype) for value in (*args, *kwargs.values()))
    if names_dtype or kwargs.get("out") is not None:
        return args, kwargs
    return map_operands(_widened, args), map_operands(_widened, kwargs)


def _widened(x: Tensor) -> Tensor:
    return x.float() if x.is_cpu and x.dtype in HALF_DTYPES else x


class _Fp32List(TorchFunctionMode):
    @dispatcher.never_compiled_at_all
    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: Keywords | None = None
    ) -> Any:
        args, kwargs = widened_if_listed(func, args, kwargs or {})
        return func(*args, **kwargs)


def in_eager_code() -> contextlib.AbstractContextManager[Any]:
    is_on = any(isinstance(mode, _Fp32List) for mode in _torch.function_modes())
    is_needed = torch.is_autocast_enabled("cpu") and not is_on
    return _Fp32List() if is_needed else contextlib.nullcontext()
