"""Of two values that a scatter sets in one place the later stays, and threads have no order.

So each row first learns which pick is its last, by an atomic maximum, and the other picks become
empty slots. What is left can be written in any order.
"""

from __future__ import annotations

import math

import numpy as np

from treadle.compiler.graph import Node
from treadle.core import primitives as p
from treadle.core.primitives import Combine


class DistinctScatter(p.Scatter):
    """Its index names no row twice."""


def keep_last_picks(node: Node) -> Node | None:
    """Exact, and what it makes does not match again."""
    if not _may_repeat(node):
        return None
    assert isinstance(node.primitive, p.Scatter)
    table, index, values = node.operands
    batch_axes = node.primitive.batch_axes
    nobody = Node(p.Constant(np.array(-1, np.int64)))
    turn = Node(p.Reshape(index.shape), (Node(p.Iota(index.type.size)),))
    unclaimed = Node(p.Expand(table.shape[: batch_axes + 1]), (nobody,))
    last = Node(p.Scatter(Combine.MAX, batch_axes), (unclaimed, index, turn))
    is_last = Node(p.Equal(), (Node(p.Gather(batch_axes), (last, index)), turn))
    kept = Node(p.Where(), (is_last, Node(p.Cast(nobody.dtype), (index,)), nobody))
    return Node(DistinctScatter(Combine.SET, batch_axes), (table, kept, values))


def _may_repeat(node: Node) -> bool:
    match node:
        case Node(p.Scatter(Combine.SET, batch_axes) as scatter, [_, index, _]):
            picks = math.prod(index.shape[batch_axes:])
            return picks > 1 and not isinstance(scatter, DistinctScatter)
    return False
