"""Any rule on any formats, from a stored gradient to a new weight."""

import struct
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from amp_kit import _torch
from amp_kit.ops import abi, reference
from amp_kit.ops.formats import CODES, BlockFormat, Format, Plain
from amp_kit.ops.formats.base import GOLDEN, bits, in_order_of, places
from amp_kit.ops.kernels.verdict import FACTOR, SKIP, example_verdict
from amp_kit.ops.rules import UpdateRule

_NUMBERS = 1000  # the settings of all groups in one launch
_NUMBER = struct.Struct("=dQ")


class UpdateArgs(NamedTuple):
    verdict: Tensor
    settings: Sequence[Any]  # the rule's, for each group. The reference takes one group at a time.


class Update(abi.Kernel):
    """The columns are the gradient, two buffers for the weight and each moment, and the count."""

    layout = f"=Q{_NUMBERS * _NUMBER.size}s"
    writes = (1,)  # autograd never sees the master or the state

    def __init__(self, rule: UpdateRule, weight: Format, moments: tuple[Format, ...]) -> None:
        self.rule, self.weight, self.moments = rule, weight, moments
        self.name, self.struct = rule.name, f"Update<{rule.name.title()}>"
        stored = abi.ANY_DTYPE | abi.OPTIONAL
        for_moments = (stored, abi.APART | abi.OPTIONAL) * len(rule.moments)
        self.accepts = (abi.FLOAT, abi.ANY_DTYPE, stored, *for_moments, abi.APART | abi.OPTIONAL)
        self.needs_noise = any(each.needs_noise for each in (weight, *moments))
        codes = [CODES.get(each, abi.ABSENT) for each in (weight, *moments)]
        placed = (abi.code_at(1 + 2 * k, code) for k, code in enumerate(codes))
        self.codes = sum(placed) if all(codes) else None

    def pack(self, args: UpdateArgs) -> bytes:
        numbers = [
            _NUMBER.pack(0, value.data_ptr()) if type(value) is Tensor else _NUMBER.pack(value, 0)
            for settings in args.settings
            for value in settings
        ]
        return struct.pack(self.layout, args.verdict.data_ptr(), b"".join(numbers))

    def reference(self, rows: abi.Columns, indices: list[int], args: UpdateArgs) -> None:
        (settings,), counters = args.settings, rows[-1]
        formats = [self.weight, *self.moments]
        rows[0] = [reference.dense(grad).resolve_conj() for grad in rows[0]]
        if rows[1][0].is_complex():  # torch's optimizers treat a complex number as two real ones
            rows = [[x if x is None else torch.view_as_real(x) for x in c] for c in rows[:-1]]
            formats = [Plain(each.dtype.to_real()) for each in formats]
        buffers = [(rows[1 + 2 * k], rows[2 + 2 * k]) for k in range(len(formats))]
        weights, *moments = (
            list(map(each.decode, *pair)) for each, pair in zip(formats, buffers, strict=True)
        )
        factor, skip = args.verdict[FACTOR].float(), args.verdict[SKIP] != 0
        grads = [grad.to(weights[0].dtype) for grad in rows[0]]
        grads = list(_torch.foreach_mul(grads, -factor if settings.maximize else factor))
        before = factor.new_zeros(len(grads)) if counters[0] is None else torch.stack(counters)
        steps = before.to(args.verdict.dtype) + 1
        draw = _cheap_noise if isinstance(formats[-1], BlockFormat) else rounding_noise
        noise = list(map(draw, weights, steps)) if self.needs_noise else []

        new_weights, new_moments = self.rule.apply(settings, weights, grads, [*moments], steps)
        means: list[Tensor] = []
        for k, values in enumerate((new_weights, *new_moments)):
            # Each value takes other bits of the noise, or their errors would go together.
            shift = 8 * min(k, 2)
            if isinstance(formats[k], BlockFormat):  # it takes 24 of them, and the others 16
                shift -= 8
            if isinstance(formats[k], BlockFormat) or formats[k].is_dithered:
                values = list(map(in_order_of, buffers[k][0], values))
            own: list[Any] = [each >> shift for each in noise] or [None] * len(values)
            firsts, seconds = map(list, zip(*map(formats[k].encode, values, own), strict=True))
            if k == 1:
                means = firsts
            elif k > 1:
                firsts = list(map(formats[k].under, firsts, means))
            for targets, contents in zip(buffers[k], (firsts, seconds), strict=True):
                if targets[0] is not None:
                    pairs = zip(targets, contents, strict=True)
                    reference.store(targets, [torch.where(skip, old, new) for old, new in pairs])
        if counters[0] is not None:
            reference.store(counters, list((before + ~skip).unbind()))

    def examples(self, device: torch.device, rows: int) -> Iterator[UpdateArgs]:
        for skip in (False, True):
            yield UpdateArgs(example_verdict(device, skip), [self.rule.example])


def rounding_noise(weight: Tensor, step: Tensor, start: int = 0) -> Tensor:
    """32 bits for each element, from its place in memory, its value and the step count."""
    return _scrambled((places(weight, start) + _scrambled(step.int())) ^ bits(weight))


def _cheap_noise(weight: Tensor, step: Tensor) -> Tensor:
    """Likewise, where the moments are in blocks. kernels/ops/parts.h has the reason."""
    return (places(weight) * GOLDEN + _scrambled(step.int())) ^ bits(weight)


def _scrambled(x: Tensor) -> Tensor:
    """MurmurHash3's finalizer. torch lacks unsigned shifts, so the sign's copies are masked off."""
    x = (x ^ (x >> 16 & 0xFFFF)) * (0x85EBCA6B - 2**32)
    x = (x ^ (x >> 13 & 0x7FFFF)) * (0xC2B2AE35 - 2**32)
    return x ^ (x >> 16 & 0xFFFF)
