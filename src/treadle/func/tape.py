"""One run of a function on autograd's own graph, to differentiate as often as is needed.

Within `vmap`, each example gets variables of its own. The examples do not touch each other, so one
backward pass over the ordinary tensors gives the gradients of all.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import Any

from treadle.core.backward import Edges, edge_of, gradients_by, in_recorded_order
from treadle.core.dispatch import apply, needs_grad
from treadle.core.execution import context
from treadle.core.grad_mode import recording
from treadle.core.primitives import Expand
from treadle.core.recording import Entry
from treadle.core.sparse import SparseRows
from treadle.core.state import Backward, is_tensor
from treadle.core.tensor import Tensor
from treadle.core.trees import leaves_of, map_leaves
from treadle.func.batched import hide_axes, show_axes, unwrapped
from treadle.func.interception import active_levels, uninspected


class _Running(threading.local):
    leaves: list[Tensor] | None = None  # Those made since the innermost running tape began.


_running = _Running()


class Tape:
    """Calls `function` on stand-ins for `inputs`. It must return tensors, and anything else."""

    def __init__(
        self, function: Callable[[list[Tensor]], tuple[list[Tensor], Any]], inputs: list[Tensor]
    ) -> None:
        self._levels = active_levels()
        self._is_recording = context.grad_enabled
        self._leaves: list[Tensor] = []
        self._variables = [self._variable(show_axes(x, self._levels)) for x in inputs]
        outer, _running.leaves = _running.leaves, self._leaves
        try:
            with recording(True):
                self.outputs, self.extra = function(self._examples(self._variables))
                self._wholes = [show_axes(x, self._levels) for x in self.outputs]
        finally:
            _running.leaves = outer
        if outer is not None:
            outer += self._leaves

    def _variable(self, x: Tensor) -> Tensor:
        if needs_grad(x):
            x = apply(Expand(x._data.shape), x)  # A node of its own, to differentiate by.
            if self._is_recording:
                return x
        self._leaves.append(leaf := x.detach().requires_grad_())
        return leaf

    def _examples(self, wholes: Sequence[Tensor]) -> list[Tensor]:
        return [hide_axes(x, self._levels) for x in wholes]

    def has_history(self, tree: Any) -> bool:
        """Whether gradients from outside the function could flow back from any of these."""
        wholes = [unwrapped(x)[0] for x in leaves_of(tree) if is_tensor(x) and needs_grad(x)]
        if not (self._is_recording and wholes):
            return False
        recorder = context.recorder
        edges = None if recorder is None else recorder.graph_edges(wholes)
        if recorder is None or edges is None or any(isinstance(x, Backward) for x in edges):
            return _reach_other_leaves(wholes, self._leaves)
        return bool(recorder.call(_REACH_OTHER_LEAVES, (wholes, self._leaves, edges), None))

    def pull(self, cotangents: Sequence[Tensor], has_history: bool, keep: bool) -> list[Tensor]:
        """The gradient by each input, from one for each output. `keep` is `retain_graph`."""
        pairs = [
            (whole, show_axes(cotangent, self._levels))
            for whole, cotangent in zip(self._wholes, cotangents)
            if needs_grad(whole)
        ]
        has_history = context.grad_enabled and (has_history or any(map(needs_grad, cotangents)))
        found: list[Any] = [None] * len(self._variables)
        if pairs:
            outputs, seeds = map(list, zip(*pairs))
            with recording(has_history), uninspected():
                found = gradients_by(self._variables, outputs, seeds, keep or has_history)
        return self._examples(list(map(_dense, found, self._variables)))


def released(tree: Any, has_history: bool) -> Any:
    """Results for the caller, to whom a history that leads only to stand-ins is of no use."""
    if has_history:
        return tree
    return map_leaves(lambda x: x.detach() if is_tensor(x) and needs_grad(x) else x, tree)


def _dense(grad: Tensor | SparseRows | None, variable: Tensor) -> Tensor:
    if grad is None:
        return variable.new_zeros(variable.shape)
    return grad.to_dense() if isinstance(grad, SparseRows) else grad


def _reach_other_leaves(
    outputs: list[Tensor], leaves: list[Tensor], edges: Edges | None = None
) -> bool:
    """`edges` only ties a recorded call to the stretch that they are of."""
    roots, own = [edge_of(x) for x in outputs], set(map(id, leaves))
    ends = [*roots, *(x for node in in_recorded_order(roots, (), True) for x in node.edges)]
    return any(not isinstance(x, Backward) and id(x) not in own for x in ends)


_REACH_OTHER_LEAVES = Entry(_reach_other_leaves)
