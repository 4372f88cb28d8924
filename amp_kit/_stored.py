"""How amp_kit's objects are pickled. A pickle names `restore`, so classes are free to move."""

import importlib
from typing import Any, ClassVar

VERSION = 2  # the pickles of 0.1.0 name classes, and _legacy.py loads those
_KINDS: dict[str, Any] = {}


def restore(version: int, kind: str) -> Any:
    """An empty object, which pickle then gives its state. Never move or rename this."""
    if version > VERSION:
        raise ValueError(
            f"The pickle has format version {version}, and this amp_kit reads up to {VERSION}. "
            "Upgrade amp_kit."
        )
    if kind not in _KINDS:
        importlib.import_module("amp_kit.apex")  # `import amp_kit` leaves it out
    return _KINDS[kind].__new__(_KINDS[kind])


class Stored:
    """A subclass that gives a `kind` is stored under that name, which must then stay for good."""

    _kind: ClassVar[str]

    def __init_subclass__(cls, kind: str | None = None) -> None:
        super().__init_subclass__()
        if kind is not None:
            cls._kind, _KINDS[kind] = kind, cls

    def __getstate__(self) -> dict[str, Any]:
        return {}

    def __reduce_ex__(self, protocol: Any) -> Any:
        if "_kind" not in vars(type(self)):  # a user's subclass goes by its own name
            return super().__reduce_ex__(protocol)
        return restore, (VERSION, self._kind), self.__getstate__()
