"""For a trainer that converts the user's model, and must hand it back with all its bits."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from amp_kit.model.weights import plan_revert
from amp_kit.revert import undo
from amp_kit.step.optimizer import AMPOptimizer


class BorrowedModel:
    def __init__(self, model: nn.Module, convert: Callable[[], list[AMPOptimizer]]) -> None:
        self._model = model
        values = {tensor: tensor.data for tensor in (*model.parameters(), *model.buffers())}
        self.optimizers = convert()
        self._dtypes = plan_revert([model])
        # Where the optimizer lacks the low bits, as for a frozen weight, they wait on the host.
        self._originals = {
            tensor: values[tensor].cpu()
            for tensor in self._dtypes
            if not torch.equal(self.optimizers[0].master(tensor), values[tensor].float())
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
    def give_back(self) -> None:
        values = {tensor: self.value(tensor).cpu() for tensor in self._originals}
        undo([self._model], plan_revert([self._model]))
        for tensor, value in values.items():
            tensor.copy_(value)
