"""torchao's FP8 product, made to take any shape and to run amid the casting rules."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchao.float8 import Float8LinearConfig, convert_to_float8_training
from torchao.float8.float8_linear import matmul_with_hp_or_float8_args as TorchaoProduct

from amp_kit._torch import dispatcher
from amp_kit.model import hardware
from amp_kit.model.fp8.shards import on_shards
from amp_kit.parallel.shards import is_dtensor


def _settings(emulate: bool) -> tuple[Any, Any]:
    """Through torchao's own entry point, which also works around a fault in Triton."""
    config = Float8LinearConfig(emulate=emulate)
    layer = convert_to_float8_training(nn.Linear(1, 1, device="meta"), config=config)
    return layer.linear_mm_config, layer.config


_NATIVE, _EMULATED = _settings(emulate=False), _settings(emulate=True)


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
    settings = _NATIVE if hardware.has_fp8(x.device) else _EMULATED
    result: Tensor = _Product.apply(left, right.t(), *settings)  # type: ignore[no-untyped-call]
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
    @staticmethod
    def forward(ctx: Any, *args: Any) -> Any:
        with dispatcher.operands_as_given():
            return TorchaoProduct.forward(ctx, *args).detach()  # a view could not be written to

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        with dispatcher.operands_as_given():
            if not torch.is_grad_enabled():
                return TorchaoProduct.backward(ctx, grad)
            # With create_graph, as for a gradient penalty. torchao's backward has no derivative.
            x, transposed_weight = ctx.saved_tensors
            return grad @ transposed_weight.t().to(grad.dtype), x.t() @ grad, None, None
