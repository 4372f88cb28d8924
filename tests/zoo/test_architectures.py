"""Real architectures, converted with no edits."""

import copy

import pytest
import torch
from architectures import ARCHITECTURES
from torch import nn
from torch._dynamo.utils import counters
from zoo_rig import (
    MODES,
    assert_follows_fp32,
    flat,
    floats,
    gap,
    in_each_half,
    in_each_mode,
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


@in_each_half
@in_each_mode
@each_architecture
def test_outputs_and_gradients_follow_fp32(name, mode, half, widening):
    model, inputs = built(name)
    assert_follows_fp32(model, (), inputs, mode, half)


def compiled_run(model, inputs):
    """Its outputs, and the kinds of graph break. One break is counted in each enclosing frame."""
    torch.compiler.reset()
    counters.clear()
    outputs = flat(floats(torch.compile(model, backend="eager")(**inputs)))
    assert counters["stats"]["unique_graphs"]
    return outputs, {reason.partition("\n")[0] for reason in counters["graph_break"]}


@pytest.mark.filterwarnings("ignore::UserWarning")
@each_architecture
def test_compiled_model_has_no_break_that_the_plain_one_lacks(name):
    """In bf16, since BART has a branch on its values that it takes in fp16 alone."""
    plain, inputs = built(name)
    _, own_breaks = compiled_run(plain, inputs)
    for mode in ("naive", "torch"):
        model, _, _ = amp_kit.convert(copy.deepcopy(plain), mode=mode, dtype="bf16")
        outputs, breaks = compiled_run(model, inputs)
        assert breaks <= own_breaks, mode
        assert gap(outputs, flat(floats(model(**inputs)))) <= torch.finfo(torch.bfloat16).eps, mode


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
