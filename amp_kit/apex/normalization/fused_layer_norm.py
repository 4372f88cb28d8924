"""torch's norms, which have fused kernels of their own by now, with apex's signatures."""

from collections.abc import Sequence
from typing import Any, cast

from torch import nn

from amp_kit.apex._missing import explain_missing_names

__all__ = ["FusedLayerNorm", "FusedRMSNorm"]


class FusedLayerNorm(nn.LayerNorm):
    """`memory_efficient` changes nothing."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        memory_efficient: bool = False,
    ) -> None:
        super().__init__(cast(Any, normalized_shape), eps, elementwise_affine)
        self.memory_efficient = memory_efficient


class FusedRMSNorm(nn.RMSNorm):
    """torch's own `eps` depends on the dtype. `memory_efficient` changes nothing."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        memory_efficient: bool = False,
    ) -> None:
        super().__init__(cast(Any, normalized_shape), eps, elementwise_affine)
        self.memory_efficient = memory_efficient


explain_missing_names(__name__)
