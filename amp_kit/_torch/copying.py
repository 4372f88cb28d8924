"""A hook in the deep copy of a parameter, which leaves all attributes behind."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn


def after_parameter_copy(callback: Callable[[Tensor, Tensor], None]) -> None:
    """It gets the original and the copy."""
    kind: Any = nn.Parameter
    deepcopy = kind.__deepcopy__

    @functools.wraps(deepcopy)
    def __deepcopy__(self: Tensor, memo: dict[int, Any]) -> Tensor:
        copy: Tensor = deepcopy(self, memo)
        callback(self, copy)
        return copy

    kind.__deepcopy__ = __deepcopy__
