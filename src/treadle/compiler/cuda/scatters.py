"""A rewrite that lets threads run a scatter in any order.

Where a scatter sets one row twice, the later value must stay. So an atomic maximum first finds the
last pick of each row, and the other picks become empty slots.
"""

from __future__ import annotations

import math

import numpy as np

from treadle.compiler.graph import Node
from treadle.core import primitives as p
from treadle.core.primitives import Combine


class DistinctScatter(p.Scatter):
    """A scatter whose index names no row twice."""


def keep_last_picks(node: Node) -> Node | None:
    """Drops the picks that a later one overwrites. Exact, and its result does not match again."""
    if not _may_repeat(node):
        return None
    assert isinstance(node.primitive, p.Scatter)
    table, index, values = node.operands
    batch_axes = node.primitive.batch_axes
    no_pick = Node(p.Constant(np.array(-1, np.int64)))
    positions = Node(p.Reshape(index.shape), (Node(p.Iota(index.type.size)),))
    unclaimed = Node(p.Expand(table.shape[: batch_axes + 1]), (no_pick,))
    last = Node(p.Scatter(Combine.MAX, batch_axes), (unclaimed, index, positions))
    is_last = Node(p.Equal(), (Node(p.Gather(batch_axes), (last, index)), positions))
    kept = Node(p.Where(), (is_last, Node(p.Cast(no_pick.dtype), (index,)), no_pick))
    return Node(DistinctScatter(Combine.SET, batch_axes), (table, kept, values))


def _may_repeat(node: Node) -> bool:
    match node:
        case Node(p.Scatter(Combine.SET, batch_axes) as scatter, [_, index, _]):
            picks = math.prod(index.shape[batch_axes:])
            return picks > 1 and not isinstance(scatter, DistinctScatter)
    return False
