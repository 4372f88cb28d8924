"""Runs the batch under one set of options after another, and judges each against fp32."""

import glob
import math
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import NamedTuple

import torch
from torch import Tensor, nn

from amp_kit import _torch
from amp_kit.diagnosis.probe import LOWEST, Event, Layer, Probe, Trace
from amp_kit.diagnosis.sandbox import pretend_converted, recast, sandbox
from amp_kit.formats import HALF_DTYPES
from amp_kit.model.casts import is_island

# A layer is starved if underflow takes more than this share of its weights' summed |gradients|.
# Not of their number: a language model's head always has a majority that is too small to matter.
STARVED = 0.05


@dataclass(frozen=True)
class Options:
    dtype: torch.dtype
    scale: float
    islands: frozenset[nn.Module] = frozenset()  # beyond those that the model has


class Outcome(NamedTuple):
    trace: Trace
    overflows: list[Event]  # in order; only those that fp32 lacks, and that matter
    starved: list[nn.Module]
    fp32: set[nn.Module]

    @property
    def is_sound(self) -> bool:
        return not self.overflows and not self.starved


class Trials:
    def __init__(
        self,
        models: Sequence[nn.Module],
        closure: Callable[[], Tensor],
        master: Callable[[Tensor], Tensor],
        converted: bool,
    ) -> None:
        self._outer, self._closure, self._master = models, closure, master
        self._converted = converted
        self.models = [bare(model) for model in models]
        self.named = [pair for m in self.models for pair in m.named_modules(remove_duplicate=False)]
        self.reference = self._run(Options(torch.float32, 1.0), histograms=True)[0]
        self._outcomes: dict[Options, Outcome] = {}

    def _run(self, options: Options, histograms: bool = False) -> tuple[Trace, set[nn.Module]]:
        dtype, islands = options.dtype, {m for top in options.islands for m in top.modules()}
        in_fp32 = {p for module in islands for p in module.parameters()}

        def value(p: Tensor) -> Tensor:
            if p.dtype not in HALF_DTYPES:
                return p.detach().clone()
            keeps_bits = p in in_fp32 or not self._converted
            return self._master(p).to(torch.float32 if keeps_bits else dtype, copy=True)

        with sandbox(self._outer, value):
            if self._converted or dtype == torch.float32:
                recast(self.models, dtype, islands)
            else:
                pretend_converted(self.models, dtype, islands)
            fp32 = {module for _, module in self.named if is_island(module)}
            return Probe(self.models, options.scale, histograms).run(self._closure), fp32

    def outcome(self, options: Options) -> Outcome:
        if options not in self._outcomes:
            trace, fp32 = self._run(options)
            self._outcomes[options] = Outcome(
                trace, self._overflows(trace), self._starved(trace, options), fp32
            )
        return self._outcomes[options]

    def _overflows(self, trace: Trace) -> list[Event]:
        deliberate = set(self.reference.events)
        events = [event for event in trace.events if event not in deliberate]
        if trace.finite:  # a mask, or a gradient that never reached a weight, did no harm
            return [e for e in events if e.stage != "backward" and not e.mask_like]
        return without_masks(events or trace.events)

    def _starved(self, trace: Trace, options: Options) -> list[nn.Module]:
        """By both prediction and measurement, since rounding alone may also give zeros."""
        found, shrinking = [], self.shrinking(options)
        for module, true in self.reference.layers.items():
            if trace.finite and true.mass and (half := trace.layers.get(module)) is not None:
                # Others round up as these round to zero, so the sum alone would hide the loss.
                lost = (true.nonzero - half.nonzero) * rounds_to_zero(options.dtype) / options.scale
                kept = min(true.mass - lost, half.mass) / true.mass
                # Its gradients may also be lost on their way, in a layer that comes later.
                if shrinking and kept < (1 - STARVED if module in shrinking else 0.5):
                    found.append(module)
        return found

    def shrinking(self, options: Options) -> set[nn.Module]:
        layers = self.reference.layers.items()
        return {module for module, true in layers if (underflow(true, options) or 0) > STARVED}

    def patterns(self, modules: Iterable[nn.Module]) -> list[str]:
        """For `keep_fp32`. A * stands for a number where that takes in nothing more."""
        chosen = set(modules)
        inner = {m for top in chosen for m in top.modules() if m is not top}
        patterns: dict[str, None] = {}
        for name, module in self.named:
            if module in chosen and module not in inner:
                exact = glob.escape(name) or "*"
                wide = re.sub(r"(?<=\.)\d+(?=\.)", "*", exact, count=1)
                matched = [m for other, m in self.named if fnmatchcase(other, wide)]
                patterns[wide if len(matched) > 1 and chosen.issuperset(matched) else exact] = None
        return list(patterns)


def bare(model: nn.Module) -> nn.Module:
    """The module whose names `keep_fp32` goes by."""
    model = _torch.uncompiled(model)
    return bare(model.module) if isinstance(model, nn.parallel.DistributedDataParallel) else model


def without_masks(events: list[Event]) -> list[Event]:
    """Unless there is nothing else to blame."""
    return [event for event in events if not event.mask_like] or events


def underflow(true: Layer, options: Options) -> float | None:
    """The share of a layer's nonzero fp32 gradients that round to zero under these options."""
    if true.histogram is None or not true.histogram.any():
        return None
    last = math.floor(math.log2(rounds_to_zero(options.dtype) / options.scale)) - LOWEST
    return float(true.histogram[: max(0, last + 1)].sum() / true.histogram.sum())


def rounds_to_zero(dtype: torch.dtype) -> float:
    """Half of the smallest subnormal number."""
    info = torch.finfo(dtype)
    return info.smallest_normal * info.eps / 2
