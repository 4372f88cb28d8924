"""A pretraining script in the style of BERT's for apex. Only its imports have been changed."""

import pytest
import torch
import torch.nn.functional as F
from apex_arithmetic import Reference
from compat_helpers import assert_identical, assert_moved_alike, flat, through_a_file
from torch import nn

from amp_kit.apex import amp
from amp_kit.apex.amp import _amp_state
from amp_kit.apex.normalization.fused_layer_norm import FusedLayerNorm as BertLayerNorm
from amp_kit.apex.optimizers import FusedAdam, FusedLAMB

STEPS, WARMUP, RATE = 6, 2, 0.01
OPTIMIZERS = {FusedAdam: {"bias_correction": False, "eps": 1e-3}, FusedLAMB: {}}


class Bert(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.words, self.places = nn.Embedding(20, 16), nn.Embedding(6, 16)
        self.qkv = nn.Linear(16, 48, bias=False)
        self.up, self.down = nn.Linear(16, 32), nn.Linear(32, 16)
        self.LayerNorm = nn.ModuleList(BertLayerNorm(16, eps=1e-12) for _ in range(3))

    def forward(self, ids, labels):
        x = self.LayerNorm[0](self.words(ids) + self.places.weight)
        q, k, v = self.qkv(x).chunk(3, -1)
        x = self.LayerNorm[1](x + (q @ k.mT / 4).softmax(-1) @ v)
        x = self.LayerNorm[2](x + self.down(F.gelu(self.up(x))))
        return F.cross_entropy(F.linear(x, self.words.weight).flatten(0, 1), labels.flatten())


def masked_batch(step, micro):
    ids = torch.randint(1, 20, (8, 6), generator=torch.Generator().manual_seed(2 * step + micro))
    is_masked = torch.arange(6) % 3 == micro
    return ids.masked_fill(is_masked, 0), ids.masked_fill(~is_masked, -100)


def grouped(model):
    named, no_decay = list(model.named_parameters()), ["bias", "LayerNorm"]
    return [
        {"params": [p for n, p in named if any(x in n for x in no_decay) == spared], **decay}
        for spared, decay in [(False, {"weight_decay": 0.01}), (True, {"weight_decay": 0.0})]
    ]


def rate_at(step):
    return RATE * min(step / WARMUP, (STEPS + 1 - step) / (STEPS + 1 - WARMUP))


def pretrain(kind, level, steps, checkpoint=None):
    model = Bert()
    optimizer = kind(grouped(model), lr=RATE, **OPTIMIZERS[kind])
    model, optimizer = amp.initialize(model, optimizer, opt_level=level, loss_scale="dynamic")
    _amp_state.loss_scalers[0]._loss_scale = 2**20  # so the first steps overflow
    if checkpoint is not None:
        model.load_state_dict(checkpoint["model"])
        optimizer.load_state_dict(checkpoint["optimizer"])
        amp.load_state_dict(checkpoint["amp"])
    while (step := optimizer.param_groups[0].get("step", 0)) < steps:
        for micro in range(2):
            loss = model(*masked_batch(step, micro)) / 2
            with amp.scale_loss(loss, optimizer) as scaled_loss:
                scaled_loss.backward()
        for group in optimizer.param_groups:
            group["lr"] = rate_at(step + 1)
        optimizer.step()
        for param in model.parameters():
            param.grad = None
    assert _amp_state.loss_scalers[0].loss_scale() < 2**20
    saved = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    return flat(model, optimizer), through_a_file(saved | {"amp": amp.state_dict()})


def in_float64(kind):
    model = Bert().double()
    groups = [(group.pop("params"), group) for group in grouped(model)]
    params = [p for weights, _ in groups for p in weights]
    reference = Reference(kind.__name__, groups, **OPTIMIZERS[kind])
    for step in range(STEPS):
        loss = sum(model(*masked_batch(step, micro)) / 2 for micro in range(2))
        reference.options["lr"] = rate_at(step + 1)
        reference.step(torch.autograd.grad(loss, params))
        for p, weight in zip(params, reference.weights, strict=True):
            p.data.copy_(weight)
    return flat(model)


@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_it_follows_float64_and_resumes_bit_for_bit(kind, level):
    whole = pretrain(kind, level, STEPS)[0]
    assert_moved_alike(whole, in_float64(kind), flat(Bert()))
    assert_identical(pretrain(kind, level, STEPS, pretrain(kind, level, 3)[1])[0], whole)
