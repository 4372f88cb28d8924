"""For a trainer that converts the user's model, and must hand it back with all its bits."""

import contextlib
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from amp_kit import _torch
from amp_kit._torch.interception import without_interception
from amp_kit.distributed.shards import local, sharded_like
from amp_kit.ops.formats import HALF_DTYPES
from amp_kit.optim.optimizer import AMPOptimizer
from amp_kit.revert import undo
from amp_kit.weights.dtypes import given_dtypes, plan_revert
from amp_kit.weights.records import record_of

# A weight, or the name of a buffer, since a move to another device replaces the buffer itself.
Key = Tensor | str


class BorrowedModel:
    @without_interception
    def __init__(self, model: nn.Module, convert: Callable[[], list[AMPOptimizer]]) -> None:
        self._model = model
        values = {tensor: tensor.data for tensor in (*model.parameters(), *model.buffers())}
        self.optimizers = convert()
        keys, given = self._keys(), given_dtypes([model])
        plan = {tensor: dtype for tensor, dtype in given.items() if tensor.dtype != dtype}
        self._dtypes = {keys[tensor]: dtype for tensor, dtype in plan.items()}
        # Where the optimizer lacks the low bits, as for a frozen weight, they wait on the host.
        self._originals = {
            keys[tensor]: values[tensor].cpu()
            for tensor in plan
            if not torch.equal(self.optimizers[0].master(tensor), values[tensor].float())
        }
        # Those whose originals were rounded to half, though they may get a master later.
        self._rounded_to_half = {keys[tensor] for tensor in plan if not _has_master(tensor)}

    def _keys(self) -> dict[Tensor, Key]:
        buffers: dict[Tensor, Key] = {buffer: name for name, buffer in self._model.named_buffers()}
        return buffers | {p: p for p in self._model.parameters()}

    @without_interception
    def value(self, tensor: Tensor) -> Tensor:
        """As the model will get it back."""
        key = tensor if isinstance(tensor, nn.Parameter) else self._keys().get(tensor, tensor)
        if _has_master(tensor):
            return self._full_value(tensor, key, tensor.device)
        if key not in self._dtypes:
            return tensor.detach()
        return self._full_value(tensor, key, tensor.device).to(self._dtypes[key])

    @without_interception
    def _full_value(self, tensor: Tensor, key: Key, device: torch.device) -> Tensor:
        value, original = self.optimizers[0].master(tensor).to(device), self._originals.get(key)
        if original is None or original.shape != value.shape:
            return value
        original = original.to(device, value.dtype)
        is_untouched = _as_stored(tensor, original) == value
        if key in self._rounded_to_half:
            is_untouched |= original.to(tensor.dtype) == value
        return torch.where(is_untouched, original, value)

    @contextlib.contextmanager
    def showing_fp32(self, device: torch.device, *, keeps_writes: bool) -> Iterator[None]:
        """Inside, the model holds fp32 copies on `device` in place of its half tensors.

        Unlike `full_precision`, it also keeps the bits for which there is no master, and never
        rounds at random. So a swap with other values and back changes nothing.
        """
        keys = {tensor: key for tensor, key in self._keys().items() if tensor.dtype in HALF_DTYPES}
        with torch.inference_mode(False), torch.no_grad():
            copies = {tensor: self._full_value(tensor, key, device) for tensor, key in keys.items()}
            # From now on they wait on that device, since a caller may come in each step.
            self._originals |= {
                key: copies[x].clone() for x, key in keys.items() if key in self._originals
            }
            with _replaced(self._model, copies):
                yield
            if keeps_writes:
                for tensor, key in keys.items():
                    self._write(tensor, key, copies[tensor])

    @without_interception
    def _write(self, tensor: Tensor, key: Key, values: Tensor) -> None:
        stored = _as_stored(tensor, values)
        if _has_master(tensor):
            self._rounded_to_half.discard(key)
        else:
            self._rounded_to_half.add(key)
        if (record := record_of(tensor)) is None:
            tensor.data.copy_(stored)
        else:
            record.store(stored.to(tensor.device))
        if torch.equal(stored, values):
            self._originals.pop(key, None)
        else:
            self._originals[key] = values

    @torch.no_grad()
    @without_interception
    def give_back(self) -> None:
        values = {
            tensor: self._full_value(tensor, key, tensor.device).cpu()
            for tensor, key in self._keys().items()
            if key in self._originals
        }
        undo([self._model], plan_revert([self._model]))
        for tensor, value in values.items():
            tensor.copy_(value)


def _has_master(tensor: Tensor) -> bool:
    return (record := record_of(tensor)) is not None and record.has_master


def _as_stored(tensor: Tensor, values: Tensor) -> Tensor:
    """What is left of fp32 values in this half tensor, and in its master if it has one."""
    record = record_of(tensor)
    if record is None or not record.has_master:
        return values.to(tensor.dtype).float()
    return sharded_like(values, record.format.decode(*record.format.encode(local(values))))


@contextlib.contextmanager
def _replaced(model: nn.Module, copies: dict[Tensor, Tensor]) -> Iterator[None]:
    tables = (table for module in model.modules() for table in _torch.tables_of(module))
    places = [(table, name, x) for table in tables for name, x in table.items() if x in copies]
    try:
        for table, name, tensor in places:
            table[name] = copies[tensor]
        yield
    finally:
        for table, name, tensor in places:
            table[name] = tensor
