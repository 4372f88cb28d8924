"""Knows a model's inputs by name, and can round one of them."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from amp_kit.formats import HALF_DTYPES
from amp_kit.model.casts import rounded_arguments
from amp_kit.model.containers import map_tensors, tensors_in
from amp_kit.model.inputs import input_names, largest_move


class Inputs:
    """`record` and `round` are for a sandbox, which takes their hooks off again."""

    def __init__(self, models: Sequence[nn.Module]) -> None:
        self._models = models
        self._moves: dict[torch.dtype, dict[str, float]] = {half: {} for half in HALF_DTYPES}

    def record(self) -> None:
        for model in self._models:
            model.register_forward_pre_hook(self._note, with_kwargs=True)

    def _note(self, model: nn.Module, args: Any, kwargs: Any) -> None:
        for name, x in _named(model, args, kwargs):
            for half, moves in self._moves.items():
                if (move := largest_move(x, half)) is not None and move.after != move.before:
                    moves[name] = max(moves.get(name, 0), abs(move.after - move.before))

    def by_rounding(self, half: torch.dtype) -> list[str]:
        """Those that it moves at all, beginning with the one that it moves furthest."""
        return sorted(self._moves[half], key=self._moves[half].__getitem__, reverse=True)

    def round(self, name: str, half: torch.dtype) -> None:
        for model in self._models:
            model.register_forward_pre_hook(functools.partial(_round, name, half), with_kwargs=True)


def _named(model: nn.Module, args: Any, kwargs: Any) -> Iterator[tuple[str, Tensor]]:
    given = rounded_arguments(args, kwargs)
    names = input_names(model, *given)
    return ((names[id(x)], x) for x in tensors_in(given) if x.dtype == torch.float32)


def _round(name: str, half: torch.dtype, model: nn.Module, args: Any, kwargs: Any) -> Any:
    chosen = {x for each, x in _named(model, args, kwargs) if each == name}
    return map_tensors(lambda x: x.to(half).float() if x in chosen else x, (args, kwargs))
