"""The kernel behind `EMA`, on every backend, against float64."""

import pytest
import torch
from torch import nn

import amp_kit


@pytest.mark.parametrize(
    "options",
    [{}, {"dtype": "fp16", "loss_scale": 1}, {"master_weights": "split"}],
    ids=["bf16", "fp16", "split"],
)
def test_averages_move_buffers_are_copied_and_a_skip_stops_both(device, options):
    model = nn.ParameterList(torch.randn(size, device=device) for size in (0, 1, 77, 5000))
    model.register_buffer("mask", torch.zeros(9, device=device))
    model[3].data[-1] = -torch.inf
    opt = amp_kit.convert(model, torch.optim.SGD(model.parameters(), lr=0.1), **options)[1]
    ema = amp_kit.EMA(model, 0.75)
    expected = [opt.master(p).double() for p in model]
    for value in (1.0, torch.nan):
        for p in model:
            p.grad = torch.full_like(p, value)
        opt.step()
        model.mask += 0.1
        ema.update()
    expected = [
        (0.75 * old + 0.25 * opt.master(p)).float() for old, p in zip(expected, model, strict=True)
    ]
    torch.testing.assert_close(list(ema.module), expected, rtol=2e-7, atol=1e-8)
    assert (ema.module.mask == 0.1).all()
