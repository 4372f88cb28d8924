"""Code that takes a scaled gradient for a true one is named, and code that is right is left alone.

Warnings are errors here, so a test that expects none fails on a false alarm.
"""

import warnings

import pytest
import torch
from optim_rig import INF, Rig, Weights, loss_with
from pytest import approx
from torch import nn

import amp_kit
from amp_kit.apex import amp

MASK = [1.0, 0.0]


def clip_by_hand(g, p):
    norm = g.norm().item()
    return g * (1 / norm) if norm > 1 else g


def clamp_by_index(g, p):
    g = g.clone()
    g[g > 1] = 1
    return g


WRONG = {
    "clamp": lambda g, p: g.clamp(-1, 1),
    "minimum": lambda g, p: torch.minimum(g, g.new_ones(())),
    "index": clamp_by_index,
    "clip": lambda g, p: g * (1 / (g.norm() + 1e-6)).clamp(max=1),
    "clip by hand": clip_by_hand,
    "normalize": lambda g, p: g / g.norm(),
    "sign": lambda g, p: g.sign(),
    "penalty": lambda g, p: g + 0.5 * p.data,
    "noise": lambda g, p: g + 8 * torch.randn_like(g),
    "tanh": lambda g, p: g.tanh(),
}
RIGHT = {
    "read": lambda g, p: (g.norm().item(), g.abs().max() > 1e4, g)[-1],
    "mask": lambda g, p: g * g.new_tensor(MASK),
    "mask by weight": lambda g, p: g * (p.data > 1.5),
    "fill": lambda g, p: g.masked_fill(g.new_tensor(MASK).bool(), 0),
    "positive": lambda g, p: g.clamp(min=0),
    "reverse": lambda g, p: -g,
    "average": lambda g, p: g / 8,
    "log and multiply": lambda g, p: (g.norm().item(), g * 0.3)[-1],
}
RIGHT_IN_A_HOOK = RIGHT | {
    "any factor": lambda g, p: g * 0.137,
    "log and any factor": lambda g, p: (g.norm().item(), g * -0.4621)[-1],
    "own norm": lambda g, p: g.abs() * (g.norm() / (g.abs().norm() + 1e-12)),
    "centre": lambda g, p: g - g.mean(),
    "own range": lambda g, p: (g / g.abs().max() * 8).round() * g.abs().max() / 8,
}


def build(rig, **options):
    return rig.build(Weights([1, 2]), loss_scale=128, **options)


def step_with(run, place, change):
    """One step of the gradient (0.5, 4)."""
    (p,) = run.model

    def rewrite(p):
        p.grad.data.copy_(change(p.grad.data, p))

    handles, used = [], p
    if place == "weight":
        handles.append(p.register_hook(lambda g: change(g, p)))
    elif place == "accumulated":
        handles.append(p.register_post_accumulate_grad_hook(rewrite))
    elif place == "activation":
        (used := p * 1).register_hook(lambda g: change(g, p.detach()))
    elif place == "module":
        identity = nn.Identity()
        identity.register_full_backward_hook(lambda _, gs, __: (change(gs[0], p.detach()),))
        used = identity(p)
    run.opt.backward((used.float() * torch.tensor([0.5, 4], device=p.device)).sum())
    if place == "data":
        rewrite(p)
    elif place == "in place":
        p.grad.copy_(change(p.grad, p))
    run.opt.step(), run.opt.zero_grad()
    for handle in handles:
        handle.remove()


def warnings_of(work):
    with warnings.catch_warnings(record=True) as found:
        warnings.simplefilter("always")
        work()
    return [str(each.message) for each in found]


HOOKS = ["weight", "accumulated", "activation", "module"]


@pytest.mark.parametrize("place", [*HOOKS, "data", "in place"])
def test_a_change_at_the_wrong_size_is_named_once_in_the_first_step(rig, place):
    for name, change in WRONG.items():
        run = build(rig)
        found = warnings_of(lambda: step_with(run, place, change))  # noqa: B023
        assert len(found) == 1 and "optimizer.unscale_()" in found[0], name
        step_with(run, place, change)


@pytest.mark.parametrize("place", [*HOOKS, "data", "in place"])
def test_a_change_in_proportion_is_right_and_not_named(rig, place):
    for name, change in (RIGHT_IN_A_HOOK if place in HOOKS else RIGHT).items():
        if place == "in place" and name in ("read", "positive"):
            continue  # a write that changes nothing looks like a clip that has yet to bite
        run, weight, grad = build(rig), torch.tensor([1.0, 2]), torch.tensor([0.5, 4])
        step_with(run, place, change)
        assert run.values() == approx((weight - change(grad, weight)).tolist(), abs=0.01), name


def test_a_mask_is_not_named_after_the_first_steps_either(rig):
    run = build(rig)
    for _ in range(6):
        step_with(run, "in place", RIGHT["mask"])
    assert run.values() == [-2, 2]


@pytest.mark.parametrize("divisor", [None, 4])
def test_a_clip_that_begins_late_is_named(rig, divisor):
    run = build(rig)

    def step(limit=None):
        run.backward([1, 1])
        if divisor:
            run.model[0].grad /= divisor
        if limit:
            nn.utils.clip_grad_norm_(run.model, limit)
        run.opt.step(), run.opt.zero_grad()

    for _ in range(20):
        step()
    with pytest.warns(UserWarning, match="unscale_"):
        step(limit=1)


@pytest.mark.parametrize("sound_steps", [0, 5])
def test_a_clip_whose_norm_overflows_and_zeroes_all_is_named(device, sound_steps):
    run = Rig(device, torch.float16).build(Weights([0, 0]), loss_scale=65536)
    for _ in range(sound_steps):
        run.step([0.5, 0.5])
    run.backward([0.9, -0.9])
    assert nn.utils.clip_grad_norm_(run.model, 1) == INF
    with pytest.warns(UserWarning, match="unscale_"):
        run.opt.step()


def test_a_clip_that_looks_like_an_average_is_named_in_its_second_step(either_rig):
    run = build(either_rig)

    def step(size):
        run.backward([3 * size, 4 * size])
        run.model[0].grad.data.mul_(1 / run.model[0].grad.norm().item())
        run.opt.step(), run.opt.zero_grad()

    step(1 / 16)  # as if it divided by 40
    with pytest.warns(UserWarning, match="unscale_"):
        step(1 / 32)


def test_a_penalty_that_rounding_swallows_is_named(rig):
    run = build(rig)
    run.backward([3, 4])
    run.model[0].grad.data.add_(run.model[0].data, alpha=1e-6)
    assert run.model[0].grad.tolist() == [384, 512]
    with pytest.warns(UserWarning, match="unscale_"):
        run.opt.step()


def test_a_hook_may_call_compiled_code(device):
    run, calls = build(Rig(device, torch.float16)), []

    def backend(graph, _):
        return lambda *args: (calls.append(1), graph(*args))[1]

    halve = torch.compile(lambda g: g / 2, backend=backend, fullgraph=True)
    run.model[0].register_hook(halve)
    for _ in range(10):
        run.step([2, 4])
    assert (run.values(), len(calls)) == ([-9, -18], 10)


@pytest.mark.parametrize("place", HOOKS)
def test_a_hook_that_asks_for_the_scale_clamps_the_true_gradient(rig, place):
    run = build(rig)
    step_with(run, place, lambda g, p: g.clamp(-run.opt.loss_scale, run.opt.loss_scale))
    assert run.values() == [0.5, 1]


@pytest.mark.parametrize("place", [*HOOKS, "data"])
def test_without_a_scale_any_change_is_right(rig, place):
    run = rig.build(Weights([1, 2]), loss_scale=1)
    step_with(run, place, WRONG["clamp"])
    assert run.values() == [0.5, 1]


def test_a_hook_runs_once_in_each_pass_and_is_left_as_it_was(rig):
    run, calls = build(rig), []
    hook = calls.append
    handle = run.model[0].register_hook(hook)
    for step in range(12):
        run.step([1, 1])
        assert len(calls) == step + 1 and handle.hooks_dict_ref()[handle.id] is hook


def test_a_hook_may_remove_itself(rig):
    run, calls = build(rig), []
    handle = run.model[0].register_hook(lambda g: (calls.append(g), handle.remove())[1])
    run.step([1, 1]), run.step([1, 1])
    assert len(calls) == 1


def test_a_clamp_of_one_element_among_many_is_named(either_rig):
    run, grad = either_rig.build(Weights([0] * 9999), loss_scale=128), torch.zeros(9999)
    grad[4321] = -4
    run.backward(grad)
    run.model[0].grad.data.clamp_(-1, 1)
    with pytest.warns(UserWarning, match="unscale_"):
        run.opt.step()


def test_steps_that_overflow_do_not_use_up_the_watch(rig):
    run = build(rig)
    for _ in range(10):
        run.step([INF, 1])
    with pytest.warns(UserWarning, match="unscale_"):
        step_with(run, "data", WRONG["penalty"])


@pytest.mark.parametrize("loop", ["steps", "opt", "model"])
def test_no_values_are_sampled_after_the_first_rounds(loop, monkeypatch):
    run, sampled = build(Rig(torch.device("cpu"), torch.float16)), set()
    monkeypatch.setattr(torch.Tensor, "take", lambda *a: (sampled.add(number), torch.take(*a))[1])
    for number in range(8):  # noqa: B007
        run.backward([1, 1])
        if loop == "steps":
            run.opt.step()
        (run.model if loop == "model" else run.opt).zero_grad()
    assert sampled == ({0, 1} if loop == "steps" else {0, 1, 2})


def test_unscaling_by_hand_is_named(rig):
    run = build(rig)
    with pytest.warns(UserWarning, match="unscale_"):
        step_with(run, "data", lambda g, p: g / run.opt.loss_scale)


def terms(run):
    return loss_with(run.model, [1, 0]), loss_with(run.model, [0, 2])


UNSCALED_TERMS = {
    "sum": lambda scale, a, b: (scale(a) + b).backward(),
    "mean of a weighted sum": lambda scale, a, b: ((0.5 * b + scale(a)) / 4).backward(),
    "two roots": lambda scale, a, b: torch.autograd.backward([scale(a), b]),
}


@pytest.mark.parametrize("name", UNSCALED_TERMS)
@pytest.mark.parametrize("sound_steps", [0, 20])
def test_a_term_without_the_scale_is_named_once(rig, name, sound_steps):
    run = build(rig)
    for _ in range(sound_steps):
        run.step([1, 1])
    with pytest.warns(UserWarning, match=r"optimizer\.backward\(a \+ b\)"):
        UNSCALED_TERMS[name](run.opt.scale_loss, *terms(run))
    UNSCALED_TERMS[name](run.opt.scale_loss, *terms(run))


def test_a_term_with_another_optimizers_scale_is_named(rig):
    run, other = build(rig), rig.build(Weights([0]), loss_scale=4)
    a, b = terms(run)
    with pytest.warns(UserWarning, match="without the loss scale"):
        (run.opt.scale_loss(a) + other.opt.scale_loss(b)).backward()


@pytest.mark.parametrize(
    ("total", "expected"),
    [
        (lambda opt, a, b: opt.scale_loss(a) + opt.scale_loss(b), [0, 0]),
        (lambda opt, a, b: opt.scale_loss(a) + b * opt.loss_scale, [0, 0]),
        (lambda opt, a, b: opt.scale_loss(a) + 0.5 * opt.loss_scale * b, [0, 1]),
        (lambda opt, a, b: opt.scale_loss(a) + (b.expand(3) * 0).sum(), [0, 2]),
        (lambda opt, a, b: opt.scale_loss(a) + b.detach(), [0, 2]),
        (lambda opt, a, b: opt.scale_loss(a) * b, [-3, 0]),
        (lambda opt, a, b: opt.scale_loss(a) + torch.ones((), requires_grad=True), [0, 2]),
    ],
    ids=[
        "both",
        "by hand",
        "weighted by hand",
        "times zero",
        "detached",
        "learnt factor",
        "another's weight",
    ],
)
def test_sums_that_are_right_are_not_named(rig, total, expected):
    run = build(rig)
    total(run.opt, *terms(run)).backward()
    run.opt.step()
    assert run.values() == expected


@pytest.mark.parametrize("mistake", ["hook", "term"])
def test_apex_scripts_get_the_same_warnings(mistake):
    model = Weights([1, 2])
    model, opt = amp.initialize(
        model, torch.optim.SGD(model, lr=1), opt_level="O2", loss_scale=128, verbosity=0
    )
    if mistake == "hook":
        model[0].register_hook(lambda g: g.clamp(-1, 1))
    with pytest.warns(UserWarning, match="loss scale"):  # noqa: SIM117
        with amp.scale_loss(loss_with(model, [1, 1]), opt) as scaled:
            (scaled + loss_with(model, [1, 1]) if mistake == "term" else scaled).backward()


def test_a_sound_model_trains_without_a_word(rig):
    model = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).to(rig.device)
    norms = []
    model.linear1.register_full_backward_hook(lambda _, __, gs: norms.append(gs[0].norm()))
    model, opt, _ = amp_kit.convert(
        model, torch.optim.AdamW(model.parameters()), None, rig.mode, dtype="fp16"
    )
    for _ in range(4):
        for _ in range(2):
            x = torch.randn(2, 3, 8, device=rig.device)
            out = torch.utils.checkpoint.checkpoint(model, x, use_reentrant=False)
            (opt.scale_loss(out.square().mean()) / 2).backward()
        opt.step(), opt.zero_grad()
    assert len(norms) == 8 and not opt.last_step.skipped
