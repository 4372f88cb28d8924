"""What schedulers, hooks, copies and trainers expect of a `torch.optim.Optimizer`."""

import copy
import pickle
import sys
from functools import partial

import pytest
import torch
import torch.distributed as dist
from optim_rig import INF, Rig, Weights, assert_identical, loss_with, matrices
from torch.optim.lr_scheduler import ExponentialLR, OneCycleLR


def test_it_is_an_optimizer_over_the_models_own_parameters(rig, sgd):
    run = rig.build(matrices(), partial(sgd, momentum=0.5)).train([0])
    assert isinstance(run.opt, torch.optim.Optimizer)
    assert list(map(id, run.opt.param_groups[0]["params"])) == list(map(id, run.model))
    assert set(run.opt.state) == set(run.model)
    assert run.opt.defaults["momentum"] == 0.5
    assert repr(run.opt).startswith(f"AMPOptimizer({sgd.__name__} (")
    assert not hasattr(run.opt, "missing")


@pytest.mark.parametrize("made", ["before", "after", "after, on the original"])
def test_a_scheduler_steers_the_update_through_a_skip_and_a_load(rig, sgd, made):
    plain = rig.plain(Weights([0]), sgd)
    if made == "before":
        scheduler = ExponentialLR(plain.opt, 0.5)
    run = rig.convert(plain)
    if made != "before":
        scheduler = ExponentialLR(run.opt if made == "after" else run.inner, 0.5)
    for grad in (INF, 1, 1):  # a warning about the order of calls would be an error here
        run.step([grad])
        run.load(run.snapshot())
        scheduler.step()
    assert run.values() == [-0.5 - 0.25]


def test_a_scheduler_steers_betas(rig):
    runs = rig.pair(matrices(), torch.optim.AdamW)
    for run in runs:
        scheduler = OneCycleLR(run.opt, max_lr=0.1, total_steps=8)
        for seed in range(6):
            run.train([seed])
            scheduler.step()
    runs[0].assert_follows(runs[1])


@pytest.mark.parametrize("stepped", ["opt", "inner"])
def test_step_hooks_fire_once_around_the_update(rig, stepped):
    for optimizer in (torch.optim.SGD, partial(torch.optim.Rprop, step_sizes=(1, 1))):
        plain, seen = rig.plain(Weights([0]), optimizer), []

        def note(*_, seen=seen, p=plain.model[0]):
            seen.append(p.item())

        plain.opt.register_step_pre_hook(note)
        run = rig.convert(plain)
        run.opt.register_step_post_hook(note)
        run.backward([1])
        getattr(run, stepped).step()
        assert seen == [0, -1]


def test_state_dict_hooks_fire_once_and_may_replace_the_dict(rig):
    opt, seen = rig.build(Weights([0])).opt, []
    opt.register_state_dict_pre_hook(lambda _: seen.append("save"))
    opt.register_state_dict_post_hook(lambda _, saved: {"nested": saved})
    opt.register_load_state_dict_pre_hook(lambda _, saved: saved["nested"])
    opt.register_load_state_dict_post_hook(lambda _: seen.append("load"))
    saved = opt.state_dict()
    opt.load_state_dict(state_dict=saved)
    assert (list(saved), seen) == (["nested"], ["save", "load"])


def test_the_original_optimizer_acts_as_the_converted_one(half_rig, sgd):
    run = half_rig.build(Weights([1]), sgd, lr=2**-12, loss_scale=1024)
    run.backward([1])
    run.inner.step()
    assert run.values() == [1 - 2**-12]
    other = half_rig.build(Weights([1]), sgd)
    other.inner.load_state_dict(run.inner.state_dict())
    assert other.values() == [1 - 2**-12]


def test_a_step_taken_from_the_optimizer_before_convert_is_refused(rig):
    plain = rig.plain(Weights([1]))
    step, run = plain.opt.step, rig.convert(plain)
    run.backward([1])
    with pytest.raises(RuntimeError, match="before convert"):
        step()
    assert run.values() == [1]


@pytest.mark.parametrize("owner", ["opt", "inner"])
def test_an_added_group_is_guarded_too(rig, owner):
    run = rig.build(Weights([0], [0]), lambda ps, lr: torch.optim.SGD([next(ps)]), loss_scale=4)
    getattr(run, owner).add_param_group({"params": run.model[1]})
    loss_with(run.model, None, [1]).backward()
    with pytest.raises(RuntimeError, match="loss scale"):
        run.opt.step()


def test_a_closure_runs_once_with_gradients_on(rig, sgd):
    run = rig.build(Weights([2]), sgd)
    assert run.opt.last_step is None
    with torch.no_grad():
        assert run.opt.step(lambda: run.backward([3])) == 6
    assert run.values() == [-1]
    assert run.opt.step() is None


@pytest.mark.parametrize(
    "duplicate",
    [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))],
    ids=["deepcopy", "pickle"],
)
@pytest.mark.parametrize("optimizer", [torch.optim.AdamW, torch.optim.NAdam])
@pytest.mark.parametrize("before", [0, 2])
def test_a_copy_is_independent_and_goes_on_alike(rig, duplicate, optimizer, before):
    run = rig.build(matrices(), optimizer, lr=0.1, max_grad_norm=1).train(range(before))
    saved, twin = run.snapshot(), duplicate(run)
    twin.train(range(5, 9))
    assert_identical(run.snapshot(), saved)
    assert_identical(twin.snapshot(), run.train(range(5, 9)).snapshot())


@pytest.mark.skipif(sys.platform != "linux", reason="the loopback interface has another name")
def test_ddp_may_move_scaled_gradients_into_its_buckets(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        run = Rig(torch.device("cpu"), torch.float16).build(torch.nn.Linear(1, 1))
        before = run.values()
        ddp = torch.nn.parallel.DistributedDataParallel(run.model, gradient_as_bucket_view=True)
        for _ in range(3):  # a warning would be an error here
            run.opt.backward(ddp(torch.ones(1)).sum())
        run.opt.step()
    finally:
        dist.destroy_process_group()
    assert run.values() == pytest.approx([value - 3 for value in before])


def test_a_plain_optimizer_under_fp16_autocast_warns(device):
    run = Rig(device, torch.float16, "torch").build(Weights([0]))
    with pytest.warns(UserWarning, match="Use the optimizer that convert returned"):
        torch.optim.SGD(run.model.parameters()).step()


def test_a_plain_optimizer_inside_a_converted_one_does_not(device):
    class Outer(torch.optim.Optimizer):
        def __init__(self, params, lr):
            super().__init__(params := list(params), {})
            self.worker = torch.optim.SGD(params, lr)

        def step(self):
            self.worker.step()

    run = Rig(device, torch.float16, "torch").build(Weights([0]), Outer)
    run.step([1])
    assert run.values() == [-1]


def test_max_grad_norm_may_be_assigned(rig, sgd):
    run = rig.build(Weights([0, 0]), sgd, max_grad_norm=100)
    run.step([3, 4])
    run.opt.max_grad_norm = 1
    run.step([3, 4])
    run.opt.max_grad_norm = None
    run.step([3, 4])
    assert run.values() == pytest.approx([-6.6, -8.8])
    with pytest.raises(ValueError, match="max_grad_norm must be"):
        run.opt.max_grad_norm = -1
    with pytest.raises(AttributeError, match=r"Pass it to amp_kit\.convert"):
        run.opt.fp32_grads = True


def test_a_shallow_copy_between_two_backward_passes_is_the_same_optimizer(rig, sgd):
    run = rig.build(Weights([0, 0]), sgd, loss_scale=16)
    run.backward([3, 0])
    original, run.opt = run.opt, copy.copy(run.opt)
    run.step([0, 4])
    assert (run.values(), original.last_step.grad_norm) == ([-3, -4], 5)
