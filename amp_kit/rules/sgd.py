"""torch.optim.SGD."""

from typing import NamedTuple

import torch
from torch import Tensor

from amp_kit import _torch
from amp_kit.rules.base import Group, Rule, Tensors, rate


class Settings(NamedTuple):
    lr: Tensor | float
    weight_decay: float
    maximize: bool
    momentum: float
    dampening: float
    nesterov: bool


class Sgd(Rule):
    name = "sgd"
    optimizers = (torch.optim.SGD,)
    moments = ("momentum_buffer",)
    example = Settings(0.1, 0.01, False, 0.9, 0.1, False)

    def moments_in_use(self, group: Group) -> int:
        return 1 if group["momentum"] else 0

    def counts_steps(self, group: Group) -> bool:
        # torch tells the first step by a missing buffer. Here the host never learns whether a step
        # was skipped, so where the first one differs, it takes a count.
        return bool(group["momentum"] and group["dampening"])

    def settings(self, group: Group) -> Settings:
        decay, maximize = float(group["weight_decay"]), bool(group["maximize"])
        momentum, dampening = float(group["momentum"]), float(group["dampening"])
        return Settings(rate(group), decay, maximize, momentum, dampening, bool(group["nesterov"]))

    def apply(
        self, s: Settings, weights: Tensors, grads: Tensors, moments: list[Tensors], steps: Tensor
    ) -> tuple[Tensors, list[Tensors]]:
        if s.weight_decay:
            _torch.foreach_add_(grads, weights, alpha=s.weight_decay)
        if moments:
            intake = grads
            if s.dampening:  # torch does not dampen the first gradient
                shares = grads[0].new_full(steps.shape, 1 - s.dampening).masked_fill_(steps == 1, 1)
                intake = _torch.foreach_mul(grads, shares.unbind())
            moments = [_torch.foreach_mul(moments[0], s.momentum)]
            _torch.foreach_add_(moments[0], intake)
            if s.nesterov:
                _torch.foreach_add_(grads, moments[0], alpha=s.momentum)
            else:
                grads = moments[0]
        moves = _torch.foreach_mul(grads, -s.lr)
        _torch.foreach_add_(moves, weights)
        return moves, moments
