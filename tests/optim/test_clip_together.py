"""clip_together and last_step.grad_norms, against plain torch in float64."""

import copy
import gc
import pickle
import weakref
from functools import partial

import pytest
import torch
from optim_rig import INF, ForeignSGD, Rig, Weights, gradients, loss_with, matrices
from torch import nn

import amp_kit

KINDS = partial(torch.optim.SGD, momentum=0.5), ForeignSGD, torch.optim.SGD


class Together:
    """An optimizer for each of three weights. The reference clips them all at once."""

    def __init__(self, rig, kinds=KINDS, **options):
        self.model = Weights([1.0, 2.0], [[3.0], [4.0]], [5.0, 6.0, 7.0]).to(rig.device)
        self.plain = copy.deepcopy(self.model).double()
        inner, self.plain_opts = (
            [kind([p], lr=0.5) for kind, p in zip(kinds, model, strict=True)]
            for model in (self.model, self.plain)
        )
        self.limit = options.setdefault("max_grad_norm", 0.5)
        if rig.dtype == torch.float16:
            options["loss_scale"] = amp_kit.DynamicGradScaler(64, growth_interval=1, hysteresis=1)
        options |= {"mode": rig.mode, "dtype": rig.dtype, "clip_together": True}
        self.opts = amp_kit.convert(self.model, inner, **options)[1]

    def backward(self, seed, how=None, idle=None):
        grads = [None if k == idle else g for k, g in enumerate(gradients(self.model, seed))]
        (how or self.opts[0].backward)(loss_with(self.model, *grads))
        self.plain.zero_grad()
        loss_with(self.plain, *grads).backward()
        named = self.plain.named_parameters()
        self.norms = {name: p.grad.norm().item() for name, p in named if p.grad is not None}
        self.norm = nn.utils.clip_grad_norm_(self.plain.parameters(), self.limit or INF).item()

    def step(self, order=(0, 1, 2), closure=None, zero=lambda opt: opt.zero_grad()):
        for place in order:
            self.opts[place].step(closure), zero(self.opts[place])
            self.plain_opts[place].step()
        self.check()

    def check(self):
        for opt, p, wanted in zip(self.opts, self.model, self.plain, strict=True):
            torch.testing.assert_close(opt.master(p), wanted.detach().float(), rtol=1e-6, atol=1e-6)
            assert opt.last_step.grad_norm == pytest.approx(self.norm, rel=1e-6)
            assert opt.last_step.grad_norms == pytest.approx(self.norms, rel=1e-6)


@pytest.fixture
def bf16(device):
    return Rig(device, torch.bfloat16)


def test_one_clip_in_any_order(either_rig, backend):
    run = Together(either_rig)
    for seed, order in enumerate([(0, 1, 2), (1, 2, 0), (2, 0, 1)]):
        run.backward(seed)
        run.step(order, zero=lambda opt, seed=seed: opt.zero_grad(set_to_none=seed != 1))
    assert run.opts[1].loss_scale == (512 if either_rig.dtype == torch.float16 else 1)


@pytest.mark.parametrize("closure", [None, lambda: 0], ids=["no closure", "an idle closure"])
@pytest.mark.parametrize("hit", range(3))
def test_one_skip(either_rig, hit, closure):
    run = Together(either_rig)
    run.opts[0].backward(loss_with(run.model, *(INF if k == hit else 1 for k in range(3))))
    for place in (1, 0, 2):
        run.opts[place].step(closure), run.opts[place].zero_grad()
    assert all(opt.last_step.skipped for opt in run.opts)
    assert run.opts[1].loss_scale == (32 if either_rig.dtype == torch.float16 else 1)
    run.backward(0)
    run.step(closure=closure)


@pytest.mark.parametrize("idle", [None, 2], ids=["with gradients", "without"])
def test_one_sits_a_round_out_and_then_goes_first(half_rig, idle):
    run = Together(half_rig)
    plain_backward = torch.Tensor.backward if half_rig.dtype == torch.bfloat16 else None
    run.backward(0, plain_backward, idle)
    run.step((0, 1), zero=lambda _: None)
    assert run.opts[0].loss_scale == (1 if plain_backward else 128)
    run.model.zero_grad()
    run.backward(1, plain_backward)
    run.step((2, 1, 0))


@pytest.mark.parametrize("order", [2, INF])
def test_a_clip_by_hand_covers_all(either_rig, order):
    run = Together(either_rig, max_grad_norm=None)
    run.backward(0)
    run.opts[2].unscale_()
    for p, wanted in zip(run.model, run.plain, strict=True):
        assert p.grad.double().equal(wanted.grad)
    wanted = nn.utils.clip_grad_norm_(run.plain.parameters(), 0.25, order).item()
    assert run.opts[1].clip_grad_norm_(0.25, order).item() == pytest.approx(wanted, rel=1e-6)
    run.step()


def test_a_limit_that_is_assigned_and_a_late_unscale(half_rig):
    run = Together(half_rig)
    run.limit = run.opts[2].max_grad_norm = 0.125
    run.backward(0)
    run.step(zero=lambda _: run.opts[1].unscale_())


def test_a_late_clip_or_edit_is_refused(bf16):
    run = Together(bf16)
    run.backward(0)
    run.opts[0].step()
    with pytest.raises(RuntimeError, match="Call it once"):
        run.opts[1].clip_grad_norm_(1)
    run.model[2].grad.fill_(INF)
    run.opts[1].step()
    with pytest.raises(RuntimeError, match="changed after another one had stepped"):
        run.opts[2].step()


def test_gradients_that_are_assigned_to_one_optimizer_at_a_time(bf16):
    """As a distributed checkpoint does, to make the state."""
    run = Together(bf16)
    for opt, p in zip(run.opts, run.model, strict=True):
        p.grad = torch.full_like(p, 2)
        opt.step(), opt.zero_grad()
        assert opt.last_step.grad_norm == pytest.approx(2 * p.numel() ** 0.5)


class FailsOnce(ForeignSGD):
    has_failed = False

    def step(self, closure=None):
        if not self.has_failed and self.param_groups[0]["params"][0].dtype == torch.float32:
            self.has_failed = True
            raise MemoryError
        return super().step(closure)


@pytest.mark.parametrize("order", [(1, 0, 2), (0, 1, 2)])
def test_a_step_that_is_tried_again_clips_once(half_rig, order):
    run = Together(half_rig, (KINDS[0], FailsOnce, KINDS[2]))
    run.backward(0)
    for place in order:
        if place == 1:
            with pytest.raises(MemoryError):
                run.opts[place].step()
        run.opts[place].step(), run.plain_opts[place].step()
    run.check()


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copies_clip_together_and_apart_from_the_original(either_rig, clone):
    run = Together(either_rig)
    run.backward(0), run.step()
    model, opts = run.model, run.opts
    run.model, run.opts = clone((model, opts))
    opts[0].backward(loss_with(model, INF, INF, INF))
    run.backward(1), run.step((2, 1, 0))


@pytest.mark.parametrize(
    "before",
    [
        lambda opt: None,
        lambda opt: opt.unscale_(),
        lambda opt: (opt.clip_grad_norm_(0.5, 1), opt.clip_grad_norm_(0.1)),
    ],
    ids=["nothing", "unscale", "clips"],
)
def test_each_norm_is_the_true_one_from_before_clipping(either_rig, sgd, before):
    model = Weights([1.0, 2.0], [0.0], torch.ones(2).double(), torch.ones(1).double(), [1.0])
    run = either_rig.build(model, sgd, max_grad_norm=0.25)
    run.step(1, 1, 1, 1, 1)
    run.backward([3, 4], None, [6, 8], None, [0])
    before(run.opt)
    run.opt.step(), run.opt.zero_grad()
    report = run.opt.last_step
    run.step(None, 1, None, 1, 1)
    for each in (report, pickle.loads(pickle.dumps(report))):
        assert each.grad_norms == {"0": 5, "2": 10, "4": 0}
    run.opt.step()
    assert run.opt.last_step.grad_norms == {}


def test_weights_outside_the_model_go_by_number():
    model, others = matrices(), Weights([1.0], [1.0])
    inner = [torch.optim.SGD([p, other]) for p, other in zip(model, others, strict=True)]
    opts = amp_kit.convert(model, inner, clip_together=True)[1]
    loss_with(others, 2, 3).backward()
    opts[1].step()
    wanted = {"number 1 of optimizer 0": 2, "number 1 of optimizer 1": 3}
    assert opts[0].last_step.grad_norms == wanted


def test_a_report_keeps_no_weight_alive(bf16):
    run = Together(bf16)
    run.backward(0), run.step()
    report, wanted = run.opts[0].last_step, run.norms
    weights = list(map(weakref.ref, run.model))
    del run
    gc.collect()
    assert [weight() for weight in weights] == [None] * 3
    assert report.grad_norms == pytest.approx(wanted)
