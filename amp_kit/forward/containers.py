"""Applies a function to the tensors inside arguments and results."""

import copy
import dataclasses
import weakref
from collections import UserDict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Distribution, Transform

from amp_kit import _torch

Entries = list[tuple[Any, Any]]
Found = dict[int, tuple[Any, Entries]]
Keys = dict[int, None]  # ids, in order
Kinds = tuple[type, ...]

# Their attributes are their entries. Each function here can be told to leave them `closed`.
DISTRIBUTIONS = (Distribution, Transform)


def map_tensors(function: Callable[[Tensor], Tensor], value: Any, closed: Kinds = ()) -> Any:
    """Containers keep their type, and one in which nothing changes is returned itself.

    What was one object in several places still is. torch's pytree parts those, rebuilds every
    container, and does not look into unregistered ones.
    """
    if isinstance(value, Tensor):
        return function(value)
    if torch.compiler.is_compiling():
        return _map_traced(function, value, closed, [])[0]
    return copies_with(function, value, closed).get(id(value), value)


def copies_with(
    function: Callable[[Tensor], Tensor], value: Any, closed: Kinds = ()
) -> dict[int, Any]:
    """By the id of what it replaces: each changed tensor, and each container on the way to one."""
    found, holders = _walk(value, closed)
    copies = {
        key: new
        for key, (old, _) in found.items()
        if isinstance(old, Tensor) and (new := function(old)) is not old
    }
    outdated: Keys = {}
    for key in (waiting := list(copies)):
        waiting += [holder for holder in holders[key] if holder not in outdated]
        outdated |= holders[key]
    # A cycle always runs through a container that can be filled later. A tuple cannot be.
    mutable = [key for key in outdated if not isinstance(found[key][0], tuple)]
    copies |= {key: _shallow_copy(found[key][0]) for key in mutable}
    for key in outdated:
        changes = _changes(key, found, outdated, copies)
        if not isinstance(old := found[key][0], tuple):
            _fill(copies[key], changes)
        elif key not in copies:
            copies[key] = _tuple_with(old, changes)
    return copies


def _changes(key: int, found: Found, outdated: Keys, copies: dict[int, Any]) -> dict[Any, Any]:
    """The new entries of a container. It makes the tuples among them that are still missing."""
    entries = found[key][1]
    for _, item in entries:
        if id(item) in outdated and id(item) not in copies:
            copies[id(item)] = _tuple_with(item, _changes(id(item), found, outdated, copies))
    return {place: copies[id(item)] for place, item in entries if id(item) in copies}


def _walk(value: Any, closed: Kinds = ()) -> tuple[Found, dict[int, Keys]]:
    """By id: each object with its entries, and the containers that hold it."""
    found: Found = {}
    holders: dict[int, Keys] = {id(value): {}}
    for item in (waiting := [value]):
        found[id(item)] = item, (entries := _entries(item, closed))
        for _, inner in entries:
            if id(inner) not in holders:
                holders[id(inner)] = {}
                waiting.append(inner)
            holders[id(inner)][id(item)] = None
    return found, holders


def _map_traced(
    function: Callable[[Tensor], Tensor],
    value: Any,
    closed: Kinds,
    done: list[tuple[Tensor, Tensor]],
) -> tuple[Any, bool]:
    """Also says whether anything changed. After an `id`, torch.compile would compile each call."""
    if isinstance(value, Tensor):
        for old, new in done:
            if old is value:
                return new, True
        result = function(value)
        if result is not value:
            done.append((value, result))
        return result, result is not value
    changes = {}
    for key, old in _entries(value, closed):
        new, changed = _map_traced(function, old, closed, done)
        if changed:
            changes[key] = new
    if not changes:
        return value, False
    if isinstance(value, tuple):
        return _tuple_with(value, changes), True
    return _fill(_shallow_copy(value), changes), True


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    if torch.compiler.is_compiling():
        return [tensor for _, item in _entries(value) for tensor in tensors_in(item)]
    return [item for item, _ in _walk(value)[0].values() if isinstance(item, Tensor)]


def fingerprint(value: Any) -> Any:
    """Changes when a tensor or container is written to."""
    if isinstance(value, Tensor):
        return None if value.is_inference() else _torch.version(value)
    return [(key, id(item)) for key, item in _entries(value)]


def places_in(value: Any) -> dict[int, str]:
    """By id: the indexing that leads from `value` to each object inside it, as Python source."""
    places = {id(value): ""}
    for item, entries in _walk(value)[0].values():
        for key, inner in entries:
            step = f"[{key!r}]" if isinstance(item, (tuple, list, dict, UserDict)) else f".{key}"
            places.setdefault(id(inner), places[id(item)] + step)
    return places


def _entries(value: Any, closed: Kinds = ()) -> Entries:
    if isinstance(value, (tuple, list)):
        return list(enumerate(value))
    if isinstance(value, (dict, UserDict)):
        return list(value.items())
    if value is None or isinstance(value, torch.dtype):  # torch 2.11 cannot trace a look at these
        return []
    if hasattr(type(value), "__dataclass_fields__"):
        return [(f.name, getattr(value, f.name, None)) for f in dataclasses.fields(value)]
    if isinstance(value, DISTRIBUTIONS) and not isinstance(value, (nn.Module, *closed)):
        return list(_torch.attributes_of(value).items())
    return []


def _tuple_with(value: Any, changes: dict[Any, Any]) -> Any:
    items = [changes.get(index, item) for index, item in enumerate(value)]
    return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)


def _shallow_copy(value: Any) -> Any:
    if isinstance(value, DISTRIBUTIONS):
        if not _torch.can_list_attributes():  # so it is changed in place
            return value
        # copy.copy loses what an inverse transform inverts. A weak reference is a cached inverse.
        copied = object.__new__(type(value))
        for name, item in vars(value).items():
            object.__setattr__(copied, name, None if isinstance(item, weakref.ref) else item)
        return copied
    if type(value) in (list, dict):
        return type(value)(value)
    if isinstance(value, dict) and torch.compiler.is_compiling():
        # torch.compile cannot copy a Hugging Face output, and loses the entries of other copies.
        is_output = hasattr(type(value), "__dataclass_fields__")
        return type(value)(**value) if is_output else _fill(copy.copy(value), dict(value.items()))
    return copy.copy(value)


def _fill(container: Any, changes: dict[Any, Any]) -> Any:
    for key, item in changes.items():
        if isinstance(container, (list, dict, UserDict)):
            container[key] = item
        else:
            object.__setattr__(container, key, item)  # a dataclass may be frozen
    return container
