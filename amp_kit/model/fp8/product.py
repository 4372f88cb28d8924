"""torchao's FP8 product, made to take any shape and to run amid the casting rules."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchao.float8 import Float8LinearConfig, GemmInputRole, convert_to_float8_training
from torchao.float8.float8_scaling_utils import hp_tensor_to_float8_dynamic

from amp_kit import _torch
from amp_kit._torch import dispatcher
from amp_kit.model import hardware
from amp_kit.model.fp8.shards import on_shards
from amp_kit.parallel.shards import is_dtensor


class _Casts:
    """Those of torchao's own layer. `torch.mm` of two of their results is its FP8 product."""

    def __init__(self, emulate: bool) -> None:
        config = Float8LinearConfig(emulate=emulate)
        # This entry point also works around a fault in Triton.
        layer = convert_to_float8_training(nn.Linear(1, 1, device="meta"), config=config)

        def cast(settings: Any, role: Any) -> Callable[[Tensor], Tensor]:
            return functools.partial(
                hp_tensor_to_float8_dynamic,
                float8_dtype=settings.target_dtype,
                linear_mm_config=layer.linear_mm_config,
                gemm_input_role=role,
            )

        self.input = cast(config.cast_config_input, GemmInputRole.INPUT)
        self.weight = cast(config.cast_config_weight, GemmInputRole.WEIGHT)
        self.gradient = cast(config.cast_config_grad_output, GemmInputRole.GRAD_OUTPUT)


_NATIVE, _EMULATED = _Casts(emulate=False), _Casts(emulate=True)


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def linear(x: Tensor, weight: Tensor) -> Tensor:
    """`x @ weight.T` in the dtype of `x`. Each operand gets a scale from its largest value.

    An inf or NaN spoils that scale, and so the whole result. It is never clamped to a number.
    """
    return on_shards(_padded_linear, x, weight) if is_dtensor(x) else _padded_linear(x, weight)


def _padded_linear(x: Tensor, weight: Tensor) -> Tensor:
    """Zeros change neither a scale nor a sum."""
    matrix = x.unsqueeze(0).flatten(0, -2)
    left, right = _padded(matrix), _padded(weight)
    casts = _NATIVE if hardware.has_fp8(x.device) else _EMULATED
    result: Tensor = _Product.apply(left, right, casts)  # type: ignore[no-untyped-call]
    if left is not matrix or right is not weight:
        result = result.narrow(0, 0, matrix.shape[0]).narrow(1, 0, weight.shape[0]).contiguous()
    return result.view(*x.shape[:-1], weight.shape[0])


def _padded(matrix: Tensor) -> Tensor:
    """Each size is summed over in one of three products. An empty tensor would have no scale."""
    tile = hardware.FP8_TILE
    rows, columns = (torch.sym_max((n + tile - 1) // tile, 1) * tile - n for n in matrix.shape)
    # A symbolic size is padded without a look at it, so one graph serves any number of rows.
    is_whole = all(isinstance(missing, int) and not missing for missing in (rows, columns))
    return matrix if is_whole else F.pad(matrix, (0, columns, 0, rows))


class _Product(torch.autograd.Function):
    """Unlike torchao's, it saves and computes nothing for a gradient that nobody needs."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, casts: _Casts) -> Tensor:
        for_x, for_weight, _ = ctx.needs_input_grad
        ctx.casts = casts
        ctx.save_for_backward(x if for_weight else None, weight if for_x else None)
        with dispatcher.operands_as_given():
            return torch.mm(casts.input(x), casts.weight(weight.t()))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        x, weight = ctx.saved_tensors
        with dispatcher.operands_as_given():
            # torchao's tensors have no derivative, as a gradient penalty needs, and no batches.
            if torch.is_grad_enabled() or dispatcher.is_in_transform() or _torch.is_batched(grad):
                weight = None if weight is None else weight.to(grad.dtype)
            else:
                grad = ctx.casts.gradient(grad)
                x = None if x is None else ctx.casts.input(x)
                weight = None if weight is None else ctx.casts.weight(weight.t()).t()
            of_x = None if weight is None else torch.mm(grad, weight)
            return of_x, None if x is None else torch.mm(grad.t(), x), None
