"""What every rule provides."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

from torch import Tensor

from amp_kit import _torch

Group = Mapping[str, Any]
Tensors = list[Tensor] | tuple[Tensor, ...]


class Rule(ABC):
    """Named state, and the arithmetic on it in full precision. It knows nothing of formats."""

    name: ClassVar[str]  # of its header and, with a capital letter, of its struct
    optimizers: ClassVar[tuple[type, ...]]  # those whose step it replaces
    moments: ClassVar[tuple[str, ...]]  # by their keys in the optimizer's state
    squares: ClassVar[tuple[str, ...]] = ()  # the moments that are never negative
    is_elementwise: ClassVar[bool] = True
    example: ClassVar[Any]  # settings to check a newly compiled kernel with

    def moments_in_use(self, group: Group) -> int:
        """How many of `moments`, from the first on, this group needs."""
        return len(self.moments)

    def counts_steps(self, group: Group) -> bool:
        return False

    @abstractmethod
    def settings(self, group: Group) -> Any:
        """A named tuple of numbers, in the order of the header's `Setting`, with a `maximize`.

        A rate may be a tensor on the device.
        """

    @abstractmethod
    def apply(
        self, s: Any, weights: Tensors, grads: Tensors, moments: list[Tensors], steps: Tensor
    ) -> tuple[Tensors, list[Tensors]]:
        """The new weights and moments. It may write to `grads` alone. `steps` include this one."""


def blend(kept: Tensors, added: Tensors, share: float) -> Tensors:
    """`share` of the first and the rest of the second, rounded exactly as in the kernels."""
    result = _torch.foreach_mul(kept, share)
    _torch.foreach_add_(result, _torch.foreach_mul(added, 1 - share))
    return result


def rate(group: Group) -> Tensor | float:
    """Reading one that is on a GPU would wait for it, and freeze it into a CUDA graph."""
    lr = group["lr"]
    return lr if isinstance(lr, Tensor) and not lr.is_cpu else float(lr)
