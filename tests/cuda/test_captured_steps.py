"""Replays follow settings that are tensors on the device, and what is loaded after a capture."""

import copy
import gc
import weakref
from functools import partial

import pytest
import torch
from cuda_rig.capture import run_and_capture, side_stream
from cuda_rig.training import ADAMW, SGD, Pair
from torch import nn
from torch.testing import assert_close

import amp_kit

assert_same = partial(assert_close, rtol=0, atol=0)


@pytest.fixture(autouse=True)
def _on_a_side_stream(device):
    with side_stream(device):
        yield
    if device.type == "cuda":
        torch.cuda.synchronize(device)


@pytest.fixture
def on_device(device, monkeypatch):
    """Makes a setting a tensor there. On the CPU, that tensor says that it is not on the host."""
    made = {}

    def make(value, dtype=torch.float32):
        if isinstance(value, tuple):
            return tuple(make(each, dtype) for each in value)
        tensor = torch.tensor(value, dtype=dtype, device=device)
        return made.setdefault(id(tensor), tensor)

    if device.type == "cpu":
        monkeypatch.setattr(torch.Tensor, "is_cpu", property(lambda x: id(x) not in made))
    return make


def change(pair, settings):
    (ours,), (theirs,) = pair.optimizer.param_groups, pair.twin_optimizer.param_groups
    theirs.update(settings)
    for name, value in settings.items():
        tensors, values = (x if isinstance(x, tuple) else (x,) for x in (ours[name], value))
        for tensor, each in zip(tensors, values, strict=True):
            tensor.fill_(each)


# fp32 holds each of these exactly.
ADAM_SETTINGS = [
    {"lr": 2**-7, "betas": (0.875, 1 - 2**-10), "eps": 2**-20, "weight_decay": 0.125},
    {"lr": 2**-6, "betas": (0.25, 0.75), "eps": 0.125, "weight_decay": 0.0},
    {"weight_decay": 0.5},
]
SGD_SETTINGS = [
    {"lr": 0.125, "momentum": 0.875, "weight_decay": 0.125},
    {"momentum": 0.0, "weight_decay": 0.0},
    {"lr": 0.25, "momentum": 0.5},
]
DAMPENED = [
    {"dampening": 0.25} | SGD_SETTINGS[0],
    SGD_SETTINGS[1],
    {"momentum": 0.5, "dampening": 0.0},
]
LION_SETTINGS = [
    {"lr": 2**-7, "betas": (0.875, 0.75), "weight_decay": 0.125},
    {"betas": (0.25, 0.5), "weight_decay": 0.5},
]
SCHEDULES = {
    "adamw": (torch.optim.AdamW, ADAM_SETTINGS),
    "amsgrad": (partial(torch.optim.Adam, amsgrad=True), ADAM_SETTINGS),
    "dampened": (torch.optim.SGD, DAMPENED),
    "nesterov": (partial(torch.optim.SGD, nesterov=True), SGD_SETTINGS),
    "lion": (amp_kit.Lion, LION_SETTINGS),
}


def follow(device, optimizer, schedule, on_device, size):
    first, *later = schedule
    pair = Pair(device, torch.bfloat16, partial(optimizer, **first), [size])
    pair.optimizer.param_groups[0].update({name: on_device(x) for name, x in first.items()})
    pair.train([False] * 2).draw()
    replay = run_and_capture(device, pair.step)
    for settings in later:
        change(pair, settings)
        pair.train([False], replay)
    return pair


@pytest.mark.parametrize("name", SCHEDULES)
def test_replays_follow_every_setting_that_is_a_tensor(device, backend, on_device, name):
    follow(device, *SCHEDULES[name], on_device, 77).check()


def test_replays_follow_settings_in_float64(device, on_device):
    wide = partial(on_device, dtype=torch.float64)
    follow(device, *SCHEDULES["adamw"], wide, 77).check()


def test_replays_follow_muons_settings(device, backend, on_device):
    first = {"lr": 2**-7, "momentum": 0.875, "weight_decay": 0.125, "eps": 2**-20}
    first |= {"ns_coefficients": (1.5, -0.5, 0.0)}
    later = {
        "lr": 2**-4,
        "momentum": 0.25,
        "weight_decay": 1.0,
        "ns_coefficients": (1.25, -0.25, 0),
    }
    pair = follow(device, torch.optim.Muon, [first, later], on_device, (8, 24))
    (p,), (twin,) = pair.model, pair.twin
    ours, theirs = pair.optimizer.state[p], pair.twin_optimizer.state[twin]
    assert_close(ours["momentum_buffer"].cpu(), theirs["momentum_buffer"])
    rounding = (
        later["lr"] * torch.finfo(torch.bfloat16).eps
    )  # of a direction, whose entries are below 1
    assert_close(pair.optimizer.master(p).cpu(), twin.detach(), rtol=0, atol=rounding)


class Run:
    def __init__(self, device, optimizer=ADAMW, **options):
        torch.manual_seed(0)
        self.model = nn.ParameterList(torch.randn(n, device=device) for n in (4100, 9))
        if options.setdefault("dtype", "bf16") == "fp16" and "release_grads" not in options:
            options["loss_scale"] = amp_kit.DynamicGradScaler(256, growth_interval=3, hysteresis=1)
        self.opt = amp_kit.convert(self.model, optimizer(self.model.parameters()), **options)[1]

    def step(self):
        self.opt.backward(sum(p.float().sin().sum() for p in self.model))
        self.opt.step()
        self.opt.zero_grad()

    def save(self):
        return copy.deepcopy({"model": self.model.state_dict(), "opt": self.opt.state_dict()})

    def load(self, saved, order=("model", "opt")):
        for name in order:
            getattr(self, name).load_state_dict(saved[name])

    def outcome(self):
        return (
            [*map(self.opt.master, self.model)],
            self.opt.state_dict()["state"],
            self.opt.loss_scale,
        )

    def captured(self):
        self.step(), self.step()
        # So that a fault shows as a wrong value, and does not corrupt the heap.
        self.recorded = [list(state.values()) for state in self.opt.state.values()]
        return run_and_capture(self.model[0].device, self.step)


SETUPS = {
    "fp16": {"dtype": "fp16"},
    "torch mode": {"mode": "torch", "optimizer": SGD},
    "split": {"master_weights": "split", "state_dtype": "bf16"},
    "leanest": {"master_weights": "split8", "state_dtype": "int8"},
    "released": {"release_grads": True, "optimizer": amp_kit.Lion},
}


@pytest.mark.parametrize("order", [("model", "opt"), ("opt", "model")], ids="-".join)
@pytest.mark.parametrize("steps", [0, 4])
@pytest.mark.parametrize("setup", SETUPS)
def test_replays_resume_from_a_checkpoint_bit_for_bit(device, setup, steps, order):
    eager, run = Run(device, **SETUPS[setup]), Run(device, **SETUPS[setup])
    for _ in range(steps):
        eager.step()
    saved, replay = eager.save(), run.captured()
    run.load(saved, order)
    for step in (replay, replay, run.step, replay):
        eager.step(), step()
    assert_same(run.outcome(), eager.outcome())


def test_the_reference_backend_resumes_too(device, monkeypatch):
    monkeypatch.setenv("AMP_KIT_BACKEND", "reference")
    test_replays_resume_from_a_checkpoint_bit_for_bit(device, "fp16", 4, ("model", "opt"))


@pytest.mark.parametrize("masters", ["fp32", "split"])
def test_replays_take_up_every_bit_of_fp32_weights(device, masters):
    eager, run = (Run(device, master_weights=masters) for _ in range(2))
    replay = run.captured()
    weights = {name: torch.randn_like(p.float()) for name, p in run.model.named_parameters()}
    weights["1"][0] = 1 + 2**-8  # a tie, which torch and split masters round differently
    for _ in range(3):
        eager.step()
    run.model.load_state_dict(weights)
    assert_same(dict(run.opt.fp32_state_dict(run.model)), weights)
    eager.model.load_state_dict(weights)
    with amp_kit.full_precision(eager.model):
        pass  # which rounds the tie now, as the step would after its forward
    eager.step(), replay()
    assert_same(run.outcome(), eager.outcome())
    for each in (eager, run):
        with amp_kit.full_precision(each.model):
            each.model.load_state_dict({name: value / 3 for name, value in weights.items()})
    eager.step(), replay()
    assert_same(run.outcome(), eager.outcome())


def test_settings_on_the_device_load_in_place(device, on_device):
    eager, run = Run(device, partial(ADAMW, lr=2**-4, betas=(0.5, 0.75))), Run(device)
    rate = on_device(0.01)
    run.opt.param_groups[0].update(lr=rate, betas=on_device((0.9, 0.99)))
    replay = run.captured()
    run.load(eager.save())
    assert run.opt.param_groups[0]["lr"] is rate
    eager.step(), replay()
    assert_same(run.outcome(), eager.outcome())


def test_a_setting_that_the_graph_keeps_is_named(device):
    other, run = Run(device, partial(ADAMW, lr=0.5, amsgrad=True, foreach=False)), Run(device)
    run.captured()
    with pytest.warns(UserWarning, match="changes amsgrad, lr, but .* Capture it again") as caught:
        run.load(other.save())
    assert len(caught) == 1
    replay = run.captured()
    run.load(other.save())
    other.step(), replay()
    assert_same(run.outcome(), other.outcome())


def test_groups_that_share_a_rate_cannot_load_two(device, on_device):
    def apart(params):
        return ADAMW([{"params": [p], "lr": lr} for p, lr in zip(params, (1, 2), strict=True)])

    other, run, shared = Run(device, apart), Run(device, apart), on_device(0.01)
    for group in run.opt.param_groups:
        group["lr"] = shared
    run.captured()
    with pytest.warns(UserWarning, match="changes lr, but"):
        run.load(other.save())
    assert [float(group["lr"]) for group in run.opt.param_groups] == [1, 2]


def test_a_replay_never_writes_to_memory_that_was_freed(device):
    run = Run(device)
    replay = run.captured()
    tensors = [run.model[0], *run.opt.state[run.model[0]].values()]
    storages = [weakref.ref(tensor.untyped_storage()) for tensor in tensors]
    del tensors, run.recorded, replay  # on the CPU it holds some of them itself
    run.opt.state.clear()
    amp_kit.revert(run.model)
    gc.collect()
    assert all(storage() is not None for storage in storages)


def test_a_captured_average_follows_loaded_masters(device):
    eager, run = Run(device), Run(device)
    average = amp_kit.EMA(run.model, 0.0)
    eager.step(), average.update()
    replay = run_and_capture(device, average.update)
    run.load(eager.save())
    run.step(), eager.step(), replay()
    assert_same(list(average.module), list(map(eager.opt.master, eager.model)))
    average.load_state_dict(average.state_dict())
    with pytest.warns(UserWarning, match="decay.* Capture it again"):
        average.load_state_dict(average.state_dict() | {"decay": 0.5})


def test_a_replay_that_overflows_goes_back_to_the_loaded_statistics(device):
    model, x = nn.BatchNorm1d(2).to(device), torch.randn(4, 2, device=device)
    opt = amp_kit.convert(model, SGD(model.parameters()), dtype="bf16")[1]

    def step():
        opt.backward(model(x).square().sum()), opt.step(), opt.zero_grad()

    step(), step()
    replay = run_and_capture(device, step)
    (guard,) = opt._conversion.guards
    recorded = dict(guard._last_good)
    model.load_state_dict(model.state_dict() | {"running_mean": torch.full((2,), 7.0)})
    assert all(guard._last_good[key] is kept for key, kept in recorded.items())  # none was freed
    x.fill_(torch.nan)
    replay()
    assert model.running_mean.tolist() == [7, 7]
