"""Short sorts as comparisons and reductions, which stay in a row's tile. Others go to NumPy."""

from __future__ import annotations

import numpy as np

from treadle.compiler.graph.nodes import Node
from treadle.core import primitives as p
from treadle.core.kinds import is_float
from treadle.core.primitives import Combine, Primitive

LONGEST_COUNTED = 128  # Counting compares every pair.
MOST_PICKED = 16
LEAST_LENGTH_PER_PICK = 4  # Each pick goes through the line a few times.
LONGEST_LINE = 1 << 29  # Three times a length must fit in 32 bits.

INT32, INT64 = np.dtype(np.int32), np.dtype(np.int64)


def spell_out_sort(node: Node) -> Node | None:
    """Replaces a short sort, or the top few of any line. Exact, and a sort disappears."""
    if not isinstance(sort := node.primitive, p.ArgSort):
        return None
    (x,) = node.operands
    length, count = x.shape[sort.axis], node.shape[sort.axis]
    is_picked = count <= min(MOST_PICKED, length // LEAST_LENGTH_PER_PICK)
    if (
        x.dtype.kind == "b"
        or length >= LONGEST_LINE
        or not (is_picked or length <= LONGEST_COUNTED)
    ):
        return None
    order = (*range(sort.axis), *range(sort.axis + 1, len(x.shape)), sort.axis)
    lines = _Lines(_apply(p.Permute(order), x), sort.descending)
    found = lines.picked(count) if is_picked else lines.counted(count)
    return _apply(p.Permute(tuple(map(order.index, range(len(order))))), found)


class _Lines:
    """Values along the last axis, as keys without NaN, and the places that settle ties of keys."""

    def __init__(self, x: Node, descending: bool) -> None:
        *self.outer, self.length = x.shape
        self.descending = descending
        self.positions = _apply(p.Iota(self.length))
        self.keys, self.places = x, _apply(p.Cast(INT32), self.positions)
        self.places = _apply(p.Add(), self.places, _number(self.length, INT32))
        if is_float(x.dtype):  # NaN ranks beyond infinity.
            is_number = _apply(p.Equal(), x, x)
            shift = _number(-self.length if descending else self.length, INT32)
            self.keys = _apply(p.Where(), is_number, x, _number(np.inf, x.dtype))
            shifted = _apply(p.Add(), self.places, shift)
            self.places = _apply(p.Where(), is_number, self.places, shifted)

    def precedes(self, first: tuple[Node, Node], second: tuple[Node, Node]) -> Node:
        """Whether `first` sorts before `second`. Each is a key and a place."""
        keys = (second[0], first[0]) if self.descending else (first[0], second[0])
        wins_ties = _apply(p.Less(), first[1], second[1])
        wins = _apply(p.And(), wins_ties, _apply(p.Equal(), *keys))
        return _apply(p.Or(), _apply(p.Less(), *keys), wins)

    def counted(self, count: int) -> Node:
        """The first `count` positions, by ranking each value: it counts those that precede it."""
        own = self.keys, self.places
        rows = [_apply(p.Reshape((*x.shape, 1)), x) for x in own]
        columns = [_apply(p.Reshape((*x.shape[:-1], 1, self.length)), x) for x in own]
        before = _apply(p.Cast(INT32), self.precedes((columns[0], columns[1]), (rows[0], rows[1])))
        ranks = _apply(p.Reshape(self.keys.shape), _reduce_last(Combine.ADD, before))
        if count <= MOST_PICKED:
            return self._positions_of(ranks, count)
        blank = _apply(p.Expand((*self.outer, count)), _number(0, INT64))
        positions = _apply(p.Expand(self.keys.shape), self.positions)
        return _apply(p.Scatter(Combine.ADD, len(self.outer)), blank, ranks, positions)

    def _positions_of(self, ranks: Node, count: int) -> Node:
        """Searches for each of the first few ranks, which unlike a scatter is vectorised."""
        wanted = _apply(p.Reshape((count, 1)), _apply(p.Cast(INT32), _apply(p.Iota(count))))
        across = _apply(p.Reshape((*self.outer, 1, self.length)), ranks)
        positions = _apply(p.Cast(INT32), self.positions)
        found = _apply(p.Where(), _apply(p.Equal(), across, wanted), positions, _number(0, INT32))
        total = _apply(p.Cast(INT64), _reduce_last(Combine.ADD, found))
        return _apply(p.Reshape((*self.outer, count)), total)

    def picked(self, count: int) -> Node:
        """The first `count` positions, by rounds that each take the best of the values left."""
        combine = Combine.MAX if self.descending else Combine.MIN
        worst = _number(combine.identity(self.keys.dtype), self.keys.dtype)
        nowhere = _number(3 * self.length, INT32)
        keys, places, taken = self.keys, self.places, []
        for _ in range(count):
            best = _reduce_last(combine, keys)
            tied = _apply(p.Where(), _apply(p.Equal(), keys, best), places, nowhere)
            taken.append(_reduce_last(Combine.MIN, tied))
            is_left = self.precedes((best, taken[-1]), (self.keys, self.places))
            keys = _apply(p.Where(), is_left, self.keys, worst)
            places = _apply(p.Where(), is_left, self.places, nowhere)
        joined = _apply(p.Cast(INT64), _apply(p.Concatenate(len(self.outer)), *taken))
        return _apply(p.Fmod(), joined, _number(self.length, INT64))


def _apply(primitive: Primitive, *operands: Node) -> Node:
    return Node(primitive, operands)


def _reduce_last(combine: Combine, x: Node) -> Node:
    return _apply(p.Reduce(combine, (len(x.shape) - 1,)), x)


def _number(value: float, dtype: np.dtype[np.generic]) -> Node:
    return Node(p.Constant(np.array(value, dtype)))
