"""Shards on the host under NCCL, and weights on a GPU that is not the current one.

On the CPU, the GPUs and NCCL are acted out. With one GPU, only a group of one rank can run.
"""

import contextlib
import copy
import functools
import io
import math
import os
import warnings
from unittest import mock

import pytest
import ranks
import torch
import torch.distributed as dist
from cuda_rig.pretend_gpus import CPU, PretendGpus, devices_of_collectives
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.testing import assert_close

import amp_kit
from amp_kit.compat.optimizers import FP16Optimizer

ADAMW = functools.partial(torch.optim.AdamW, lr=0.01)
SETUPS = {
    "fp16": (ADAMW, {"dtype": "fp16", "loss_scale": amp_kit.DynamicGradScaler(8)}),
    "lean": (ADAMW, {"dtype": "bf16", "master_weights": "split", "state_dtype": "int8"}),
    "own step": (functools.partial(torch.optim.RMSprop, lr=0.01, eps=0.1), {"dtype": "bf16"}),
}


def run(device, function, *args):
    if device.type == "cpu":
        return ranks.run(2, function, "cpu", *args)
    return ranks.run_on_gpus(min(torch.cuda.device_count(), 2), function, "cuda", *args)


@functools.cache
def mesh_of(kind):
    """With a name of its own, or DTensor's caches would hand out other tests' equal meshes."""
    os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    group = dist.new_group(backend="nccl") if kind == "cuda" else dist.group.WORLD
    return DeviceMesh.from_group(group, kind, mesh_dim_names=("gpus",))


class Machine:
    """This rank's GPU and a group that takes tensors from GPUs alone, real or acted out."""

    def __init__(self, kind, *, sets_device):
        self.is_real, rank = kind == "cuda", dist.get_rank()
        self.gpu, self.gpus = torch.device("cuda", rank), PretendGpus()
        self.gpus.current = rank if sets_device else 0
        if self.is_real:
            torch.cuda.set_device(self.gpus.current)
            # The check on a GPU does without the CPU extension.
            warnings.filterwarnings("ignore", "amp_kit uses its slower reference backend on cpu")
        self.mesh = mesh_of(kind)
        self.group = self.mesh.get_group()

    @contextlib.contextmanager
    def watched(self):
        """Inside, every collective must be on this rank's GPU."""
        with contextlib.ExitStack() as stack:
            if not self.is_real:
                stack.enter_context(mock.patch.object(self.mesh, "_device_type", "cuda"))
                stack.enter_context(self.gpus.acting())
            found = stack.enter_context(devices_of_collectives(self.gpus.device_of))
            yield
        assert set(found) <= {self.gpu}


class Slopes(nn.Module):
    """The gradient of its output is its input, so half weights get exactly those of fp32."""

    def __init__(self, rows=65):  # uneven shards, and enough elements for 8-bit moments
        super().__init__()
        self.weight = nn.Parameter(torch.randn(rows, 64))

    def forward(self, slopes):
        return (self.weight.float() * slopes).sum()


def slopes_for(model):
    return torch.randint(-32, 33, model.weight.shape) / 32


def _offloaded(kind, optimizer, options):
    machine, twin = Machine(kind, sets_device=True), Slopes()
    model, twin_opt = copy.deepcopy(twin), optimizer(twin.parameters())
    fully_shard(model, mesh=machine.mesh, offload_policy=CPUOffloadPolicy(machine.is_real))
    with machine.watched():
        opt = amp_kit.convert(model, optimizer(model.parameters()), **options)[1]
        average = amp_kit.EMA(model, 0.0)
    slopes = slopes_for(twin)
    twin(slopes).backward(), twin_opt.step()
    opt.backward(model(slopes.to(kind)))
    with machine.watched():
        opt.step(), opt.zero_grad(), average.update()
        saved = opt.state_dict()
        for tensor in (
            opt.master(model.weight),
            average.module.weight,
            *saved["state"][0].values(),
        ):
            assert getattr(tensor, "device", CPU) == CPU
        opt.load_state_dict(saved)
        with amp_kit.full_precision(model):
            assert model.weight.device == CPU
        whole = opt.fp32_state_dict(model, gather=True)["weight"]
        assert whole.device == CPU
    torch.save(saved, io.BytesIO())
    assert opt.last_step.grad_norm == pytest.approx(slopes.double().norm().item())
    return whole, twin.weight.detach()


@pytest.mark.parametrize("setup", SETUPS)
def test_offloaded_shards_stay_on_the_host_and_never_reach_nccl(device, setup):
    for whole, wanted in run(device, _offloaded, *SETUPS[setup]):
        assert_close(whole, wanted)


def test_muon_gathers_offloaded_matrices(device):
    muon, options = functools.partial(torch.optim.Muon, lr=0.01), {"dtype": "bf16"}
    for whole, wanted in run(device, _offloaded, muon, options):
        assert_close(whole, wanted, rtol=0, atol=0.01 * 4 * torch.finfo(torch.bfloat16).eps)


def _odd_gradients(kind):
    machine, size = Machine(kind, sets_device=True), dist.get_world_size()
    host, grad = DeviceMesh.from_group(machine.group, "cpu"), torch.tensor([3.0, 4])
    summed = nn.Parameter(DTensor.from_local(torch.zeros(2), host, [Replicate()]))
    joined = copy.deepcopy(summed)
    summed.grad = DTensor.from_local(grad / size, host, [Partial()])
    joined.grad = DTensor.from_local(grad.chunk(size)[dist.get_rank()], host, [Shard(0)])
    with machine.watched():
        norm = amp_kit.clip_grad_norm_fp32([summed, joined], math.inf)
        assert summed.grad.device == joined.grad.device == CPU
    assert norm.item() == pytest.approx(5 * math.sqrt(2))


def test_host_gradients_that_are_placed_unlike_their_weights_go_through_the_gpu(device):
    run(device, _odd_gradients)


class Several(nn.Sequential):
    def forward(self, slopes):
        return sum(each(slopes) for each in self)


def _released(kind):
    machine, twin = Machine(kind, sets_device=True), Several(*(Slopes(4) for _ in range(3)))
    model, slopes = copy.deepcopy(twin), slopes_for(twin[0])
    fully_shard(model, mesh=machine.mesh, offload_policy=CPUOffloadPolicy(machine.is_real))
    sgd = torch.optim.SGD(model.parameters(), lr=1)
    opt = amp_kit.convert(model, sgd, dtype="bf16", release_grads=True)[1]
    loss = model(slopes.to(kind))
    wait = torch.accelerator.synchronize if machine.is_real else None
    with (
        mock.patch.object(machine.mesh, "_device_type", "cuda"),
        mock.patch.object(torch.accelerator, "synchronize", wraps=wait) as waits,
    ):
        opt.backward(loss)
    opt.step()
    assert waits.call_count == 2  # the last bucket is left to the step
    wanted = {name: p - slopes for name, p in twin.state_dict().items()}
    assert_close(dict(opt.fp32_state_dict(model, gather=True)), wanted)


def test_a_bucket_waits_for_gradients_that_are_on_their_way_to_the_host(device):
    run(device, _released)


def _elsewhere(kind):
    machine, rank = Machine(kind, sets_device=False), dist.get_rank()
    wholes, slopes = torch.randn(130, 64), torch.randint(-32, 33, (130, 64)) / 32
    own, groups = [slice(70), slice(70, None)][rank], amp_kit.ParallelGroups(tensor=machine.group)
    with machine.watched():
        model = nn.ParameterDict({"weight": nn.Parameter(wholes[own].to(machine.gpu))})
        amp_kit.mark_sharded(model["weight"], 0)
        options = {"dtype": "bf16", "state_dtype": "int8", "groups": groups}
        sgd = torch.optim.SGD(model.parameters(), lr=1, momentum=0.5)
        opt = amp_kit.convert(model, sgd, **options)[1]
        model["weight"].grad = slopes[own].to(machine.gpu, torch.bfloat16)
        largest = amp_kit.clip_grad_norm_fp32(model.parameters(), 9, math.inf, groups=groups)
        opt.step()
        opt.load_state_dict(opt.state_dict())
        model.load_state_dict(model.state_dict())
        whole = opt.fp32_state_dict(model, gather=True)["weight"].cpu()
        replica = nn.Parameter(torch.ones(2, dtype=torch.float16, device=machine.gpu))
        scaler = amp_kit.ConstantGradScaler(1)
        FP16Optimizer(torch.optim.SGD([replica]), scaler, mp_process_group=machine.group)
    assert (largest.item(), opt.last_step.grad_norm) == pytest.approx((1, slopes.norm().item()))
    assert_close(whole, wholes - slopes)


def test_collectives_run_on_the_weights_gpu_without_set_device(device):
    if device.type == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    run(device, _elsewhere)
