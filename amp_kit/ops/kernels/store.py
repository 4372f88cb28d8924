"""Writes values to any format, or adds them to what it holds."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from amp_kit.ops import abi, reference
from amp_kit.ops.formats import CODES, Format
from amp_kit.ops.formats.base import in_order_of
from amp_kit.ops.kernels.update import rounding_noise


class StoreArgs(NamedTuple):
    seed: int = 0  # of the noise, for a format that rounds stochastically
    adds: bool = False


class Store(abi.Kernel):
    """The columns are the values and the format's two buffers. It moves no version."""

    name, struct, layout = "store", "Store", "=qq"
    accepts = (abi.FLOAT, abi.ANY_DTYPE, abi.ANY_DTYPE | abi.OPTIONAL)

    def __init__(self, stored: Format) -> None:
        self.stored = stored
        self.codes = abi.code_at(1, CODES[stored])

    def reference(self, rows: abi.Columns, indices: list[int], args: StoreArgs) -> None:
        for row in zip(*rows, strict=True):
            for start, (values, *buffers) in reference.pieces(*row):
                values, noise = values.float(), None
                if args.adds:
                    values = self.stored.decode(*buffers) + values
                if self.stored.is_dithered:
                    values = in_order_of(buffers[1], values)
                if self.stored.needs_noise:
                    seed = values.new_full((), args.seed, dtype=torch.int32)
                    noise = rounding_noise(values, seed, start)
                write_encoded(self.stored, values, buffers, noise)

    def examples(self, device: torch.device, rows: int) -> Iterator[StoreArgs]:
        yield from (StoreArgs(-3), StoreArgs(2, adds=True))


def write_encoded(
    stored: Format, values: Tensor, buffers: list[Any], noise: Tensor | None = None
) -> None:
    for buffer, content in zip(buffers, stored.encode(values, noise), strict=True):
        if buffer is not None:
            buffer.data.copy_(content)
