"""apex's DistributedDataParallel, and its optimizers, on two ranks."""

import copy
import pickle

import pytest
import ranks
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint

import amp_kit
from amp_kit.apex import amp, optimizers
from amp_kit.apex.parallel import DistributedDataParallel as DDP
from amp_kit.apex.parallel.LARC import LARC

INF = float("inf")


def flat(tensors):
    return torch.cat([tensor.detach().flatten() for tensor in tensors])


def convnet(seed):
    torch.manual_seed(seed)
    layers = nn.Conv2d(3, 4, 3, bias=False), nn.BatchNorm2d(4), nn.SiLU(), nn.AdaptiveAvgPool2d(1)
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(4, 5))


def images(step, rank):
    generator = torch.Generator().manual_seed(2 * step + rank)
    return torch.randn(8, 3, 6, 6, generator=generator), torch.arange(8) % 5


def imagenet_script(opt_level):
    """As written for apex, but for the imports. One rank overflows in the second step."""
    rank = dist.get_rank()
    model = convnet(seed=rank).to(memory_format=torch.channels_last)
    optimizer = optimizers.FusedSGD(model.parameters(), 0.2, momentum=0.9, weight_decay=1e-2)
    model, optimizer = amp.initialize(
        model, optimizer, opt_level=opt_level, keep_batchnorm_fp32=None, loss_scale="128.0"
    )
    model = DDP(model, delay_allreduce=True)
    criterion = nn.CrossEntropyLoss()
    model.train()
    for step in range(5):
        for param_group in optimizer.param_groups:
            param_group["lr"] = 0.2 * 0.1 ** (step // 4)
        x, target = images(step, rank)
        loss = criterion(model(x), target) * (INF if (step, rank) == (1, 1) else 1)
        optimizer.zero_grad()
        with amp.scale_loss(loss, optimizer) as scaled_loss:
            scaled_loss.backward()
        optimizer.step()
    return flat(map(optimizer.master, model.parameters())), model.module[1].running_mean


@pytest.mark.parametrize("opt_level", ["O0", "O1", "O2"])
def test_an_imagenet_script_follows_one_process_in_fp32(opt_level):
    (first, statistics), (second, other_statistics) = ranks.run(2, imagenet_script, opt_level)
    model = convnet(0)
    opt = torch.optim.SGD(model.parameters(), 0.2, momentum=0.9, weight_decay=1e-2)
    for step in (0, 2, 3, 4):
        opt.param_groups[0]["lr"] = 0.2 * 0.1 ** (step // 4)
        for x, target in (images(step, rank) for rank in range(2)):
            (F.cross_entropy(model(x), target) / 2).backward()
        opt.step()
        opt.zero_grad()
    expected, start = flat(model.parameters()), flat(convnet(0).parameters())
    assert first.equal(second)
    assert (first - expected).norm() < 0.01 * (expected - start).norm()
    assert not statistics.equal(other_statistics)


class Scalars(nn.Module):
    """Each gradient is the input. One weight is never used."""

    def __init__(self):
        super().__init__()
        self.used, self.unused = (nn.Parameter(torch.zeros(1)) for _ in range(2))
        self.register_buffer("seen", torch.zeros(1))

    def forward(self, grad):
        self.seen += grad
        return (self.used.float() * grad).sum()


def accumulate(options, way):
    model = DDP(Scalars(), **options)
    model = {"copied": copy.deepcopy, "pickled": lambda x: pickle.loads(pickle.dumps(x))}.get(
        way, lambda x: x
    )(model)
    model(4 + 8 * dist.get_rank()).backward()
    grads = [model.module.used.grad.item()]
    model.zero_grad()
    for switch in (model.disable_allreduce, model.enable_allreduce):
        switch()
        model(2 + 4 * dist.get_rank()).backward()
        grads.append(model.module.used.grad.item())
    return grads, model.module.unused.grad, model.module.seen.item()


@pytest.mark.parametrize("way", ["built", "copied", "pickled"])
@pytest.mark.parametrize(
    ("options", "total"),
    [
        ({}, 8),
        ({"gradient_predivide_factor": 4, "message_size": 1}, 8),
        ({"gradient_average": False}, 16),
        ({"gradient_average": False, "gradient_predivide_factor": 4}, 4),
    ],
    ids=str,
)
def test_gradients_are_reduced_as_in_apex_and_buffers_stay_apart(options, total, way):
    results = ranks.run(2, accumulate, options, way)
    assert results == [([total, 2, total], None, 8), ([total, 6, total], None, 24)]


class Chain(nn.Module):
    """The gradient of each weight is the input."""

    def __init__(self):
        super().__init__()
        self.a, self.b = (nn.Parameter(torch.zeros(1)) for _ in range(2))

    def forward(self, grad, names="ab", reentrant=False):
        total = torch.zeros(1, requires_grad=True)
        for name in names:

            def add(total, name=name):
                return total + getattr(self, name).float() * grad

            total = checkpoint(add, total, use_reentrant=True) if reentrant else add(total)
        return total.sum()


def two_losses_of_one_forward(model, backward, grad):
    loss = model(grad / 2)
    backward(loss, retain_graph=True)
    backward(loss)


def two_forwards_first(model, backward, grad):
    for loss in model(grad / 2), model(grad / 2):
        backward(loss)


def enabled_after_the_forward(model, backward, grad):
    model.disable_allreduce()
    backward(model(grad, "a"))
    loss = model(grad, "b")
    model.enable_allreduce()
    backward(loss)


def after_a_failed_pass(model, backward, grad):
    hook = model.module.a.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        backward(model(grad))
    hook.remove()
    model.zero_grad()
    backward(model(grad))


def past_the_wrapper(model, backward, grad):
    backward(model.module(grad))


def reentrant_checkpoints(model, backward, grad):
    backward(model(grad / 2, "abab", reentrant=True))


def weights_of_one_rank(model, backward, grad):
    backward(model(16, "ab"[dist.get_rank()]))


def with_a_gradient_penalty(model, backward, grad):
    torch.autograd.grad(loss := model(grad), model.module.a, create_graph=True)
    backward(loss)


def step_after(habit, level):
    model = Chain()
    opt, backward = torch.optim.SGD(model.parameters(), lr=1), torch.Tensor.backward
    if level is not None:
        model, opt = amp.initialize(model, opt, opt_level=level, loss_scale=128)
        backward = opt.backward
    habit(DDP(model), backward, 4 + 8 * dist.get_rank())
    opt.step()
    return [p.item() for p in model.parameters()]


@pytest.mark.parametrize("level", [None, "O2"])
@pytest.mark.parametrize(
    "habit",
    [
        *(two_losses_of_one_forward, two_forwards_first, enabled_after_the_forward),
        *(after_a_failed_pass, past_the_wrapper, reentrant_checkpoints, weights_of_one_rank),
        with_a_gradient_penalty,
    ],
)
def test_every_backward_pass_is_averaged(habit, level):
    assert ranks.run(2, step_after, habit, level) == [[-8, -8]] * 2


def an_optimizer_for_each_loss(delays):
    model = Chain()
    opts = [torch.optim.SGD([p], lr=2**30) for p in model.parameters()]
    model, opts = amp.initialize(model, opts, opt_level="O2", loss_scale=2**16, num_losses=2)
    model = DDP(model)
    for index, name in enumerate("ab"):
        (model.disable_allreduce if delays and not index else model.enable_allreduce)()
        loss = model(4 + 8 * dist.get_rank(), name) * 2**-30  # too small for fp16, once unscaled
        with amp.scale_loss(loss, opts[index], loss_id=index) as scaled_loss:
            scaled_loss.backward()
    for opt in opts:
        opt.step()
    return [p.item() for p in model.parameters()]


@pytest.mark.parametrize("delays", [False, True])
def test_unscaled_gradients_of_another_loss_keep_their_bits(delays):
    assert ranks.run(2, an_optimizer_for_each_loss, delays) == [[-8, -8]] * 2


def sums_and_masters():
    model, rank = Chain(), dist.get_rank()
    nn.init.constant_(model.a, 1 + 2**-12 * (1 + rank))
    opt = torch.optim.SGD(model.parameters(), lr=1)
    model, opt, _ = amp_kit.convert(model, opt, dtype="bf16", fp32_grads=True)
    model = DDP(model)
    for grad in (1, 2**-10 * rank, 2**-10 * rank):
        opt.backward(model(grad, "b"))
    opt.step()
    return [opt.master(p).item() for p in model.parameters()]


def test_masters_and_fp32_sums_keep_their_bits_over_the_ranks():
    assert ranks.run(2, sums_and_masters) == [[1 + 2**-12, -1 - 2**-10]] * 2


def what_it_cannot_reduce():
    model = DDP(Chain(), gradient_average=False)
    with pytest.raises(RuntimeError, match="use_reentrant=False"):
        model(1, "aa", reentrant=True).backward()
    with pytest.raises(TypeError, match="DTensor"):
        DDP(fully_shard(nn.Linear(2, 2)))
    model = DDP(nn.Embedding(2, 2, sparse=True))
    with pytest.raises(RuntimeError, match="sparse=False"):
        model(torch.tensor([0])).sum().backward()


def test_what_it_cannot_reduce_is_refused():
    ranks.run(2, what_it_cannot_reduce)


def large_half_gradient(in_fp32):
    model = DDP(Scalars().half(), allreduce_always_fp32=in_fp32, gradient_predivide_factor=0.5)
    model(40000).backward()
    return model.module.used.grad.item()


def test_allreduce_always_fp32_spares_the_sum_an_overflow():
    assert ranks.run(2, large_half_gradient, True) == [40000] * 2
    assert ranks.run(2, large_half_gradient, False) == [INF] * 2


@pytest.mark.parametrize("option", ["shared_param", "allreduce_communicators"])
def test_options_that_cannot_be_followed_are_refused(option):
    with pytest.raises(ValueError, match=option):
        DDP(Scalars(), **{option: True})


def wrapped_before_initialize():
    model = DDP(Scalars())
    opt = optimizers.FusedSGD(model.parameters(), lr=1)
    model, opt = amp.initialize(model, opt, opt_level="O2", loss_scale=128)
    opt.backward(model(2 + 4 * dist.get_rank()))
    opt.step()
    return model.module.used.item()


def test_it_may_also_be_built_before_initialize():
    assert ranks.run(2, wrapped_before_initialize) == [-4, -4]


def overflow_of_a_companion_before_averaging():
    models = [Scalars(), Scalars()]
    opts = [torch.optim.SGD(model.parameters(), lr=1) for model in models]
    models, opts = amp.initialize(models, opts, opt_level="O2", loss_scale=128)
    a, b = map(DDP, models)
    for model in (a, b):
        model.disable_allreduce()
    with amp.scale_loss(a(1) + b(INF if dist.get_rank() else 1), opts) as x:
        x.backward()
    for model, opt in zip((a, b), opts, strict=True):
        model.enable_allreduce()
        opt.backward(model(1))
        opt.step()
    return [opt.last_step.skipped for opt in opts]


def overflow_in_one_shard_of_a_companion():
    a, b = Scalars(), fully_shard(nn.Linear(1, 2, bias=False))
    opts = [torch.optim.SGD(model.parameters(), lr=1) for model in (a, b)]
    (a, b), opts = amp.initialize([a, b], opts, opt_level="O0", loss_scale=128)
    a = DDP(a)
    with amp.scale_loss(a(1) + (b(torch.ones(1, 1)) * torch.tensor([1, INF])).sum(), opts) as loss:
        loss.backward()
    for opt in opts:
        opt.step()
    return [opt.last_step.skipped for opt in opts]


@pytest.mark.parametrize(
    "script", [overflow_of_a_companion_before_averaging, overflow_in_one_shard_of_a_companion]
)
def test_optimizers_of_one_loss_skip_on_all_ranks(script):
    assert ranks.run(2, script) == [[True, True]] * 2


OPTIMIZERS = {
    "adam": lambda params: optimizers.FusedAdam(params, lr=0.01, bias_correction=False),
    "lamb": lambda params: optimizers.FusedLAMB(params, lr=0.01, max_grad_norm=0.1, eps=0.01),
    "larc": lambda params: LARC(optimizers.FusedSGD(params, lr=1, weight_decay=0.1)),
}


def train_a_layer(name, converted, sharded):
    torch.manual_seed(0)
    model, x = nn.Linear(4, 6), torch.randn(8, 4)
    opt = OPTIMIZERS[name]((fully_shard(model) if sharded else model).parameters())
    if converted:
        model, opt, _ = amp_kit.convert(model, opt, dtype="bf16")
    for _ in range(2):
        model(x).square().mean().backward()
        opt.step()
        opt.zero_grad()
    weights = map(opt.master, model.parameters()) if converted else model.parameters()
    return flat(p.full_tensor() if sharded else p for p in weights)


@pytest.mark.parametrize("converted", [False, True])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_norms_of_sharded_weights_are_those_of_the_whole(name, converted):
    for result in ranks.run(2, train_a_layer, name, converted, True):
        torch.testing.assert_close(result, train_a_layer(name, converted, False), rtol=0, atol=1e-6)
