"""Holds a converted module to its fp32 self, forward and backward."""

import contextlib
import copy
import math

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import amp_kit

MODES = {
    "naive": {"mode": "naive"},
    "torch": {"mode": "torch"},
    **{level: {"mode": "apex", "opt_level": level} for level in ("O0", "O1", "O2", "O3")},
}
ROUNDINGS = 8

in_each_mode = pytest.mark.parametrize("mode", MODES)
in_each_half = pytest.mark.parametrize("half", [torch.bfloat16, torch.float16], ids=["bf", "fp"])


def floats(value):
    return [x for x in tree_leaves(value) if torch.is_tensor(x) and x.is_floating_point()]


def map_floats(function, value):
    return tree_map_only(torch.Tensor, lambda x: function(x) if x.is_floating_point() else x, value)


def flat(tensors):
    return torch.cat([torch.zeros(0), *(x.detach().to_dense().flatten().double() for x in tensors)])


def gap(actual, expected):
    """Relative to the whole. Where fp32 is not finite, the other must be the same."""
    finite = expected.isfinite()
    if not actual[~finite].nan_to_num().equal(expected[~finite].nan_to_num()):
        return math.inf
    error = (actual - expected)[finite].norm().nan_to_num(math.inf)
    return float(error / expected[finite].norm().clamp_min(1e-3))


def outputs_and_gradients(module, args, kwargs, context=contextlib.nullcontext):
    """The outputs are weighted at random, since a norm's plain sum has no gradient."""
    args, kwargs = map_floats(
        lambda x: x.detach().clone().requires_grad_(x.requires_grad), (args, kwargs)
    )
    leaves = [x for x in (*module.parameters(), *floats((args, kwargs))) if x.requires_grad]
    torch.manual_seed(1)
    with context():
        outputs = floats(module(*map_floats(torch.clone, args), **kwargs))
    generator = torch.Generator().manual_seed(2)
    terms = [(x.float() * torch.randn(x.shape, generator=generator)).sum() for x in outputs]
    if any(term.requires_grad for term in terms):
        sum(terms).backward()
    return outputs, [torch.zeros_like(x) if x.grad is None else x.grad for x in leaves]


def _gaps(results, expected):
    """That of the worst output, and that of the whole gradient."""
    outputs = [gap(flat([a]), flat([b])) for a, b in zip(results[0], expected[0], strict=True)]
    return [max(outputs), gap(flat(results[1]), flat(expected[1]))]


def _plain_torch_runs(module, args, kwargs, half):
    """Under autocast, after a cast, and in fp32 with each weight off by about one rounding."""
    yield copy.deepcopy(module), args, kwargs, lambda: torch.autocast("cpu", half)
    yield copy.deepcopy(module).to(half), *map_floats(lambda x: x.to(half), (args, kwargs))
    generator = torch.Generator().manual_seed(3)
    for _ in range(8):
        nearby = copy.deepcopy(module)
        for p in nearby.parameters():
            p.data *= 1 + torch.finfo(half).eps * (torch.rand(p.shape, generator=generator) - 0.5)
        yield nearby, args, kwargs


def assert_follows_fp32(module, args, kwargs, mode, half, where=""):
    """Within a few roundings, or else near what plain torch loses on the same input.

    That is more where rounding flips a ReLU or a maximum, or saturates a tanh.
    """
    args, kwargs = map_floats(lambda x: x.to(half).float(), (args, kwargs))
    for p in module.parameters():
        p.data = p.data.to(half).float()
    expected = outputs_and_gradients(copy.deepcopy(module), args, kwargs)
    model, _, _ = amp_kit.convert(copy.deepcopy(module), dtype=half, **MODES[mode])
    outputs, gradients = outputs_and_gradients(model, args, kwargs)
    assert [x.shape for x in outputs] == [x.shape for x in expected[0]], where
    assert all(x.dtype == torch.float32 for x in outputs), where

    gaps = _gaps((outputs, gradients), expected)
    limits = [0 if mode == "O0" else ROUNDINGS * torch.finfo(half).eps] * 2
    if max(gaps) > limits[0] > 0:
        for run in _plain_torch_runs(module, args, kwargs, half):
            with contextlib.suppress(RuntimeError):  # it has no kernel, or mixes dtypes
                lost = [x if x <= 1 else 0 for x in _gaps(outputs_and_gradients(*run), expected)]
                limits = [max(old, x + min(x, 0.1)) for old, x in zip(limits, lost, strict=True)]
    assert gaps[0] <= limits[0], f"outputs {where}"
    assert gaps[1] <= limits[1], f"gradients {where}"
