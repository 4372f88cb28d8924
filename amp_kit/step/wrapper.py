"""Makes a wrapper and the optimizer inside it behave as one `torch.optim.Optimizer`."""

import functools
import inspect
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from typing_extensions import Self

from amp_kit import _torch
from amp_kit.step.delegates import Delegate, WrapperProxy, shared_with
from amp_kit.step.header import read_header

_PASSED_ON = ("step", "state_dict", "load_state_dict", "add_param_group")


def is_wrapped(optimizer: torch.optim.Optimizer) -> bool:
    return isinstance(vars(optimizer).get("step"), _Redirect)


def check_wrappable(optimizer: Any) -> None:
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(
            f"optimizer must be a torch.optim.Optimizer, not {type(optimizer).__name__}. A wrapper "
            "around one also works, if it has a step method and shows that one's param_groups."
        )
    if isinstance(optimizer, OptimizerWrapper) or is_wrapped(optimizer):
        raise ValueError("This optimizer is already converted. Use what convert returned.")
    if isinstance(optimizer, Delegate):
        check_wrappable(optimizer.optim)
    read_header(optimizer.param_groups)  # of a checkpoint that it has loaded
    step = vars(optimizer).get("step")
    if step is not None and not hasattr(step, _torch.SCHEDULER_SAW_STEP):
        raise ValueError(
            "This optimizer's step was replaced by assignment, and would never be called. Replace "
            "it on the optimizer that convert returns, or use a subclass or register_step_pre_hook."
        )
    if any(group.get("differentiable") for group in optimizer.param_groups):
        raise ValueError("Autograd cannot follow a step on masters. Pass differentiable=False.")
    check_listed_once(optimizer)


def check_listed_once(optimizer: torch.optim.Optimizer) -> None:
    params = [p for group in optimizer.param_groups for p in group["params"]]
    if len(set(map(id, params))) < len(params):
        raise ValueError(
            "The optimizer lists a parameter twice, and would update it twice in each step. "
            "List tied weights once, as model.parameters() does."
        )


class _Redirect:
    """Stands in for a method of the inner optimizer, which on its own would miss the masters."""

    def __init__(self, method: Any, target: Callable[..., Any]) -> None:
        functools.update_wrapper(self, method, updated=())
        self._method, self._target = method, target

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._target(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        """For an optimizer that pickles all its attributes. Its wrapper's copy redirects anew."""
        return getattr, (self._method.__self__, self._method.__name__)


def _own_methods(inner: torch.optim.Optimizer) -> list[str]:
    """The public ones that its class adds to torch's, such as a schedule-free optimizer's eval."""
    kind = type(inner)
    names = {name for name in dir(kind) if name[0] != "_"} - set(dir(torch.optim.Optimizer))
    return [name for name in names if inspect.isfunction(inspect.getattr_static(kind, name))]


class OptimizerWrapper(torch.optim.Optimizer):
    param_groups = shared_with("_inner", "param_groups")
    state = shared_with("_inner", "state")
    defaults = shared_with("_inner", "defaults")

    def _wrap(self, inner: torch.optim.Optimizer) -> None:
        # The base class sets up hooks and profiling. Its groups and state go to a throwaway.
        self._inner: Any = SimpleNamespace()
        torch.optim.Optimizer.__init__(self, [{"params": []}], {})
        self._inner = inner
        for name in _torch.STEP_HOOKS:
            setattr(self, name, getattr(inner, name))
        for name in (*_PASSED_ON, *_own_methods(inner)):
            method = getattr(type(inner), name).__get__(inner)
            if name in _PASSED_ON:
                setattr(inner, name, _Redirect(method, getattr(self, name)))
            elif getattr(vars(inner).get(name, method), "__self__", None) is inner:
                method = getattr(inner, name)
                setattr(inner, name, _Redirect(method, functools.partial(self._call_own, method)))
        setattr(inner.step, _torch.SCHEDULER_SAW_STEP, True)
        if isinstance(inner, WrapperProxy):
            inner._take_over_calls()
        # Or torch's GradScaler would leave the unscaling to a step that knows nothing of it.
        if getattr(inner, _torch.UNSCALES_IN_STEP, False):
            vars(inner)[_torch.UNSCALES_IN_STEP] = False

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if isinstance(self._inner, torch.optim.Optimizer):
            self._add_group(param_group)

    def _add_group(self, param_group: dict[str, Any]) -> None:
        raise NotImplementedError

    def _tell_schedulers(self) -> None:
        vars(self)[_torch.STEP_WAS_CALLED] = vars(self._inner)[_torch.STEP_WAS_CALLED] = True

    def _call_own(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def __copy__(self) -> Self:
        """Another name for the same optimizer: two could not both keep track of the gradients."""
        twin = object.__new__(type(self))
        object.__setattr__(twin, "__dict__", vars(self))
        return twin

    def __getattr__(self, name: str) -> Any:
        # Private names stay apart: torch's GradScaler would take this for a fused optimizer.
        if name.startswith("_"):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        value = getattr(self._inner, name)
        if getattr(value, "__self__", None) is self._inner:
            return functools.wraps(value)(functools.partial(self._call_own, value))
        return value

    def __setattr__(self, name: str, value: Any) -> None:
        # A setting such as `optimizer.rho` must reach the code that reads it.
        inner = vars(self).get("_inner")
        setting = not name.startswith("_") and not hasattr(type(self), name)
        if setting and name not in vars(self) and hasattr(inner, name):
            setattr(inner, name, value)
        else:
            self._set_own(name, value)

    def _set_own(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._inner!r})"
