"""Finds what stays in fp32: what `keep_fp32` names, and what the model itself asks for."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatchcase

import torch
from torch import Tensor, nn

from amp_kit import _checks, _torch
from amp_kit.model.names import Names

Island = nn.Module | type[nn.Module] | Tensor | str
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
    keep_fp32: Island | Iterable[Island],
    half: torch.dtype | None = None,
) -> Islands:
    """Those parameters and modules, and all modules inside them."""
    if isinstance(keep_fp32, (nn.Module, Tensor, type, str)) or not isinstance(keep_fp32, Iterable):
        keep_fp32 = [keep_fp32]
    parts = Parts(models)
    found: Islands = {part for entry in keep_fp32 for part in _matches(entry, parts)}
    for module in parts.modules.members:
        found.update(_own_requests(module, half))
    for module in parts.modules.members:
        if isinstance(module, _INDIVISIBLE) and not found.isdisjoint(module.parameters()):
            found.add(module)
    whole = [part for part in found if isinstance(part, nn.Module)]
    return found.union(*(module.modules() for module in whole))


class Parts:
    """What `keep_fp32` can name. A part that is in several places has each of its names."""

    def __init__(self, models: Sequence[nn.Module]) -> None:
        modules = [pair for model in models for pair in model.named_modules(remove_duplicate=False)]
        self.modules = Names(modules)
        self.parameters = Names(
            pair
            for name, module in modules
            for pair in module.named_parameters(name, recurse=False, remove_duplicate=False)
        )

    def matching(self, pattern: str) -> Sequence[nn.Module | Tensor]:
        return self.modules.matching(pattern) or self.parameters.matching(pattern)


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


def _matches(entry: Island, parts: Parts) -> Sequence[nn.Module | Tensor]:
    if isinstance(entry, type) and issubclass(entry, nn.Module):
        return [module for module in parts.modules.members if isinstance(module, entry)]
    if isinstance(entry, nn.Module):
        if entry not in parts.modules.members:
            kind = type(entry).__name__
            raise ValueError(
                f"keep_fp32 holds a {kind} that is not part of the model. "
                "Pass the model's own module, or its class."
            )
        return [entry]
    if isinstance(entry, Tensor):
        if entry not in parts.parameters.members:
            raise ValueError(
                f"keep_fp32 holds a tensor of shape {tuple(entry.shape)} that is not one of the "
                "model's parameters. Pass the parameter itself and not its .data, or its name. "
                "Buffers, and parameters outside the model, keep their dtype anyway."
            )
        return [entry]
    if not isinstance(entry, str):
        raise TypeError(
            "keep_fp32 takes modules, module classes, parameters, and patterns over their names, "
            f"not {type(entry).__name__}."
        )
    if not entry:
        warnings.warn(
            'The keep_fp32 pattern "" is the name of the model itself, so all of it stays in fp32. '
            'To keep nothing, leave keep_fp32 out. To keep everything, pass "*".',
            stacklevel=2,
        )
    if not (found := parts.matching(entry)):
        hint = _checks.did_you_mean(entry, [*parts.modules.by_name, *parts.parameters.by_name])
        raise ValueError(
            f"The keep_fp32 pattern {entry!r} matches no module or parameter.{hint} A pattern must "
            "match a whole name from model.named_modules() or model.named_parameters(), and * "
            "stands for any text."
        )
    return found
