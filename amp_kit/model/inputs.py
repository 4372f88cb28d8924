"""Names the inputs that rounding moves by a half or more, such as time steps and coordinates."""

import inspect
import math
import warnings
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from amp_kit import _torch
from amp_kit._torch import dispatcher
from amp_kit.model import lost_writes
from amp_kit.model.casting import Keywords
from amp_kit.model.containers import places_in, tensors_in
from amp_kit.policy import dtype_name

# A look at an input waits for the device. So it is taken in two forwards, and in more only if
# an input is so large that another batch may well be beyond what half counts exactly.
_FEWEST_FORWARDS, _MOST_FORWARDS, _LARGE = 2, 20, 16
_MASKING = -9999  # attention masks are made of -1e4 and below, whose exact value does not matter


class Move(NamedTuple):
    before: float
    after: float
    largest: float  # among all the magnitudes


class InputWatch:
    """For one model. It warns once."""

    def __init__(self) -> None:
        self.forwards_left, self._has_seen_large = _FEWEST_FORWARDS, False
        self._forwards = 0

    @dispatcher.never_compiled_at_all
    def before_forward(self, model: nn.Module) -> None:
        """A model that follows another may run before any optimizer has taken a step."""
        if self._forwards < _MOST_FORWARDS and not _torch.is_jit_tracing():
            self._forwards += 1
            lost_writes.look(model)

    @dispatcher.never_compiled_at_all
    def look(self, module: nn.Module, given: Any, copies: dict[int, Any]) -> dict[int, str]:
        """By the id of each rounded copy that has moved too far, what has become of it."""
        if _torch.is_jit_tracing() or _torch.is_capturing_graph():
            return {}
        self.forwards_left -= 1
        moved = {}
        for x in tensors_in(given):
            if id(x) not in copies or (move := largest_move(x, copies[id(x)].dtype)) is None:
                continue
            if move.largest > _LARGE and not self._has_seen_large:
                self.forwards_left, self._has_seen_large = _MOST_FORWARDS, True
            # An overflow is no silent fault: its step is skipped.
            if 0.5 <= abs(move.after - move.before) < math.inf:
                name, rounded = input_names(module, *given)[id(x)], copies[id(x)]
                values = f"from {move.before:.7g} to {move.after:.7g}"
                moved[id(rounded)] = (
                    f"{dtype_name(rounded.dtype)} moved the input `{name}` {values}"
                )
        return moved

    @dispatcher.never_compiled_at_all
    def warn(self, moved: dict[int, str]) -> None:
        if moved:
            self.forwards_left = 0
            warnings.warn(
                f"Rounding to {next(iter(moved.values()))}. Convert with cast_inputs=False, which "
                "leaves inputs as they are until their first product. If that product needs "
                "them exact, put its layer in keep_fp32.",
                stacklevel=2,
            )


def largest_move(x: Tensor, half: torch.dtype) -> Move | None:
    """The value that rounding moves furthest, and where to. None if there are none to read."""
    if type(x) not in _torch.PLAIN_TYPES or x.is_meta or _torch.is_transformed(x):
        return None
    if x.layout != torch.strided or x.is_nested or not x.numel():
        return None
    values = x.detach().flatten().float()
    values = values.where(values.isfinite() & (values > _MASKING), 0)
    rounded = values.to(half).float()
    place = (rounded - values).abs().argmax()
    return Move(*torch.stack([values[place], rounded[place], values.abs().max()]).tolist())


def input_names(module: nn.Module, args: Any, kwargs: Keywords) -> dict[int, str]:
    """By id: each object among a forward's arguments, as in `targets[0]['boxes']`."""
    try:
        bound = inspect.signature(module.forward).bind_partial(*args).arguments
    except (TypeError, ValueError):  # the forward has no signature, or is going to refuse them
        bound = {"args": args}
    names: dict[int, str] = {}
    for name, value in (bound | kwargs).items():
        names = {key: name + place for key, place in places_in(value).items()} | names
    return names
