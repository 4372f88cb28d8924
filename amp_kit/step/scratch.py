"""fp32 tensors that take memory only during an optimizer's own step, and are made just once."""

import sys
from itertools import accumulate, repeat

import torch
from torch import Tensor, UntypedStorage

from amp_kit import _torch
from amp_kit.parallel.shards import local, locals_of, sharded_like

_ALIGNMENT = 16  # elements


def offsets_for(weights: list[Tensor]) -> list[int]:
    """Where each one's scratch tensor begins, in bytes. The last is the end of them all."""
    sizes = (-(-local(p).numel() // _ALIGNMENT) * _ALIGNMENT * 4 for p in weights)
    return [0, *accumulate(sizes)]


class Scratch:
    """A tensor like each weight. They share one storage, which is emptied between steps."""

    def __init__(self, weights: list[Tensor]) -> None:
        self._weights, self._offsets = weights, offsets_for(weights)
        self.storage: UntypedStorage | None = None
        self.tensors: list[Tensor] = []

    def open(self) -> None:
        if self.storage is None:
            storage = UntypedStorage(self._offsets[-1], device=local(self._weights[0]).device)
            self.tensors = list(map(_inside, self._weights, repeat(storage), self._offsets))
            self._shards = locals_of(self.tensors)
            self.storage, self._holders = storage, self._count_holders(storage)
            self._places = self._places_in(storage)
        else:
            self.storage.resize_(self._offsets[-1])
        self._address = self.storage.data_ptr()

    def close(self, trusted: bool) -> None:
        """If the optimizer has kept or rearranged one, it is left to keep them all."""
        if (storage := self.storage) is None or not storage.nbytes():
            return
        is_ours = storage.resizable() and storage.data_ptr() == self._address
        is_ours = is_ours and self._count_holders(storage) == self._holders
        if is_ours and (trusted or self._places_in(storage) == self._places):
            storage.resize_(0)
        else:
            self.storage, self.tensors, self._shards = None, [], []

    def _places_in(self, storage: UntypedStorage) -> list[object]:
        start = storage.data_ptr()
        return [(x.numel() and x.data_ptr() - start, x.shape, x.stride()) for x in self._shards]

    def _count_holders(self, storage: UntypedStorage) -> tuple[int, int]:
        objects = self.tensors if self._shards is self.tensors else self.tensors + self._shards
        return _torch.storage_users(storage), sum(map(sys.getrefcount, objects))


def _inside(weight: Tensor, storage: UntypedStorage, offset: int) -> Tensor:
    """No view, since views of one tensor would share its version."""
    layout = torch.empty_like(local(weight), device="meta")
    tensor = torch.empty(0, dtype=torch.float32, device=storage.device)
    return sharded_like(weight, tensor.set_(storage, offset // 4, layout.shape, layout.stride()))
