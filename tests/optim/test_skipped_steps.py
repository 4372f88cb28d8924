"""A step that overflowed leaves no trace, and the scale moves when it should."""

from functools import partial

import pytest
import torch
from optim_rig import INF, NAN, Rig, Weights, assert_identical, gradients, loss_with, matrices
from pytest import approx
from torch import nn

import amp_kit

OPTIMIZERS = {
    "adamw": partial(torch.optim.AdamW, amsgrad=True),
    "sgd": partial(torch.optim.SGD, momentum=0.9, dampening=0.5, weight_decay=0.1),
    "nadam": torch.optim.NAdam,
}


@pytest.mark.parametrize("scale", [1, 128, "dynamic"])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_skipped_batch_leaves_no_trace(rig, backend, name, scale):
    run, clean = (
        rig.build(matrices(), OPTIMIZERS[name], lr=0.1, loss_scale=scale, max_grad_norm=0.5)
        for _ in range(2)
    )
    for seed in range(3):
        grads = [grad / 4 for grad in gradients(run.model, seed)]
        for bad in (INF, NAN) if seed != 1 else ():
            poisoned = grads[1].clone()
            poisoned[-1, -1] = bad
            run.step(grads[0], poisoned)
            assert run.opt.last_step.skipped
        run.step(*grads), clean.step(*grads)
        assert not run.opt.last_step.skipped
    assert_identical(run.model.state_dict(), clean.model.state_dict())
    assert_identical(run.opt.state_dict()["state"], clean.opt.state_dict()["state"])


@pytest.mark.parametrize("scale", [1, 128])
@pytest.mark.parametrize("backward_again", [False, True])
def test_clipping_by_value_cannot_hide_an_overflow(rig, sgd, scale, backward_again):
    run = rig.build(Weights([0]), sgd, loss_scale=scale)
    run.backward([INF])
    run.opt.unscale_()
    nn.utils.clip_grad_value_(run.model.parameters(), 1)
    run.step([1]) if backward_again else run.opt.step()
    assert (run.values(), run.opt.last_step.skipped) == ([0], True)


def test_a_huge_batch_stays_out_of_the_running_statistics(rig):
    run = rig.build(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), lr=0.1)
    huge = 1e6 if rig.dtype == torch.float16 else INF
    for size in (huge, 1, huge, 1):
        x = torch.randn(8, 4, device=rig.device) * size
        run.opt.backward(run.model(x).square().mean())
        run.opt.step(), run.opt.zero_grad()
        assert run.opt.last_step.skipped == (size == huge)
        assert all(value.isfinite().all() for value in run.model.state_dict().values())


def skip_until_refused(run, make_loss):
    with pytest.raises(amp_kit.NonFiniteError) as error:
        for _ in range(5):
            run.opt.zero_grad()
            run.opt.backward(make_loss())
            run.opt.step()
            assert run.opt.last_step.skipped
    return str(error.value)


def test_endless_nan_is_an_error_that_names_the_parameters(rig, sgd):
    run = rig.build(Weights([1], [2]), sgd, max_skipped_steps=3)
    message = skip_until_refused(run, lambda: loss_with(run.model, [1], [NAN]))
    assert "loss was already non-finite" in message
    assert "Parameters hit: 1. " in message
    assert run.values() == [1, 2]
    assert message.startswith("3 steps in a row")


def test_the_error_tells_a_fault_in_the_backward_pass(rig):
    run = rig.build(Weights(*[[0]] * 10), max_skipped_steps=2)
    message = skip_until_refused(run, lambda: sum(p.float().sqrt().sum() for p in run.model))
    assert "loss was finite" in message
    assert "6, 7 and 2 more. " in message


@pytest.mark.parametrize(("limit", "skips"), [(3, 2), (None, 60)])
def test_skips_below_the_limit_are_no_error(rig, limit, skips):
    run = rig.build(Weights([0]), loss_scale=4, max_skipped_steps=limit)
    for grad in ([NAN] * skips + [1]) * 2:
        run.step([grad])
    assert run.values() == [-2]


def test_a_step_uses_the_scale_from_before_it_grew(rig, sgd):
    run = rig.build(Weights([0]), sgd, loss_scale=amp_kit.DynamicGradScaler(1, growth_interval=1))
    for step in range(10):
        run.step([1])
        assert run.values() == [-step - 1]
        assert (run.opt.last_step.loss_scale, run.opt.loss_scale) == (2**step, 2 ** (step + 1))


def test_endless_growth_leaves_the_scale_finite(either_rig):
    run = either_rig.build(Weights([1]), loss_scale=amp_kit.DynamicGradScaler(growth_interval=1))
    for _ in range(200):
        run.step([0])
    assert (run.opt.loss_scale, run.opt.last_step.skipped, run.values()) == (2.0**126, False, [1])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(({"loss_scale": bad}, "loss_scale must be") for bad in (0, -1, NAN, INF, True)),
        ({"loss_scale": 1e39}, "loss_scale must lie"),
        ({"loss_scale": "dynamc"}, "Did you mean 'dynamic'"),
        ({"los_scale": 1}, "Did you mean 'loss_scale'"),
        *(({"max_skipped_steps": bad}, "max_skipped_steps must") for bad in (0, -1, NAN, 1.5)),
    ],
)
def test_a_bad_setting_is_refused_before_anything_changes(rig, options, message):
    plain = rig.plain(Weights([1]))
    with pytest.raises((TypeError, ValueError), match=message):
        rig.convert(plain, **options)
    with pytest.raises((TypeError, ValueError), match=message):
        amp_kit.AMPOptimizer(plain.opt, **options)
    assert plain.model[0].dtype == torch.float32
    rig.convert(plain)


@pytest.mark.parametrize("together", [False, True])
def test_a_shared_scale_moves_once_a_round(rig, sgd, together):
    scaler = amp_kit.DynamicGradScaler(16, growth_interval=1, hysteresis=1)
    a, b = (rig.plain(Weights([0]), kind) for kind in (sgd, torch.optim.SGD))
    if together:
        _, (a.opt, b.opt), _ = amp_kit.convert(
            [a.model, b.model], [a.opt, b.opt], None, rig.mode, dtype=rig.dtype, loss_scale=scaler
        )
    else:
        a, b = (rig.convert(run, loss_scale=scaler) for run in (a, b))
    scales = []
    for grad in (1, INF, 1, 1):
        a.opt.backward(loss_with(a.model, [grad]) + loss_with(b.model, [2]))
        for run in (a, b):
            run.opt.step(), run.opt.zero_grad()
        scales.append(b.opt.loss_scale)
    assert scales == [32, 16, 32, 64]
    assert a.values() + b.values() == [-3, -8]


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("owner", ["model", "opt"])
def test_a_gans_two_pairs_each_follow_the_reference(rig, sgd, shared, owner):
    scalers = [amp_kit.DynamicGradScaler(scale, growth_interval=1) for scale in (4, 32)]
    g = rig.build(Weights([0]), sgd, loss_scale=scalers[0])
    d = rig.build(Weights([0]), sgd, loss_scale=scalers[0 if shared else 1])
    for _ in range(3):
        getattr(d, owner).zero_grad(set_to_none=False)
        d.backward([2])
        d.opt.step()
        getattr(g, owner).zero_grad(set_to_none=False)
        g.opt.backward(loss_with(g.model, [1]) + loss_with(d.model, [7]))
        g.opt.step()
    assert g.values() + d.values() == approx([-3, -6])
    assert g.opt.loss_scale == 32


def test_skips_and_changes_of_scale_are_logged(rig, sgd, caplog):
    scaler = amp_kit.DynamicGradScaler(2, hysteresis=1, growth_interval=2)
    run = rig.build(Weights([0]), sgd, loss_scale=scaler)
    with caplog.at_level("INFO", "amp_kit"):
        caplog.clear()
        for grad in (INF, 1, 1, INF, INF):
            run.step([grad])
            run.opt.last_step.skipped  # noqa: B018 (a GPU would otherwise run behind)
    lines = [f"{record.levelname} {record.message}" for record in caplog.records]
    expected = ["INFO Skipped", "from 2 to 1", "from 1 to 2", "2 of 4", "from 2 to 1", "3 of 5"]
    expected.append("WARNING The loss scale has fallen to 0.5")
    if rig.device.type == "cpu":
        assert len(lines) == len(expected)
        assert all(part in line for part, line in zip(expected, lines, strict=True))
    assert any("Skipped" in line for line in lines)


def naive_fp16(device, sgd=torch.optim.SGD, **options):
    rig = Rig(device, torch.float16)
    return rig.build(Weights([0]), sgd, **{"loss_scale": None, **options})


@pytest.mark.parametrize(("bad", "microbatches"), [(NAN, 1), (INF, 2)])
def test_bad_losses_leave_naive_modes_scale_alone(device, backend, sgd, bad, microbatches):
    run = naive_fp16(device, sgd)
    if bad == INF:
        run.step([0])
    for _ in range(45):
        run.opt.backward((run.model[0].float() + 1).sum() * bad)
        if microbatches == 2:
            run.backward([2**-20])
        run.opt.step(), run.opt.zero_grad()
    run.step([2**-20])
    assert (run.values(), run.opt.loss_scale) == ([-(2**-20)], 65536)
    clean = naive_fp16(device, sgd)
    for grad in [0] * (bad == INF) + [2**-20]:
        clean.step([grad])
    assert run.opt.state_dict()["param_groups"] == clean.opt.state_dict()["param_groups"]


def test_infinite_losses_from_the_start_take_the_scale_no_lower_than_1(device, backend):
    run = naive_fp16(device)
    for _ in range(45):
        run.opt.backward((run.model[0].float() + 1).sum() * INF)
        run.opt.step(), run.opt.zero_grad()
    assert run.opt.loss_scale == 1


def test_a_loss_that_is_always_infinite_with_sound_gradients_still_trains(device, backend):
    run = naive_fp16(device)
    for grad in [1] * 5 + [2] * 5:  # each overflows at the scale that it finds
        run.opt.backward(loss_with(run.model, [grad]) + INF)
        run.opt.step(), run.opt.zero_grad()
    assert (run.values(), run.opt.loss_scale) == ([-3 - 8], 16384)


@pytest.mark.parametrize("owner", ["opt", "model"])
def test_a_bad_batch_that_is_dropped_does_not_hold_the_scale(device, owner):
    run = naive_fp16(device)
    for _ in range(2):
        run.backward([NAN]), getattr(run, owner).zero_grad()
        run.step([2])
    assert run.opt.loss_scale == 32768


def test_an_overflow_after_a_bad_loss_still_lowers_the_scale(device, backend):
    run = naive_fp16(device)
    for grad in (NAN, 2, NAN, 2):  # the first overflow is forgiven
        run.step([grad])
    assert run.opt.loss_scale == 32768


def test_a_bad_loss_holds_a_scale_that_optimizers_share(device):
    model = Weights([0], [0]).to(device)
    _, opts, _ = amp_kit.convert(model, [torch.optim.SGD([p]) for p in model], dtype="fp16")
    for grad, scale in [(NAN, 65536)] * 3 + [(2, 65536), (2, 32768)]:
        opts[0].backward(loss_with(model, [grad], [0.25]))
        for opt in opts:
            opt.step(), opt.zero_grad()
        assert opts[0].loss_scale == scale


@pytest.mark.parametrize("mode", ["torch", "apex", "naive"])
def test_other_modes_and_a_users_scaler_back_off_whatever_the_loss(device, mode):
    scale = amp_kit.DynamicGradScaler(hysteresis=1) if mode == "naive" else None
    run = Rig(device, torch.float16, mode).build(Weights([0]), loss_scale=scale)
    for _ in range(3):
        run.step([NAN])
    assert run.opt.loss_scale == 65536 / 8
