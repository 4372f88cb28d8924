"""Finds what stays in fp32: what `keep_fp32` names, and what the model itself asks for."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatchcase

import torch
from torch import Tensor, nn

from amp_kit import _torch
from amp_kit.model.parts import Part, Parts, entries_of

# Modules that compute in fp32, and single weights that are only stored so.
Islands = set[nn.Module | Tensor]

# The kernels of these layers take all their weights and statistics in one dtype.
_INDIVISIBLE = (nn.RNNBase, _torch.NormWithStatistics)
# The attributes in which Hugging Face models list fragments of names, and the dtypes they are for.
_OWN_LISTS = {
    "_keep_in_fp32_modules": (torch.float16,),
    "_keep_in_fp32_modules_strict": (torch.float16, torch.bfloat16),
}


def find_islands(
    models: Sequence[nn.Module],
    keep_fp32: Part | Iterable[Part],
    half: torch.dtype | None = None,
) -> Islands:
    """Those parameters and modules, and all modules inside them."""
    parts, entries = Parts(models), entries_of(keep_fp32)
    if any(isinstance(entry, str) and not entry for entry in entries):
        warnings.warn(
            'The keep_fp32 pattern "" is the name of the model itself, so all of it stays in fp32. '
            'To keep nothing, leave keep_fp32 out. To keep everything, pass "*".',
            stacklevel=2,
        )
    found: Islands = {part for entry in entries for part in parts.named_by(entry, "keep_fp32")}
    for module in parts.modules.members:
        found.update(_own_requests(module, half))
    for module in parts.modules.members:
        if isinstance(module, _INDIVISIBLE) and not found.isdisjoint(module.parameters()):
            found.add(module)
    whole = [part for part in found if isinstance(part, nn.Module)]
    return found.union(*(module.modules() for module in whole))


def _own_requests(owner: nn.Module, half: torch.dtype | None) -> Iterator[nn.Module | Tensor]:
    patterns = []
    for attribute, dtypes in _OWN_LISTS.items():
        # Not getattr: a wrapper passes that on, and the names are relative to the list's owner.
        listed = vars(owner).get(attribute, getattr(type(owner), attribute, None))
        if listed and half in dtypes:
            patterns += [f"*{part}*" for part in ([listed] if isinstance(listed, str) else listed)]
    if not patterns:
        return

    def is_listed(name: str) -> bool:
        return any(fnmatchcase(name, pattern) for pattern in patterns)

    for name, module in owner.named_modules(remove_duplicate=False):
        weights = [p for key, p in module.named_parameters(name, recurse=False) if is_listed(key)]
        yield from weights
        # "gate.weight" means that layer. A weight beside other layers must not take them along.
        is_whole_layer = weights and next(module.children(), None) is None
        if is_listed(name) or is_whole_layer:
            yield module
