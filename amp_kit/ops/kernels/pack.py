"""Packs activations into 8 bits, and unpacks them."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from amp_kit.ops import abi, reference
from amp_kit.ops.formats import CODES
from amp_kit.ops.formats.base import BLOCK, block_count
from amp_kit.ops.formats.packed import Packed

PACKED = Packed()


class PackArgs(NamedTuple):
    unused: int = 0  # C++ has no empty struct


class Pack(abi.Kernel):
    """The columns are the values, their codes, and a scale for each block."""

    name, struct, layout = "pack", "Pack8", "=q"
    accepts = (abi.FLOAT, abi.ANY_DTYPE, abi.APART)
    codes = abi.code_at(1, CODES[PACKED])

    def reference(self, rows: abi.Columns, indices: list[int], args: PackArgs) -> None:
        for values, codes, scales in zip(*rows, strict=True):
            for start, (part, own) in reference.pieces(values, codes):
                self._convert(part, own, scales[start // BLOCK : block_count(start + own.numel())])

    def _convert(self, values: Tensor, codes: Tensor, scales: Tensor) -> None:
        for buffer, content in zip((codes, scales), PACKED.encode(values), strict=True):
            buffer.copy_(content)

    def examples(self, device: torch.device, rows: int) -> Iterator[PackArgs]:
        yield PackArgs()


class Unpack(Pack):
    name, struct = "unpack", "Unpack8"

    def _convert(self, values: Tensor, codes: Tensor, scales: Tensor) -> None:
        values.copy_(PACKED.decode(codes, scales, values.dtype))


PACK, UNPACK = Pack(), Unpack()
