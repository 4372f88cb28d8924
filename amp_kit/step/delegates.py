"""Optimizers that keep their groups and state in another one, as LARC does."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer

from amp_kit._stored import Stored

PROXY = "_amp_kit_proxy"  # the attribute of a wrapper that has been converted
_METHODS = ("step", "zero_grad", "state_dict", "load_state_dict", "add_param_group")


def shared_with(owner: str, name: str) -> Any:
    """Loading replaces these objects, so they are looked up each time."""
    return property(
        lambda self: getattr(getattr(self, owner), name),
        lambda self, value: setattr(getattr(self, owner), name, value),
    )


class Delegate(Optimizer):
    """A subclass adds `step`, and pickles what it holds besides `optim`."""

    optim: Optimizer
    param_groups = shared_with("optim", "param_groups")
    state = shared_with("optim", "state")
    defaults = shared_with("optim", "defaults")

    def __init__(self, optimizer: Optimizer) -> None:
        # That sets up the hooks, without the groups of its own that torch's `__init__` would make.
        Optimizer.__setstate__(self, {"optim": optimizer})

    def _method(self, name: str) -> Any:
        return getattr(self.optim, name)

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._method("zero_grad")(set_to_none)

    def state_dict(self) -> dict[str, Any]:
        return dict(self._method("state_dict")())

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._method("load_state_dict")(state_dict)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self._method("add_param_group")(param_group)


class WrapperProxy(Stored, Delegate, kind="wrapper proxy"):
    """Makes an `Optimizer` of a wrapper that is none, so that its step is given the masters."""

    def __init__(self, wrapper: Any, optimizer: Optimizer) -> None:
        super().__init__(optimizer)
        self._wrapper = wrapper
        self._attributes = vars(wrapper)  # so that its own tables of weights get stand-ins too

    def _method(self, name: str) -> Any:
        """From the class, since the wrapper's own attributes lead back here."""
        own = getattr(type(self._wrapper), name, None)
        return super()._method(name) if own is None else own.__get__(self._wrapper)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        step = self._method("step")
        if closure is None:
            return step()
        if "closure" in inspect.signature(step).parameters:
            return step(closure=closure)
        with torch.enable_grad():
            loss = closure()
        step()
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._method("zero_grad")()  # few take the argument
        if set_to_none:
            self.optim.zero_grad(True)

    def _take_over_calls(self) -> None:
        """Scripts may go on using the wrapper that they passed in."""
        calls = {name: _Call(self, name) for name in _METHODS if name != "zero_grad"}
        vars(self._wrapper).update(calls, **{PROXY: self})

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self._wrapper, name)

    def __setattr__(self, name: str, value: Any) -> None:
        is_own = name.startswith("_") or hasattr(type(self), name)
        if not is_own and name in vars(self._wrapper):
            setattr(self._wrapper, name, value)
        else:
            super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        """Not by the wrapper's own methods: those of apex's LARC cannot make a copy."""
        ours = (PROXY, *_METHODS)
        attributes = {name: x for name, x in vars(self._wrapper).items() if name not in ours}
        return {"type": type(self._wrapper), "attributes": attributes, "optim": self.optim}

    def __setstate__(self, state: dict[str, Any]) -> None:
        wrapper = object.__new__(state["type"])
        vars(wrapper).update(state["attributes"])
        WrapperProxy.__init__(self, wrapper, state["optim"])

    def __repr__(self) -> str:
        return f"{type(self._wrapper).__name__}({self.optim!r})"


class _Call:
    """A method of the proxy, as it is at the time of the call."""

    def __init__(self, proxy: WrapperProxy, name: str) -> None:
        self._proxy, self._name = proxy, name

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(self._proxy, self._name)(*args, **kwargs)


def optimizer_inside(wrapper: Any) -> Optimizer | None:
    """The one whose `param_groups` it shows as its own. A scheduler has none to show."""
    groups = getattr(wrapper, "param_groups", None)
    held = (each for each in getattr(wrapper, "__dict__", {}).values() if _has_groups(each, groups))
    return None if isinstance(wrapper, type) else next(held, None)


def _has_groups(value: Any, groups: Any) -> bool:
    is_optimizer = isinstance(value, Optimizer) and not isinstance(value, WrapperProxy)
    return is_optimizer and value.param_groups is groups


def as_optimizer(value: Any) -> Any:
    """A proxy for a wrapper. Anything else comes back as it is, for the usual checks."""
    if isinstance(value, Optimizer) or not callable(getattr(type(value), "step", None)):
        return value
    if (inner := optimizer_inside(value)) is None:
        return value
    if PROXY in vars(value):
        return vars(value)[PROXY]
    if "step" in vars(value):
        raise ValueError(
            f"The step of this {type(value).__name__} was replaced by assignment, and would never "
            "be called. Replace it on the optimizer that comes back, or use a subclass."
        )
    return WrapperProxy(value, inner)
