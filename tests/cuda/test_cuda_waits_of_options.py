"""Neither release_grads nor clip_together makes the host wait."""

import pytest
import torch
from cuda_rig.modes import Graph, Waits
from cuda_rig.training import ADAMW, SGD
from test_cuda_waits import linux, meta  # noqa: F401
from torch import nn

import amp_kit

OPTIONS = {
    "release_grads": {"release_grads": True, "loss_scale": 8},
    "clip_together": {"clip_together": True, "max_grad_norm": 1.0},
}


def training(device, options):
    model = nn.ParameterList(torch.ones(5, device=device) for _ in range(4))
    params, slope = list(model), torch.ones((), device=device)
    opts = amp_kit.convert(model, [ADAMW(params[:2]), SGD(params[2:])], dtype="fp16", **options)[1]

    def step():
        opts[0].backward(sum(p.float().sum() for p in params) * slope / 1024)
        for opt in opts:
            opt.step(), opt.zero_grad()

    step(), step()
    return step, slope, opts


@pytest.mark.parametrize("option", OPTIONS)
@pytest.mark.parametrize("place", ["cpu", "meta"])
def test_nothing_is_read_or_copied(request, place, option):
    device = request.getfixturevalue("meta") if place == "meta" else place
    with Waits(device).watching() as found:
        step = training(device, OPTIONS[option])[0]
        found.clear()
        step()
    assert found == []


@linux
def test_buckets_go_through_the_cuda_launcher_and_a_graph_replays_them(driver):
    eager, slope, opts = training("cpu", OPTIONS["release_grads"])
    step, replayed_slope, replayed = training("cpu", OPTIONS["release_grads"])
    graph = Graph()
    driver.run = lambda launch: (graph.nodes.append(launch.run), launch.run())
    with graph:
        step()
    driver.run = lambda launch: launch.run()
    eager()
    for value in (torch.inf, 2):
        slope.fill_(value), replayed_slope.fill_(value)
        eager(), graph.replay()
    for opt, other in zip(opts, replayed, strict=True):
        torch.testing.assert_close(
            other.state_dict()["state"], opt.state_dict()["state"], rtol=0, atol=0
        )
