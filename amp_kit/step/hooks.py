"""Names a user's backward hook that takes a scaled gradient for a true one, as a clamp does.

In the first backward passes each hook runs as usual, once, while its operations are followed.
"""

import contextlib
import functools
import itertools
import math
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor

from amp_kit import _torch
from amp_kit._torch import backward, dispatcher
from amp_kit._weak import alive
from amp_kit.step.passes import bookkeeping
from amp_kit.step.proportion import Degrees

_PASSES_WATCHED = 16  # optimizer.backward announces each pass twice
_TRUSTED = ("amp_kit.", "torch.distributed.", "torch.autograd.", "torch.utils.", "torch._")
_open: "weakref.WeakSet[HookWatch]" = weakref.WeakSet()
# The hooks of activations and of modules. No graph leads to them, so forwards report them.
_of_forwards: "weakref.WeakValueDictionary[int, backward.Hooks]" = weakref.WeakValueDictionary()


class HookWatch:
    """For the backward passes of one loss scale. It warns once."""

    def __init__(self) -> None:
        self._passes_left, self._warned = _PASSES_WATCHED, False
        self.scale_reads = 0  # a hook that asks for the scale knows what it is doing
        self.communicate = False  # whether any has started a collective

    def scale_was_read(self) -> bool:
        return self.scale_reads > 0

    def open(self) -> None:
        if self._passes_left:
            _open.add(self)
            _hear_of_forwards()

    def _close(self) -> None:
        self._passes_left = 0
        _open.discard(self)

    def following(
        self, weights: Callable[[], Iterable[Tensor]], scale: Tensor
    ) -> contextlib.AbstractContextManager[None]:
        if self not in _open or _torch.is_capturing_graph() or _torch.is_in_compiled_autograd():
            return contextlib.nullcontext()
        return self._following(weights(), scale)

    @contextlib.contextmanager
    def _following(self, weights: Iterable[Tensor], scale: Tensor) -> Iterator[None]:
        followed = []
        try:
            with bookkeeping:
                self._passes_left -= 1
                if self._passes_left <= 0:
                    self._close()
                for weight, table in _tables(weights):
                    for key, hook in list(table.items()):
                        if not _is_trusted(hook):
                            followed.append((table, key, hook))
                            table[key] = functools.partial(self._follow, hook, weight, scale)
            yield
        finally:
            for table, key, hook in followed:
                if key in table:
                    table[key] = hook

    @dispatcher.never_compiled
    def _follow(self, hook: Any, weight: Tensor | None, scale: Tensor, *args: Any) -> Any:
        is_accumulated = weight is not None and args[0] is weight
        degrees, reads = Degrees(scale), self.scale_reads
        degrees.set(weight, 0)
        degrees.set(args[0].grad if is_accumulated else args, 1)
        with degrees:
            result = hook(*args)
        self.communicate |= degrees.communicates
        degree = degrees.of(args[0].grad if is_accumulated else args if result is None else result)
        if degree is not None and (degree == 0 or math.isnan(degree)) and reads == self.scale_reads:
            self._warn(hook)
        return result

    def _warn(self, hook: Any) -> None:
        self._close()
        if not self._warned:
            self._warned = True
            warnings.warn(
                f"The backward hook {getattr(hook, '__qualname__', hook)!r} clips, bounds or adds "
                "to a gradient that carries the loss scale, so it does so at the wrong size. Make "
                "the change after optimizer.unscale_(), or multiply the hook's numbers by "
                'optimizer.loss_scale inside it, or use dtype="bf16", which needs no scale.',
                stacklevel=2,
            )


def _tables(weights: Iterable[Tensor]) -> Iterator[tuple[Tensor | None, backward.Hooks]]:
    own = ((p, table) for p in weights for table in backward.hooks_of(p))
    return itertools.chain(own, zip(itertools.repeat(None), alive(_of_forwards)))


def _is_trusted(hook: Any) -> bool:
    while isinstance(hook, functools.partial):
        hook = hook.func
    return str(getattr(hook, "__module__", "")).startswith(_TRUSTED)


@functools.cache
def _hear_of_forwards() -> None:
    backward.on_hooks_of_forwards(lambda: bool(_open), _note)


def _note(table: backward.Hooks) -> None:
    _of_forwards[id(table)] = table
