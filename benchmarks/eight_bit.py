"""The peers' AdamW with 8-bit moments, for bf16 weights. None of them clips by itself."""

import warnings
from typing import Any

from torch import Tensor
from torch.optim import Optimizer


def bitsandbytes(params: list[Tensor], **settings: Any) -> Optimizer:
    """It has no masters, and rounds weights to the nearest."""
    from bitsandbytes.optim import AdamW8bit

    return AdamW8bit(params, **settings)


def torchao(params: list[Tensor], **settings: Any) -> Optimizer:
    from torchao.optim import AdamW8bit

    return AdamW8bit(params, **settings, bf16_stochastic_round=True)


def flashoptim(params: list[Tensor], **settings: Any) -> Optimizer:
    """Its masters have 24 bits by default, as split8 has."""
    if not params[0].is_cuda:
        raise NotImplementedError("it needs CUDA")
    from flashoptim import FlashAdamW, optimizers

    # This kernel only makes the first, zero moments. Tuning it for each size would take seconds,
    # and the tuner's buffer would count as FlashOptim's memory.
    del optimizers._triton_quantize_kernel.configs[1:]
    return FlashAdamW(params, **settings)


def flashoptim_without_masters(params: list[Tensor], **settings: Any) -> Optimizer:
    """Its fastest form, which loses small updates as bitsandbytes does."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "master_weight_bits=None")
        return flashoptim(params, **settings, master_weight_bits=None)
