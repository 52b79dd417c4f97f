"""One run of a function on autograd's own graph, to differentiate as often as is needed.

Within `vmap`, each example gets variables of its own. The examples do not touch each other, so one
backward pass over the physical tensors gives the gradients of all.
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
    """Runs `function` once and keeps its autograd graph, so that `pull` can differentiate it.

    `function` gets fresh variables in place of `inputs`. It returns a list of tensors, which become
    `outputs`, and any other value, which becomes `extra`.
    """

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
                self._physicals = [show_axes(x, self._levels) for x in self.outputs]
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

    def _examples(self, physicals: Sequence[Tensor]) -> list[Tensor]:
        return [hide_axes(x, self._levels) for x in physicals]

    def needs_graph(self, tree: Any) -> bool:
        """Whether any tensor in `tree` depends on one outside the function that requires grad.

        If so, results must stay in the autograd graph, for the caller to differentiate.
        """
        physicals = [unwrapped(x)[0] for x in leaves_of(tree) if is_tensor(x) and needs_grad(x)]
        if not (self._is_recording and physicals):
            return False
        recorder = context.recorder
        edges = None if recorder is None else recorder.graph_edges(physicals)
        if recorder is None or edges is None or any(isinstance(x, Backward) for x in edges):
            return _reach_other_leaves(physicals, self._leaves)
        return bool(recorder.call(_REACH_OTHER_LEAVES, (physicals, self._leaves, edges), None))

    def pull(self, cotangents: Sequence[Tensor], needs_graph: bool, keep: bool) -> list[Tensor]:
        """The gradient by each input, from one for each output. `keep` is `retain_graph`."""
        pairs = [
            (physical, show_axes(cotangent, self._levels))
            for physical, cotangent in zip(self._physicals, cotangents)
            if needs_grad(physical)
        ]
        needs_graph = context.grad_enabled and (needs_graph or any(map(needs_grad, cotangents)))
        found: list[Any] = [None] * len(self._variables)
        if pairs:
            outputs, seeds = map(list, zip(*pairs))
            with recording(needs_graph), uninspected():
                found = gradients_by(self._variables, outputs, seeds, keep or needs_graph)
        return self._examples(list(map(_dense, found, self._variables)))


def detached_unless(tree: Any, needs_graph: bool) -> Any:
    """Detaches the tensors in `tree`, unless the caller needs their autograd graph."""
    if needs_graph:
        return tree
    return map_leaves(lambda x: x.detach() if is_tensor(x) and needs_grad(x) else x, tree)


def _dense(grad: Tensor | SparseRows | None, variable: Tensor) -> Tensor:
    if grad is None:
        return variable.new_zeros(variable.shape)
    return grad.to_dense() if isinstance(grad, SparseRows) else grad


def _reach_other_leaves(
    outputs: list[Tensor], leaves: list[Tensor], edges: Edges | None = None
) -> bool:
    """Whether the autograd graph of `outputs` reaches a leaf that is not among `leaves`.

    `edges` is not read: passing it ties the recorded call to the stretch that made that graph.
    """
    roots, own = [edge_of(x) for x in outputs], set(map(id, leaves))
    ends = [*roots, *(x for node in in_recorded_order(roots, (), True) for x in node.edges)]
    return any(not isinstance(x, Backward) and id(x) not in own for x in ends)


_REACH_OTHER_LEAVES = Entry(_reach_other_leaves)
