"""Optimizers such as SAM, which need two gradients for one step, and closures that assign them."""

import pytest
import torch
from optim_rig import INF, NAN, Weights, assert_identical, loss_with
from pytest import approx
from torch import nn

import amp_kit


class SharpnessAware(torch.optim.Optimizer):
    """Climbs along the gradient, and then lets another optimizer step from where it started."""

    def __init__(self, params, lr):
        super().__init__(params, {})
        self.base = torch.optim.SGD(self.param_groups, lr=lr, momentum=0.9, weight_decay=0.1)
        self.param_groups = self.base.param_groups

    @torch.no_grad()
    def first_step(self, zero_grad=False, closure=None):
        if closure is not None:
            closure()
        params = self.param_groups[0]["params"]
        norm = nn.utils.get_total_norm([p.grad for p in params])
        for p in params:
            self.state[p]["start"] = p.clone()
            p.add_(p.grad * 0.05 / norm)
        if zero_grad:
            self.zero_grad()

    @torch.no_grad()
    def second_step(self, zero_grad=False, closure=None):
        if closure is not None:
            closure()
        for p in self.param_groups[0]["params"]:
            p.data = self.state[p].pop("start")
        self.base.step()
        if zero_grad:
            self.zero_grad()
        return "stepped"

    def step(self, closure):
        self.first_step(zero_grad=True)
        with torch.enable_grad():
            closure()
        self.second_step()

    def leap(self):
        for p in self.param_groups[0]["params"]:
            p.data.sub_(p.grad)


def take(run, first, second, way="halves"):
    if way == "closures":
        run.opt.first_step(True, torch.enable_grad()(lambda: run.backward(first)))
        return run.opt.second_step(True, closure=torch.enable_grad()(lambda: run.backward(second)))
    run.backward(first)
    if way == "closure":
        run.opt.step(lambda: run.backward(second)), run.opt.zero_grad()
        return None
    run.opt.first_step(zero_grad=True)
    run.backward(second)
    return run.opt.second_step(zero_grad=True)


@pytest.mark.parametrize("way", ["halves", "closure", "closures"])
@pytest.mark.parametrize("bad", ["first", "second", "both"])
def test_an_overflow_skips_both_halves_and_moves_the_scale_once(rig, way, bad):
    scaler = amp_kit.DynamicGradScaler(64, hysteresis=1, growth_interval=2)
    run, reference = rig.pair(Weights([1.001, 2]), SharpnessAware, loss_scale=scaler)
    for each in (run, reference):
        take(each, [3, 4], [1, 2], way)
    before = run.weights()
    take(run, [3, 4 if bad == "second" else INF], [1, 2 if bad == "first" else NAN], way)
    assert run.opt.last_step.skipped and run.opt.loss_scale == 32
    assert_identical(run.weights(), before)
    for scale in (32, 64):
        for each in (run, reference):
            take(each, [3, 4], [1, 2], way)
        assert not run.opt.last_step.skipped and run.opt.loss_scale == scale
    run.assert_follows(reference)


def test_the_second_half_is_a_whole_step(rig):
    run = rig.build(Weights([0, 0]), SharpnessAware, max_grad_norm=1, max_skipped_steps=2)
    assert take(run, [1, 0], [3, 4]) == "stepped"
    assert (run.values(), run.opt.last_step.grad_norm) == (approx([-0.6, -0.8]), 5)
    take(run, [1, 0], [NAN, 0])
    with pytest.raises(amp_kit.NonFiniteError, match="2 steps in a row"):
        take(run, [1, 0], [NAN, 0])
    assert run.values() == approx([-0.6, -0.8])


@pytest.mark.parametrize(("seed", "way"), [(0, "halves"), (1, "halves"), (2, "closure")])
def test_it_trains_from_the_default_fp16_scale(seed, way):
    torch.manual_seed(seed)
    model, x = nn.Linear(4, 1), torch.randn(32, 4)
    inner = SharpnessAware(model.parameters(), 0.05)
    model, opt, crit = amp_kit.convert(model, inner, nn.MSELoss(), dtype="fp16")

    def backward():
        opt.backward(loss := crit(model(x), x.sum(1, keepdim=True)))
        return loss

    for _ in range(40):
        loss = backward()
        if way == "closure":
            opt.step(backward), opt.zero_grad()
        else:
            inner.first_step(zero_grad=True), backward(), inner.second_step(zero_grad=True)
    assert loss < 0.2 and opt.loss_scale < 65536


def test_another_method_that_spreads_an_overflow_is_undone_and_refused(rig):
    run = rig.build(Weights([1.001, 2]), SharpnessAware)
    before = run.weights()
    run.backward([1, INF])
    with pytest.raises(amp_kit.NonFiniteError, match="leap carried that into the weights"):
        run.opt.leap()
    assert_identical(run.weights(), before)


def assign(run, loss, how):
    (p,) = run.model
    (grad,) = torch.autograd.grad(loss * run.opt.loss_scale, p)
    if how == "copy" and p.grad is not None:
        p.grad.copy_(grad)
    else:
        p.grad = grad


@pytest.mark.parametrize("how", ["assign", "copy"])
def test_each_gradient_that_a_closure_assigns_is_unscaled(rig, how, caplog):
    run = rig.build(Weights([0]), torch.optim.LBFGS, loss_scale=128)

    def closure():
        loss = (run.model[0].float() - 3).square().sum()
        assign(run, loss, how)
        return loss

    run.opt.step(closure)
    assert run.values() == approx([3], abs=0.01)
    assert caplog.text == ""


@pytest.mark.parametrize("how", ["assign", "copy"])
def test_gradients_that_are_assigned_in_each_step_carry_the_present_scale(rig, sgd, how):
    run = rig.build(Weights([0]), sgd, loss_scale=amp_kit.DynamicGradScaler(4, growth_interval=1))
    for _ in range(4):
        assign(run, loss_with(run.model, [1]), how)
        run.opt.step()
    assert run.values() == [-4]
