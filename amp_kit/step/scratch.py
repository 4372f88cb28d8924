"""fp32 tensors that take memory only during an optimizer's own step, and are made just once."""

import itertools
import sys

import torch
from torch import Tensor, UntypedStorage

from amp_kit import _torch
from amp_kit.parallel.shards import local, locals_of, sharded_like

_ALIGNMENT = 16  # elements


def offsets_for(weights: list[Tensor]) -> list[int]:
    """Where each one's scratch tensor begins, in bytes. The last is the end of them all."""
    sizes = (-(-local(p).numel() // _ALIGNMENT) * _ALIGNMENT * 4 for p in weights)
    return [0, *itertools.accumulate(sizes)]


class Scratch:
    """A tensor like each weight. They share one storage, which is emptied between steps."""

    def __init__(self, weights: list[Tensor]) -> None:
        self._weights, self._offsets = weights, offsets_for(weights)
        self.storage: UntypedStorage | None = None
        self.tensors: list[Tensor] = []

    def open(self) -> None:
        if self.storage is not None:
            self.storage.resize_(self._offsets[-1])
            return
        storage = UntypedStorage(self._offsets[-1], device=local(self._weights[0]).device)
        self.tensors = list(map(_inside, self._weights, itertools.repeat(storage), self._offsets))
        self._shards = locals_of(self.tensors)
        self.storage, self._holders = storage, self._count_holders(storage)

    def close(self) -> None:
        """If the optimizer has kept one, as a previous gradient, it is left to keep them all."""
        if self.storage is None:
            return
        if self._count_holders(self.storage) == self._holders:
            self.storage.resize_(0)
        else:
            self.storage, self.tensors, self._shards = None, [], []

    def _count_holders(self, storage: UntypedStorage) -> tuple[int, int]:
        objects = self.tensors if self._shards is self.tensors else self.tensors + self._shards
        return _torch.storage_users(storage), sum(map(sys.getrefcount, objects))


def _inside(weight: Tensor, storage: UntypedStorage, offset: int) -> Tensor:
    """No view, since views of one tensor would share its version."""
    layout = torch.empty_like(local(weight), device="meta")
    tensor = torch.empty(0, dtype=torch.float32, device=storage.device)
    return sharded_like(weight, tensor.set_(storage, offset // 4, layout.shape, layout.stride()))
