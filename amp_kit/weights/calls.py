"""Decides whether a call gets a weight in half or its master.

Outside a forward it gets the master. A forward or a backward pass gets the half weight, except
in an update: a write to a weight, or the sums and multiples of weights that lead up to one.
"""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from amp_kit import _torch
from amp_kit._torch import interception
from amp_kit._torch.interception import unintercepted, without_interception
from amp_kit.distributed.shards import is_dtensor, local
from amp_kit.ops.formats import HALF_DTYPES
from amp_kit.weights import views
from amp_kit.weights.masters import StoredWeight, keeper_of, registered, shares_memory
from amp_kit.weights.readers import before_write
from amp_kit.weights.uses import (
    ARITHMETIC,
    WRITES,
    Use,
    is_foreach,
    is_in_python,
    name_of,
    traced_use_of,
)
from amp_kit.weights.views import IS_ENTRY, PLAIN_KINDS, as_view, fill_from_master, stored_behind

_NOT_IN_A_GRAPH = (
    "amp_kit updates a converted weight through its fp32 master, which a graph cannot hold. Move "
    "the update out of the compiled code, or put that module in keep_fp32, or drop fullgraph=True. "
    "If the code only reads the weight, use .detach() in place of .data."
)

_FIRST_OPERANDS = ("tensor", "input", "self")


class _Thread(threading.local):
    def __init__(self) -> None:
        self.is_in_forward = False  # not on the class: see forward/state.py

    def __reduce__(self) -> str:
        return "thread"


thread = _Thread()


def is_computing() -> bool:
    return thread.is_in_forward or _torch.backward_id() != -1


def as_stored(func: Any, types: Any, args: Any, kwargs: Any) -> Any:
    """Another subclass among the operands finds the weights to be plain tensors."""
    if len(types) > 1 and (others := _other_kinds(types)):
        return others[0].__torch_function__(func, tuple(others), args, kwargs)
    with unintercepted():
        return func(*args, **kwargs)


def _other_kinds(types: Any) -> list[Any]:
    return [kind for kind in types if kind is not Tensor and kind not in PLAIN_KINDS]


def run_call(use: Use, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
    if use is Use.DIFFERENTIATE:
        return _differentiate(func, types, args, kwargs)
    if use is Use.NEW and interception.is_inits_call():  # it fills this, and copies it back
        kwargs = {"dtype": torch.float32} | kwargs if _is_half_weight(args[0]) else kwargs
    if use is Use.FREEZE:
        views.note_freezing(args, kwargs)
    if use in (Use.NEW, Use.FREEZE) or interception.is_compilers_call():
        return as_stored(func, types, args, kwargs)
    writes = use in WRITES or kwargs.get("out") is not None or kwargs.get("inplace") is True
    if not is_computing():
        if use in ARITHMETIC and not writes and interception.is_parametrizations_call():
            return as_stored(func, types, args, kwargs)
        is_arithmetic = writes or use in ARITHMETIC or use is Use.CLONE
    elif is_arithmetic := writes or use in ARITHMETIC:
        is_update = (writes or use is Use.UPDATE) and _is_update(types, args, kwargs)
        if not (is_update or (writes and _writes_to_weight(args, kwargs))):
            return as_stored(func, types, args, kwargs)
    if is_arithmetic:
        return _on_masters(use, func, types, args, kwargs, writes)
    return _on_memory(use, func, types, args, kwargs)


@without_interception
def _is_update(types: Any, args: Any, kwargs: Any) -> bool:
    """As of a momentum teacher: no graph is recorded, and no activation is spread over a weight."""
    if not any(getattr(kind, "_is_updated", False) for kind in types):
        return False
    operands = [
        x[0] if isinstance(x, (list, tuple)) and x else x for x in (*args, *kwargs.values())
    ]
    tensors = [x for x in operands if isinstance(x, Tensor)]
    if torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
        return False
    shapes = [x.shape for x in tensors if x.dim() > 0]
    return all(shape == shapes[0] for shape in shapes)


def _writes_to_weight(args: Any, kwargs: Any) -> bool:
    return any(_is_half_weight(x) for x in written_by(args, kwargs))


@without_interception
def _is_half_weight(x: Any) -> bool:
    return type(x) in PLAIN_KINDS and x.dtype in HALF_DTYPES


def _on_masters(use: Use, func: Any, types: Any, args: Any, kwargs: Any, writes: bool) -> Any:
    with unintercepted():
        if writes:
            before_write()
        call = Call(func, args, kwargs, writes=writes)
        is_long = (
            is_foreach(func) and len(args[0]) > 1 and any(map(stored_behind, tensors_in(args)))
        )
        is_served = is_long or call.needs_masters(is_elementwise=use is not Use.READ)
        if use is not Use.EXACT_WRITE and is_computing():
            for stored in call.targets.values():
                views.note_update_in_forward(stored)
    if is_long:
        return one_by_one(func, args, kwargs)
    return call.run() if is_served else as_stored(func, types, args, kwargs)


def _on_memory(use: Use, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
    """For views, casts and copies of the first operand."""
    source = args[0] if args else kwargs.get("input")
    with unintercepted():
        stored = stored_behind(source)
        if use is Use.DATA and thread.is_in_forward and (own := registered.get(id(source))):
            own.gave_data = True
        if stored is not None and use is Use.SET_DATA and isinstance(args[1], Tensor):
            if is_computing() and not views.is_cast_of(stored, args[1]):
                views.note_update_in_forward(stored)
            return views.set_data(stored, *args)
        if stored is not None and use is Use.CAST and interception.is_averages_call():
            return func(stored.read(source), *args[1:], **kwargs)
        if stored is not None and use is Use.NUMPY and source.dtype == torch.bfloat16:
            return _read_only_array(func, stored, args, kwargs)
    result = as_stored(func, types, args, kwargs)
    parts = result if isinstance(result, (tuple, list)) else [result]
    if stored is None or not all(isinstance(x, Tensor) for x in parts):
        return result
    with unintercepted():
        if all(shares_memory(x, source) for x in parts):
            for x in parts:
                if x is not source and not (x.requires_grad and is_computing()):
                    views.as_view(x, source, stored, is_data=use is Use.DATA)
            return result
        if use is not Use.VIEW:
            return _finish_copy(result, source, stored, is_clone=use is Use.CLONE)
        is_final = is_computing() or parts[0].dtype != source.dtype
    return result if is_final else _on_masters(use, func, types, args, kwargs, False)


def _finish_copy(copy: Tensor, source: Any, stored: StoredWeight, *, is_clone: bool) -> Tensor:
    if copy.dtype in (torch.float32, torch.float64):
        if not is_computing() or (source._is_updated and not copy.requires_grad):
            views.fill_from_master(copy, source, stored)
        views.note_cast(copy, stored)
    elif is_clone or not is_computing():
        # A state dict that is moved to the host must not take three times the room.
        with_master = is_clone or views.IS_ENTRY not in vars(source)
        views.as_copy(copy, source, stored, with_master=with_master)
    return copy


def _read_only_array(func: Any, stored: StoredWeight, args: Any, kwargs: Any) -> Any:
    """NumPy has no bf16. A write to the copy would not reach the weight."""
    values = local(stored.read(args[0])).requires_grad_(args[0].requires_grad)
    array = func(values, *args[1:], **kwargs)
    array.flags.writeable = False
    return array


def _differentiate(func: Any, types: Any, args: Any, kwargs: Any) -> Any:
    inputs = args[1] if func is torch.autograd.grad else ()
    epochs = {keeper: keeper.epoch for keeper in map(keeper_of, inputs) if keeper is not None}
    grads = interception.call_past(func, types, args, kwargs)
    for keeper in (keeper for keeper, epoch in epochs.items() if keeper.epoch != epoch):
        pairs = zip(inputs, grads, strict=True)
        keeper.note_taken([p for p, grad in pairs if grad is not None and keeper_of(p) is keeper])
    return grads


def trace_call(func: Any, types: Any, args: Any, kwargs: Any) -> Any:
    """A graph computes with the half weights, and leaves their updates to eager code."""
    use = traced_use_of(func)  # the compiler cannot compare it by identity
    writes = use == Use.WRITE or kwargs.get("out") is not None
    if (writes and _writes_to_weight(args, kwargs)) or (
        (writes or use == Use.UPDATE) and _is_update(types, args, kwargs)
    ):
        interception.break_graph(_NOT_IN_A_GRAPH)
    source: Any = args[0] if args else None
    if is_in_python(func):  # traced, it would find the class and come back here for ever
        with unintercepted():
            args, kwargs = _torch.tree_map_only(Tensor, _without_class, (args, kwargs))
    if _other_kinds(types):
        return as_stored(func, types, args, kwargs)
    with interception.without_modes_either():  # or so would a look at an attribute
        result = func(*args, **kwargs)
        if use == Use.DATA:  # or torch 2.11 would guard on the class of `.data`, and find another
            result = result.detach()
    is_widened = use == Use.CAST and type(result) is Tensor and result.dtype == torch.float32
    if is_widened and _is_update(types, args, kwargs) and _is_half_weight(source):
        interception.break_graph(_NOT_IN_A_GRAPH)
    if use in (Use.DATA, Use.VIEW) and type(result) is Tensor and not result.requires_grad:
        is_alias = use == Use.DATA or func == Tensor.detach or interception.is_view(result)
        if is_alias and type(source) in PLAIN_KINDS:
            return result.detach().as_subclass(type(source)._view_class(use == Use.DATA))
    return result


def _without_class(x: Tensor) -> Tensor:
    return x.view_as(x) if type(x) in PLAIN_KINDS else x


def written_by(args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    """For a function that writes."""
    if (out := kwargs.get("out")) is not None or args:
        return list(tensors_in(args[0] if out is None else out))
    return list(tensors_in([kwargs.get(name) for name in _FIRST_OPERANDS]))


class Call:
    """It is made without interception."""

    def __init__(self, func: Any, args: Any, kwargs: dict[str, Any], *, writes: bool) -> None:
        if name_of(func) == "__setitem__" and (stored := stored_behind(args[0])) is not None:
            part = args[0][args[1]]  # so that a loop over a table's rows never widens it all
            if shares_memory(part, args[0]):
                args = as_view(part, args[0], stored), ..., args[2]
        self._func, self._args, self._kwargs = func, args, kwargs
        self._halves = {id(x): x for x in tensors_in([args, kwargs]) if x.dtype in HALF_DTYPES}
        found = {key: stored_behind(x) for key, x in self._halves.items()}
        self._stored = {key: stored for key, stored in found.items() if stored is not None}
        self._written = written_by(args, kwargs) if writes else []
        self.targets = {id(x): self._stored[id(x)] for x in self._written if id(x) in self._stored}

    def needs_masters(self, *, is_elementwise: bool) -> bool:
        """If not, it is to run on the half weights."""
        kwargs, written, name = self._kwargs, self._written, name_of(self._func)
        if not self._stored or kwargs.get("async_op") or kwargs.get("max_norm"):
            return False
        others = [x for key, x in self._halves.items() if key not in self._stored]
        if not written:  # a product or a comparison with a half tensor is meant to be in half
            return is_elementwise or not others
        if not self.targets:
            return all(x.dtype not in HALF_DTYPES for x in written)
        is_init = getattr(self._func, "__module__", None) == "torch.nn.init"
        if torch.is_grad_enabled() and not is_init and name != "all_reduce":
            recorded = written if kwargs.get("out") is None else self._halves.values()
            if any(x.requires_grad for x in recorded):  # autograd records it, or refuses it
                return False
        return name != "copy_" or not self._is_plain_load(others)

    def _is_plain_load(self, others: list[Tensor]) -> bool:
        """Half values leave the master as it is, since it may have been loaded first.

        And a frozen weight that is only loaded stays at two bytes.
        """
        (weight,), (stored,) = self._written, self.targets.values()
        if others and others[0].dtype == weight.dtype:
            return True
        return IS_ENTRY in vars(weight) and not (stored.has_master or stored.was_read)

    def _joins_a_graph(self) -> bool:
        """A clone that is given values with a gradient passes that on, as in fp32."""
        are_clones = all(id(stored.param) not in registered for stored in self.targets.values())
        operands = tensors_in([self._args, self._kwargs])
        return are_clones and torch.is_grad_enabled() and any(x.requires_grad for x in operands)

    def run(self) -> Any:
        with unintercepted():
            joins = bool(self.targets) and self._joins_a_graph()
        with unintercepted(), contextlib.nullcontext() if joins else self._able_to_write():
            wide = {key: _widened(x, self._stored.get(key)) for key, x in self._halves.items()}
            args, kwargs = _replaced([self._args, self._kwargs], wide)
        result = self._func(*args, **kwargs)  # another subclass may want to see it
        if not self.targets:
            return result
        with unintercepted():
            for key in self.targets if joins else ():
                self._halves[key].copy_(wide[key])
        with unintercepted(), self._able_to_write():
            for key, stored in self.targets.items():
                stored.write(self._halves[key], wide[key].detach())
        return _replaced(result, {id(wide[key]): self._halves[key] for key in self.targets})

    @contextlib.contextmanager
    def _able_to_write(self) -> Iterator[None]:
        """A master that is made under `inference_mode` could not be written to after it."""
        if not self.targets:
            yield
            return
        with torch.inference_mode(self._written[0].is_inference()), torch.no_grad():
            yield


def _widened(x: Tensor, stored: StoredWeight | None) -> Tensor:
    if stored is None:
        return x.float() if type(x) is Tensor or is_dtensor(x) else x
    if x.requires_grad and torch.is_grad_enabled():
        return fill_from_master(x.float(), x, stored)
    return stored.read(x)


def one_by_one(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """For a foreach function, whose lists would otherwise be widened all at once."""
    count = len(args[0])

    def part(value: Any, index: int) -> Any:
        is_list = isinstance(value, (list, tuple)) or getattr(value, "shape", ()) == (count,)
        return value[index : index + 1] if is_list else value

    if any(isinstance(x, (list, tuple)) and len(x) != count for x in (*args, *kwargs.values())):
        raise ValueError(f"The lists given to {func.__name__} must have one length.")
    results = [
        func(*(part(x, index) for x in args), **{key: part(x, index) for key, x in kwargs.items()})
        for index in range(count)
    ]
    return args[0] if name_of(func).endswith("_") else tuple(each[0] for each in results)


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, (list, tuple, dict)):
        for each in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(each)


def _replaced(value: Any, replacements: dict[int, Tensor]) -> Any:
    if type(value) in (list, tuple):
        return type(value)(_replaced(each, replacements) for each in value)
    if type(value) is dict:
        return {key: _replaced(each, replacements) for key, each in value.items()}
    return replacements.get(id(value), value)
