"""Real architectures, converted with no edits."""

import copy
import textwrap

import pytest
import torch
import transformers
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


@pytest.mark.parametrize("mode", ["naive", "torch"])
@each_architecture
def test_diagnose_raises_no_alarm(name, mode):
    """With dropout on."""
    model, inputs = ARCHITECTURES[name]()

    def loss():
        outputs = floats(model(**inputs))
        labels = torch.arange(outputs[0].numel() // 8) % 8
        own = [x for x in outputs if x.numel() == 1]
        return sum(own) if own else nn.functional.cross_entropy(outputs[0], labels)

    optimizer = torch.optim.SGD(model.train().parameters())
    report = amp_kit.diagnose(model, loss, amp_kit.convert(model, optimizer, **MODES[mode])[1])
    assert report.fault is None and report.cosine > 0.95


@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_diagnose_raises_no_alarm_on_a_pretrained_language_model(name):
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).train()
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokens = tokenizer(textwrap.__doc__ + textwrap.fill.__doc__, return_tensors="pt").input_ids
    report = amp_kit.diagnose(model, lambda: model(tokens, labels=tokens).loss, dtype="bf16")
    assert report.fault is None and report.cosine > 0.99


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
