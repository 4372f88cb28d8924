"""Names changes to gradients that still carry the loss scale, such as a clip before `unscale_`.

Versions show most of them, in every step. They miss a write through `.data` and torch's clip of
DTensors, and they cannot tell a clip from a mask. So the first steps also compare some values.
"""

import math
import warnings
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor

from amp_kit import _torch
from amp_kit._torch import dispatcher
from amp_kit._torch.distributed import collectives_so_far
from amp_kit.ops.overlap import extent
from amp_kit.ops.rows import storage_is_short
from amp_kit.parallel.groups import is_distributed
from amp_kit.parallel.shards import is_dtensor, largest_here, local
from amp_kit.step.additions import Additions
from amp_kit.step.batch import gradient_of
from amp_kit.step.loss_scale import LossScale
from amp_kit.step.proportion import is_plain_factor

_STEPS_COMPARED = 2  # those that overflow do not count
_MOST_PASSES, _MOST_DROPPED = 1000, 3  # for a program that seldom steps, or never
_SAMPLE_LENGTH = 256
_MOST_CANCELLED = 16  # how much smaller a sum over ranks can be than one of its terms
_Values = NDArray[np.float32]


class _Sample(NamedTuple):
    param: Tensor
    shape: torch.Size
    places: Tensor
    values: Tensor


class EditWatch:
    """For one optimizer's gradients. It warns once."""

    def __init__(self, *, trusts_versions: bool, may_read: bool) -> None:
        self._trusts_versions = trusts_versions
        self._steps_left = _STEPS_COMPARED * may_read
        self._passes_left, self._drops_left = _MOST_PASSES, _MOST_DROPPED
        # For each weight whose gradient is masked or multiplied: by what, and in how many writes.
        self._factors: dict[int, float | None] = {}
        self._harmless_writes: dict[int, int] = {}
        self._additions = Additions()
        self._warned = False
        self.forget()

    def forget(self) -> None:
        self._params: list[Tensor] = []
        self._versions: tuple[list[int], list[int | None]] | None = None  # with the ids
        self._samples: list[_Sample] = []
        self._collectives: int | None = None
        self._additions.stop()

    def note_zeroed(self) -> None:
        self._drops_left -= bool(self._samples)

    def remember(self, params: list[Tensor]) -> None:
        """After a scaled backward pass."""
        if self._warned:
            return
        self._params = params
        if self._trusts_versions:
            self._versions = _identities(_gradients_of(params))
        is_early = self._steps_left > 0 and self._passes_left > 0 and self._drops_left > 0
        if is_early and not _torch.is_capturing_graph():
            self._passes_left -= 1
            self._samples = list(filter(None, map(_sample, params)))
            self._additions.listen([each.param.grad for each in self._samples])
            self._collectives = collectives_so_far() if is_distributed() else None

    @dispatcher.never_compiled_at_all
    def check(self, scale: LossScale, carried: Tensor | None, *, ends_step: bool) -> None:
        if self._versions is None and not self._samples:
            return
        try:
            compares = bool(self._samples) and not _torch.is_capturing_graph()
            is_wrong = (
                compares and carried is not None and self._values_differ(scale, carried, ends_step)
            ) or self._versions_differ(ends_step, learns=compares)
        finally:
            self.forget()
        if is_wrong:
            self._warned = True
            warnings.warn(
                "Gradients were changed while they still carried the loss scale, so a clip or a "
                "penalty has the wrong size. Call optimizer.unscale_() first, or use "
                "optimizer.clip_grad_norm_ or max_grad_norm. Averaging or multiplying is fine.",
                stacklevel=2,
            )

    def _versions_differ(self, ends_step: bool, *, learns: bool) -> bool:
        if (before := self._versions) is None:
            return False
        params, grads = self._params, _gradients_of(self._params)
        if _identities(grads) == before:
            return False
        alone, edited = not is_distributed(), []  # DDP replaces gradients as it rebuilds buckets
        for p, grad, identity, version in zip(params, grads, *before, strict=True):
            if grad is None or version is None:
                continue
            writes = _torch.version(grad) - version if id(grad) == identity else int(alone)
            if learns and id(p) in self._factors:
                self._harmless_writes[id(p)] = writes
            if writes > self._harmless_writes.get(id(p), 0):
                edited.append(grad)
        if not edited:
            return False
        # Zeroing is right at any scale, and with an overflow the step is skipped anyway.
        if (largest := largest_here(edited).max()) == 0:
            return ends_step and any(map(_has_negative_zeros, params))
        return bool(largest < math.inf)

    def _values_differ(self, scale: LossScale, carried: Tensor, ends_step: bool) -> bool:
        samples = [each for each in self._samples if _shape_of(each.param) == each.shape]
        olds = _on_host([each.values for each in samples])
        news = _on_host([_readable(each.param).take(each.places) for each in samples])
        if ends_step and all(np.isfinite(old).all() for old in olds):
            self._steps_left -= 1
            if any(map(np.any, olds)) and not any(map(np.any, news)):
                return any(_has_negative_zeros(each.param) for each in samples)
        if not ends_step and not any(map(np.any, news)):  # by the model's zero_grad
            self.note_zeroed()
        may_be_averaged = self._may_be_averaged(scale, olds, news)
        if self._additions.were_heard and not may_be_averaged:
            return True
        for sample, old, new in zip(samples, olds, news, strict=True):
            if np.array_equal(old, new, equal_nan=True):
                continue
            if self._is_harmless(sample, old, new, float(carried)):
                continue
            if not may_be_averaged or is_dtensor(sample.param):
                return True
        return False

    def _is_harmless(self, sample: _Sample, old: _Values, new: _Values, scale: float) -> bool:
        """If some elements were zeroed, and some multiplied by a number that a user would type."""
        info, key = torch.finfo(sample.values.dtype), id(sample.param)
        factor, slack = _factor_between(old, new, info), max(2 * info.eps, 1e-5)
        if factor is not None:
            # A small penalty looks like a factor of 1, which would have changed nothing.
            if abs(factor - 1) <= slack or not is_plain_factor(factor, scale, slack):
                return False
            earlier = self._factors.get(key)
            if earlier is not None and not math.isclose(factor, earlier, rel_tol=2 * slack):
                return False  # a clip's may be plain by chance, but not twice the same
        if np.isfinite(old).all() and new.any():
            self._factors[key] = factor
        return True

    def _may_be_averaged(self, scale: LossScale, olds: list[_Values], news: list[_Values]) -> bool:
        """By hand. That changes values in any way, except that it cannot shrink them all much."""
        if not is_distributed() or not olds:
            return False
        is_quiet = self._collectives is not None and not scale.hooks.communicate
        if is_quiet and self._collectives == collectives_so_far():
            return False
        old, new = (float(np.abs(np.concatenate(each)).max()) for each in (olds, news))
        return not old > new * _MOST_CANCELLED * dist.get_world_size()


def _gradients_of(params: list[Tensor]) -> list[Tensor | None]:
    return list(map(gradient_of, params))


def _identities(grads: list[Tensor | None]) -> tuple[list[int], list[int | None]]:
    return list(map(id, grads)), _torch.versions_or_none(grads)


def _shape_of(p: Tensor) -> torch.Size | None:
    """Of this rank's part of its gradient, if that has plain values to read."""
    grad = local(p.grad)
    if type(grad) not in _torch.PLAIN_TYPES or grad.layout != torch.strided or grad.is_meta:
        return None
    if not grad.numel() or _torch.is_constant_zero(grad) or storage_is_short(grad, extent(grad)):
        return None
    shape: torch.Size = grad.shape
    return shape


def _readable(p: Tensor) -> Tensor:
    grad: Tensor = local(p.grad).detach()
    return grad.real


def _sample(p: Tensor) -> _Sample | None:
    """With the extremes, which any clamp changes."""
    if (shape := _shape_of(p)) is None:
        return None
    grad = _readable(p)
    gap = grad.numel() // _SAMPLE_LENGTH | 1  # odd, so that it does not keep to one column
    spread = torch.arange(0, grad.numel(), gap, device=grad.device)
    places = torch.cat([spread, grad.argmax()[None], grad.argmin()[None]])
    return _Sample(p, shape, places, grad.take(places))


def _on_host(tensors: list[Tensor]) -> list[_Values]:
    if not tensors:
        return []
    joined = torch.cat([each.to(tensors[0].device, torch.float32) for each in tensors]).cpu()
    return [each.numpy() for each in joined.split(list(map(len, tensors)))]


def _factor_between(old: _Values, new: _Values, info: torch.finfo) -> float | None:
    """Of the elements that changed, but not to zero. None if there are none, NaN if they differ."""
    changed = (old != new) & (new != 0) & np.isfinite(new)
    old, new = old[changed], new[changed]
    if not len(old):
        return None
    if not (np.isfinite(old).all() and old.any()):
        return math.nan
    largest = np.abs(old).argmax()
    factor = float(new[largest]) / float(old[largest])
    slack, smallest = max(4 * info.eps, 2e-5), info.tiny * info.eps
    return factor if np.allclose(new, old * factor, rtol=slack, atol=2 * smallest) else math.nan


def _has_negative_zeros(p: Tensor) -> bool:
    """torch's clip multiplies by zero if an fp16 norm overflows. `zero_()` leaves no signs."""
    return _shape_of(p) is not None and bool(_readable(p).signbit().any())
