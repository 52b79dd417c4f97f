"""Rebuilds a graph in which some nodes have become rows of larger ones."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from treadle.compiler.graph import Node
from treadle.core.primitives import Concatenate, Constant, Permute, Reshape, Shape, Slice


class Row(NamedTuple):
    """The elements of `ranges` in `source` that are at position `at` along `axis`."""

    source: Node
    axis: int
    ranges: tuple[range, ...]  # That of `axis` is empty.
    at: int

    def step_to(self, other: Row | None) -> int:
        """1 or -1 if the other is the next row or the one before, and otherwise 0."""
        is_neighbour = other is not None and other[:3] == self[:3] and abs(other.at - self.at) == 1
        return other.at - self.at if other is not None and is_neighbour else 0


class Rebuilder:
    """Maps the nodes of a graph to new ones. Operands must be mapped before what reads them."""

    def __init__(self) -> None:
        self._new: dict[Node, Node] = {}
        self._rows: dict[Node, Row] = {}  # Their sources are new nodes.

    def __getitem__(self, old: Node) -> Node:
        if old not in self._new:
            row = self._rows.get(old)
            self._new[old] = old if row is None else _shaped(_slab(row, 1), old.shape)
        return self._new[old]

    def replace(self, old: Node, new: Node) -> None:
        self._new[old] = new

    def replace_by_row(self, old: Node, block: Node, at: int) -> None:
        self._rows[old] = Row(block, 0, (range(0), *map(range, block.shape[1:])), at)

    def copy(self, old: Node) -> None:
        """Makes the same operation on the new operands."""
        if isinstance(old.primitive, Concatenate):
            operands = self._joined_runs(old.operands, old.primitive.axis)
        else:
            operands = [self[x] for x in old.operands]
        self._new[old] = Node(old.primitive, operands, old.source)

    def row_of(self, old: Node, axis: int | None) -> Row | None:
        """The row that a node is a reshape of. A slice counts as one along `axis`."""
        while old not in self._rows and isinstance(old.primitive, Reshape):
            (old,) = old.operands
        if old in self._rows:
            return self._rows[old]
        if axis is None or not isinstance(old.primitive, Slice) or axis >= len(old.shape):
            return None
        ranges = old.primitive.ranges
        if len(ranges[axis]) != 1:
            return None
        others = (*ranges[:axis], range(0), *ranges[axis + 1 :])
        return Row(self[old.operands[0]], axis, others, ranges[axis][0])

    def rows_of(self, column: Sequence[Node]) -> list[Row | None]:
        """Each node as a row, along the axis on which the middle two are neighbours, if any."""
        first, second = column[len(column) // 2 - 1], column[len(column) // 2]
        inner = first
        while isinstance(inner.primitive, Reshape):
            (inner,) = inner.operands
        for axis in range(len(inner.shape) or 1):
            if (row := self.row_of(first, axis)) and row.step_to(self.row_of(second, axis)):
                return [self.row_of(node, axis) for node in column]
        return [None] * len(column)

    def stacked(self, column: Sequence[Node]) -> Node:
        """The nodes, along a new first axis."""
        shape, (first, *others) = (len(column), *column[0].shape), self.rows_of(column)
        steps = {x.step_to(y) if x else 0 for x, y in itertools.pairwise([first, *others])}
        if first is not None and steps in ({1}, {-1}):
            return _shaped(_slab(first, len(column), *steps), shape)
        arrays = [x.primitive.array for x in column if isinstance(x.primitive, Constant)]
        if len(arrays) == len(column):
            return Node(Constant(np.stack(arrays)))
        return Node(Concatenate(0), [_shaped(self[x], (1, *x.shape)) for x in column])

    def _joined_runs(self, parts: Sequence[Node], axis: int) -> list[Node]:
        """The parts of a concatenation, with just one for each run of consecutive rows."""
        rows = [self.row_of(x, None) if x.shape[axis] == 1 else None for x in parts]
        breaks = [
            i + 1
            for i, (row, following) in enumerate(itertools.pairwise(rows))
            if row is None or row.step_to(following) != 1
        ]
        joined = []
        for start, stop in itertools.pairwise([0, *breaks, len(parts)]):
            if (row := rows[start]) is None or stop - start == 1:
                joined.append(self[parts[start]])
                continue
            shape = parts[start].shape
            run = _shaped(
                _slab(row, stop - start), (stop - start, *shape[:axis], *shape[axis + 1 :])
            )
            order = (*range(1, axis + 1), 0, *range(axis + 1, len(shape)))
            joined.append(Node(Permute(order), [run]))
        return joined


def _slab(first: Row, count: int, step: int = 1) -> Node:
    """So many rows from `first` on, along a first axis."""
    source, axis, ranges, at = first
    kept = (*ranges[:axis], range(at, at + count * step, step), *ranges[axis + 1 :])
    order = (axis, *range(axis), *range(axis + 1, len(ranges)))
    return Node(Permute(order), [Node(Slice(kept), [source])])


def _shaped(node: Node, shape: Shape) -> Node:
    return Node(Reshape(shape), [node])
