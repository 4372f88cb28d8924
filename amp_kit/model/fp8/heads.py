"""Finds a model's output head, whose rounding would go straight into the loss."""

import re
from collections.abc import Collection, Iterator, Sequence

from torch import nn

# What lies in a numbered block, such as an attention's heads or its output, is no head.
_PART = r"(?!\d+(\.|$))[^.]+"
_HEAD = r"\w*heads?|\w*logits|classifier|unembed\w*|output(_layer)?|(fc|proj)_out"
_NAME_OF_HEAD = re.compile(rf"({_PART}\.)*({_HEAD})(\.\d+)?(\.{_PART})*")
_OUTSIDE_BLOCKS = re.compile(rf"{_PART}(\.{_PART})*")


def find_heads(models: Sequence[nn.Module], layers: Collection[nn.Module]) -> set[nn.Module]:
    """Among these linear layers. Of a model that shows none, its last layer is taken for one."""
    heads: set[nn.Module] = set()
    for model in models:
        names = {module: name for name, module in model.named_modules() if module in layers}
        vocabularies = {x.num_embeddings for x in model.modules() if isinstance(x, nn.Embedding)}
        found = {
            layer for layer, name in names.items() if _looks_like_head(layer, name, vocabularies)
        }
        found.update(module for module in _declared_or_tied(model) if module in layers)
        heads.update(found or [layer for layer, name in names.items() if "lora_" not in name][-1:])
    return heads


def _looks_like_head(layer: nn.Module, name: str, vocabularies: set[int]) -> bool:
    scores_tokens = isinstance(layer, nn.Linear) and layer.out_features in vocabularies
    is_named_so = _NAME_OF_HEAD.fullmatch(name.lower())
    return bool(is_named_so or (scores_tokens and _OUTSIDE_BLOCKS.fullmatch(name)))


def _declared_or_tied(model: nn.Module) -> Iterator[nn.Module]:
    modules = list(model.modules())
    tables = {p for each in modules if isinstance(each, nn.Embedding) for p in each.parameters()}
    for module in modules:
        if not tables.isdisjoint(module.parameters(recurse=False)):
            yield module
        if hasattr(type(module), "get_output_embeddings"):  # as in transformers
            head = module.get_output_embeddings()  # type: ignore[operator]
            yield from head.modules() if isinstance(head, nn.Module) else ()
