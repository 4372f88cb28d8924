"""Values that are stored as they are, and half weights with an fp32 master behind them."""

import torch
from torch import Tensor

from amp_kit.formats.base import HALF_STEP, Format, bits, nudged


class Plain(Format):
    def encode(self, values: Tensor, noise: Tensor | None = None) -> tuple[Tensor, None]:
        return values.to(self.dtype), None


class Mastered(Format):
    second_dtype = torch.float32
    master_option = "fp32"

    def decode(self, first: Tensor, second: Tensor | None) -> Tensor:
        """Where weight and master disagree, someone wrote to the weight, and it is the truth."""
        assert second is not None
        if self.dtype != torch.bfloat16:
            return torch.where(second.to(self.dtype) == first, second, first)
        # A tie may have gone either way, since a checkpoint may come from split masters.
        apart = nudged(second, HALF_STEP) - bits(first)
        return torch.where((apart >= 0) & (apart <= 2 * HALF_STEP), second, first)

    def encode(self, values: Tensor, noise: Tensor | None = None) -> tuple[Tensor, Tensor]:
        return values.to(self.dtype), values
