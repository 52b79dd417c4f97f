"""Whether two traces compute the same, once their sizes are given values."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

from treadle.compiler.graph import Graph, Input, Node
from treadle.compiler.graph.padding import specialized
from treadle.compiler.graph.simplify import SHRINKING, simplify
from treadle.core import primitives as p
from treadle.core.sizes import Symbol, length, substitute
from treadle.exporting.function import Capture, Function

TOLERANCE = 1e-5  # Relative to a result's largest element.
# Graphs are evaluated on arguments of up to so many elements, or so many times the example's.
MOST_EVALUATED, LARGEST_MULTIPLE_OF_EXAMPLE = 1 << 20, 32


def agree(
    function: Function,
    general: Capture,
    special: Capture,
    sizes: Mapping[Symbol, int],
    *,
    flat: bool = False,
    by_results: bool = True,
) -> bool:
    """Whether `general` is right at these sizes too. If `flat`, the outputs' shapes may differ.

    Tracing takes short cuts where a size happens to be 1, or to equal another. So graphs that
    differ may be compared `by_results`.
    """
    try:
        if not all(_is_in_bounds(node, sizes) for node in general.graph.nodes):
            return False
        first, second = (
            dataclasses.replace(x, graph=_settled(x.graph, sizes, flat)) for x in (general, special)
        )
        if _structure(first) == _structure(second):
            return True
        limit = max(
            MOST_EVALUATED, LARGEST_MULTIPLE_OF_EXAMPLE * sum(x.size for x in function.types)
        )
        if not by_results or sum(x.size for x in first.graph.inputs[: first.arguments]) > limit:
            return False
        arguments = _made_up(function, first.graph.inputs)
        with np.errstate(all="ignore"):
            ours, theirs = _evaluate(first, arguments), _evaluate(second, arguments)
    except (IndexError, ValueError, ZeroDivisionError):  # The general shapes do not fit here.
        return False
    return len(ours) == len(theirs) and all(map(_is_close, ours, theirs))


def _settled(graph: Graph, sizes: Mapping[Symbol, int], flat: bool) -> Graph:
    graph = specialized(graph, sizes)
    if flat:
        outputs = tuple(Node(p.Reshape((x.type.size,)), (x,)) for x in graph.outputs)
        graph = dataclasses.replace(graph, outputs=outputs)
    return graph


def _is_in_bounds(node: Node, sizes: Mapping[Symbol, int]) -> bool:
    """Python clips a slice's bounds to the axis. Those of a traced one are not clipped again."""
    view = node.primitive.view if isinstance(node.primitive, p.Update) else node.primitive
    if min(substitute(node.shape, sizes), default=0) < 0:
        return False
    if not isinstance(view, p.Window | p.Slice):
        return True
    shape = substitute(node.operands[0].shape, sizes)
    if isinstance(view, p.Window):
        return substitute(view, sizes).shape_from(shape)[view.axis] > 0
    for kept, size in zip(view.ranges, shape):
        start, count = substitute((kept.start, length(kept)), sizes)
        ends = start, start + (count - 1) * kept.step
        if count < 0 or (count and not 0 <= min(ends) <= max(ends) < size):
            return False
    return True


def _structure(captured: Capture) -> object:
    graph = simplify(captured.graph, SHRINKING)
    numbers = {node: number for number, node in enumerate(graph.nodes)}

    def described(node: Node) -> object:
        match node.primitive:
            case Input(position) if position >= captured.arguments:
                return captured.arrays[position - captured.arguments].__array_interface__
            case p.Require():  # Its message may spell out a size.
                return [numbers[x] for x in node.operands]
        return node.primitive, [numbers[x] for x in node.operands]

    ends = [numbers[x] for x in (*graph.outputs, *graph.stores.values())]
    return [*map(described, graph.nodes)], ends, [*graph.stores]


def _made_up(function: Function, types: Sequence[p.TensorType]) -> list[np.ndarray]:
    """Arguments, since an example is often all zeros. Integers are the example's own, 0 or 1."""
    rng, made = np.random.default_rng(0), []
    for (shape, dtype), example in zip(types, function.examples):
        if example.is_floating_point():
            made.append(np.asarray(rng.uniform(-1, 1, shape), dtype))
        else:
            choices = np.union1d(example.numpy(), np.array([0, 1], dtype))
            made.append(np.asarray(rng.choice(choices, shape), dtype))
    return made


def _evaluate(captured: Capture, arguments: list[np.ndarray]) -> list[np.ndarray]:
    """The outputs and the stores. Checks are left out, since the arguments are made up."""
    graph, inputs = dataclasses.replace(captured.graph, checks=()), [*arguments, *captured.arrays]
    last_users = {operand: node for node in graph.nodes for operand in node.operands}
    ends = [*graph.outputs, *graph.stores.values()]
    values: dict[Node, np.ndarray] = {}
    for node in graph.nodes:
        if isinstance(node.primitive, Input):
            values[node] = inputs[node.primitive.position].reshape(node.shape)
        else:
            values[node] = np.asarray(node.primitive.evaluate(*(values[x] for x in node.operands)))
        for operand in {x for x in node.operands if last_users[x] is node and x not in ends}:
            del values[operand]
    return [values[node] for node in ends]


def _is_close(first: np.ndarray, second: np.ndarray) -> bool:
    if first.shape != second.shape or first.dtype.kind != "f":
        return np.array_equal(first, second)
    scale = np.abs(first[np.isfinite(first)]).max(initial=0)
    return np.allclose(first, second, 0, TOLERANCE * scale, equal_nan=True)
