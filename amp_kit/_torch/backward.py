"""What autograd knows of a backward pass, and tells no hook."""

import functools
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from amp_kit._torch.dispatcher import never_compiled, never_compiled_at_all
from amp_kit._torch.patches import after_init

Hooks = dict[int, Callable[..., Any]]


def before_each_pass(callback: Callable[[Any], None]) -> None:
    """It gets the roots of each `backward` and `autograd.grad`."""
    autograd: Any = torch.autograd
    run = autograd._engine_run_backward

    @functools.wraps(run)
    def run_backward(roots: Any, /, *args: Any, **kwargs: Any) -> Any:
        callback(roots)
        return run(roots, *args, **kwargs)

    autograd._engine_run_backward = never_compiled(run_backward)


def at_end_of_pass(callback: Callable[[], None]) -> None:
    """From inside it. This comes before all that was given to `after_backward`."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def hooks_of(weight: Tensor) -> list[Hooks]:
    """Those that see its gradient arrive, and those that see it accumulated."""
    return list(filter(None, (weight._backward_hooks, weight._post_accumulate_grad_hooks)))


def on_hooks_of_forwards(is_wanted: Callable[[], bool], callback: Callable[[Hooks], None]) -> None:
    """It gets an activation's hooks, or a module's for one call. They may be changed later."""
    register: Any = Tensor.register_hook

    @functools.wraps(register)
    def register_hook(self: Tensor, hook: Any) -> Any:
        handle = register(self, hook)
        if is_wanted() and not self.is_leaf and self._backward_hooks:
            callback(self._backward_hooks)
        return handle

    def on_module_call(call: Any) -> None:
        for name in ("user_hooks", "user_pre_hooks") if is_wanted() else ():
            hooks = OrderedDict(enumerate(getattr(call, name)))
            setattr(call, name, hooks.values())
            callback(hooks)

    Tensor.register_hook = never_compiled_at_all(register_hook)  # type: ignore[method-assign]
    after_init(torch.utils.hooks.BackwardHook, never_compiled_at_all(on_module_call))


def constant_factor(node: Any, *, of_any_shape: bool) -> float | None:
    """The size of the one number that the node multiplies by, if that needs no gradient.

    To look at it inside an activation checkpoint runs the checkpoint again.
    """
    if not node.name().startswith("MulBackward"):
        return None
    if not of_any_shape and node._input_metadata[0].shape not in ([], [1]):
        return None
    edges = [edge for edge, _ in node.next_functions]
    if len(edges) > 1 and None not in edges:
        return None
    factor = torch.as_tensor(node._saved_self if edges[0] is None else node._saved_other)
    return float(factor.abs()) if factor.numel() == 1 else None
