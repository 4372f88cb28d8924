"""Whole steps beside plain torch, on any device. It needs nothing but torch."""

import copy
from functools import partial

import torch
from torch import nn

import amp_kit

ADAMW = partial(torch.optim.AdamW, lr=0.01, weight_decay=0.1)
SGD = partial(torch.optim.SGD, lr=0.1, momentum=0.9, dampening=0.2)
RMSPROP = partial(torch.optim.RMSprop, lr=0.01, eps=0.1)  # it takes its own step
# Several blocks, a tail alone, nothing, and many small tensors.
SIZES = (40_003, 5, 0, *[24] * 20)


class Pair:
    """The gradients are given and fit both half dtypes, so the masters must follow fp32 torch."""

    def __init__(self, device, dtype, optimizer=ADAMW, sizes=SIZES):
        self.device, self._random = device, torch.Generator().manual_seed(0)
        self.twin = nn.ParameterList(torch.randn(n, generator=self._random) for n in sizes)
        self.twin_optimizer = optimizer(self.twin.parameters())
        model = copy.deepcopy(self.twin).to(device)
        scaler = amp_kit.DynamicGradScaler(256, growth_interval=2, hysteresis=1)
        self.model, self.optimizer, _ = amp_kit.convert(
            model,
            optimizer(model.parameters()),
            dtype=dtype,
            max_grad_norm=50.0,
            loss_scale=scaler if dtype == torch.float16 else None,
        )
        self.slopes = [torch.zeros(n, device=device) for n in sizes]

    def draw(self, overflow=False):
        """Choose the next gradients, and step the twin with them."""
        for p, slope in zip(self.twin, self.slopes, strict=True):
            p.grad = torch.randint(-32, 33, p.shape, generator=self._random) / 32
            slope.copy_(p.grad)
        if overflow:
            self.slopes[0][-1] = torch.inf
        else:
            nn.utils.clip_grad_norm_([p for p in self.twin if p.numel()], 50.0)
            self.twin_optimizer.step()

    def keep_rate_in_a_tensor(self):
        (group,) = self.optimizer.param_groups
        group["lr"] = torch.tensor(group["lr"], device=self.device)
        return self

    def halve_rate(self):
        """In place, as torch's schedulers do with a tensor."""
        self.optimizer.param_groups[0]["lr"].mul_(0.5)
        self.twin_optimizer.param_groups[0]["lr"] /= 2
        return self

    def backward(self):
        self.optimizer.zero_grad()
        pairs = zip(self.model, self.slopes, strict=True)
        self.optimizer.backward(sum((p * slope).sum() for p, slope in pairs))

    def step(self):
        self.backward()
        self.optimizer.step()

    def train(self, overflows=(False, True, False, False), step=None):
        for overflow in overflows:
            self.draw(overflow)
            (step or self.step)()
        return self

    def check(self):
        for p, twin in zip(self.model, self.twin, strict=True):
            master = self.optimizer.master(p)
            torch.testing.assert_close(master.cpu(), twin.detach(), rtol=1e-5, atol=1e-5)
            assert torch.equal(p, master.to(p.dtype))


def batch_norm_step(device, dtype, optimizer):
    """A whole iteration, with clipping, running statistics and in fp16 a dynamic scale."""
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 2)).to(device)
    model, converted, criterion = amp_kit.convert(
        model, optimizer(model.parameters()), nn.MSELoss(), dtype=dtype, max_grad_norm=1.0
    )
    x, y = torch.randn(6, 4, device=device), torch.randn(6, 2, device=device)

    def step():
        converted.backward(criterion(model(x), y))
        converted.step()
        converted.zero_grad()

    return step
