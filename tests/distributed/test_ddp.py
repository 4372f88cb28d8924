"""DistributedDataParallel's options, and running statistics, under mixed precision."""

import inspect

import pytest
import ranks
import torch
import torch.distributed as dist
from layout_rig import MODES, Layout, assert_matches_one_process, batch, merged, network, train
from torch import nn
from torch.nn.functional import mse_loss
from torch.nn.parallel import DistributedDataParallel as DDP

import amp_kit

either_order = pytest.mark.parametrize("ddp_first", [True, False])


def converted(model, ddp_first, ddp=(), optimizer=torch.optim.SGD, **options):
    ddp = dict(ddp)
    model = DDP(model, **ddp) if ddp_first else model
    model, opt, _ = amp_kit.convert(model, optimizer(model.parameters(), lr=0.1), **options)
    return model if ddp_first else DDP(model, **ddp), opt


@either_order
@pytest.mark.parametrize("mode", ["naive-fp16", "O2-unfused"])
@pytest.mark.parametrize(
    "option", ["gradient_as_bucket_view", "find_unused_parameters", "static_graph"]
)
def test_options_match_one_process(option, mode, ddp_first):
    # torch's static graph cannot begin under no_sync.
    accumulate = 1 if option == "static_graph" else 2
    layout = Layout(
        replicas=2, ddp_first=ddp_first, ddp={option: True}, accumulate=accumulate, depth=1
    )
    assert_matches_one_process(ranks.run(2, train, layout, MODES[mode]), layout, MODES[mode])


def _start_from_own_seed(ddp_first):
    model, opt = converted(network(seed=dist.get_rank()), ddp_first)
    return opt.fp32_state_dict(model.module)


@either_order
def test_all_ranks_get_every_bit_of_rank_zeros_weights(ddp_first):
    weights = merged(ranks.run(2, _start_from_own_seed, ddp_first))
    torch.testing.assert_close(weights, dict(network(seed=0).state_dict()), rtol=0, atol=0)


def nearly_the_same(rank):
    """They differ in the masters alone, so the weights would not overrule a broadcast."""
    return {name: x * (1 + rank * 2**-20) for name, x in network(seed=0).state_dict().items()}


def _decline_to_sync(ddp_first):
    model = network()
    model.load_state_dict(nearly_the_same(dist.get_rank()))
    model, opt = converted(model, ddp_first, {"init_sync": False})
    return opt.fp32_state_dict(model.module)


@either_order
def test_nothing_is_synced_that_ddp_was_told_to_leave(ddp_first):
    for rank, weights in enumerate(ranks.run(2, _decline_to_sync, ddp_first)):
        torch.testing.assert_close(dict(weights), nearly_the_same(rank), rtol=0, atol=0)


def _delay_one_weight():
    model = network(seed=dist.get_rank())
    name, p = next((name, p) for name, p in model.named_parameters() if p.dim() == 2)
    ddp = {"delay_all_reduce_named_params": [(name, p)], "param_to_hook_all_reduce": p}
    model, opt = converted(model, False, ddp | {"bucket_cap_mb": 1})
    return opt.fp32_state_dict(model.module)


def test_the_master_of_a_weight_whose_all_reduce_is_delayed_is_broadcast_too():
    for weights in ranks.run(2, _delay_one_weight):
        torch.testing.assert_close(weights, network(seed=0).state_dict(), rtol=0, atol=0)


def _run_out_of_data():
    model, opt = converted(network(), False)
    with model.join():
        for step in range(1 + dist.get_rank()):
            x, y = batch(step)
            opt.backward(mse_loss(model(x), y))
            opt.step()
            opt.zero_grad()
            last = opt.fp32_state_dict(model.module)
    return last, opt.fp32_state_dict(model.module)


def test_join_ends_with_every_bit_of_the_rank_that_trained_longest():
    (_, early), (longest, late) = ranks.run(2, _run_out_of_data)
    torch.testing.assert_close([early, late], [longest, longest], rtol=0, atol=0)


def _settings_around_convert(options):
    known = inspect.signature(DDP).parameters
    ddp = DDP(network(), **{name: value for name, value in options.items() if name in known}).eval()

    def settings():
        plain = (bool, int, float, list)
        return {k: v for k, v in vars(ddp).items() if k[0] != "_" and isinstance(v, plain)}

    before = settings()
    amp_kit.convert(ddp, torch.optim.SGD(ddp.parameters()))
    return [{k: v for k, v in s.items() if k != "modules_buffers"} for s in (before, settings())]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"bucket_cap_mb": 3, "forward_sync_buffers": False, "dim": 1},
        {"bucket_cap_mb_list": [1, 2], "batched_grad_copy": True},
        {"find_unused_parameters": True, "skip_all_reduce_unused_params": True},
    ],
)
def test_ddp_keeps_its_settings_through_convert(options):
    for before, after in ranks.run(2, _settings_around_convert, options):
        assert after == before


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.heads = nn.ModuleList(nn.Linear(1, 1, bias=False) for _ in range(3))
        for head in self.heads:
            nn.init.ones_(head.weight)

    def forward(self, x, head):
        return self.heads[head](x).sum()


def _use_own_head(ddp_first):
    rank, ddp = dist.get_rank(), {"find_unused_parameters": True}
    model, opt = converted(Heads(), ddp_first, ddp, dtype="fp16", loss_scale=1024)
    for _ in range(2):
        opt.backward(model(torch.tensor([6.0 + 2 * rank]), rank))
        opt.step()
        opt.zero_grad()
    return opt.last_step.grad_norm, [opt.master(p).item() for p in model.parameters()]


@either_order
def test_each_rank_uses_another_head(ddp_first):
    for norm, weights in ranks.run(2, _use_own_head, ddp_first):
        assert norm == 5
        assert weights == pytest.approx([0.4, 0.2, 1.0], abs=1e-6)


def _unscale_and_clip(views):
    ddp = {"gradient_as_bucket_view": views}
    model, opt = converted(network(), True, ddp, dtype="fp16", loss_scale=1024)
    for step in range(3):
        x, y = (tensor.chunk(2)[dist.get_rank()] for tensor in batch(step))
        opt.backward(mse_loss(model(x), y))
        opt.unscale_()
        opt.clip_grad_norm_(0.5)
        opt.step()
        opt.zero_grad(set_to_none=False)
    return opt.fp32_state_dict(model.module)


@pytest.mark.parametrize("views", [True, False])
def test_gradients_widened_for_clipping_go_back_to_ddp(views):
    model = network()
    opt = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(3):
        x, y = batch(step)
        mse_loss(model(x), y).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        opt.step()
        opt.zero_grad()
    weights = merged(ranks.run(2, _unscale_and_clip, views))
    torch.testing.assert_close(weights, dict(model.state_dict()), rtol=0, atol=1e-4)


def _statistics(mode, sync, size):
    rank, model = dist.get_rank(), nn.Sequential(nn.Linear(1, 1), nn.BatchNorm1d(1, momentum=1))
    nn.init.ones_(model[0].weight), nn.init.zeros_(model[0].bias)
    model.register_buffer("own", torch.tensor(float(rank)))
    model[1].num_batches_tracked += 10 * rank
    groups = amp_kit.ParallelGroups(data=dist.group.WORLD)
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    options = {**MODES[mode].options, "groups": groups, "sync_buffers": sync}
    model, opt, _ = amp_kit.convert(model, optimizer, **options)
    opt.backward(model(torch.tensor([[0.0], [size if rank else 2.0]])).square().mean() / 1024)
    opt.step()
    return opt.last_step.skipped, {name: b.item() for name, b in model.named_buffers()}


@pytest.mark.parametrize("mode", ["naive-bf16", "torch-bf16", "O0", "O3"])
def test_sync_buffers_averages_floating_running_statistics_only(mode):
    for rank, (_, buffers) in enumerate(ranks.run(2, _statistics, mode, True, 4.0)):
        assert buffers == {
            "own": rank,
            "1.running_mean": 1.5,
            "1.running_var": 5,
            "1.num_batches_tracked": 1 + 10 * rank,
        }


def test_statistics_stay_apart_without_sync_buffers():
    results = ranks.run(2, _statistics, "naive-bf16", False, 4.0)
    assert [buffers["1.running_mean"] for _, buffers in results] == [1, 2]


def test_one_ranks_overflow_stays_out_of_the_averaged_statistics():
    for skipped, buffers in ranks.run(2, _statistics, "naive-fp16", True, 1e6):
        assert skipped
        assert (buffers["1.running_mean"], buffers["1.running_var"]) == (0.5, 1.5)
