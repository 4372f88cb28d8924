"""The casting rules of recurrent layers, and the one buffer in which cuDNN wants their weights."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from amp_kit import _torch
from amp_kit._torch import cudnn, dispatcher
from amp_kit.model.casting import (
    CASTABLE,
    Function,
    Keywords,
    call_in,
    call_outside_autocast,
    floats_in,
    half_of,
    is_recorded,
    product,
)


def layer(func: Function, args: Any, kwargs: Keywords) -> Any:
    """Whatever its own dtype, autocast would run cuDNN in fp16, where small gradients vanish."""
    floats = floats_in(args, kwargs)
    if not floats or not cudnn.serves(floats[0]):
        return product(func, args, kwargs)
    dtype = half_of(floats) or torch.float32
    if not kwargs and not is_recorded():
        at = 3 if isinstance(args[3], (list, tuple)) else 2  # a packed sequence takes two places
        weights, _, layers, _, _, bidirectional = args[at : at + 6]
        layout = _layout_of(weights, layers, bidirectional, dtype)
        if layout is not None and not _lie_in(layout, weights, dtype):
            args = (*args[:at], _flat_copies(weights, layout, dtype), *args[at + 1 :])
    return call_outside_autocast(dtype, func, args, kwargs)


def lstm(func: Function, args: Any, kwargs: Keywords) -> Any:
    """Under autocast, one that is all fp32 goes to oneDNN, which may lack the half dtype."""
    floats = floats_in(args, kwargs)
    if floats and floats[0].is_cpu and not cudnn.serves(floats[0]) and (half := half_of(floats)):
        return call_in(half, func, args, kwargs)
    return layer(func, args, kwargs)


def flatten(module: nn.RNNBase) -> bool:
    """As its `flatten_parameters`, but also in bf16, and weights that are flat stay in place.

    False if they are of a kind that is left to torch.
    """
    weights = cudnn.weights_of(module)
    if not _are_plain(weights):
        return False
    # FSDP gathers each step's values into the memory that these have now. And a weight that a
    # parametrization computes is new in each forward. The rule gives cuDNN copies of both.
    if cudnn.is_gathered_by_fsdp(module) or not all(isinstance(w, nn.Parameter) for w in weights):
        return True
    dtype = weights[0].dtype
    if any(w.dtype != dtype for w in weights) or len({w.data_ptr() for w in weights}) < len(
        weights
    ):
        return True
    layout = _layout_of(weights, module.num_layers, bool(module.bidirectional), dtype)
    if layout is not None and not _lie_in(layout, weights, dtype):
        with torch.inference_mode(weights[0].is_inference()), torch.no_grad():
            for weight, copy in zip(weights, _flat_copies(weights, layout, dtype), strict=True):
                weight.data = copy
    return True


def flatten_copy(module: nn.RNNBase) -> None:
    """A deep copy gives each weight its own memory. That of another process has a fixed size."""
    weights = cudnn.weights_of(module)
    if _are_plain(weights) and all(w.untyped_storage().resizable() for w in weights):
        flatten(module)


def _are_plain(weights: Sequence[Any]) -> bool:
    if not weights or is_recorded() or dispatcher.is_in_transform():
        return False
    return all(
        type(w) in _torch.PLAIN_TYPES and w.dtype in CASTABLE and w.device == weights[0].device
        for w in weights
    ) and cudnn.serves(weights[0])


def _layout_of(
    weights: Sequence[Tensor], layers: int, bidirectional: bool, dtype: torch.dtype
) -> cudnn.Layout | None:
    return cudnn.layout_of(weights, layers, bidirectional, dtype) if _are_plain(weights) else None


def _lie_in(layout: cudnn.Layout, weights: Sequence[Tensor], dtype: torch.dtype) -> bool:
    storage, width = weights[0].untyped_storage(), dtype.itemsize
    start = storage.data_ptr()
    return storage.nbytes() >= layout.size * width and all(
        w.dtype == dtype and w.data_ptr() == start + offset * width and w.is_contiguous()
        for w, offset in zip(weights, layout.offsets, strict=True)
    )


def _flat_copies(
    weights: Sequence[Tensor], layout: cudnn.Layout, dtype: torch.dtype
) -> list[Tensor]:
    """Gradients flow back through them."""
    pieces: list[Tensor] = []
    places, end = {}, 0
    for offset, index in sorted(zip(layout.offsets, range(len(weights)), strict=True)):
        if offset > end:  # cuDNN adds the biases that a layer lacks all the same
            pieces.append(weights[0].new_zeros(offset - end))
        places[index], end = len(pieces), offset + weights[index].numel()
        pieces.append(weights[index].reshape(-1))
    if layout.size > end:
        pieces.append(weights[0].new_zeros(layout.size - end))
    parts = torch.cat(pieces).to(dtype).split([len(piece) for piece in pieces])
    return [parts[places[index]].view(w.shape) for index, w in enumerate(weights)]
