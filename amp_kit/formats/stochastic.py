"""bf16 that rounds up with a chance that makes it unbiased, by the low 16 bits of the noise.

Moments in bf16 need it as well: rounded to nearest, a decay of 0.999 would never change one.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from amp_kit.formats.base import Format, nudged, upper_half


@dataclass(frozen=True)
class Stochastic(Format):
    dtype: torch.dtype = torch.bfloat16
    master_option = "stochastic"
    needs_noise = True

    @property
    def state_option(self) -> torch.dtype:
        return self.dtype

    def encode(self, values: Tensor, noise: Tensor | None = None) -> tuple[Tensor, None]:
        if noise is None:
            return values.to(self.dtype), None
        return upper_half(nudged(values, noise & 0xFFFF)), None
