"""A model's graph at any size of the free axis, predicted from its graphs at two sizes.

An exported model computes each size and number as `offset + slope * size`. This is the same
prediction as a graph of primitives, which can be compared with what the model really does.
"""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np

from treadle.compiler.graph import Graph, Input, Node
from treadle.core import primitives as p
from treadle.onnx.capture import Capture

TOLERANCE = 1e-5  # Both sides are evaluated by NumPy, and differ at most in the order of sums.


class Unpredictable(Exception):
    """No straight line gives a valid graph of this size."""


@dataclasses.dataclass(frozen=True)
class Line:
    """Goes `steps / span` times as far from the first of two values as the second is."""

    steps: int
    span: int

    def capture(self, first: Capture, second: Capture) -> Capture:
        if _wiring(first.graph) != _wiring(second.graph):
            raise Unpredictable
        made: dict[Node, Node] = {}
        for one, other in zip(first.graph.nodes, second.graph.nodes):
            primitive = self.value(one.primitive, other.primitive)
            made[one] = node = Node(primitive, tuple(made[x] for x in one.operands))
            if node.shape != self.value(one.shape, other.shape) or not _is_in_bounds(node):
                raise Unpredictable
        old = first.graph
        outputs, checks = (tuple(made[x] for x in ends) for ends in (old.outputs, old.checks))
        graph = Graph(self.value(old.inputs, second.graph.inputs), outputs, {}, checks)
        return Capture(graph, list(map(self.value, first.sources, second.sources)))

    def value(self, first: Any, second: Any) -> Any:
        if isinstance(first, np.ndarray):
            return self._array(first, second)
        if isinstance(first, p.Constant):
            return p.Constant(self._array(first.array, second.array))
        if isinstance(first, range):
            start, stop = self.value((first.start, first.stop), (second.start, second.stop))
            if stop < 0 <= first.stop:  # ONNX would count it from the end.
                raise Unpredictable
            return range(start, stop, self.value(first.step, second.step))
        if isinstance(first, p.Require):  # Its message may spell out the size.
            return first
        if isinstance(first, p.Primitive) and dataclasses.is_dataclass(first):
            names = [field.name for field in dataclasses.fields(first)]
            fields = {x: self.value(getattr(first, x), getattr(second, x)) for x in names}
            return dataclasses.replace(first, **fields)
        if isinstance(first, tuple):
            return tuple.__new__(type(first), map(self.value, first, second))
        return first + (second - first) // self.span * self.steps if type(first) is int else first

    def _array(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        if _is_same_array(first, second):
            return first
        if not first.size:
            return np.empty(self.value(first.shape, second.shape), first.dtype)
        start, end = first.astype(np.int64), second.astype(np.int64)
        return np.asarray(start + (end - start) // self.span * self.steps).astype(first.dtype)


def is_same_graph(first: Capture, second: Capture) -> bool:
    return (
        _wiring(first.graph) == _wiring(second.graph)
        and all(map(_is_same_node, first.graph.nodes, second.graph.nodes))
        and all(map(_is_same_array, first.sources, second.sources))
    )


def gives_same_results(first: Capture, second: Capture, arguments: list[np.ndarray]) -> bool:
    with np.errstate(all="ignore"):
        ours, theirs = _evaluate(first, arguments), _evaluate(second, arguments)
        return len(ours) == len(theirs) and all(map(_is_close, ours, theirs))


def _wiring(graph: Graph) -> list[object]:
    numbers = {node: number for number, node in enumerate(graph.nodes)}
    nodes = [(type(x.primitive), x.dtype, [numbers[y] for y in x.operands]) for x in graph.nodes]
    return [nodes, [numbers[node] for node in graph.outputs]]


def _is_in_bounds(node: Node) -> bool:
    """Python clips a slice's bounds to the axis. The numbers of an exported one are not clipped."""
    view = node.primitive.view if isinstance(node.primitive, p.Update) else node.primitive
    if min(node.shape, default=0) < 0:
        return False
    if isinstance(view, p.Window):
        return view.shape_from(node.operands[0].shape)[view.axis] > 0
    return not isinstance(view, p.Slice) or all(
        0 <= kept.start <= kept.stop < size + kept.step
        if kept.step > 0
        else kept.step <= kept.stop <= kept.start < size
        for kept, size in zip(view.ranges, node.operands[0].shape)
    )


def _is_same_node(first: Node, second: Node) -> bool:
    one, other = first.primitive, second.primitive
    if isinstance(one, p.Constant) and isinstance(other, p.Constant):
        return _is_same_array(one.array, other.array)
    return first.type == second.type and (isinstance(one, p.Require) or one == other)


def _is_same_array(first: Any, second: Any) -> bool:
    if not (isinstance(first, np.ndarray) and isinstance(second, np.ndarray)):
        return type(first) is type(second) and first == second
    is_same_memory = first.__array_interface__ == second.__array_interface__
    return is_same_memory or np.array_equal(first, second, equal_nan=True)


def _evaluate(captured: Capture, arguments: list[np.ndarray]) -> list[np.ndarray]:
    """The outputs. Checks are left out, since the arguments are made up."""
    values: dict[Node, np.ndarray] = {}
    for node in captured.graph.nodes:
        if isinstance(node.primitive, Input):
            source = captured.sources[node.primitive.position]
            array = arguments[source] if isinstance(source, int) else source
            values[node] = array.reshape(node.shape)
        elif not isinstance(node.primitive, p.Require):
            values[node] = np.asarray(node.primitive.evaluate(*(values[x] for x in node.operands)))
    return [values[node] for node in captured.graph.outputs]


def _is_close(first: np.ndarray, second: np.ndarray) -> bool:
    if first.shape != second.shape or first.dtype.kind != "f":
        return np.array_equal(first, second)
    scale = np.abs(first[np.isfinite(first)]).max(initial=0)
    return np.allclose(first, second, 0, TOLERANCE * scale, equal_nan=True)
