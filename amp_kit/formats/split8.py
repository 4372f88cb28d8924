"""The upper 24 bits of an fp32 value, as a bf16 weight and an int8 remainder.

The other 8 bits round it up with a chance that makes it unbiased, by the low 8 bits of the noise.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from amp_kit.formats.base import HALF_STEP, nudged, upper_half
from amp_kit.formats.split import Split


@dataclass(frozen=True)
class Split8(Split):
    second_dtype = torch.int8
    master_option = "split8"
    needs_noise = True

    def decode(self, first: Tensor, second: Tensor | None) -> Tensor:
        assert second is not None
        return super().decode(first, second.short() << 8)

    def encode(self, values: Tensor, noise: Tensor | None = None) -> tuple[Tensor, Tensor]:
        whole = nudged(values, HALF_STEP + (0x80 if noise is None else noise & 0xFF))
        return upper_half(whole), ((whole ^ HALF_STEP) >> 8).to(torch.int8)
