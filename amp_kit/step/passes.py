"""Follows backward passes, on any thread, and also when one ends in an exception."""

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any

from amp_kit import _torch

# For what optimizers note about their gradients. A pass in one thread tells the optimizers of all.
bookkeeping = threading.RLock()


def for_this_pass(context: contextlib.AbstractContextManager[Any]) -> None:
    """From inside a backward pass: enter a generator's context until the pass is over.

    After an exception autograd drops its callbacks, and Python then closes the generator.
    """
    stack = contextlib.ExitStack()
    stack.enter_context(context)
    _torch.after_backward(stack.close)


@functools.lru_cache(maxsize=1)
def has_company(pass_id: int) -> bool:
    """Whether another thread may run a pass beside this one. Progress bars' threads are daemons."""
    main = threading.main_thread()
    if threading.current_thread() is not main:
        return True
    return any(not thread.daemon and thread is not main for thread in threading.enumerate())


class Passes:
    """Some of the backward passes that are running."""

    def __init__(self) -> None:
        self._threads: dict[object, int] = {}  # where each was announced
        self._callers: dict[object, int] = {}  # where its loss was made
        self._ids: dict[object, int] = {}
        self.threads = self._threads.values()  # answers most hooks without a call

    def __bool__(self) -> bool:
        return bool(self._ids)

    def begin(self, key: object, caller: int) -> None:
        """Before a pass, or inside it."""
        self._threads[key], self._callers[key] = threading.get_ident(), caller
        self._ids[key] = _torch.backward_id()

    def end(self, key: object) -> None:
        self._ids.pop(key, None), self._threads.pop(key, None), self._callers.pop(key, None)

    def clear(self) -> None:
        for table in self._ids, self._threads, self._callers:
            table.clear()

    def include_this_one(self) -> bool:
        """From a hook. A reentrant checkpoint's pass has an id of its own, but no thread."""
        here = threading.get_ident()
        if here in self.threads or here in self._callers.values():
            return True
        # Autograd's own threads work for the passes of all callers.
        return bool(self._ids) and (self.include_this_id() or _torch.is_autograds_thread())

    def include_this_id(self) -> bool:
        return _torch.backward_id() in self._ids.values()


class Turn:
    """A lock that a pass takes in one hook and gives back in another, or loses when it fails."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._holder: tuple[int, int] | None = None  # the thread, and its pass

    def take(self) -> None:
        holder = threading.get_ident(), _torch.backward_id()
        for_this_pass(self._until_over(holder))
        if self._holder is None or self._holder[0] != holder[0]:
            self._lock.acquire()
        self._holder = holder

    def give_back(self) -> None:
        if self._holder is not None:
            self._release((threading.get_ident(), _torch.backward_id()))

    @contextlib.contextmanager
    def _until_over(self, holder: tuple[int, int]) -> Iterator[None]:
        try:
            yield
        finally:
            self._release(holder)

    def _release(self, holder: tuple[int, int]) -> None:
        if self._holder == holder:
            self._holder = None
            self._lock.release()
