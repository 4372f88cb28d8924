"""Ranks that call an optimizer differently must still agree on its step."""

import pytest
import ranks
import torch
import torch.distributed as dist
from pytest import approx
from reduction_helpers import collectives, converted, here, linear_loss, mesh, weight
from torch import nn
from torch.distributed.fsdp import fully_shard

import amp_kit

OPTIONS = {"dtype": "fp16", "loss_scale": 1024, "max_grad_norm": 1}


class ForeignSGD(torch.optim.SGD):
    """A subclass has no fused rule."""


class Total(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(size))

    def forward(self):
        return self.weight.sum()


def _unscale_on_one_rank(layout, kind, mode):
    """Sixteen gradients of 1, in all."""
    model, groups = Total(8 if layout == "pipeline" else 16), None
    if layout == "fsdp":
        fully_shard(model, mesh=mesh(2))
    else:
        groups = amp_kit.ParallelGroups(**{layout: dist.group.WORLD})
    inner = kind(model.parameters(), lr=1)
    model, opt, _ = amp_kit.convert(model, inner, mode=mode, groups=groups, **OPTIONS)
    opt.backward(model())
    if dist.get_rank() == 0:
        opt.unscale_()
    opt.step()
    return opt.last_step.grad_norm, here(opt.master(model.weight)).unique().item()


@pytest.mark.parametrize("mode", ["naive", "torch"])
@pytest.mark.parametrize("kind", [torch.optim.SGD, ForeignSGD])
@pytest.mark.parametrize("layout", ["fsdp", "pipeline", "data"])
def test_one_rank_alone_may_unscale(layout, kind, mode):
    assert ranks.run(2, _unscale_on_one_rank, layout, kind, mode) == [approx((4, -0.25))] * 2


def _closure_with_gradients_on_one_rank(earlier_backward):
    params, grads = [weight([0.0, 0.0])], [torch.tensor([3.0, 4.0])]
    groups = amp_kit.ParallelGroups(pipeline=dist.group.WORLD)
    opt = converted(params, torch.optim.RMSprop, groups=groups, **OPTIONS)

    def closure():
        opt.zero_grad()
        if dist.get_rank() == 0:
            opt.backward(linear_loss(params, grads))

    if earlier_backward:
        closure()
    with collectives() as calls:
        opt.step(closure)
    return calls, opt.last_step.grad_norm


@pytest.mark.parametrize("earlier_backward", [False, True])
def test_a_closure_runs_the_same_collectives_on_a_rank_without_gradients(earlier_backward):
    first, second = ranks.run(2, _closure_with_gradients_on_one_rank, earlier_backward)
    assert first == second
    assert first[1] == 5
