"""Split and stochastic masters, and bf16 moments, on several ranks."""

import pytest
import ranks
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from checkpoint_rig import FLAT, alike, load, on, snapshot, state_of
from layout_rig import Job, Layout, Mode, assert_matches_one_process, batch, merged, network, train
from torch.nn.functional import mse_loss
from torch.nn.parallel import DistributedDataParallel as DDP

import amp_kit

SPLIT, STOCHASTIC = {"master_weights": "split"}, {"master_weights": "stochastic"}
BF16_MOMENTS = {"state_dtype": "bf16"}
FORMATS = {
    "split": Mode(SPLIT, 0.03, scaled=False),
    "stochastic": Mode(STOCHASTIC | BF16_MOMENTS, 0.1, scaled=False),
}


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(
    "layout",
    [
        Layout(replicas=2, depth=1),
        Layout(replicas=2, ddp_first=True, depth=1),
        Layout(shards=4, depth=1),
        Layout(replicas=2, shards=2, depth=1),
        Layout(slices=2, tensor="hand", depth=1),
    ],
    ids=["ddp-after", "ddp-before", "fsdp-4", "hsdp", "hand"],
)
def test_replicas_agree_to_the_bit_and_match_one_process(layout, name):
    """Under DDP the ranks are seeded differently."""
    mode = FORMATS[name]
    assert_matches_one_process(ranks.run(layout.world, train, layout, mode), layout, mode)


def _load_on_rank_zero(options):
    rank, model = dist.get_rank(), network(seed=1)
    opt = amp_kit.convert(model, torch.optim.SGD(model.parameters(), lr=0.1), **options)[1]
    if rank == 0:
        model.load_state_dict(network(seed=0).state_dict())
    ddp = DDP(model)
    start = opt.fp32_state_dict(model)
    x, y = batch(rank)
    opt.backward(mse_loss(ddp(x), y))
    opt.step()
    return start, opt.fp32_state_dict(model), dict(model.state_dict())


@pytest.mark.parametrize("options", [{}, SPLIT], ids=["fp32", "split"])
def test_ddp_hands_out_every_bit_that_rank_zero_alone_has_loaded(options):
    start, _, _ = map(merged, zip(*ranks.run(2, _load_on_rank_zero, options), strict=True))
    torch.testing.assert_close(start, dict(network(seed=0).state_dict()), rtol=0, atol=0)


def _go_on(job):
    loaded = snapshot(job)
    assert not job.step(2)[0]
    return loaded, snapshot(job)


def _save(layout, mode, folder):
    job = Job(layout, mode)
    job.step(0), job.step(1)
    dcp.save(state_of(job, FLAT), checkpoint_id=folder)
    return _go_on(job)


def _resume(layout, mode, folder):
    job = Job(layout, mode, seed=7)
    load(job, folder, FLAT)
    return _go_on(job)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize(
    ("options", "first", "other"),
    [
        (SPLIT, "fsdp", "hand"),
        (SPLIT | BF16_MOMENTS, "ddp", "fsdp"),
        (SPLIT, "hand", "one"),
        (STOCHASTIC | BF16_MOMENTS, "fsdp", "ddp"),
        (STOCHASTIC, "ddp", "one"),
        ({"master_weights": "split8"}, "ddp", "fsdp"),
    ],
    ids=str,
)
def test_a_checkpoint_loads_to_the_bit_anywhere_and_goes_on_so_on_its_layout(
    options, first, other, tmp_path
):
    mode = Mode(options, 0, torch.optim.AdamW, scaled=False)
    unbroken, resumed, moved = (
        [merged(states) for states in zip(*on(layout, run, mode, tmp_path), strict=True)]
        for layout, run in zip(alike(first, first, other), (_save, _resume, _resume), strict=True)
    )
    torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)
    torch.testing.assert_close(moved[0], unbroken[0], rtol=0, atol=0)
    torch.testing.assert_close(moved[1], unbroken[1], rtol=0.02, atol=0.005)
