"""The attributes that mark a parameter, ours and other libraries', and how copies keep them."""

import functools

from torch import Tensor

from amp_kit._torch.copying import after_parameter_copy

# Plain values under plain attributes, so that a marked parameter pickles as any other does.
SHARDED, TIED_COPY = "_amp_kit_sharded", "_amp_kit_tied_copy"
TIED_KEYS = (TIED_COPY, "shared")
SHARDED_KEYS = (SHARDED, "is_tensor_parallel", "num_partitions", "tensor_model_parallel")
_ALL_KEYS = (*TIED_KEYS, *SHARDED_KEYS, "partition_dim", "partition_stride")


@functools.cache
def keep_marks_in_copies() -> None:
    """Without its mark, the copy of a slice would count as a replica."""
    after_parameter_copy(copy_marks)


def copy_marks(source: Tensor, target: Tensor) -> None:
    marks = vars(source)
    vars(target).update({key: marks[key] for key in _ALL_KEYS if key in marks})
