"""What optimizers from other libraries do, and torch's own never do."""

import pytest
import torch
from optim_rig import Rig, Weights, assert_identical, loss_with
from pytest import approx

START = 1 + 2**-12


class Handmade(torch.optim.Optimizer):
    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    @property
    def params(self):
        return self.param_groups[0]["params"]


class RatesOfItsOwn(Handmade):
    def __init__(self, params, lr, key):
        super().__init__(params, lr)
        self.key, self.tables = key, {"rates": {key(self.params[0]): 0.25}}

    @torch.no_grad()
    def step(self):
        for p in self.params:
            p.sub_(p.grad, alpha=self.tables["rates"].get(self.key(p), 1))


@pytest.mark.parametrize("key", [lambda p: p, id], ids=["parameter", "id"])
def test_a_dict_of_its_own_from_parameter_to_rate_is_used(rig, key):
    run = rig.build(Weights([START], [START]), lambda ps, lr: RatesOfItsOwn(ps, lr, key))
    run.step([1], [1]), run.step([1], [1])
    assert run.values() == [START - 0.5, START - 2]
    assert run.inner.tables["rates"][key(run.model[0])] == 0.25


class ScheduleFree(Handmade):
    """Trains at one point, and is evaluated at another."""

    @torch.no_grad()
    def step(self):
        for p in self.params:
            self.state[p].setdefault("z", p.clone()).sub_(p.grad)
            p.lerp_(self.state[p]["z"], 0.5)

    @torch.no_grad()
    def eval(self):
        for p in self.params:
            p.lerp_(self.state[p]["z"], -1.0)


@pytest.mark.parametrize("called_on", ["opt", "inner"])
def test_eval_of_a_schedule_free_optimizer_works_on_either_object(rig, called_on):
    runs = rig.pair(Weights([START, 3]), ScheduleFree)
    for run in runs:
        getattr(run.train([0, 1]), called_on).eval()
    runs[0].assert_follows(runs[1])


class Newton(Handmade):
    """Differentiates its gradients, as Adahessian does."""

    def step(self):
        for p in self.params:
            with torch.enable_grad():
                (curvature,) = torch.autograd.grad(p.grad.sum(), p)
            with torch.no_grad():
                p.sub_(p.grad / curvature)


@pytest.mark.filterwarnings("ignore:Using backward.. with create_graph")
def test_differentiating_the_gradients_is_right_or_refused_with_the_cure(rig):
    def step(rig):
        run = rig.build(Weights([0]), Newton)
        run.opt.backward((run.model[0] - 3).square().sum(), create_graph=True)
        run.opt.step()
        return run.values()

    assert step(Rig(rig.device, torch.bfloat16, "torch")) == [3]
    if (rig.mode, rig.dtype) == ("apex", torch.bfloat16):  # fp32 weights, and no scale
        assert step(rig) == [3]
    else:
        with pytest.raises(RuntimeError, match='mode="torch", dtype="bf16"'):
            step(rig)


class Packed(torch.Tensor):
    """Like torchao's 8-bit state, it has only the operations that its optimizer and torch use."""

    def __new__(cls, codes):
        return cls._make_wrapper_subclass(cls, codes.shape, device=codes.device)

    def __init__(self, codes):
        self.codes = codes

    def __tensor_flatten__(self):
        return ["codes"], None

    @classmethod
    def __tensor_unflatten__(cls, parts, *_):
        return cls(parts["codes"])

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        if function in (torch.ops.aten.detach.default, torch.ops.aten._to_copy.default):
            return cls(args[0].codes)
        raise NotImplementedError(function)


class PackedMomentum(Handmade):
    @torch.no_grad()
    def step(self):
        for p in self.params:
            zeros = Packed(torch.zeros_like(p, dtype=torch.int8))
            codes = self.state[p].setdefault("exp_avg", zeros).codes
            p.sub_(codes.add_(p.grad.sign().char()) / 128)


def test_state_that_cannot_be_cloned_resumes(rig):
    run = rig.build(Weights([START, 2]), PackedMomentum).train([0, 1])
    saved = {"model": run.model.state_dict(), "opt": run.opt.state_dict()}
    resumed = rig.build(Weights([0, 0]), PackedMomentum).load(saved)
    assert_identical(resumed.train([2, 3]).weights(), run.train([2, 3]).weights())


class KeepsGradients(Handmade):
    """Steps by the previous gradient, which it does not copy."""

    def __init__(self, params, lr, keep):
        super().__init__(params, lr)
        self.keep = keep

    @torch.no_grad()
    def step(self):
        for p in self.params:
            p.sub_(self.state[p].get("previous", 0))
            self.state[p]["previous"] = self.keep(p.grad)


@pytest.mark.parametrize("keep", [lambda g: g, torch.Tensor.detach], ids=["itself", "an alias"])
def test_it_may_keep_a_gradient_for_the_next_step(rig, keep):
    runs = rig.pair(Weights([START, 2], [3]), lambda ps, lr: KeepsGradients(ps, lr, keep))
    runs[0].train(range(4)).assert_follows(runs[1].train(range(4)))


def test_torchs_grad_scaler_unscales_for_the_original_fused_optimizer(device):
    run = Rig(device, torch.bfloat16, "torch").build(
        Weights([0]), lambda params, lr: torch.optim.SGD(params, lr, fused=True)
    )
    scaler = torch.amp.GradScaler(device.type)
    scaler.scale(loss_with(run.model, [0.5])).backward()
    scaler.step(run.inner)
    assert run.values() == approx([-0.5])
