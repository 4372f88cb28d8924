"""One kernel for one combination of formats: its source, its macros and its parameters."""

import functools
import itertools
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from amp_kit.ops import abi

THREADS = 256
CHUNK = 16384  # elements for each block
_MAIN = "kernels.cu"
_FOLDERS = ("", "formats", "rules", "ops")
_UPLOAD = struct.Struct(f"=Qq{8 * abi.CAPACITY}s")
_WORK = struct.Struct(f"=q4Q{8 * abi.CAPACITY}s")  # after the kernel's own arguments


@functools.cache
def sources() -> tuple[bytes, dict[str, bytes]]:
    """The main file, and the headers by name."""
    here = Path(__file__).resolve().parent
    main = here / "sources" / _MAIN
    headers = main.parent
    if not main.exists():  # a checkout
        headers = here.parents[2] / "kernels"
        main = headers / "cuda" / _MAIN
    paths = [path for folder in _FOLDERS for path in sorted((headers / folder).glob("*.h"))]
    return main.read_bytes(), {p.relative_to(headers).as_posix(): p.read_bytes() for p in paths}


@dataclass(frozen=True)
class Program:
    kernel: abi.Kernel
    formats: int

    @property
    def name(self) -> str:
        return f"amp_kit_{self.kernel.name}_{self.formats:x}"

    def macros(self) -> dict[str, object]:
        apart = [mask & abi.APART == abi.APART for mask in self.kernel.accepts]
        return {
            "AMP_KERNEL": self.kernel.struct,
            "AMP_FORMATS": f"{self.formats}LL",
            "AMP_APART": sum(flag << column for column, flag in enumerate(apart)),
            "AMP_RUN": f"{self.name}_run",
            "AMP_UPLOAD": f"{self.name}_upload",
            "AMP_THREADS": THREADS,
            "AMP_CHUNK": CHUNK,
            "AMP_CAPACITY": abi.CAPACITY,
            "AMP_WORK_BYTES": struct.calcsize(self.kernel.layout) + _WORK.size,
        }


class Layout:
    """A table in device memory: its rows, block map and counts of finished blocks, then parts."""

    def __init__(self, rows: abi.Rows) -> None:
        blocks = np.maximum((rows[:, abi.SIZE] + CHUNK - 1) // CHUNK, 1)
        sections = [rows.ravel(), np.concatenate([[0], blocks.cumsum()]), np.zeros_like(blocks)]
        self._count, self._words = len(rows), np.concatenate(sections)
        self._offsets = [0, *itertools.accumulate(section.nbytes for section in sections)]
        self.blocks = int(blocks.sum())
        self.length = len(self._words) + self.blocks  # in words of 8 bytes

    def uploads(self, address: int) -> Iterator[bytes]:
        """Each `Upload` of kernels.cu that it takes to put the table there."""
        for start in range(0, len(self._words), abi.CAPACITY):
            piece = self._words[start : start + abi.CAPACITY]
            yield _UPLOAD.pack(address + 8 * start, len(piece), piece.tobytes())

    def work(self, address: int, args: bytes, addresses: bytes) -> bytes:
        """The `Work` of kernels.cu."""
        sections = [address + offset for offset in self._offsets]
        return args + _WORK.pack(self._count, *sections, addresses)
