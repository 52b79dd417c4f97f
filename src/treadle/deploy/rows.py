"""Proves that a graph treats each row alone, and gives that graph for any number of rows.

The function is traced at two row counts. An axis whose size differs between the two graphs holds
the rows, and each operation must keep them apart. The graph must also be the same at both counts,
which rules out uses of the count itself, such as `x / len(x)`.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

from treadle.compiler.graph import Graph, Input, Node
from treadle.compiler.graph.simplify import SHRINKING, simplify
from treadle.core import primitives as p
from treadle.core.primitives import Primitive, Shape, TensorType

USES_THE_COUNT = "it does other work for another number of rows"


class MixesRows(Exception):
    """Says why a function is not known to treat each row alone."""


class RowAxis(NamedTuple):
    """Position `i` along `axis` belongs to row `i // run % rows`."""

    axis: int
    run: int


class RowwiseGraph:
    """`graph`, which has `rows` rows, for any count. `other` is the function at another count."""

    def __init__(self, graph: Graph, rows: int, other: Graph) -> None:
        self._graph, self._rows = graph, rows
        self.row_inputs = {i for i, x in enumerate(graph.inputs) if x != other.inputs[i]}
        self._axes: dict[Node, RowAxis] = {}
        if len(graph.nodes) != len(other.nodes):
            raise MixesRows(USES_THE_COUNT)
        for node, twin in zip(graph.nodes, other.nodes):
            if type(node.primitive) is not type(twin.primitive):
                raise MixesRows(USES_THE_COUNT)
            self._follow(node, twin.shape)
        for node in (*graph.outputs, *graph.stores.values()):
            if node not in self._axes or self._row_size(node) * rows != node.type.size:
                raise MixesRows(f"a result, {node.type}, does not hold one row after another")

    def at(self, rows: int) -> Graph:
        """The graph for this number of rows."""
        new: dict[Node, Node] = {}
        for node in self._graph.nodes_as_written:
            primitive = self._resized(node.primitive, node, rows)
            new[node] = Node(primitive, tuple(new[x] for x in node.operands), node.source)
        return Graph(
            tuple(
                with_rows(type_, rows) if i in self.row_inputs else type_
                for i, type_ in enumerate(self._graph.inputs)
            ),
            tuple(new[node] for node in self._graph.outputs),
            {position: new[node] for position, node in self._graph.stores.items()},
            tuple(new[node] for node in self._graph.checks),
        )

    def matches(self, graph: Graph, rows: int) -> bool:
        """Whether `graph`, which is the function traced with `rows` rows, is this one."""
        return _fingerprint(self.at(rows)) == _fingerprint(graph)

    def _follow(self, node: Node, other_shape: Shape) -> None:
        """Notes where the node has its rows, if it has any."""
        sizes = enumerate(zip(node.shape, other_shape))
        varying = [axis for axis, (size, other) in sizes if size != other]
        sources = [operand for operand in node.operands if operand in self._axes]
        if not varying and (not sources or isinstance(node.primitive, p.Require)):
            return
        run = None
        if len(varying) == 1 and node.shape[varying[0]] % self._rows == 0:
            run = self._run(node, varying[0], sources)
        if run is None:
            place = f" at {node.source}" if node.source else ""
            kind = type(node.primitive).__name__
            raise MixesRows(f"{kind}{place} works across rows, or on their positions")
        self._axes[node] = RowAxis(varying[0], run)

    def _run(self, node: Node, axis: int, sources: list[Node]) -> int | None:
        """How many neighbours along `axis` share a row, or None if the node mixes rows."""
        per_row = node.shape[axis] // self._rows
        if not sources:
            return per_row if isinstance(node.primitive, Input | p.Expand) else None
        if isinstance(node.primitive, p.Reshape):
            run, rest = divmod(self._row_size(sources[0]), math.prod(node.shape[axis + 1 :]) or 1)
            return run if run and not rest and per_row % run == 0 else None
        runs = {self._axes[source].run for source in sources}
        is_kept = all(x.shape[self._axes[x].axis] == node.shape[axis] for x in sources)
        is_apart = self._keeps_apart(node.primitive, node.operands, axis)
        return runs.pop() if len(runs) == 1 and is_kept and is_apart else None

    def _keeps_apart(self, primitive: Primitive, operands: tuple[Node, ...], axis: int) -> bool:
        """Of a primitive whose result has one axis of rows, as long as that of its operands."""
        first = self._axes[operands[0]].axis if operands[0] in self._axes else None
        match primitive:
            case p.Elementwise() | p.Permute() | p.Expand() | p.Diagonal():
                return True
            case p.Reduce() | p.Contract():  # A sum over the rows would have left no such axis.
                return True
            case p.Slice(ranges):
                return ranges[axis] == range(operands[0].shape[axis])
            case p.Window(along) | p.Concatenate(along) | p.ArgSort(along) | p.Scan(_, along):
                return along != axis
            case p.Update(view):
                return self._keeps_apart(view, operands, axis)
            case p.Gather(batch_axes):
                return first != batch_axes
            case p.Scatter(_, batch_axes):
                index = self._axes.get(operands[1])
                return first != batch_axes and (index is None or index.axis < batch_axes)
        return False

    def _row_size(self, node: Node) -> int:
        """How many elements lie between one row and the next."""
        axis, run = self._axes[node]
        return run * math.prod(node.shape[axis + 1 :])

    def _resized(self, primitive: Primitive, node: Node, rows: int) -> Primitive:
        if node not in self._axes:
            return primitive
        axis = self._axes[node].axis
        size = node.shape[axis] // self._rows * rows
        match primitive:
            case Input(position, type_):
                return Input(position, with_rows(type_, rows))
            case p.Reshape(shape) | p.Expand(shape):
                return replace(primitive, shape=(*shape[:axis], size, *shape[axis + 1 :]))
            case p.Slice(ranges):
                return p.Slice((*ranges[:axis], range(size), *ranges[axis + 1 :]))
            case p.Update(view, combine):
                resized = self._resized(view, node, rows)
                assert isinstance(resized, p.View)
                return p.Update(resized, combine)
        return primitive


def _fingerprint(graph: Graph) -> bytes:
    """Results count as flat, as they are to C, since `squeeze` takes away a single row's axis."""
    flat = tuple(Node(p.Reshape((node.type.size,)), (node,)) for node in graph.outputs)
    return simplify(replace(graph, outputs=flat), SHRINKING).fingerprint()


def with_rows(type_: TensorType, rows: int) -> TensorType:
    return TensorType((rows, *type_.shape[1:]), type_.dtype)
