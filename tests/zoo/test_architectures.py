"""Real architectures, converted with no edits."""

import copy

import pytest
import torch
from architectures import ARCHITECTURES
from torch import nn
from zoo_rig import (
    MODES,
    assert_follows_fp32,
    flat,
    floats,
    in_each_half,
    in_each_mode,
    widened_or_not,
)

import amp_kit

each_architecture = pytest.mark.parametrize("name", ARCHITECTURES)


def built(name):
    """In training mode, but without dropout, whose draws depend on the dtype and the kernel."""
    model, inputs = ARCHITECTURES[name]()
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
        for key, value in vars(module).items():
            if "dropout" in key and isinstance(value, float):
                setattr(module, key, 0.0)
    return model.train(), inputs


@widened_or_not
@in_each_half
@in_each_mode
@each_architecture
def test_outputs_and_gradients_follow_fp32(name, mode, half, widening):
    model, inputs = built(name)
    assert_follows_fp32(model, (), inputs, mode, half)


@in_each_mode
@each_architecture
def test_reverted_model_is_the_plain_one_again(name, mode):
    plain, inputs = built(name)
    model = copy.deepcopy(plain)
    amp_kit.convert(model, torch.optim.SGD(model.parameters()), **MODES[mode])
    amp_kit.revert(model)
    for module, expected in zip(model.modules(), plain.modules(), strict=True):
        assert vars(module).keys() == vars(expected).keys()
    for p, expected in zip(model.parameters(), plain.parameters(), strict=True):
        if mode == "O3" or not p.requires_grad:  # it had no master
            p.data.copy_(expected)
    assert flat(floats(model(**inputs))).equal(flat(floats(plain(**inputs))))
