"""The modules and parameters that an option can name, and the way back to patterns."""

import glob
import re
from collections.abc import Iterable, Sequence, Set
from typing import Any

from torch import Tensor, nn

from amp_kit import _checks
from amp_kit.model.names import Names

Part = nn.Module | type[nn.Module] | Tensor | str
_WRAPPED = "._checkpoint_wrapped_module"


def entries_of(option: Any) -> list[Any]:
    is_one = isinstance(option, (nn.Module, Tensor, type, str)) or not isinstance(option, Iterable)
    return [option] if is_one else list(option)


class Parts:
    """A part that is in several places has each of its names."""

    def __init__(self, models: Sequence[nn.Module]) -> None:
        modules = [pair for model in models for pair in model.named_modules(remove_duplicate=False)]
        # torch's checkpoint wrapper adds to the names, but not to those in a state dict.
        modules += [(name.replace(_WRAPPED, ""), x) for name, x in modules if _WRAPPED in name]
        self.modules = Names(modules)
        self.parameters = Names(
            pair
            for name, module in modules
            for pair in module.named_parameters(name, recurse=False, remove_duplicate=False)
        )

    def matching(self, pattern: str) -> Sequence[nn.Module | Tensor]:
        return self.modules.matching(pattern) or self.parameters.matching(pattern)

    def named_by(self, entry: Part, option: str) -> Sequence[nn.Module | Tensor]:
        """Only a class may name nothing."""
        if isinstance(entry, type) and issubclass(entry, nn.Module):
            return [module for module in self.modules.members if isinstance(module, entry)]
        if isinstance(entry, nn.Module):
            if entry not in self.modules.members:
                raise ValueError(
                    f"{option} holds a {type(entry).__name__} that is not part of the model. "
                    "Pass the model's own module, or its class."
                )
            return [entry]
        if isinstance(entry, Tensor):
            if entry not in self.parameters.members:
                raise ValueError(
                    f"{option} holds a tensor of shape {tuple(entry.shape)} that is not one of the "
                    "model's parameters. Pass the parameter itself and not its .data, or its name. "
                    "Buffers, and parameters outside the model, keep their dtype anyway."
                )
            return [entry]
        if not isinstance(entry, str):
            raise TypeError(
                f"{option} takes modules, module classes, parameters, and patterns over their "
                f"names, not {type(entry).__name__}."
            )
        if not (found := self.matching(entry)):
            hint = _checks.did_you_mean(entry, [*self.modules.by_name, *self.parameters.by_name])
            raise ValueError(
                f"The {option} pattern {entry!r} matches no module or parameter.{hint} A pattern "
                "must match a whole name from model.named_modules() or model.named_parameters(), "
                "and * stands for any text."
            )
        return found

    def patterns_for(self, chosen: Set[nn.Module | Tensor]) -> list[str]:
        """A * stands for a number where that takes in nothing more."""
        whole = [part for part in chosen if isinstance(part, nn.Module)]
        inner = {x for top in whole for x in (*top.children(), *top.parameters(recurse=False))}
        patterns: dict[str, None] = {}
        too_wide = set()
        for part, name in (self.modules.members | self.parameters.members).items():
            if part in chosen and part not in inner:
                exact = glob.escape(name) or "*"
                wide = re.sub(r"(?<=\.)\d+(?=\.)", "*", exact, count=1)
                if wide not in patterns and wide not in too_wide:
                    matched = self.matching(wide)
                    if len(matched) < 2 or not chosen >= set(matched):
                        too_wide.add(wide)
                patterns[exact if wide in too_wide else wide] = None
        return list(patterns)
