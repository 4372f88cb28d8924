"""The ways to train that the benchmark compares. All use AdamW and clip the gradient norm."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import clip_grad_norm_
from torch.optim import AdamW, Optimizer

from amp_kit import _checks
from amp_kit.bench.errors import SetupError
from amp_kit.bench.workload import Batch, Criterion
from amp_kit.convert import convert

_LEARNING_RATE = 1e-4
_MAX_GRAD_NORM = 1.0


@dataclass(frozen=True)
class Recipe:
    optimizer: Optimizer
    loss: Callable[[Batch], Tensor]
    backward: Callable[[Tensor], object]
    update: Callable[[], object]  # clip and step


@dataclass(frozen=True)
class Contender:
    name: str
    prepare: Callable[[nn.Module, Criterion, torch.device, torch.dtype], Recipe]


def _loss(model: nn.Module, criterion: Criterion, batch: Batch) -> Tensor:
    return criterion(model(*batch.args, **batch.kwargs), batch.target)


def _plain(
    model: nn.Module, criterion: Criterion, device: torch.device, dtype: torch.dtype
) -> Recipe:
    optimizer = AdamW(model.parameters(), _LEARNING_RATE)

    def update() -> None:
        clip_grad_norm_(model.parameters(), _MAX_GRAD_NORM)
        optimizer.step()

    return Recipe(optimizer, partial(_loss, model, criterion), Tensor.backward, update)


def _autocast(
    model: nn.Module, criterion: Criterion, device: torch.device, dtype: torch.dtype
) -> Recipe:
    optimizer = AdamW(model.parameters(), _LEARNING_RATE, fused=True)
    scaler = torch.amp.GradScaler(device.type, enabled=dtype == torch.float16)

    def loss(batch: Batch) -> Tensor:
        with torch.autocast(device.type, dtype):
            return _loss(model, criterion, batch)

    def update() -> None:
        scaler.unscale_(optimizer)
        clip_grad_norm_(model.parameters(), _MAX_GRAD_NORM, foreach=True)
        scaler.step(optimizer)
        scaler.update()

    return Recipe(optimizer, loss, lambda value: scaler.scale(value).backward(), update)


def _amp_kit(
    model: nn.Module, criterion: Criterion, device: torch.device, dtype: torch.dtype, **options: Any
) -> Recipe:
    adamw = AdamW(model.parameters(), _LEARNING_RATE)
    model, optimizer, criterion = convert(
        model, adamw, criterion, dtype=dtype, max_grad_norm=_MAX_GRAD_NORM, **options
    )
    return Recipe(optimizer, partial(_loss, model, criterion), optimizer.backward, optimizer.step)


# Another mode is one more row of options.
_MODES: dict[str, dict[str, Any]] = {
    "naive": {"mode": "naive"},
    "torch": {"mode": "torch"},
    **{level: {"mode": "apex", "opt_level": level} for level in ("O0", "O1", "O2", "O3")},
}
_ALIASES = {"apex": "O1"}

_RIVALS = (Contender("fp32", _plain), Contender("torch best", _autocast))  # the baseline first
CONTENDERS = (*_RIVALS, Contender("amp_kit", _amp_kit))


def choose_contenders(modes: str | Iterable[str] | None) -> tuple[Contender, ...]:
    """With modes, amp_kit has a row for each, and not one for `convert`'s default."""
    names = dict.fromkeys(map(_mode_name, [modes] if isinstance(modes, str) else modes or ()))
    ours = [Contender(f"amp_kit {name}", partial(_amp_kit, **_MODES[name])) for name in names]
    return (*_RIVALS, *ours) if ours else CONTENDERS


def _mode_name(mode: str) -> str:
    name = getattr(mode, "value", mode)  # a member of AMP_TYPE
    if name not in (known := [*_MODES, *_ALIASES]):
        raise SetupError(_checks.unknown("mode", name, known))
    return _ALIASES.get(name, name)
