"""Finds what stays in fp32: what `keep_fp32` names, and what the model itself asks for."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatchcase

import torch
from torch import Tensor, nn

from amp_kit import _checks

Island = nn.Module | type[nn.Module] | str
# Modules that compute in fp32, and single weights that are only stored so.
Islands = set[nn.Module | Tensor]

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
    """Those modules, and all inside them."""
    if isinstance(keep_fp32, (nn.Module, type, str)) or not isinstance(keep_fp32, Iterable):
        keep_fp32 = [keep_fp32]
    named = [pair for model in models for pair in model.named_modules(remove_duplicate=False)]
    found = [module for entry in keep_fp32 for module in _matches(entry, named)]
    own = [part for _, module in named for part in _own_requests(module, half)]
    found += [part for part in own if isinstance(part, nn.Module)]
    return {*own, *(inner for module in found for inner in module.modules())}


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


def _matches(entry: Island, named: list[tuple[str, nn.Module]]) -> list[nn.Module]:
    if isinstance(entry, type) and issubclass(entry, nn.Module):
        return [module for _, module in named if isinstance(module, entry)]
    if isinstance(entry, nn.Module):
        if not any(module is entry for _, module in named):
            kind = type(entry).__name__
            raise ValueError(
                f"keep_fp32 holds a {kind} that is not part of the model. "
                "Pass the model's own module, or its class."
            )
        return [entry]
    if not isinstance(entry, str):
        raise TypeError(
            "keep_fp32 takes modules, module classes and patterns over module names, "
            f"not {type(entry).__name__}."
        )
    if not entry:
        warnings.warn(
            'The keep_fp32 pattern "" is the name of the model itself, so all of it stays in fp32. '
            'To keep nothing, leave keep_fp32 out. To keep everything, pass "*".',
            stacklevel=2,
        )
    found = [module for name, module in named if name == entry or fnmatchcase(name, entry)]
    if not found:
        hint = _checks.did_you_mean(entry, [name for name, _ in named])
        raise ValueError(
            f"The keep_fp32 pattern {entry!r} matches no module.{hint} A pattern must match a "
            "whole name from model.named_modules(), and * stands for any text."
        )
    return found
