"""Takes all that a conversion has put on a module off again, for good or for a while."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import nn

from amp_kit import _torch
from amp_kit.model import forward
from amp_kit.model.casts import casts_of
from amp_kit.model.weights import GIVEN_DTYPES
from amp_kit.policy import CONVERTED

IsChosen = Callable[[Any], bool]


def is_our_hook(hook: object) -> bool:
    return getattr(hook, "__module__", "").startswith("amp_kit.")


def strip(module: nn.Module, is_chosen_hook: IsChosen = is_our_hook) -> None:
    """Its own mark goes last, so that a call that was interrupted can be made again."""
    _torch.remove_hooks(module, is_chosen_hook)
    vars(module).pop(GIVEN_DTYPES, None)
    forward.uninstall(module)
    vars(module).pop(CONVERTED, None)


@contextlib.contextmanager
def stripped(
    modules: Iterable[nn.Module], is_chosen_hook: IsChosen = is_our_hook
) -> Iterator[None]:
    """Whatever else is changed on the modules meanwhile stays, such as a mode or a new hook."""
    with contextlib.ExitStack() as undo:
        for module in modules:
            if (casts := casts_of(module)) is not None and casts.guard is not None:
                undo.callback(casts.guard.repair)  # it notes statistics that were loaded inside
            tables: list[dict[Any, Any]] = [vars(module), *_torch.hook_tables(module)]
            before = [dict(table) for table in tables]
            try:
                strip(module, is_chosen_hook)
            finally:
                for table, earlier in zip(tables, before, strict=True):
                    undo.callback(_put_back, table, earlier, dict(table))
        yield


def _put_back(table: dict[Any, Any], earlier: dict[Any, Any], left: dict[Any, Any]) -> None:
    missing = object()
    ours = {
        key: value
        for key, value in earlier.items()
        if table.get(key, missing) is left.get(key, missing) is not value
    }
    if ours:  # in their earlier order, on which hooks and pickles depend
        now = table | ours
        table.clear()
        table.update({key: now[key] for key in earlier if key in now} | now)
