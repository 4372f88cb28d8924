"""A linear layer under tensor parallelism, as one product of each rank's own shards.

Each shard gets its own scale, so FP8 adds no collective.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard


class _Layout(NamedTuple):
    """Along one dimension of the mesh."""

    x: Placement
    weight: Placement
    result: Placement
    x_grad: Placement
    weight_grad: Placement


def _layout(x: Placement, weight: Placement, last: int) -> _Layout:
    whole, features = Replicate(), Shard(last)
    if weight == Shard(0):
        return _Layout(whole, weight, features, Partial(), weight)
    if weight == Shard(1):
        return _Layout(features, weight, Partial(), features, weight)
    if x in [Shard(dim) for dim in range(last)]:  # each rank has some of the rows
        return _Layout(x, whole, x, x, Partial())
    return _Layout(whole, whole, whole, whole, whole)


def on_shards(linear: Callable[[Tensor, Tensor], Tensor], x: Any, weight: Any) -> Tensor:
    pairs = zip(x.placements, weight.placements, strict=True)
    layouts = [_layout(*pair, x.dim() - 1) for pair in pairs]
    of_x, of_weight, of_result, of_x_grad, of_weight_grad = zip(*layouts, strict=True)
    shard = linear(_shard(x, of_x, of_x_grad), _shard(weight, of_weight, of_weight_grad))
    whole = torch.empty(*x.shape[:-1], weight.shape[0], device="meta")
    return DTensor.from_local(
        shard, x.device_mesh, of_result, shape=whole.shape, stride=whole.stride()
    )


def _shard(tensor: DTensor, placements: Any, of_grad: Any) -> Tensor:
    if tensor.placements != placements:  # its backward would sum the gradient, needed or not
        tensor = tensor.redistribute(placements=placements)
    return tensor.to_local(grad_placements=of_grad)
