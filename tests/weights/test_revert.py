"""`convert` without an optimizer, `revert`, and a conversion that is interrupted."""

import contextlib
import copy
import functools
import gc
import io
import itertools
import pickle
import sys
import weakref

import pytest
import torch
from model_helpers import FINE, HALF_WEIGHTS, assert_identical, assert_near, converted, options_of
from torch import nn

import amp_kit
from amp_kit.apex import amp
from amp_kit.weights.backward import bookkeeping

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.:DeprecationWarning")


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.ReLU(), nn.Linear(4, 2))


def attributes(model):
    """Each module's own, with the contents of its tables of hooks, weights and children."""

    def seen(value):
        return {key: id(x) for key, x in value.items()} if isinstance(value, dict) else value

    return [{name: seen(x) for name, x in vars(module).items()} for module in model.modules()]


def train(model, opt, steps=3):
    for x in torch.randn(steps, 8, 4, generator=torch.Generator().manual_seed(1)):
        getattr(opt, "backward", torch.Tensor.backward)(model(x).square().mean())
        opt.step()
        opt.zero_grad()


def test_model_without_an_optimizer_runs_in_half(mode, half):
    reference, loss, x = network().eval(), nn.MSELoss(), torch.randn(8, 4)
    model = copy.deepcopy(reference)
    assert amp_kit.convert(model, None, loss, dtype=half, **options_of(mode)) == (model, None, loss)
    assert model[0].weight.dtype == (half if mode in HALF_WEIGHTS else torch.float32)
    assert model(x).equal(model(x).to(half).float()) == (mode != "O0")
    assert_near(model(x), reference(x), half)


def test_teacher_takes_two_bytes_a_weight_and_can_be_trained_later():
    model = network()
    original = weakref.ref(model[0].weight.untyped_storage())
    amp_kit.convert(model)
    assert original() is None
    before = model[0].weight.float()
    opt = amp_kit.AMPOptimizer(torch.optim.SGD(model.parameters(), lr=1e-4))
    opt.backward(model[0].weight.sum())
    opt.step()
    torch.testing.assert_close(opt.master(model[0].weight), before - 1e-4)


@pytest.mark.parametrize("option", [{"max_grad_norm": 1}, {"loss_scale": 8}], ids=str)
def test_optimizers_option_without_an_optimizer_is_refused(option):
    with pytest.raises(ValueError, match=f"{next(iter(option))} would have no effect"):
        amp_kit.convert(model := network(), **option)
    assert model[0].weight.dtype == torch.float32


@pytest.mark.parametrize("options", [{}, {"keep_fp32": "3", "fp32_grads": True}], ids=str)
def test_reverted_model_is_a_plain_one_with_the_masters(options, mode, half):
    model, plain = network(), network()
    before = attributes(model)
    _, opt, _ = converted(model, mode=mode, dtype=half, loss_scale=8, **options)
    train(model, opt)
    plain.load_state_dict(opt.fp32_state_dict(model))
    opt.backward(model.eval()(torch.ones(2, 4)).sum())
    opt.unscale_()
    assert amp_kit.revert(model.train()) is model
    assert attributes(model) == before
    for each in (model, plain):
        train(each, torch.optim.SGD(each.parameters(), lr=0.1))
    assert_identical(model.state_dict(), plain.state_dict())
    assert b"amp_kit" not in pickle.dumps(model)


@pytest.mark.parametrize("masters", ["fp32", "split"])
def test_masters_outlive_the_optimizer_and_frozen_weights_come_back_rounded(masters):
    model = nn.Linear(1, 1)
    nn.init.constant_(model.weight, FINE)
    nn.init.constant_(model.bias.requires_grad_(False), FINE)
    converted(model, dtype="bf16", master_weights=masters)
    gc.collect()
    amp_kit.revert(model)
    assert (model.weight.item(), model.bias.item()) == (FINE, 1)
    assert model.bias.dtype == torch.float32


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="torch 2.16 has dropped it")
@pytest.mark.parametrize("mode", ["naive", "torch"])
def test_scripting_is_refused_until_the_model_is_reverted(mode):
    model, x = network().eval(), torch.randn(3, 4)
    expected = model(x)
    converted(model, mode=mode)
    for part in (model, nn.Sequential(model[0])):
        with pytest.raises(TypeError, match=r"amp_kit\.revert"):
            torch.jit.script(part)
    amp_kit.revert(model)
    assert torch.jit.script(model)(x).equal(expected)
    assert torch.export.export(model, (x,)).module()(x).equal(expected)


@pytest.mark.parametrize(
    ("first", "second"), [("naive", "torch"), ("torch", "O2"), ("O3", "naive")]
)
def test_reverted_model_converts_as_a_new_one(first, second):
    model, fresh = network(), network()
    train(*converted(model, mode=first, dtype="bf16")[:2])
    fresh.load_state_dict(amp_kit.revert(model).state_dict())
    results = []
    for each in (model, fresh):
        _, opt, _ = converted(each, mode=second, dtype="fp16", loss_scale=8)
        train(each, opt)
        results.append(opt.fp32_state_dict(each))
    assert_identical(*results)


def test_old_optimizer_refuses_to_step_and_passes_on_its_moments(mode):
    model = network()
    inner = torch.optim.Adam(model.parameters())
    _, opt, _ = amp_kit.convert(model, inner, **options_of(mode))
    train(model, opt)
    amp_kit.revert(model)
    for each in (opt, inner):
        with pytest.raises(RuntimeError, match=r"was reverted.*Build a new optimizer"):
            each.step()
    new = torch.optim.Adam(model.parameters())
    new.load_state_dict(opt.state_dict())
    train(model, new, steps=1)
    assert new.state[model[0].weight]["step"] == 4


def test_one_of_two_models_is_reverted_and_the_other_trains_on():
    models = [network(), network()]
    _, opts, _ = amp_kit.convert(models, [torch.optim.SGD(m.parameters(), lr=0.1) for m in models])
    amp_kit.revert(models[0])
    alone, opt, _ = converted(network())
    train(alone, opt)
    train(models[1], opts[1])
    assert_identical(opts[1].fp32_state_dict(models[1]), opt.fp32_state_dict(alone))


@pytest.mark.parametrize("given", [torch.float32, torch.bfloat16])
def test_weights_go_back_to_their_dtypes_and_later_ones_follow(given, mode):
    model = network().to(given)
    model[3].double()
    converted(model, mode=mode, dtype="fp16")
    model.append(nn.Linear(2, 2, dtype=given).half())
    amp_kit.revert(model)
    dtypes = [model[index].weight.dtype for index in (0, 1, 3, 4)]
    assert dtypes == [given, given, torch.float64, given]
    assert model[1].running_mean.dtype == given


def barely_trained(given):
    """No step moves a weight by as much as half the spacing of either half dtype."""
    model = nn.Sequential(nn.Linear(100, 100), nn.Linear(100, 1).requires_grad_(False))
    nn.init.constant_(model[0].weight, 1.5)
    model.register_buffer("table", torch.ones(1))
    model, opt, _ = converted(model.to(given), lr=1e-5)
    for _ in range(20):
        opt.backward(model[0].weight.sum()), opt.step(), opt.zero_grad()
    return model, opt.master(model[0].weight)


def test_a_model_that_was_given_in_half_and_has_trained_comes_back_in_fp32():
    model, master = barely_trained(torch.bfloat16)
    amp_kit.revert(model)
    assert {x.dtype for x in model.state_dict().values()} == {torch.float32}
    assert model[0].weight.equal(master) and master.lt(1.5).all()


@pytest.mark.parametrize("given", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("name", "dtype"), [("BF16", torch.bfloat16), ("float16", torch.float16)])
def test_a_half_dtype_keeps_small_updates_on_average_and_alike_on_replicas(given, name, dtype):
    first, second = (amp_kit.revert(barely_trained(given)[0], name) for _ in range(2))
    assert {p.dtype for p in first.parameters()} == {dtype}
    moves = 1.5 - first[0].weight.double()
    assert set(moves.unique().tolist()) == {0, torch.finfo(dtype).eps}
    assert moves.mean().item() == pytest.approx(2e-4, rel=0.2)  # three standard deviations in bf16
    assert first[0].weight.equal(second[0].weight)


def test_a_dtype_that_cannot_hold_the_model_is_refused_before_any_change():
    model, master = barely_trained(torch.float32)
    model[1].bias.data.fill_(1e6)
    with pytest.raises(ValueError, match=r"'1\.bias' holds values beyond"):
        amp_kit.revert(model, torch.float16)
    with pytest.raises(ValueError, match='must be "fp32", "bf16", "fp16" or None'):
        amp_kit.revert(model, "int8")
    assert amp_kit.revert(model, "fp32")[0].weight.equal(master)


def test_copy_and_pickle_are_reverted_by_themselves(mode):
    model, opt, _ = converted(network(), mode=mode)
    torch.save((model, opt), file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)[0]
    for twin in (copy.deepcopy(model), loaded):
        amp_kit.revert(twin)
        assert [set(each) for each in attributes(twin)] == list(map(set, attributes(network())))
    assert_identical(loaded.state_dict(), opt.fp32_state_dict(model))
    train(model, opt)


def test_users_own_forwards_and_hooks_stay(mode):
    model, calls = nn.Sequential(nn.Linear(4, 4)), []
    model[0].forward = own = lambda x: nn.Linear.forward(model[0], x) + 1
    x = torch.randn(3, 4)
    expected = model(x)
    converted(model, mode=mode, master_weights=None if mode != "O3" else True)
    inner = model.forward
    model.forward = lambda x: inner(x) * 2
    model.register_state_dict_post_hook(lambda *_: calls.append(1))
    amp_kit.revert(model).state_dict()
    assert model[0].forward is own
    assert model(x).equal(expected * 2)
    assert calls == [1]


def test_other_libraries_conversions_are_reverted_too(monkeypatch):
    monkeypatch.setattr(amp, "_loss_scales", None)
    model = network()
    before = attributes(model)
    amp_kit.convert_to_naive_amp(model, torch.optim.SGD(model.parameters()))
    for _ in range(2):
        assert attributes(amp_kit.revert(model)) == before
        amp.initialize(model, torch.optim.SGD(model.parameters()), opt_level="O2", verbosity=0)
        assert model[0].weight.dtype == torch.float16


def test_what_cannot_be_reverted_is_refused():
    with pytest.raises(ValueError, match="Sequential is not converted"):
        amp_kit.revert(network())
    result = converted(network())
    with pytest.raises(TypeError, match="not AMPOptimizer"):
        amp_kit.revert(result)
    assert result[0][0].weight.dtype == torch.bfloat16


def interrupt_at(line, function):
    """Whether `function` got as far as that many lines of amp_kit."""
    lines = itertools.count()

    def trace(frame, event, _):
        if not frame.f_globals.get("__name__", "").startswith("amp_kit."):
            return None
        if event == "line" and next(lines) == line:
            raise KeyboardInterrupt
        return trace

    sys.settrace(trace)
    try:
        # Each can be left off in the same way as the lock below.
        with torch._C._EnableTorchFunction(), torch.enable_grad():
            function()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(None)
        # A trace function can raise between the end of a with block and its lock's release.
        # The lock would stay with this thread, and a later test's threads would wait for good.
        with contextlib.suppress(RuntimeError):
            bookkeeping.release()
    return False


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize(
    "options", [{"dtype": "fp16", "fp32_grads": True}, {"master_weights": "split"}], ids=str
)
def test_interrupted_convert_changes_nothing_and_can_be_tried_again(options):
    expected = network().state_dict()
    for line in itertools.count(0, 37):
        model, loss = network(), nn.MSELoss()
        inner = torch.optim.Adam(model.parameters())
        before = attributes(model), attributes(loss), set(vars(inner))

        def convert(model=model, inner=inner, loss=loss):
            return amp_kit.convert(model, inner, loss, **options)

        if not interrupt_at(line, convert):
            break
        assert (attributes(model), attributes(loss), set(vars(inner))) == before
        assert_identical(model.state_dict(), expected)
        assert_identical(convert()[1].fp32_state_dict(model), expected)
    assert line > 1000
    for last in reversed(range(line - 60, line)):  # as it ends
        model = network()
        before, inner = attributes(model), torch.optim.Adam(model.parameters())
        if interrupt_at(
            last, functools.partial(amp_kit.convert, model, inner, nn.MSELoss(), **options)
        ):
            assert attributes(model) == before


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_interrupted_revert_can_be_tried_again():
    expected = network().state_dict()
    for line in itertools.count(0, 13):
        model = network()
        before = attributes(model)
        converted(model)
        if not interrupt_at(line, lambda model=model: amp_kit.revert(model)):
            break
        if attributes(model) != before:
            amp_kit.revert(model)
        assert attributes(model) == before
        assert_identical(model.state_dict(), expected)
    assert line > 200


def test_a_reverted_model_is_out_of_reach_of_an_optimizer_that_released_gradients():
    model, opt, _ = converted(
        nn.Sequential(*(nn.Linear(4, 4) for _ in range(4))), release_grads=True
    )
    opt.backward(model(torch.ones(4)).sum()), opt.step()
    before = copy.deepcopy(amp_kit.revert(model).state_dict())
    other, scaled, _ = converted(nn.Linear(4, 4), dtype="fp16", loss_scale=8)
    scaled.backward(other(torch.ones(4)).sum())
    model(torch.ones(4)).sum().backward()
    assert_identical(model.state_dict(), before)
    assert all(p.grad is not None for p in model.parameters())


def test_a_parameter_that_was_cut_from_a_weight_keeps_its_masters_bits():
    model = nn.Linear(4, 4, bias=False)
    rows = model.weight[:2].detach().clone()
    converted(model)
    model.weight = nn.Parameter(model.weight.data[:2])
    assert amp_kit.revert(model).weight.equal(rows)
