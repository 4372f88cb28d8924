"""release_grads and clip_together on several ranks."""

import copy
import sys

import pytest
import ranks
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.checkpoint import checkpoint

import amp_kit


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 3)) for _ in range(2)
        )
        self.head = nn.Linear(3, 1)  # one rank's shard is empty

    def forward(self, x):
        return self.head(checkpoint(self.blocks[1], self.blocks[0](x), use_reentrant=False))


def with_fsdp(model, mesh):
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh)


def with_tensor_parallelism(model, mesh):
    for block in model.blocks:
        parallelize_module(block, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})


def with_both(model, _):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
    with_tensor_parallelism(model, mesh["tensor"])
    with_fsdp(model, mesh["data"])


def with_hsdp(model, _):
    with_fsdp(model, init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicas", "shards")))


def here(tensor):
    return (tensor.to_local() if hasattr(tensor, "to_local") else tensor).detach()


def build(shard, release):
    model = Net()
    shard(model, init_device_mesh("cpu", (dist.get_world_size(),)))
    inner = torch.optim.AdamW(model.parameters(), lr=0.01)
    return amp_kit.convert(model, inner, release_grads=release)[:2]


def backward(model, shard, seed):
    torch.manual_seed(seed + (100 * dist.get_rank() if shard in (with_fsdp, with_hsdp) else 0))
    model(torch.randn(4, 3)).square().mean().backward()


def _trains(shard):
    results = []
    for release in (True, False):
        model, opt = build(shard, release)
        for seed in range(2):
            backward(model, shard, seed)
            left = sum(p.grad is not None for p in model.parameters())
            opt.step(), opt.zero_grad()
        state = [here(x) for p in model.parameters() for x in (p, *opt.state[p].values())]
        results.append((left, state, opt.last_step.grad_norm, opt.last_step.grad_norms))
    return results


@pytest.mark.parametrize(
    ("shard", "world", "most_left"),
    [
        (with_fsdp, 2, 1),
        (with_tensor_parallelism, 2, 3),
        pytest.param(with_hsdp, 4, 1, marks=pytest.mark.slow),
        pytest.param(with_both, 4, 3, marks=pytest.mark.slow),
    ],
)
def test_shards_get_the_bits_of_the_run_without_release(shard, world, most_left):
    for (left, *got), (_, *wanted) in ranks.run(world, _trains, shard):
        assert left <= most_left
        torch.testing.assert_close(got[0], wanted[0], rtol=0, atol=0)
        assert got[1:] == [pytest.approx(wanted[1], rel=1e-14), wanted[2]]


def _overflows_on_one_rank():
    model, opt = build(with_fsdp, release=True)

    def poison(p):
        here(p.grad).fill_(torch.inf)

    if dist.get_rank() == 1:
        model.blocks[0][2].weight.register_post_accumulate_grad_hook(poison)
    backward(model, with_fsdp, 0)
    opt.step()
    steps = {name: int(opt.state[p]["step"]) for name, p in model.named_parameters()}
    is_finite = all(here(x).isfinite().all() for own in opt.state.values() for x in own.values())
    return opt.last_step.skipped, is_finite, [name for name in steps if steps[name]]


def test_all_ranks_stop_at_the_same_bucket():
    (skipped, is_finite, stepped), other = ranks.run(2, _overflows_on_one_rank)
    assert other == (skipped, is_finite, stepped)
    assert skipped and is_finite
    assert {"blocks.1.0.weight", "blocks.1.2.bias"} <= set(stepped)
    assert {"blocks.0.2.weight", "blocks.0.2.bias"}.isdisjoint(stepped)


def _refusals():
    for model in (Net(), DDP(Net())):
        with pytest.raises(ValueError, match="Use fully_shard"):
            amp_kit.convert(model, torch.optim.SGD(model.parameters()), release_grads=True)
    model, opt = build(with_fsdp, release=True)
    backward(model, with_fsdp, 0)
    with pytest.raises(RuntimeError, match="read or clipped"):
        nn.utils.clip_grad_norm_(model.parameters(), 1)
    opt.step()


def test_replicas_and_a_clip_of_shards_are_refused():
    ranks.run(2, _refusals)


def test_ddp_is_refused_when_the_process_group_comes_after_convert(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    model = Net()
    _kept = amp_kit.convert(model, torch.optim.SGD(model.parameters()), release_grads=True)
    dist.init_process_group("gloo", f"file://{tmp_path}/store", world_size=1, rank=0)
    try:
        with pytest.raises(ValueError, match="Use fully_shard"):
            DDP(model)
    finally:
        dist.destroy_process_group()


class OwnSGD(torch.optim.SGD):
    """A subclass takes its own step."""


def _clips_together(layout):
    model = Net()
    plain = copy.deepcopy(model)
    if layout == "ddp":  # the gradients of both optimizers lie in one tensor
        model = DDP(model, gradient_as_bucket_view=True)
    else:
        with_tensor_parallelism(model, init_device_mesh("cpu", (2,)))
    params = list(model.parameters())
    inner = [torch.optim.SGD(params[:-2], lr=1), OwnSGD(params[-2:], lr=1)]
    options = {"opt_level": "O0", "loss_scale": 8, "max_grad_norm": 0.1, "clip_together": True}
    opts = amp_kit.convert(model, inner, mode="apex", **options)[1]
    for order in (opts, opts[::-1]):
        x = torch.randn(4, 3)
        opts[0].backward(model(x).square().mean())
        plain(x).square().mean().backward()
        norm = nn.utils.clip_grad_norm_(plain.parameters(), 0.1).item()
        torch.optim.SGD(plain.parameters(), lr=1).step(), plain.zero_grad()
        for opt in order:
            opt.step(), opt.zero_grad(set_to_none=False)
            assert opt.last_step.grad_norm == pytest.approx(norm, rel=1e-5)
    for p, wanted in zip(params, plain.parameters(), strict=True):
        torch.testing.assert_close(p.full_tensor() if hasattr(p, "full_tensor") else p, wanted)
    if layout != "ddp":  # in a weight of the optimizer that has no shards
        params[-1].grad.fill_(torch.inf if dist.get_rank() else 0)
        for opt in opts:
            opt.step()
            assert opt.last_step.skipped


@pytest.mark.parametrize("layout", ["ddp", "tensor"])
def test_clip_together_follows_one_process(layout):
    ranks.run(2, _clips_together, layout)
