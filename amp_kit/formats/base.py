"""What every format provides, and the bit operations that they share."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

HALF_STEP = 0x8000  # half the distance between two bf16 numbers, in the bits of an fp32 one


@dataclass(frozen=True)
class Format(ABC):
    """A value lies in one buffer, or in two. A weight's first is the model's own tensor."""

    dtype: torch.dtype
    second_dtype: ClassVar[torch.dtype | None] = None
    master_option: ClassVar[str | None] = None  # what `master_weights` calls it
    serves_moments: ClassVar[bool] = False  # as the `state_dtype` that is its dtype
    needs_noise: ClassVar[bool] = False

    def decode(self, first: Tensor, second: Tensor | None) -> Tensor:
        """The values in full precision, which is also a master's form in a checkpoint."""
        return widened(first)

    @abstractmethod
    def encode(self, values: Tensor, noise: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        """What the buffers are to hold. Without noise, every format rounds to nearest."""


def widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def bits(values: Tensor) -> Tensor:
    return values.float().resolve_neg().view(torch.int32)


def nudged(values: Tensor, nudge: Tensor | int) -> Tensor:
    """Bits whose upper half is the value in bf16, rounded as the nudge decides."""
    return (bits(values) + nudge).masked_fill_(values.isnan(), 0x7FC00000)


def upper_half(whole: Tensor) -> Tensor:
    return (whole >> 16).short().view(torch.bfloat16)
