"""A bf16 weight and an int16 remainder: the bits of the fp32 value, less those of the weight."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from amp_kit.formats.base import HALF_STEP, Format, bits, nudged, upper_half


@dataclass(frozen=True)
class Split(Format):
    dtype: torch.dtype = torch.bfloat16
    second_dtype: ClassVar[torch.dtype] = torch.int16
    master_option = "split"

    def decode(self, first: Tensor, second: Tensor | None) -> Tensor:
        assert second is not None
        # A zero, inf or NaN may have been written over the weight, and takes no remainder.
        remainder = second * (first.isfinite() & (first != 0))
        return (bits(first) + remainder).view(torch.float32)

    def encode(self, values: Tensor, noise: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Ties go away from zero: to even, there would be 65,537 remainders."""
        whole = nudged(values, HALF_STEP)
        return upper_half(whole), ((whole & 0xFFFF) - HALF_STEP).short()
