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


class ListsItsWeights(Handmade):
    """Reaches each weight through a tuple or an attribute, and looks it up by what it finds."""

    def __init__(self, params, lr):
        super().__init__(params, lr)
        self.named, self.last = list(enumerate(self.params)), self.params[-1]
        self.rates = dict.fromkeys(self.params, 1e-4)

    @torch.no_grad()
    def step(self):
        for _, p in self.named:
            total = self.state[p].setdefault("total", torch.zeros_like(p)).add_(p.grad)
            p.sub_(total, alpha=self.rates[p] * (2 if p is self.last else 1))


def test_weights_in_its_own_tuples_and_attributes_are_trained_in_fp32(rig):
    run, reference = rig.pair(Weights([START], [2]), ListsItsWeights)
    run.train(range(4)).assert_follows(reference.train(range(4)))
    assert run.inner.named[1][1] is run.inner.last is run.model[1]


class RunsTheModel(Handmade):
    """Tries a move on the weights that it has listed, as a zeroth-order optimizer does."""

    def __init__(self, params, lr):
        super().__init__(params, lr)
        self.weights, self.counts = list(self.params), dict.fromkeys(self.params, 0)

    @torch.no_grad()
    def step(self):
        self.weights[0].add_(1)
        self.seen = self.evaluate()
        self.counts[self.weights[0]] += 1
        self.counts[self.params[1]] += 10


def test_one_that_runs_the_model_writes_to_it_and_may_look_up_either_tensor(rig):
    run = rig.build(Weights([1], [2]), RunsTheModel)
    run.inner.evaluate = lambda: run.model[0].item()
    run.train([0, 1])
    assert (run.inner.seen, run.values()) == (3, [3, 2])
    assert run.inner.counts == {run.model[0]: 2, run.model[1]: 20}


class KeepsAReference(Handmade):
    """Has a table of weights inside its state, as pytorch_optimizer's TRAC does."""

    @torch.no_grad()
    def step(self):
        start = self.state.setdefault("start", {p: p.clone() for p in self.params})
        for p in self.params:
            p.sub_(p.grad + (p - start[p]) / 2)

    def state_dict(self):
        saved = super().state_dict()
        saved["state"]["start"] = list(self.state["start"].values())
        return saved

    def load_state_dict(self, saved):
        super().load_state_dict(saved)
        self.state["start"] = dict(zip(self.params, saved["state"]["start"], strict=True))


def test_a_table_of_weights_inside_its_state_resumes(rig):
    run, reference = rig.pair(Weights([START, 2]), KeepsAReference)
    resumed = rig.build(Weights([0, 0]), KeepsAReference).load(run.train([0]).snapshot())
    resumed.train([1]).assert_follows(reference.train([0, 1]))


class Wraps(Handmade):
    def state_dict(self):
        return {"base": super().state_dict()}


def test_a_state_dict_with_no_place_for_the_masters_is_refused(rig):
    with pytest.raises(TypeError, match=r"torch.save\(\(model, optimizer\)"):
        rig.build(Weights([0]), Wraps).opt.state_dict()


class HasMethods(torch.optim.SGD):
    def count(self):
        self.arrived = getattr(self, "arrived", 0) + 1

    def by_name(self):
        return {"all": list(self.param_groups[0]["params"])}

    @torch.no_grad()
    def nudge(self, params):
        for p in params:
            p.add_(2**-12)


def test_a_method_that_a_hook_calls_leaves_the_gradients_alone(rig):
    runs = rig.pair(Weights([1], [2], [3]), HasMethods)
    for run in runs:
        for p in run.model:
            p.register_post_accumulate_grad_hook(lambda _, run=run: run.inner.count())
        run.step([1], [1], [1])
    runs[0].assert_follows(runs[1])
    assert runs[0].inner.arrived == 3


def test_a_method_takes_and_returns_the_models_weights_in_containers(rig):
    run = rig.build(Weights([1]), HasMethods)
    listed = run.inner.by_name()["all"]
    assert listed[0] is run.model[0]
    run.inner.nudge(listed)
    assert run.values() == [START] and listed[0] is run.model[0]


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


def _swap_for_a_copy(grad):
    kept, grad.data = grad.data, grad.data.clone()
    return kept


HABITS = {
    "numpy": lambda grad: grad.numpy(force=True).sum(),
    "shared memory": torch.Tensor.share_memory_,
    "swapped data": _swap_for_a_copy,
    "transposed": lambda grad: setattr(grad, "data", grad.data.t()) or 0,
}


class HandlesGradients(KeepsGradients):
    @torch.no_grad()
    def step(self):
        for p in self.params:
            p.sub_(p.grad + self.state[p].get("previous", 0))
            self.state[p]["previous"] = self.keep(p.grad)


@pytest.mark.parametrize("habit", HABITS)
def test_it_may_do_what_it_likes_with_a_gradients_memory(half_rig, habit):
    runs = half_rig.pair(
        Weights(torch.eye(2)), lambda ps, lr: HandlesGradients(ps, lr, HABITS[habit])
    )
    runs[0].train(range(3)).assert_follows(runs[1].train(range(3)))


class WritesThroughData(Handmade):
    fails_at, zeroes = None, False

    def step(self):
        for index, p in enumerate(self.params):
            if p.grad is None:
                continue
            if index == self.fails_at:
                self.fails_at = None
                raise torch.OutOfMemoryError
            p.data.sub_(p.grad.data, alpha=1e-4)
            if self.zeroes:
                p.grad.data.zero_()


def test_gradients_that_it_zeroes_through_data_do_not_add_up(rig):
    run = rig.build(Weights([1]), WritesThroughData)
    run.inner.zeroes = True
    for _ in range(4):
        run.backward([1])
        run.opt.step()
    assert run.values() == approx([1 - 4e-4])


def test_a_retry_steps_each_weight_once_though_no_version_has_moved(rig):
    run = rig.build(Weights([1], [1], [1]), WritesThroughData)
    run.inner.fails_at = 2
    run.backward([1], [1], [1])
    with pytest.raises(torch.OutOfMemoryError):
        run.opt.step()
    run.opt.step()
    assert run.values() == approx([1 - 1e-4] * 3)


def test_torchs_grad_scaler_unscales_for_the_original_fused_optimizer(device):
    run = Rig(device, torch.bfloat16, "torch").build(
        Weights([0]), lambda params, lr: torch.optim.SGD(params, lr, fused=True)
    )
    scaler = torch.amp.GradScaler(device.type)
    scaler.scale(loss_with(run.model, [0.5])).backward()
    scaler.step(run.inner)
    assert run.values() == approx([-0.5])
