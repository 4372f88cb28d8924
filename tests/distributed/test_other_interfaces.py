"""ColossalAI's and apex's interfaces on several ranks."""

import contextlib
import warnings

import pytest
import ranks
import torch
import torch.distributed as dist
import torch.nn.functional as F
from pytest import approx
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import amp_kit
from amp_kit import DynamicGradScaler, FP16Optimizer, ParallelGroups
from amp_kit.apex import amp

INF = float("inf")
# Each starts at a scale of 1024, which the first overflow halves.
CONFIGS = {
    "torch": ("torch", {"init_scale": 1024}),
    "O2": ("apex", {"opt_level": "O2", "max_loss_scale": 1024}),
    "naive": ("naive", {"initial_scale": 1024, "hysteresis": 1}),
}
INTERFACES = [*CONFIGS, "FP16Optimizer"]


def scalars(count):
    model = nn.ParameterList([torch.zeros(1) for _ in range(count)])
    return model, torch.optim.SGD(model.parameters(), lr=1)


def convert(interface, model, inner, **groups):
    if interface in CONFIGS:
        mode, config = CONFIGS[interface]
        config = config | {"groups": ParallelGroups(**groups)}
        return amp_kit.convert_to_amp(model, inner, None, mode, config)[1]
    model.half()
    stages = ParallelGroups(pipeline=groups["pipeline"]) if "pipeline" in groups else None
    return FP16Optimizer(
        inner,
        DynamicGradScaler(1024, hysteresis=1),
        dp_process_group=groups.get("data"),
        mp_process_group=groups.get("tensor", stages),
    )


def backward(model, opt, *grads):
    opt.zero_grad()
    opt.backward(sum(p.float().sum() * grad for p, grad in zip(model, grads, strict=True)))


def overflow_on_the_last_rank(interface, kind):
    model, inner = scalars(1)
    if kind == "tensor":
        amp_kit.mark_sharded(model[0], 0)
    opt = convert(interface, model, inner, **{kind: dist.group.WORLD})
    for grad in (INF if dist.get_rank() else 1, 2):
        backward(model, opt, grad)
        opt.step()
    return model[0].item(), float(opt.loss_scale)


@pytest.mark.parametrize("kind", ["data", "tensor", "pipeline"])
@pytest.mark.parametrize("interface", INTERFACES)
def test_an_overflow_on_one_rank_skips_the_step_on_all(interface, kind):
    assert ranks.run(2, overflow_on_the_last_rank, interface, kind) == [(-2, 512)] * 2


def clip_shards_and_a_replica(interface, mark):
    model, inner = scalars(2)
    if mark == "ours":
        amp_kit.mark_sharded(model[0], 0)
    else:
        model[0].is_tensor_parallel, model[0].num_partitions = True, 2
    opt = convert(interface, model, inner, tensor=dist.group.WORLD)
    backward(model, opt, 3 + dist.get_rank(), 12)
    norm = opt.get_grad_norm()
    opt.clip_grad_norm(model, 1)
    opt.step()
    return norm, *(opt.master(p).item() for p in model)


@pytest.mark.parametrize("mark", ["ours", "theirs"])
@pytest.mark.parametrize("interface", INTERFACES)
def test_shards_add_up_and_a_replica_counts_once(interface, mark):
    results = ranks.run(2, clip_shards_and_a_replica, interface, mark)
    assert results == [approx((13, -3 / 13, -12 / 13)), approx((13, -4 / 13, -12 / 13))]


def norms_of_two_stages(interface):
    model, inner = scalars(1)
    opt = convert(interface, model, inner, pipeline=dist.group.WORLD)
    backward(model, opt, 3 + dist.get_rank())
    opt.step()
    norms = [opt.get_grad_norm()] if dist.get_rank() == 0 else []  # as a log line does
    model[0].requires_grad_(dist.get_rank() == 0)
    opt.zero_grad()
    opt.backward(model[0].float().sum() * 2 + torch.zeros((), requires_grad=True))
    return [*norms, opt.get_grad_norm()]


@pytest.mark.parametrize("interface", INTERFACES)
def test_stages_add_up_even_if_one_has_no_gradients(interface):
    assert ranks.run(2, norms_of_two_stages, interface) == [[5, 2], [2]]


def both_groups():
    rank = dist.get_rank()
    mp = [dist.new_group(pair) for pair in ([0, 1], [2, 3])][rank // 2]
    dp = [dist.new_group(pair) for pair in ([0, 2], [1, 3])][rank % 2]
    model, inner = scalars(2)
    amp_kit.mark_sharded(model[0], 0)
    opt = convert("FP16Optimizer", model, inner, tensor=mp, data=dp)
    results = []
    for culprit in (0, 1, 2, 3, None):
        backward(model, opt, INF if rank == culprit else 3 + rank % 2, 12)
        results.append(opt.step())
    return results, opt.loss_scale.item()


def test_fp16_optimizer_agrees_over_both_of_its_groups():
    assert ranks.run(4, both_groups) == [([(False, None)] * 4 + [(True, 13)], 64)] * 4


def warnings_for_stages_in_one_group(said):
    torch.manual_seed(dist.get_rank())
    inner = torch.optim.SGD(nn.Linear(4, 4).half().parameters())
    group = ParallelGroups(pipeline=dist.group.WORLD) if said else dist.group.WORLD
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        FP16Optimizer(inner, DynamicGradScaler(), mp_process_group=group)
    return [("pipeline=" in str(each.message), each.filename) for each in caught]


def test_stages_that_pass_for_replicas_get_a_warning():
    assert ranks.run(2, warnings_for_stages_in_one_group, False) == [[(True, __file__)]] * 2
    assert ranks.run(2, warnings_for_stages_in_one_group, True) == [[]] * 2


def running_mean_after_a_step():
    model = nn.BatchNorm1d(1, momentum=1)
    opt = convert("naive", model, torch.optim.SGD(model.parameters()), data=dist.group.WORLD)
    opt.backward(model(torch.tensor([[0.0], [2.0]]) + 2 * dist.get_rank()).mean())
    opt.step()
    return model.running_mean.item()


def test_the_naive_conversion_averages_running_statistics():
    assert ranks.run(2, running_mean_after_a_step) == [2, 2]


def net(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4))


def loss_of(model, step, micro, rank):
    generator = torch.Generator().manual_seed(100 * step + 10 * micro + rank)
    x, y = (torch.randn(8, width, generator=generator) for width in (8, 4))
    return F.mse_loss(model(x), y)


def flat(tensors):
    return torch.cat([tensor.detach().flatten() for tensor in tensors])


# A step, and the microbatch and rank that overflow in it.
OVERFLOWS = {0: (0, 1), 2: (1, 0), 3: (1, 1)}


def apex_script(level, loss_scale, no_sync, delay, bucket_view):
    rank, scales = dist.get_rank(), []
    model = net(seed=rank)
    opt = torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.5)
    model, opt = amp.initialize(
        model, opt, opt_level=level, loss_scale=loss_scale, max_loss_scale=1024, verbosity=0
    )
    model = DistributedDataParallel(model, gradient_as_bucket_view=bucket_view)
    for step in range(6):
        for micro in range(2):
            first = micro == 0
            with model.no_sync() if no_sync and first else contextlib.nullcontext():
                factor = INF if OVERFLOWS.get(step) == (micro, rank) else 1
                loss = loss_of(model, step, micro, rank) * factor
                with amp.scale_loss(loss, opt, delay_unscale=delay and first) as scaled:
                    scaled.backward()
        nn.utils.clip_grad_norm_(amp.master_params(opt), 1)
        opt.step()
        opt.zero_grad(set_to_none=not bucket_view)
        scales.append(amp.state_dict()["loss_scaler0"]["loss_scale"])
    return scales, flat(map(opt.master, model.parameters()))


def one_process_in_fp32():
    model = net()
    opt = torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.5)
    for step in sorted(set(range(6)) - OVERFLOWS.keys()):
        sum(loss_of(model, step, m, rank) / 2 for m in range(2) for rank in range(2)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        opt.step()
        opt.zero_grad()
    return flat(model.parameters())


@pytest.mark.parametrize(
    ("no_sync", "delay", "bucket_view"),
    [(False, False, False), (True, False, False), (True, True, False), (True, False, True)],
)
@pytest.mark.parametrize("loss_scale", ["dynamic", 1])
@pytest.mark.parametrize("level", ["O1", "O2"])
def test_apex_under_ddp_keeps_ranks_alike(level, loss_scale, no_sync, delay, bucket_view):
    first, second = ranks.run(2, apex_script, level, loss_scale, no_sync, delay, bucket_view)
    scales = [512, 512, 256, 128, 128, 128] if loss_scale == "dynamic" else [1] * 6
    assert first[0] == second[0] == scales
    assert first[1].equal(second[1])
    expected, start = one_process_in_fp32(), flat(net().parameters())
    assert (first[1] - expected).norm() < 0.01 * (expected - start).norm()
