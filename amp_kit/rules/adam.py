"""torch.optim.Adam and AdamW."""

from typing import NamedTuple

import torch
from torch import Tensor

from amp_kit import _torch
from amp_kit.rules.base import Group, Rule, Tensors, rate


class Settings(NamedTuple):
    lr: Tensor | float
    weight_decay: float
    maximize: bool
    beta1: float
    beta2: float
    eps: float
    decoupled: bool


class Adam(Rule):
    name = "adam"
    optimizers = (torch.optim.Adam, torch.optim.AdamW)
    moments = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")
    squares = moments[1:]
    example = Settings(0.1, 0.01, False, 0.9, 0.99, 1e-8, True)

    def moments_in_use(self, group: Group) -> int:
        return 3 if group["amsgrad"] else 2

    def counts_steps(self, group: Group) -> bool:
        return True

    def settings(self, group: Group) -> Settings:
        beta1, beta2 = map(float, group["betas"])
        decay, decoupled = float(group["weight_decay"]), bool(group["decoupled_weight_decay"])
        maximize, eps = bool(group["maximize"]), float(group["eps"])
        return Settings(rate(group), decay, maximize, beta1, beta2, eps, decoupled)

    def apply(
        self, s: Settings, weights: Tensors, grads: Tensors, moments: list[Tensors], steps: Tensor
    ) -> tuple[Tensors, list[Tensors]]:
        if s.weight_decay and s.decoupled:
            weights = _torch.foreach_mul(weights, 1 - s.lr * s.weight_decay)
        elif s.weight_decay:
            _torch.foreach_add_(grads, weights, alpha=s.weight_decay)
        means = _torch.foreach_lerp(moments[0], grads, 1 - s.beta1)
        squares = _torch.foreach_mul(moments[1], s.beta2)
        _torch.foreach_addcmul_(squares, grads, grads, 1 - s.beta2)
        moments = [means, squares, *(_torch.foreach_maximum(top, squares) for top in moments[2:])]

        dtype = weights[0].dtype
        denominators = _torch.foreach_sqrt(moments[-1])
        _torch.foreach_mul_(denominators, (1 - s.beta2**steps).rsqrt().to(dtype).unbind())
        _torch.foreach_add_(denominators, s.eps)
        moves = _torch.foreach_div(means, denominators)
        _torch.foreach_mul_(moves, (-s.lr / (1 - s.beta1**steps)).to(dtype).unbind())
        _torch.foreach_add_(moves, weights)
        return moves, moments
