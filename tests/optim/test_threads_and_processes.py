"""Backward passes that fail or run side by side, and weights that processes share."""

import copy
import multiprocessing
import os
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from optim_rig import WITH_ALL_BITS, Weights, in_format, loss_with
from pytest import approx
from torch.utils.checkpoint import checkpoint

import amp_kit


@pytest.fixture
def eager_switching():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    yield
    sys.setswitchinterval(before)


def side_by_side(*jobs):
    with ThreadPoolExecutor(len(jobs)) as pool:
        for future in [pool.submit(job) for job in jobs]:
            future.result()


def fail(_):
    raise ZeroDivisionError


@pytest.mark.parametrize("way", ["backward", "scale_loss"])
def test_a_plain_backward_pass_is_refused_after_a_scaled_one_has_failed(rig, way):
    run = rig.build(Weights([0]), loss_scale=1024)
    (loss := loss_with(run.model, [1])).register_hook(fail)
    with pytest.raises(ZeroDivisionError) as kept:
        run.opt.backward(loss) if way == "backward" else run.opt.scale_loss(loss).backward()
    run.opt.zero_grad()
    loss_with(run.model, [1]).backward()
    with pytest.raises(RuntimeError, match="did not use this optimizer's loss scale"):
        run.opt.step()
    assert kept.traceback  # as a debugger keeps it
    run.opt.zero_grad(), run.step([1])
    assert run.values() == [-1]


def test_a_pass_within_a_scaled_one_is_scaled(rig):
    run = rig.build(Weights([0]), loss_scale=1024)
    x = torch.ones(1, device=rig.device, requires_grad=True)
    loss = checkpoint(lambda x: (x * run.model[0]).sum(), x, use_reentrant=True)
    run.opt.scale_loss(loss).backward()
    run.opt.step()
    assert run.values() == [-1]


def test_a_plain_pass_is_refused_while_another_thread_runs_a_scaled_one():
    run = in_format("fp16", Weights([0]))
    loss, plain = loss_with(run.model, [1]), loss_with(run.model, [1])
    loss.register_hook(lambda _: side_by_side(plain.backward))
    run.opt.backward(loss)
    with pytest.raises(RuntimeError, match="did not use this optimizer's loss scale"):
        run.opt.step()


@pytest.mark.parametrize("options", [{"fp32_grads": True}, {"dtype": "fp16", "loss_scale": 128}])
@pytest.mark.parametrize("way", ["backward", "scale_loss"])
def test_the_passes_of_two_threads_add_up(eager_switching, options, way):
    model = Weights([0] * 64)
    model, opt, _ = amp_kit.convert(model, torch.optim.SGD(model, lr=1), **options)

    def work():
        for _ in range(150):  # in bf16, a sum of ones stops at 256
            loss = model[0].float().sum()
            opt.backward(loss) if way == "backward" else opt.scale_loss(loss).backward()

    side_by_side(work, work)
    opt.step()
    assert opt.master(model[0]).unique().tolist() == [-300]


def test_a_pass_that_fails_as_it_adds_holds_up_no_other_thread():
    run = in_format("bf16", Weights([0]), lr=1, fp32_grads=True)
    handle = run.model[0].register_post_accumulate_grad_hook(fail)
    with pytest.raises(ZeroDivisionError):
        side_by_side(lambda: run.backward([1]))
    handle.remove(), run.opt.zero_grad()
    other = threading.Thread(target=run.step, args=([1],), daemon=True)
    other.start(), other.join(60)
    assert run.values() == [-1]


@pytest.mark.parametrize("shares_scale", [False, True])
def test_models_may_be_converted_during_another_threads_backward(eager_switching, shares_scale):
    scaler = amp_kit.ConstantGradScaler(64)
    model = Weights([0])
    model, opt, _ = amp_kit.convert(
        model, torch.optim.SGD(model, lr=1), dtype="fp16", loss_scale=scaler
    )
    done, steps, others = threading.Event(), [], []

    def train():
        while not done.is_set():
            opt.backward(loss_with(model, [2**-10]))
            opt.step(), opt.zero_grad(), steps.append(1)

    def convert():
        try:
            for _ in range(40):
                other, scale = Weights([0], [0], [0]), scaler if shares_scale else 1
                others.append(amp_kit.convert(other, torch.optim.SGD(other), loss_scale=scale))
        finally:
            done.set()

    side_by_side(train, convert)
    assert opt.master(model[0]).item() == -len(steps) * 2**-10 < 0


def in_a_child(work):
    """Returns the child's warnings. One at a time, since steps that collide are no fault."""
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()

    def main():
        with warnings.catch_warnings(record=True) as found:
            warnings.simplefilter("always")
            work()
        theirs.send([str(each.message) for each in found])

    child = context.Process(target=main, daemon=True)
    child.start(), child.join(60)
    assert child.exitcode == 0
    return ours.recv()


forks = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")


@pytest.fixture
def one_thread():
    """A pool of threads does not survive a fork."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@forks
@pytest.mark.parametrize("name", WITH_ALL_BITS)
@pytest.mark.parametrize("shared_first", [True, False])
def test_forked_children_step_the_same_weights_and_masters(one_thread, name, shared_first):
    model = Weights([1])
    run = in_format(name, model.share_memory() if shared_first else model, lr=1)
    if not shared_first:
        model.share_memory()
    for grad in (1, 2**-12):  # only a master holds the second
        assert in_a_child(lambda: run.step([-grad])) == []  # noqa: B023
    assert run.values() == [2 + 2**-12]


@forks
def test_a_child_may_build_its_own_optimizer(one_thread):
    run = in_format("bf16", Weights([1]).share_memory())

    def work():
        opt = amp_kit.AMPOptimizer(torch.optim.SGD(run.model, lr=2**-12))
        opt.backward(loss_with(run.model, [1])), opt.step()

    assert in_a_child(work) == in_a_child(work) == []
    assert run.values() == approx([1 - 2**-11], abs=0)


@forks
@pytest.mark.parametrize("what", ["cast", "masters"])
def test_a_child_that_cannot_share_is_told(one_thread, what):
    model = Weights([1]).share_memory()
    if what == "masters":
        amp_kit.convert(model)

    def work():
        opt = torch.optim.SGD(model, lr=1)
        opt = amp_kit.convert(model, opt)[1] if what == "cast" else amp_kit.AMPOptimizer(opt)
        for _ in range(2):
            opt.backward(loss_with(model, [1])), opt.step()

    (message,) = in_a_child(work)
    assert "before you start the processes" in message


@forks
def test_a_child_may_convert_a_copy_or_use_torch_mode(one_thread):
    model = Weights([1]).share_memory()
    assert in_a_child(lambda: in_format("bf16", copy.deepcopy(model)).step([1])) == []
    assert in_a_child(lambda: in_format("torch", model, lr=1).step([1])) == []
    assert model[0].item() == 0


def test_weights_stay_shared_through_revert():
    model = Weights([1]).share_memory()
    assert amp_kit.revert(amp_kit.convert(model, dtype="bf16")[0])[0].is_shared()


def test_weights_from_a_mapped_file_are_not_moved_to_shared_memory(tmp_path):
    torch.save(Weights([1]).state_dict(), tmp_path / "weights.pt")
    model = Weights([0])
    model.load_state_dict(torch.load(tmp_path / "weights.pt", mmap=True), assign=True)
    assert not amp_kit.convert(model)[0][0].is_shared()
