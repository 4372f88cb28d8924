"""FP8 layers under each kind of parallelism."""

import copy

import pytest
import ranks
import torch
import torch.distributed as dist
from layout_rig import Job, Layout, Mode, assert_matches_one_process, batch, mesh_of, network, train
from reduction_helpers import collectives
from torch import nn
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import amp_kit

# Each rank scales what it holds, so one process rounds otherwise. This is one step of e4m3.
FP8 = {
    mode: Mode({"dtype": "bf16", "mode": mode, "fp8": nn.Linear}, 0.125, scaled=False)
    for mode in ("naive", "torch")
}
LAYOUTS = {
    "DDP": Layout(replicas=2, accumulate=2),
    "DDP first": Layout(replicas=2, ddp_first=True),
    "FSDP": Layout(shards=2),
    "tensor": Layout(slices=2),
    "sequence": Layout(slices=2, tensor="sequence"),
    "by hand": Layout(slices=2, tensor="hand"),
    "pipeline": Layout(stages=2),
    "FSDP and tensor": Layout(shards=2, slices=2),
}


@pytest.mark.parametrize("mode", FP8)
@pytest.mark.parametrize("name", LAYOUTS)
def test_training_follows_one_process_in_fp32(name, mode):
    layout = LAYOUTS[name]
    assert_matches_one_process(ranks.run(layout.world, train, layout, FP8[mode]), layout, FP8[mode])


def _outputs_after_a_step(layout):
    """FSDP gathers the new values into the same tensor."""
    job, (x, _) = Job(layout, FP8["naive"]), batch(0)
    job.step(0)
    alone = network()
    alone.load_state_dict(job.weights())
    half = amp_kit.convert(copy.deepcopy(alone), dtype="bf16")[0]
    with torch.no_grad():
        return job.models[0](x), amp_kit.convert(alone, dtype="bf16", fp8=nn.Linear)[0](x), half(x)


@pytest.mark.parametrize("name", ["DDP", "FSDP"])
def test_whole_weights_give_the_bits_of_one_process(name):
    for sharded, alone, half in ranks.run(2, _outputs_after_a_step, LAYOUTS[name]):
        assert sharded.equal(alone) and not sharded.equal(half)


def exact(*shape):
    """Any slice of it is exact in FP8, and so are its products in fp32."""
    return torch.randint(-1, 2, shape).float()


def _exact_products(of_x, of_weight, outputs, compiled):
    mesh, plain = mesh_of(slices=2)["tp"], nn.Linear(7, outputs)
    plain.load_state_dict({name: exact(*p.shape) for name, p in plain.named_parameters()})
    layer = copy.deepcopy(plain)
    layer.weight = nn.Parameter(distribute_tensor(plain.weight.detach(), mesh, [of_weight]))
    layer.bias = nn.Parameter(distribute_tensor(plain.bias.detach(), mesh, [Replicate()]))
    amp_kit.convert(layer, dtype="bf16", fp8=layer)
    torch.compiler.reset()
    call = torch.compile(layer, backend="aot_eager", fullgraph=True) if compiled else layer
    x, grad = exact(3, 5, 7).requires_grad_(), exact(3, 5, outputs)
    spread = distribute_tensor(x.detach(), mesh, [of_x]).requires_grad_()
    (out := call(spread).full_tensor()).backward(grad)
    plain(x).backward(grad)
    actual = [out, *(each.grad.full_tensor().float() for each in (spread, *layer.parameters()))]
    torch.testing.assert_close(actual, [plain(x), x.grad, plain.weight.grad, plain.bias.grad])

    # Beside a 1, FP8 rounds 9 / 1024 to 4 / 448. bf16 would keep it.
    x = torch.tensor([1, 9 / 1024, 0, 0, 0, 0, 0]).expand(2, 2, 7)
    picks_second = torch.eye(7)[1].expand(outputs, 7)
    with torch.no_grad():
        layer.weight.copy_(distribute_tensor(picks_second, mesh, [of_weight]))
        layer.bias.zero_()
        return layer(distribute_tensor(x, mesh, [of_x])).full_tensor()[0, 0, 0].item()


@pytest.mark.parametrize("of_x", [Replicate(), Shard(0), Shard(1), Shard(2)], ids=str)
@pytest.mark.parametrize("of_weight", [Replicate(), Shard(0), Shard(1)], ids=str)
@pytest.mark.parametrize("outputs", [5, 1], ids=["uneven", "an empty shard"])
def test_any_placements_give_the_whole_product(of_x, of_weight, outputs):
    for small in ranks.run(2, _exact_products, of_x, of_weight, outputs, False):
        assert small == pytest.approx(4 / 448, rel=2**-8)


@pytest.mark.parametrize(("of_x", "of_weight"), [(Replicate(), Shard(0)), (Shard(2), Shard(1))])
def test_they_compile_without_a_break(of_x, of_weight):
    assert len(set(ranks.run(2, _exact_products, of_x, of_weight, 5, True))) == 1


def _collectives(layout, mode):
    job = Job(layout, mode)
    with collectives() as calls:
        job.backward(0)
    return len(calls)


@pytest.mark.parametrize("name", ["tensor", "sequence"])
def test_fp8_adds_no_collective(name):
    half, fp8 = (
        ranks.run(2, _collectives, LAYOUTS[name], mode)[0]
        for mode in (Mode({"dtype": "bf16"}, 0, scaled=False), FP8["naive"])
    )
    assert 0 < fp8 <= half


def _bad_input_on_one_rank(layout):
    job, (x, _) = Job(layout, FP8["naive"]), batch(0)
    x[0, 0, 0] = torch.inf if dist.get_rank() else 0
    job.opt.backward(job.models[0].blocks["0"].up(x).sum())
    job.opt.step()
    return job.opt.last_step.skipped


def test_an_inf_on_one_rank_skips_the_step_on_all():
    assert ranks.run(2, _bad_input_on_one_rank, LAYOUTS["tensor"]) == [True, True]
