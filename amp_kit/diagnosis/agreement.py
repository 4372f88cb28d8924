"""How well one run's gradient agrees with fp32's."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from amp_kit.ops.reference import widest_dtype

# Relative errors of the whole gradient, which mean cosines of about 0.95 and at least 0.992.
# Even small nets with batch norm come down to 0.97, since rounding flips some ReLUs.
_HARMFUL, _CURED = 0.32, 0.125
_CHUNK = 1 << 24  # bounds the copies in float64


class Agreement(NamedTuple):
    cosine: float
    error: float  # unlike the cosine, it also sees a gradient that is too long or too short

    @property
    def is_harmed(self) -> bool:
        return not self.error <= _HARMFUL

    @property
    def is_cured(self) -> bool:
        return self.error <= _CURED


UNKNOWN = Agreement(math.nan, math.inf)


def compare(gradients: dict[Tensor, Tensor], scale: float, true: dict[Tensor, Tensor]) -> Agreement:
    """Both are by weight. One that has no gradient counts as having zeros."""
    product = ours = theirs = 0.0
    for p in {**true, **gradients}:
        for a, b in zip(_chunks(gradients.get(p), p), _chunks(true.get(p), p), strict=True):
            a, b = (x.to(widest_dtype(x.device)) for x in (a, b))
            sums = torch.stack([(a / scale) @ b, (a / scale).square().sum(), b @ b]).tolist()
            product, ours, theirs = product + sums[0], ours + sums[1], theirs + sums[2]
    if not math.isfinite(ours + theirs):
        return UNKNOWN
    if not (ours and theirs):
        return Agreement(1.0, 0.0) if ours == theirs else Agreement(0.0, 1.0)
    cosine = max(-1.0, min(product / math.sqrt(ours) / math.sqrt(theirs), 1.0))
    return Agreement(cosine, math.sqrt(max(ours - 2 * product + theirs, 0) / theirs))


def _chunks(gradient: Tensor | None, p: Tensor) -> list[Tensor]:
    values = torch.zeros_like(p) if gradient is None else gradient.detach().to_dense()
    values = torch.view_as_real(values.resolve_conj()) if values.is_complex() else values
    return list(values.flatten().split(_CHUNK))
