"""Looks at the top of a loss's graph, for a loss that is scaled twice or a term that is not."""

import functools
import itertools
import math
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor, nn

from amp_kit import _torch
from amp_kit._torch import backward, dispatcher
from amp_kit.step.passes import bookkeeping
from amp_kit.step.proportion import is_round

_SCALED = "_amp_kit_scaled"
_NODES_NEAR_THE_TOP, _NODES_OF_A_LONG_SEARCH, _MOST_LONG_SEARCHES = 12, 200, 8
_expecting: "weakref.WeakSet[RootWatch]" = weakref.WeakSet()  # the pass of a loss that they scaled
_Node = Any


class RootWatch:
    """For one loss scale. A search ends at each scaled loss, so a sound program's is short."""

    def __init__(
        self, weights: Callable[[], Iterable[Tensor]], scale_was_read: Callable[[], bool]
    ) -> None:
        self._weights = weakref.WeakMethod(weights)
        self._searches_left = _MOST_LONG_SEARCHES
        self._scale: Tensor | float = 1.0
        self._scale_was_read = scale_was_read

    def mark(self, scaled: Tensor, scale: Tensor) -> None:
        setattr(scaled, _SCALED, True)
        if (node := scaled.grad_fn) is not None:
            _notes(node)[_SCALED], self._scale = self, scale
            if self._searches_left:
                _hear_of_roots()
                with bookkeeping:
                    _expecting.add(self)

    def _has_scaled(self, node: _Node) -> bool:
        return _notes(node).get(_SCALED) is self

    def look(self, roots: list[_Node]) -> None:
        if len(roots) == 1 and self._has_scaled(roots[0]):
            _expecting.discard(self)
            return
        nodes = list(_walk(roots, lambda node: () if self._has_scaled(node) else _inputs(node)))
        scaled, leaves = list(filter(self._has_scaled, nodes)), _leaves(nodes)
        if leaves or len(nodes) > _NODES_OF_A_LONG_SEARCH:
            self._searches_left -= 1
        if scaled or not self._searches_left:
            _expecting.discard(self)
        if not (scaled and leaves) or (weights := self._weights()) is None:
            return
        # FSDP's graphs end in gathered copies of the weights.
        trained = {p for p in _leaves(_walk(scaled, _inputs)) if isinstance(p, nn.Parameter)}
        near = set(itertools.islice(nodes, _NODES_NEAR_THE_TOP))
        unscaled = _walk(roots, lambda node: self._unscaled_inputs(node, node in near))
        if _leaves(unscaled) & trained.union(weights()):
            self._searches_left = 0
            warnings.warn(
                "This backward pass adds a term without the loss scale to a loss that has it, so "
                "that term counts for almost nothing. Scale the whole sum: "
                "optimizer.backward(a + b), or optimizer.scale_loss(a + b).",
                stacklevel=2,
            )

    def _unscaled_inputs(self, node: _Node, is_near_the_top: bool) -> list[_Node]:
        if self._has_scaled(node):
            return []
        inputs = _inputs(node)
        if not node.name().startswith(("Mul", "Div")):
            return inputs
        # A product with the scale has it too, and so has a learnt factor of a scaled loss.
        factor = backward.constant_factor(node, of_any_shape=is_near_the_top)
        weight = math.nan if factor is None else factor / float(self._scale)
        if weight in (0, 1) or (self._scale_was_read() and is_round(weight)):
            return []
        return list(filter(_is_near_a_scaled_loss, inputs)) or inputs


def is_scaled(loss: Tensor) -> bool:
    return hasattr(loss, _SCALED)


def comes_from_a_scaled_loss(loss: Tensor) -> bool:
    """As `scale_loss(loss) / steps` does."""
    return loss.grad_fn is not None and _is_near_a_scaled_loss(loss.grad_fn)


def _is_near_a_scaled_loss(node: _Node) -> bool:
    near = itertools.islice(_walk([node], _inputs), _NODES_NEAR_THE_TOP)
    return any(_SCALED in _notes(each) for each in near)


def _notes(node: _Node) -> dict[str, Any]:
    notes: dict[str, Any] = node.metadata
    return notes


def _inputs(node: _Node) -> list[_Node]:
    return [earlier for earlier, _ in node.next_functions if earlier is not None]


def _walk(roots: list[_Node], inputs: Callable[[_Node], Iterable[_Node]]) -> Iterator[_Node]:
    """Breadth first."""
    nodes, seen = list(roots), set(roots)
    for node in nodes:
        yield node
        for earlier in inputs(node):
            if earlier not in seen:
                seen.add(earlier)
                nodes.append(earlier)


def _leaves(nodes: Iterable[_Node]) -> set[Tensor]:
    return {node.variable for node in nodes if node.name().endswith("AccumulateGrad")}


@functools.cache
def _hear_of_roots() -> None:
    backward.before_each_pass(_on_roots)


@dispatcher.never_compiled_at_all
def _on_roots(roots: Iterable[Any]) -> None:
    if _expecting and not _torch.is_capturing_graph():
        # One with several elements comes with its gradient, as from a pipeline's next stage.
        losses = [root for root in roots if isinstance(root, Tensor) and root.numel() == 1]
        with bookkeeping:
            for watch in list(_expecting):
                watch.look([loss.grad_fn for loss in losses if loss.grad_fn is not None])
