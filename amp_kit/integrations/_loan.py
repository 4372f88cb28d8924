"""A conversion that can be taken back, for a trainer that only borrows the user's model."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from amp_kit.model.weights import cast_weights
from amp_kit.step.optimizer import AMPOptimizer

_ABSENT = object()


class Loan:
    """Calls `convert`, and notes what that changes in `model`."""

    def __init__(self, model: nn.Module, convert: Callable[[], list[AMPOptimizer]]) -> None:
        self._model = model
        values = {tensor: tensor.data for tensor in (*model.parameters(), *model.buffers())}
        before = [(table, dict(table)) for table in _tables(model)]
        self.optimizers = convert()
        self._conversion = self.optimizers[0]._conversion
        self._entries = [
            (table, key, old.get(key, _ABSENT))
            for table, old in before
            for key, value in table.items()
            if old.get(key, _ABSENT) is not value
        ]
        self._dtypes = {t: old.dtype for t, old in values.items() if t.dtype != old.dtype}
        # Where the optimizer lacks the low bits, as for a frozen weight, they wait on the host.
        self._originals = {
            t: values[t].cpu()
            for t in self._dtypes
            if not torch.equal(self.optimizers[0].master(t), values[t].float())
        }

    def value(self, tensor: Tensor) -> Tensor:
        """As the model will get it back."""
        if tensor not in self._dtypes:
            return tensor.detach()
        value = self.optimizers[0].master(tensor).to(self._dtypes[tensor])
        if tensor not in self._originals:
            return value
        original = self._originals[tensor].to(value.device)
        return torch.where(original.to(tensor.dtype) == value, original, value)

    @torch.no_grad()
    def end(self) -> None:
        for tensor, dtype in self._dtypes.items():
            value, tensor.grad = self.value(tensor), None
            cast_weights([], {tensor: dtype})
            tensor.copy_(value)
        self._conversion.end()
        for table, key, old in self._entries:
            if old is _ABSENT:
                table.pop(key, None)
            else:
                table[key] = old


def _tables(model: nn.Module) -> list[dict[Any, Any]]:
    """Each module's attributes, and the dicts among them, which is where its hooks are."""
    attributes = [vars(module) for module in model.modules()]
    return attributes + [v for table in attributes for v in table.values() if isinstance(v, dict)]
