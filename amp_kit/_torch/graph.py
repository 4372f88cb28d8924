"""Autograd's nodes, and the tensors that they have saved."""

from typing import Any

import torch
from torch import Tensor
from torch._subclasses import FakeTensor

from amp_kit._torch import PLAIN_TYPES

Edge = tuple[Any, int]  # a node, or None, and which of its operation's results is meant

# A thread numbers its nodes in the order in which it makes them.
next_node_number = torch._C._autograd._get_sequence_nr


def number_of(node: Any) -> int:
    return int(node._sequence_nr())


def result_of(edge: Edge) -> Any:
    """Its shape and dtype."""
    return edge[0]._input_metadata[edge[1]]


def slot_of(node: Any, name: str) -> Any:
    """It has `data`, `unpack_hook` and `register_hooks`."""
    return getattr(node, f"_raw_saved_{name}")


def saved_by(node: Any, name: str) -> Any:
    """Raises if that was written to since, or has been freed."""
    return getattr(node, f"_saved_{name}")


def is_checkpoints(hooks: Any) -> bool:
    return getattr(hooks[0], "__module__", None) == "torch.utils.checkpoint"


def keeps_graph() -> bool:
    """From inside a backward pass: whether it was given `retain_graph`."""
    return bool(torch._C._autograd._get_current_graph_task_keep_graph())


def is_fake(tensor: Tensor) -> bool:
    return type(tensor) is FakeTensor


def is_plain(tensor: Tensor) -> bool:
    """Strided, and of no foreign class. A fake one counts, so that memory can be estimated."""
    is_known = type(tensor) in PLAIN_TYPES or is_fake(tensor)
    return is_known and tensor.layout == torch.strided and not tensor.is_nested


def is_ordinary(tensor: Tensor) -> bool:
    """Plain, and no weight."""
    return (type(tensor) is Tensor or is_fake(tensor)) and is_plain(tensor)


def without_data(kind: type[Tensor], layout: Tensor, device: torch.device) -> Any:
    """An instance whose operators all go to its `__torch_dispatch__`."""
    offset: Any = layout.storage_offset()
    made = Tensor._make_wrapper_subclass(
        kind, layout.shape, layout.stride(), offset, dtype=layout.dtype, device=device
    )
    torch._C._set_throw_on_mutable_data_ptr(made)  # or an extension would read address 0
    return made


def follow_view_in_place(operator: Any, args: Any, kwargs: Any) -> Any:
    """Gives such an instance the shape that `squeeze_` and its kin would."""
    from torch.utils._python_dispatch import return_and_correct_aliasing

    return return_and_correct_aliasing(operator, args, kwargs, args[0])
