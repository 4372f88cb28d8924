"""Ways in which scripts for apex, ColossalAI and torch's scaler once got a wrong result."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from compat_helpers import INF, loss_with, scaled_backward, scales, weights
from pytest import approx
from torch import nn
from torch.utils.checkpoint import checkpoint

import amp_kit
from amp_kit.apex import amp


def two(**options):
    models, optimizers = zip(weights(0), weights(0), strict=True)
    return amp.initialize(list(models), list(optimizers), max_loss_scale=1024, **options)


@pytest.mark.parametrize("delay", [False, True])
@pytest.mark.parametrize("loss_scale", ["dynamic", 128, 1])
@pytest.mark.parametrize("grads", [(1, INF), (INF, 1)])
def test_an_overflow_in_one_optimizer_of_a_loss_skips_all(level, grads, loss_scale, delay):
    (a, b), opts = two(opt_level=level, loss_scale=loss_scale)
    skips = []
    for first, second in (grads, (2, 3)):
        scaled_backward(loss_with(a, first) + loss_with(b, second), opts, delay_unscale=delay)
        for opt in opts:
            opt.step()
            opt.zero_grad()
            skips.append(opt.last_step.skipped)
    assert skips == [True, True, False, False]
    assert (a[0].item(), b[0].item()) == (-2, -3)
    assert scales() == [512 if loss_scale == "dynamic" else loss_scale]


@pytest.mark.parametrize("then", ["accumulate", "clip", "zero"])
def test_a_shared_overflow_lasts_as_long_as_the_gradients(level, then):
    (a, b), opts = two(opt_level=level, loss_scale="dynamic")
    scaled_backward(loss_with(a, 1) + loss_with(b, INF), opts)
    if then == "clip":
        nn.utils.clip_grad_value_(a.parameters(), 1)
    else:
        if then == "zero":
            a.zero_grad(set_to_none=False)
        scaled_backward(loss_with(a, 2), opts[0])
    opts[0].step()
    assert a[0].item() == (-2 if then == "zero" else 0)


@pytest.mark.parametrize("copied", [False, True])
@pytest.mark.parametrize(
    "config",
    [
        {"opt_level": "O1"},
        {"opt_level": "O2"},
        {"opt_level": "O2", "dtype": "bf16", "loss_scale": 8},
        {"opt_level": "O3", "loss_scale": 8},
    ],
    ids=str,
)
def test_colossalais_apex_backward_leaves_true_gradients(config, copied):
    pair = amp_kit.convert_to_apex_amp(*weights(0, 0), config | {"max_loss_scale": 1024})
    model, opt = pickle.loads(pickle.dumps(pair)) if copied else pair
    for _ in range(2):
        opt.backward(loss_with(model, 3, 4))
    assert nn.utils.clip_grad_norm_(model.parameters(), 5) == 10
    opt.step()
    assert opt.master(model[0]).tolist() == approx([-3, -4])


def test_colossalais_apex_backward_by_grad_leaves_true_gradients_too():
    model, opt = amp_kit.convert_to_apex_amp(*weights(0), {"opt_level": "O2", "loss_scale": 8})
    for _ in range(2):
        opt.backward_by_grad(model[0].float(), torch.tensor([3.0 * 8]))
    assert model[0].grad.item() == 6


def test_colossalais_apex_backward_widens_at_a_scale_of_1_and_reaches_each_optimizer():
    models, optimizers = zip(weights(0, 0, 0, 0), weights(0), strict=True)
    config = {"opt_level": "O2", "loss_scale": 1}
    (a, b), opts = amp_kit.convert_to_apex_amp(list(models), list(optimizers), config)
    opts[1].backward(loss_with(a, *[40000] * 4) + loss_with(b, 0))
    assert nn.utils.clip_grad_norm_(a.parameters(), 1).item() == 80000  # beyond fp16


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("unscale_first", [False, True])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_a_scaler_that_is_forced_to_allow_fp16_unscales(dtype, unscale_first, fused):
    model = weights(0)[0].to(dtype)
    opt = torch.optim.SGD(model.parameters(), lr=1, fused=fused)
    scaler = amp_kit.GradScaler("cpu", init_scale=128)
    own = scaler._unscale_grads_
    scaler._unscale_grads_ = lambda opt, inverse, found, _: own(opt, inverse, found, True)
    for grad in (INF, 3):
        opt.zero_grad()
        scaler.scale(loss_with(model, grad)).backward()
        if unscale_first:
            scaler.unscale_(opt)
        scaler.step(opt)
        scaler.update()
    assert (model[0].item(), scaler.get_scale()) == (-3, 64)


class After(nn.Module):
    """Applies a function to an activation of 300, which a product has left in half."""

    def __init__(self, function):
        super().__init__()
        self.weight, self.function = nn.Parameter(torch.full((2, 1), 300.0)), function

    def forward(self):
        return self.function(F.linear(torch.ones(1, 1), self.weight))


def beyond_fp16(y):
    return torch.stack([(y**2)[0, 0], (y / 20).exp()[0, 0], y[0, 0].expand(1000).sum()])


BEYOND_FP16 = approx([90000, 3269017.4, 300000])
AT_O1 = {
    "initialize": lambda model: amp.initialize(model),
    "convert": lambda model: amp_kit.convert(model, mode="apex", dtype="fp16")[0],
    "ColossalAI": lambda model: amp_kit.convert_to_apex_amp(
        model, torch.optim.SGD(model.parameters())
    )[0],
    "pickled": lambda model: pickle.loads(pickle.dumps(amp.initialize(model))),
    "copied": lambda model: copy.deepcopy(amp.initialize(model)),
    "compiled": lambda model: torch.compile(amp.initialize(model), backend="eager", fullgraph=True),
}


@pytest.mark.parametrize("way", AT_O1)
def test_o1_computes_powers_and_sums_in_fp32_on_a_cpu(way):
    assert AT_O1[way](After(beyond_fp16))().tolist() == BEYOND_FP16


def with_a_graph_break(y):
    torch._dynamo.graph_break()
    return beyond_fp16(y)


@pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor that is not a leaf")
def test_o1_does_so_after_a_graph_break():
    model = torch.compile(amp.initialize(After(with_a_graph_break)), backend="eager")
    assert model().tolist() == BEYOND_FP16


@pytest.mark.parametrize("reentrant", [False, True])
def test_o1_does_so_when_a_checkpoint_is_recomputed(reentrant):
    def function(y):
        return checkpoint(lambda y: (y**2).log(), y, use_reentrant=reentrant)

    model = amp.initialize(After(function))
    model().sum().backward()
    assert model.weight.grad.flatten().tolist() == [torch.tensor(2 / 300).half().item()] * 2


def test_o1_has_the_whole_list_and_torch_mode_stays_autocast():
    names = """acos asin cosh erfinv exp expm1 log log10 log2 log1p reciprocal rsqrt sinh tan square
        sum prod norm std var"""
    functions = [getattr(owner, x) for x in names.split() for owner in (torch, torch.Tensor)]
    functions += [F.softplus, torch.linalg.vector_norm, lambda y: 2**y, lambda y: 1 / y]
    functions += [
        lambda y, f=f: f(y, 1) for f in (F.softmax, F.log_softmax, F.softmin, F.group_norm)
    ]
    functions += [lambda y, f=f: f(y, 1) for f in (torch.cumsum, torch.cumprod, torch.logsumexp)]
    functions += [lambda y: F.layer_norm(y, [2]), lambda y: F.rms_norm(y, [2]), lambda y: y.dist(y)]
    functions += [lambda y: y.renorm(2, 0, 1), lambda y: F.interpolate(y[None], 4)]

    def dtypes(y):
        return [str(function(y).dtype) for function in functions]

    assert set(amp.initialize(After(dtypes))()) == {"torch.float32"}
    with torch.autocast("cpu", torch.float16):
        expected = After(dtypes)()
    assert amp_kit.convert(After(dtypes), mode="torch", dtype="fp16")[0]() == expected
    assert "torch.float16" in expected


def test_o1_leaves_alone_what_asks_for_half():
    def dtypes(y):
        results = [y.mean(), y.norm(dtype=y.dtype), y.clone().exp_()]
        results += [torch.exp(y.detach(), out=torch.empty_like(y))]
        with amp.disable_casts():
            return {str(x.dtype) for x in (*results, y.exp())}

    assert amp.initialize(After(dtypes))() == {"torch.float16"}
    assert torch.ones(1).half().exp().dtype == torch.float16
