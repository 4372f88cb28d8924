"""Puts amp_kit's methods in the place of a module's own, and takes a conversion off it again."""

import copy
import functools
import inspect
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import replace
from types import CodeType, FunctionType, MethodType
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from typing_extensions import Self

from amp_kit import _stored, _torch
from amp_kit._stored import Stored
from amp_kit._torch import cudnn, dispatcher, fsdp, hooks
from amp_kit._torch.distributed import calling_stage
from amp_kit._torch.interception import without_interception
from amp_kit.distributed.ddp import CONVERTED
from amp_kit.forward import activations, casting, casts, containers, recurrent, scope, state
from amp_kit.forward.casting import Function
from amp_kit.forward.casts import CASTS, Casts, casts_of
from amp_kit.forward.entry import enter_override, entry_for, is_entry
from amp_kit.ops.formats import CASTABLE
from amp_kit.weights import statistics
from amp_kit.weights.dtypes import GIVEN_DTYPES
from amp_kit.weights.records import record_of

Undo = list[Callable[[], object]]  # each step may be taken twice
IsChosen = Callable[[Any], bool]
_FUNCTION_ATTRIBUTES = ("__name__", "__qualname__", "__code__", "__globals__", "__annotations__")
_FLATTEN, _CHECK_INPUT, _CAST_ADAPTERS = "flatten_parameters", "check_input", "_cast_adapter_dtype"
_REDUCE = "_reduce_module"
_REPLACEMENTS: dict[str, Function] = {}  # for methods that are no part of the forward
_classes_seen: "weakref.WeakKeyDictionary[nn.Module, type]" = weakref.WeakKeyDictionary()
_names_in_methods: "weakref.WeakKeyDictionary[type, dict[str, set[str]]]"
_names_in_methods = weakref.WeakKeyDictionary()

# At a model's own graph break, these run eagerly. Compiled apart, each would add a graph.
dispatcher.never_compile_any_of(activations, casting, casts, containers, scope, state, statistics)
dispatcher.never_compile_any_of(_torch, dispatcher, fsdp, hooks)


def install(module: nn.Module, chosen: Casts, *, is_root: bool = False) -> None:
    attributes, reference, override = vars(module), ModuleRef(module), override_of(module)
    if chosen.mode is not None:
        scope.install_hooks()
    attributes[CASTS] = chosen
    attributes["forward"] = reference.forward if override is None else Forward(module, override)
    for name in methods_of(module, chosen):
        if name not in _REPLACEMENTS and (name not in attributes or is_ours(attributes[name])):
            own = getattr(type(module), name)
            aliases = [key for key, x in attributes.items() if _is_method(x, own, module)]
            attributes.update(dict.fromkeys((name, *aliases), getattr(reference, name)))
    names = [_torch.REPLICATE, _torch.BEFORE_SCRIPTING]
    names += [_torch.CALL] if is_root or _torch.CALL in attributes else []
    names += [_FLATTEN, _CHECK_INPUT] if isinstance(module, nn.RNNBase) else []
    names += [_CAST_ADAPTERS] if hasattr(type(module), _CAST_ADAPTERS) else []
    attributes.update({name: getattr(reference, name) for name in names})
    attributes["__reduce_ex__"] = getattr(reference, _REDUCE)


def uninstall(module: nn.Module) -> None:
    """A forward that the user has put in since then stays. If it calls ours, that does nothing."""
    attributes = vars(module)
    if CASTS not in attributes:
        return
    if isinstance(forward := attributes.get("forward"), Forward):
        if forward.override == type(module).forward:
            del attributes["forward"]
        else:
            attributes["forward"] = forward.override
    for name, method in list(attributes.items()):
        if type(method) is MethodType and is_ours(method):
            if method.__name__ in (name, _REDUCE):
                del attributes[name]
            else:  # another name that the user has given it
                owner = method.__self__
                owner = owner.module() if isinstance(owner, ModuleRef) else owner
                attributes[name] = MethodType(getattr(type(owner), method.__name__), owner)
    del attributes[CASTS]


def is_ours(method: Any) -> bool:
    if isinstance(method, MethodType):
        # In this order, since torch 2.11 cannot trace the second test.
        return isinstance(method.__self__, ModuleRef) or is_entry(method.__func__)
    return isinstance(method, Forward)


def _is_method(value: Any, function: Function, module: nn.Module) -> bool:
    return type(value) is MethodType and value.__func__ is function and value.__self__ is module


def override_of(module: nn.Module) -> Function | None:
    """The forward, if it was set on the instance, or is a static or a class method."""
    forward = vars(module).get("forward")
    if forward is not None:
        return getattr(forward, "override", None) if is_ours(forward) else forward
    in_class = inspect.getattr_static(type(module), "forward")
    return module.forward if isinstance(in_class, (staticmethod, classmethod)) else None


class ModuleRef(Stored, kind="module reference"):
    """What amp_kit's methods are bound to. Bound to the module itself, they would keep it alive.

    Its attributes are those methods, which is how pickle asks for them.
    """

    def __init__(self, module: nn.Module) -> None:
        self._type, self._attributes = type(module), vars(module)
        self.module: Callable[[], Any] = weakref.ref(module, self._unbind)

    def __getattr__(self, name: str) -> Any:
        if name in _REPLACEMENTS:
            return MethodType(_REPLACEMENTS[name], self)
        if name.startswith("__") or not callable(getattr(self._type, name, None)):
            raise AttributeError(name)
        return MethodType(entry_for(self._type, name), self)

    def _methods(self) -> dict[str, MethodType]:
        attributes = self._attributes.items()
        return {key: x for key, x in attributes if type(x) is MethodType and x.__self__ is self}

    def _unbind(self, _: object) -> None:
        """As the module dies. One of its methods may live on, as in `load().forward(x)`."""
        functions = {key: method.__func__ for key, method in self._methods().items()}
        for key in functions:
            del self._attributes[key]
        self.module = _Successor(self._type, self._attributes, functions).module

    def __reduce_ex__(self, protocol: Any) -> Any:
        module = self.module()
        state = {
            "methods": sorted({method.__name__ for method in self._methods().values()}),
            "has_rules": (casts_of(module) or Casts()).mode is not None,
        }
        return _stored.restore, (_stored.VERSION, self._kind, module), state

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["has_rules"]:
            scope.install_hooks()
        # Pickle is about to ask for them, and a new version of the class may lack some.
        if gone := [name for name in state["methods"] if not hasattr(self, name)]:
            vars(self).update(dict.fromkeys(gone))
            after_state(self.module(), functools.partial(_drop_attributes, gone))
        if issubclass(self._type, nn.RNNBase):
            after_state(self.module(), recurrent.flatten_copy)


class _Successor:
    """Takes the place of a module that has died, from the first call of one of its methods on."""

    def __init__(self, kind: type, attributes: dict[str, Any], functions: dict[str, Any]) -> None:
        self._type, self._attributes, self._functions = kind, attributes, functions
        self._module: Any = None

    def module(self) -> Any:
        _build(self)
        return self._module


@_torch.constant_when_compiled
def _build(successor: _Successor) -> bool:
    if successor._module is None:
        module: Any = object.__new__(successor._type)
        object.__setattr__(module, "__dict__", successor._attributes)
        reference, functions = ModuleRef(module), successor._functions.items()
        vars(module).update({key: MethodType(each, reference) for key, each in functions})
        successor._module = module
    return True


def _drop_attributes(names: list[str], module: nn.Module) -> None:
    for name in names:
        vars(module).pop(name, None)


def after_state(module: Any, callback: Callable[[Any], None]) -> None:
    """For a module that is being copied or loaded, and may not have its attributes yet."""
    if "training" in vars(module):
        return callback(module)
    set_state = module.__setstate__

    def then_call_back(state: Any) -> None:
        vars(module).pop("__setstate__", None)
        set_state(state)
        callback(module)

    vars(module)["__setstate__"] = then_call_back
    return None


class _Callable(Stored, functools.partial[Any]):
    """A closure would make a deep copy run the original's weights."""

    def __new__(cls, *_: Any) -> Self:
        return super().__new__(cls, print)  # until `_bind`

    def _bind(self, function: Function, *args: Any) -> None:
        functools.partial.__setstate__(self, (function, args, None, None))  # type: ignore[attr-defined]

    def __getattr__(self, name: str) -> Any:
        """`inspect.signature` follows `__wrapped__`, and trainers read the signature."""
        if name in _FUNCTION_ATTRIBUTES:
            return getattr(self.__wrapped__, name)
        raise AttributeError(name)


class Forward(_Callable, kind="forward"):
    """Stands in for a forward that is no method of its module's class."""

    def __init__(self, module: nn.Module, override: Function) -> None:
        self._bind(enter_override, module, override)

    @property
    def override(self) -> Any:
        return self.args[1]

    __wrapped__ = override

    def __getstate__(self) -> dict[str, Any]:
        return {"module": self.args[0], "override": self.override}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Forward.__init__(self, **state)


def _call_function(function: Function, chosen: Casts, /, *args: Any, **kwargs: Any) -> Any:
    return chosen.run(function, function, args, kwargs)


class ConvertedFunction(_Callable, kind="function"):
    """Stands in for a loss function."""

    def __init__(self, function: Function, casts: Casts) -> None:
        if casts.mode is not None:
            scope.install_hooks()
        self._bind(_call_function, function, casts)

    @property
    def __wrapped__(self) -> Any:
        return self.args[0]

    def __getstate__(self) -> dict[str, Any]:
        return {"function": self.args[0], "casts": self.args[1]}

    def __setstate__(self, state: dict[str, Any]) -> None:
        ConvertedFunction.__init__(self, **state)


def _replaces(name: str) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        function.__name__, _REPLACEMENTS[name] = name, function
        return function

    return register


@_replaces(_torch.CALL)
@dispatcher.never_compiled
def _call(reference: ModuleRef, /, *args: Any, **kwargs: Any) -> Any:
    """Goes around a model's `forward`, in case that is replaced after the conversion."""
    module = reference.module()
    if not torch.compiler.is_compiling():
        module = _torch.module_being_called(module)  # a shallow copy shares this method
        _follow_layout(module)
    call, own = getattr(type(module), _torch.CALL), getattr(module, CASTS, None)
    if own is None:
        return call(module, *args, **kwargs)
    if is_ours(module.forward):
        is_selective = own.mode is not None and own.mode.selective
        if is_selective and _torch.has_forward_hooks(module):  # they may mix half and fp32
            return scope.run_with_rules(own.mode, call, module, *args, **kwargs)
        return call(module, *args, **kwargs)
    # The new forward may be a wrapper, which prepares the inputs of the real one.
    return own.run(module, functools.partial(call, module), args, kwargs, rounds=False)


@dispatcher.never_compiled_at_all
def _follow_layout(model: nn.Module) -> None:
    """A model may be sharded, which gives it another class, or made a stage after `convert`."""
    if _classes_seen.get(model) is not type(model):
        _classes_seen[model] = type(model)
        fsdp.split_groups_by_dtype(model.modules())
    own = casts_of(model)
    if own is not None and own.outputs_if_last is not None and (stage := calling_stage()):
        set_stage_outputs(model, stage.is_last)


def set_stage_outputs(module: nn.Module, is_last: bool) -> None:
    """In a pipeline, what passes between stages stays half."""
    if (own := casts_of(module)) is not None and own.outputs_if_last is not None:
        outputs = own.outputs_if_last if is_last else None
        if outputs != own.outputs:
            vars(module)[CASTS] = replace(own, outputs=outputs)


@_replaces(_torch.REPLICATE)
def _replicate(reference: ModuleRef) -> nn.Module:
    """A replica would otherwise share the original's methods, and so run its weights."""
    module = reference.module()
    replica: nn.Module = getattr(type(module), _torch.REPLICATE)(module)
    # Replicas run in threads, so their statistics are left to the repair at each step.
    install(replica, replace(casts_of(module) or Casts(), guard=None))
    return replica


@_replaces(_REDUCE)
def _reduce(reference: ModuleRef, protocol: int) -> Any:
    """So would a shallow copy, which looks for `__copy__` only on the class."""
    module, caller = reference.module(), getattr(inspect.currentframe(), "f_back", None)
    if caller is not None and caller.f_code is copy.copy.__code__:
        return _shallow_copy, (module,)
    kind: Any = type(module)
    return kind.__reduce_ex__(module, protocol)


def _shallow_copy(module: nn.Module) -> nn.Module:
    copied: Any = type(module).__new__(type(module))
    copied.__setstate__(module.__getstate__())
    install(copied, casts_of(module) or Casts())
    return copied  # type: ignore[no-any-return]


@_replaces(_torch.BEFORE_SCRIPTING)
def _refuse_scripting(_: ModuleRef) -> NoReturn:
    raise TypeError(
        "A converted model cannot be scripted. Undo the conversion first: "
        "torch.jit.script(amp_kit.revert(model))."
    )


@_replaces(_FLATTEN)
@without_interception
def _flatten(reference: ModuleRef) -> None:
    """torch calls it after `.to()`, and its own skips bf16."""
    if not recurrent.flatten(layer := reference.module()):
        type(layer).flatten_parameters(layer)


@_replaces(_CHECK_INPUT)
def _check_input(reference: ModuleRef, input: Tensor, batch_sizes: Tensor | None) -> None:
    """torch's own refuses an input of another dtype than the weights, which the rules can take."""
    layer = reference.module()
    dtype = cudnn.weights_of(layer)[0].dtype
    if input.dtype != dtype and input.dtype in CASTABLE and scope.current_mode() is not None:
        input = torch.empty(input.shape, dtype=dtype, device=input.device)
    type(layer).check_input(layer, input, batch_sizes)


@_replaces(_CAST_ADAPTERS)
@without_interception
def _cast_other_adapters(reference: ModuleRef, /, *args: Any, **kwargs: Any) -> None:
    """After each load, PEFT would put new fp32 parameters in the place of converted adapters."""
    tuner = reference.module()
    converted = [
        (module, name, p, p.data)
        for module in tuner.modules()
        for name, p in module.named_parameters(recurse=False, remove_duplicate=False)
        if (record := record_of(p)) is not None and record.location is not None
    ]
    getattr(type(tuner), _CAST_ADAPTERS)(tuner, *args, **kwargs)
    for module, name, p, values in converted:
        if getattr(module, name) is not p:
            setattr(module, name, p)
        if p.dtype != values.dtype:  # earlier versions cast in place
            p.data = values


def methods_of(module: nn.Module, chosen: Casts) -> list[str]:
    """Those besides `forward` that compute, as `encode` does. An island's need no casting rules."""
    is_selective = chosen.mode is not None and chosen.mode.selective
    return computing_methods(module) if is_selective and chosen.autocast is None else []


def computing_methods(module: nn.Module) -> list[str]:
    """Those that name one of its layers or parameters, its forward, or another such method."""
    kind = type(module)
    if kind not in _names_in_methods:
        _names_in_methods[kind] = _own_methods(kind)
    methods = _names_in_methods[kind]
    parameters, _, children = _torch.tables_of(module)
    found: set[str] = set()
    wanted = {"forward", *parameters, *children}
    while wanted := {name for name, used in methods.items() if used & wanted} - found:
        found |= wanted
    return sorted(found)


def _own_methods(kind: type) -> dict[str, set[str]]:
    """With the names that each uses. Those that torch's classes have are left out."""
    torchs = [base for base in kind.__mro__ if base.__module__.startswith("torch.")]
    names = set(dir(kind)).difference(*map(vars, torchs))
    methods = {name: inspect.getattr_static(kind, name) for name in names if name[:2] != "__"}
    return {
        name: _names_in(getattr(inspect.unwrap(method), "__code__", method.__code__))
        for name, method in methods.items()
        if isinstance(method, FunctionType)
    }


def _names_in(code: CodeType) -> set[str]:
    inner = (_names_in(each) for each in code.co_consts if isinstance(each, CodeType))
    return set(code.co_names).union(*inner)


def is_our_hook(hook: object) -> bool:
    return getattr(hook, "__module__", "").startswith("amp_kit.")


def strip(module: nn.Module, is_chosen_hook: IsChosen = is_our_hook) -> None:
    """Its own mark goes last, so that a call that was interrupted can be made again."""
    _torch.remove_hooks(module, is_chosen_hook)
    vars(module).pop(GIVEN_DTYPES, None)
    uninstall(module)
    vars(module).pop(CONVERTED, None)


def strip_for_now(
    modules: Iterable[nn.Module], undo: Undo, is_chosen_hook: IsChosen = is_our_hook
) -> None:
    """Whatever else is changed on the modules meanwhile stays, such as a mode or a new hook."""
    for module in modules:
        if (own := casts_of(module)) is not None and own.guard is not None:
            undo.append(own.guard.repair)  # it notes statistics that were loaded inside
        tables: list[dict[Any, Any]] = [vars(module), *_torch.hook_tables(module)]
        earlier, left = list(map(dict, tables)), list(tables)
        undo.append(functools.partial(_put_back, tables, earlier, left))
        strip(module, is_chosen_hook)
        left[:] = map(dict, tables)


def _put_back(*versions: list[dict[Any, Any]]) -> None:
    """Each table gets what `strip` took, unless something else has come in its place."""
    missing = object()
    for table, earlier, left in zip(*versions, strict=True):
        for key, value in earlier.items():
            if table.get(key, missing) is left.get(key, missing) is not value:
                table[key] = value
        for key in reversed(earlier) if isinstance(table, OrderedDict) else ():
            if key in table:  # hooks run in their earlier order
                table.move_to_end(key, last=False)


def unwind(undo: Undo) -> None:
    """A step that is interrupted stays in the list, to be taken again."""
    while undo:
        try:
            undo[-1]()
        except Exception:
            undo.pop()
            unwind(undo)
            raise
        undo.pop()
