"""Each way to clip gradients and take an AdamW step, at its fastest settings."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import eight_bit
import torch
from torch import Tensor, nn
from torch.nn.utils import clip_grad_norm_

import amp_kit

ADAMW = {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.1}
MAX_NORM = 1.0
_adamw = partial(torch.optim.AdamW, **ADAMW)


class Stepper(NamedTuple):
    params: list[Tensor]
    step: Callable[[], object]
    precise: Callable[[Tensor], Tensor] = Tensor.detach  # a weight with all its bits


class Entrant(NamedTuple):
    build: Callable[[list[Tensor]], Stepper]
    tolerance: float = 1e-3  # of the relative error in its update
    moved: float | None = None  # the bytes a parameter that amp_kit's two passes read and write


def _copies(weights: list[Tensor], dtype: torch.dtype) -> list[Tensor]:
    return [nn.Parameter(weight.to(dtype, copy=True)) for weight in weights]


def _clipped(params: list[Tensor], optimizer: Any, foreach: bool | None = True) -> Callable:
    def step() -> None:
        clip_grad_norm_(params, MAX_NORM, foreach=foreach)
        optimizer.step()

    return step


def torch_default(weights: list[Tensor], dtype: torch.dtype = torch.float32) -> Stepper:
    params = _copies(weights, dtype)
    return Stepper(params, _clipped(params, torch.optim.AdamW(params, **ADAMW), foreach=None))


def torch_fused(weights: list[Tensor]) -> Stepper:
    params = _copies(weights, torch.float32)
    return Stepper(params, _clipped(params, torch.optim.AdamW(params, **ADAMW, fused=True)))


def torch_foreach(weights: list[Tensor], optimizer: Callable, clips: bool) -> Stepper:
    params = _copies(weights, torch.float32)
    return Stepper(params, _clipped(params, optimizer(params)) if clips else optimizer(params).step)


def torch_grad_scaler(weights: list[Tensor]) -> Stepper:
    params = _copies(weights, torch.float32)
    optimizer = torch.optim.AdamW(params, **ADAMW, fused=True)
    # At 1, gradients that are unscaled again and again keep their size. The work is the same.
    scaler = torch.amp.GradScaler(params[0].device.type, init_scale=1.0, growth_interval=10**9)
    scaler.scale(torch.ones((), device=params[0].device))

    def step() -> None:
        scaler.unscale_(optimizer)
        clip_grad_norm_(params, MAX_NORM, foreach=True)
        scaler.step(optimizer)
        scaler.update()

    return Stepper(params, step)


def torch_compiled(weights: list[Tensor]) -> Stepper:
    params = _copies(weights, torch.float32)
    return Stepper(params, torch.compile(_clipped(params, torch.optim.AdamW(params, **ADAMW))))


def deepspeed(weights: list[Tensor]) -> Stepper:
    from deepspeed.ops.adam import DeepSpeedCPUAdam, FusedAdam

    params = _copies(weights, torch.float32)
    adamw = DeepSpeedCPUAdam if params[0].is_cpu else FusedAdam
    return Stepper(params, _clipped(params, adamw(params, **ADAMW)))


def optimi(weights: list[Tensor]) -> Stepper:
    from optimi import AdamW

    params = _copies(weights, torch.bfloat16)
    optimizer = AdamW(params, **ADAMW, kahan_sum=True)
    return Stepper(
        params,
        _clipped(params, optimizer),
        lambda p: p.detach().float() + optimizer.state[p]["kahan_comp"],
    )


def colossalai(weights: list[Tensor]) -> Stepper:
    from colossalai.amp.naive_amp.mixed_precision_optimizer import MixedPrecisionOptimizer

    params = _copies(weights, torch.bfloat16)
    inner = torch.optim.AdamW(params, **ADAMW, fused=True)
    optimizer = MixedPrecisionOptimizer(inner, precision="bf16", max_norm=MAX_NORM)

    def step() -> None:
        grads = [p.grad for p in params]
        optimizer.step()
        for p, grad in zip(params, grads, strict=True):  # it takes them away
            p.grad = grad

    return Stepper(params, step, lambda p: optimizer.working_to_master_map[p].detach())


def eight_bit_peer(weights: list[Tensor], optimizer: Callable) -> Stepper:
    params = _copies(weights, torch.bfloat16)
    return Stepper(params, _clipped(params, optimizer(params, **ADAMW)))


def flashoptim(weights: list[Tensor]) -> Stepper:
    from flashoptim import reconstruct_fp32_param

    params = _copies(weights, torch.bfloat16)
    optimizer = eight_bit.flashoptim(params, **ADAMW)
    return Stepper(
        params,
        _clipped(params, optimizer),
        lambda p: reconstruct_fp32_param(p.detach(), optimizer.state[p]["error_bits"]),
    )


def ours(weights: list[Tensor], optimizer: Callable = _adamw, **options: Any) -> Stepper:
    model = nn.ParameterList(_copies(weights, torch.float32))
    inner = optimizer(model.parameters())
    options = {"max_grad_norm": MAX_NORM} | options
    _, converted, _ = amp_kit.convert(model, inner, dtype="bf16", **options)
    return Stepper(list(model), converted.step, converted.master)


def _int8(masters: str, weight_bytes: int) -> Entrant:
    moments = 2 * (1 + 1 / 64)  # a byte each, and a byte of scale for each block
    build = partial(ours, master_weights=masters, state_dtype="int8")
    return Entrant(build, 0.1, moved=4 + 2 * (weight_bytes + moments))


_stochastic = partial(ours, master_weights="stochastic")
# The gradient is read twice (4), the weight and all behind it read and written once. A floor must
# not reward waste, so it leaves out the read of the half weight beside an fp32 master.
ENTRANTS = {
    "torch default": Entrant(torch_default),
    "torch fused": Entrant(torch_fused),
    "torch fused, GradScaler": Entrant(torch_grad_scaler),
    "torch.compile": Entrant(torch_compiled),
    "DeepSpeed": Entrant(deepspeed),
    "optimi Kahan": Entrant(optimi, 0.02),
    "ColossalAI": Entrant(colossalai),
    "bitsandbytes": Entrant(partial(eight_bit_peer, optimizer=eight_bit.bitsandbytes), 0.1),
    "torchao": Entrant(partial(eight_bit_peer, optimizer=eight_bit.torchao), 0.1),
    "FlashOptim": Entrant(flashoptim, 0.1),
    "FlashOptim, no masters": Entrant(
        partial(eight_bit_peer, optimizer=eight_bit.flashoptim_without_masters), 0.1
    ),
    "amp_kit": Entrant(ours, moved=30),
    "amp_kit split": Entrant(partial(ours, master_weights="split"), moved=28),
    "amp_kit split8": Entrant(partial(ours, master_weights="split8"), moved=26),
    "amp_kit stochastic": Entrant(_stochastic, 0.1, moved=24),
    "amp_kit 8 bytes": Entrant(partial(_stochastic, state_dtype=torch.bfloat16), 0.1, moved=16),
    "amp_kit int8": _int8("fp32", 5),  # the mean of 4 bytes read and 6 written
    "amp_kit int8 split": _int8("split", 4),
    "amp_kit int8 split8": _int8("split8", 3),
    "amp_kit int8 stochastic": _int8("stochastic", 2),
}
