"""The host's share of forward and backward: on models so narrow that no time goes to arithmetic."""

import contextlib
import copy
import os
import statistics
from collections.abc import Callable
from functools import partial
from itertools import repeat
from typing import NamedTuple
from unittest import mock

import torch
from page import Result
from torch import nn

import amp_kit
from amp_kit.bench.timing import interleave, milliseconds

LAYERS, WIDTH, BATCH = 12, 8, (2, 8)


class Runner(NamedTuple):
    run: Callable[[], object]
    prepare: Callable[[], object]  # not timed


def models(layers: int) -> dict[str, nn.Module]:
    import transformers

    sizes = {"hidden_size": WIDTH, "intermediate_size": 2 * WIDTH, "num_hidden_layers": layers}
    sizes |= {"num_attention_heads": 2, "vocab_size": 32, "max_position_embeddings": 32}
    qwen = transformers.Qwen2Config(num_key_value_heads=2, **sizes)
    return {
        "Qwen2": transformers.Qwen2ForCausalLM(qwen),
        "RoBERTa": transformers.RobertaForMaskedLM(transformers.RobertaConfig(**sizes)),
    }


def _runner(model: nn.Module, context: Callable, backward: Callable, zero: Callable) -> Runner:
    tokens = torch.randint(3, 32, BATCH, generator=torch.Generator().manual_seed(0))
    tokens = tokens.to(next(model.parameters()).device)

    def run() -> None:
        with context():
            loss = model(tokens, labels=tokens).loss
        backward(loss)

    return Runner(run, zero)


def cast(dtype: torch.dtype, model: nn.Module, *, adds: bool = False) -> Runner:
    zero = partial(model.to(dtype).zero_grad, set_to_none=not adds)
    return _runner(model, contextlib.nullcontext, torch.Tensor.backward, zero)


def autocast(model: nn.Module) -> Runner:
    context = partial(torch.autocast, next(model.parameters()).device.type, torch.bfloat16)
    return _runner(model, context, torch.Tensor.backward, model.zero_grad)


def ours(model: nn.Module, *, adds: bool = False, **options: object) -> Runner:
    with mock.patch.dict(os.environ, AMP_KIT_WIDEN="0"):
        _, optimizer, _ = amp_kit.convert(model, torch.optim.SGD(model.parameters()), **options)
    zero = partial(optimizer.zero_grad, set_to_none=not adds)
    return _runner(model, contextlib.nullcontext, optimizer.backward, zero)


BF16, FP16, AUTOCAST = "`.bfloat16()`", "`.half()`", "`torch.autocast`"
ADDING = "`.bfloat16()`, adding to gradients"
# Each contender, and the one that its time is divided by.
CONTENDERS = {
    BF16: (partial(cast, torch.bfloat16), None),
    "naive, bf16": (partial(ours, dtype="bf16"), BF16),
    "naive, bf16, `fp32_grads`": (partial(ours, dtype="bf16", fp32_grads=True), BF16),
    ADDING: (partial(cast, torch.bfloat16, adds=True), None),
    "naive, bf16, `fp32_grads`, adding to gradients": (
        partial(ours, dtype="bf16", fp32_grads=True, adds=True),
        ADDING,
    ),
    FP16: (partial(cast, torch.float16), None),
    "naive, fp16, dynamic scale": (partial(ours, dtype="fp16"), FP16),
    AUTOCAST: (autocast, None),
    "torch, bf16": (partial(ours, dtype="bf16", mode="torch"), AUTOCAST),
}


def _race(model: nn.Module, device: torch.device, rounds: int) -> list[tuple[str, str]]:
    runners = {name: build(copy.deepcopy(model)) for name, (build, _) in CONTENDERS.items()}
    tasks = {name: runner.run for name, runner in runners.items()}
    before = {name: runner.prepare for name, runner in runners.items()}
    interleave(tasks, [1, 1], device, before)
    timings = interleave(tasks, repeat(1, rounds), device, before)
    cells = []
    for name, (_, baseline) in CONTENDERS.items():
        # Within each round, since the machine's speed drifts by more than these differ.
        pairs = zip(timings[name].rounds, timings[baseline or name].rounds, strict=True)
        ratio = statistics.median(own / other for own, other in pairs)
        cells.append((milliseconds(timings[name].median), f"{ratio:.2f}" if baseline else ""))
    return cells


def forward(device: torch.device, rounds: int, layers: int = LAYERS) -> Result:
    torch.manual_seed(0)
    built, threads = models(layers), torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        columns = [_race(model.to(device), device, 5 * rounds) for model in built.values()]
    finally:
        torch.set_num_threads(threads)
    rows = [(name, *sum(cells, ())) for name, *cells in zip(CONTENDERS, *columns, strict=True)]
    header = ("", *(text for name in built for text in (f"{name}: ms", "Against torch")))
    note = f"This race uses one thread. {layers} layers of width {WIDTH}, {5 * rounds} rounds."
    return Result(header, rows, note)
