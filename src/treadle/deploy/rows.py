"""Proves that a graph treats each row alone, so that rows can go through it in blocks of any size.

The number of rows is a symbol in the graph. An axis whose size depends on it holds the rows, and
each operation must keep them apart. Nothing may use the count itself, as `x / len(x)` does.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from treadle.compiler.graph import Graph, Input, Node
from treadle.core import primitives as p
from treadle.core.primitives import Primitive
from treadle.core.sizes import Polynomial, Symbol, is_symbolic, polynomial_of, span
from treadle.exporting.symbolic import NotFree


class RowAxis(NamedTuple):
    """Position `i` along `axis` belongs to row `i // run % rows`."""

    axis: int
    run: int


def check_rowwise(graph: Graph, rows: Symbol) -> None:
    """Raises `NotFree` unless each result has its rows one after another, each made alone."""
    follower = _Follower(Polynomial.of(rows))
    for node in graph.nodes:
        follower.follow(node)
    for node in (*graph.outputs, *graph.stores.values()):
        if not follower.has_whole_rows(node):
            raise NotFree("a result does not hold one row after another")


class _Follower:
    def __init__(self, rows: Polynomial) -> None:
        self._rows = rows
        self._axes: dict[Node, RowAxis] = {}

    def has_whole_rows(self, node: Node) -> bool:
        return node in self._axes and self._row_size(node) == self._per_row(node.type.size)

    def follow(self, node: Node) -> None:
        """Notes where the node has its rows, if it has any."""
        varying = [axis for axis, size in enumerate(node.shape) if is_symbolic(size)]
        sources = [operand for operand in node.operands if operand in self._axes]
        is_plain = not (varying or sources or is_symbolic(node.primitive))
        if is_plain or (isinstance(node.primitive, p.Require)):
            return
        run = self._run(node, varying[0], sources) if len(varying) == 1 else None
        if run is None:
            place = f" at {node.source}" if node.source else ""
            kind = type(node.primitive).__name__
            raise NotFree(f"{kind}{place} works across rows, or on their number or positions")
        self._axes[node] = RowAxis(varying[0], run)

    def _per_row(self, size: int) -> int | None:
        """The size for one row, if it is in proportion to their number."""
        return (polynomial_of(size) // self._rows).constant

    def _run(self, node: Node, axis: int, sources: list[Node]) -> int | None:
        """How many neighbours along `axis` share a row, or None if the node mixes rows."""
        if (per_row := self._per_row(node.shape[axis])) is None:
            return None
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
                others = [*ranges[:axis], *ranges[axis + 1 :]]
                return ranges[axis] == span(0, operands[0].shape[axis]) and not is_symbolic(others)
            case p.Window(along) | p.Concatenate(along) | p.ArgSort(along) | p.Scan(_, along):
                return along != axis and not is_symbolic(primitive)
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
