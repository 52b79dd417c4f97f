"""Rewrites for bfloat16, which is a type to store values in, and not one to add them up in."""

from __future__ import annotations

import numpy as np

from treadle.compiler.graph.nodes import Node
from treadle.core.kinds import is_bfloat16
from treadle.core.primitives import Cast, Combine, Contract, Reduce, Scan, Scatter, Update

_WIDEN = Cast(np.dtype(np.float32))


def accumulate_in_float32(node: Node) -> Node | None:
    """A running total is rounded once, at its end, as in NumPy. No such bfloat16 node remains."""
    if not is_bfloat16(node.dtype):
        return None
    match node.primitive:
        case Scatter(Combine.SET) | Update(_, Combine.SET):
            return None
        case Reduce() | Scan() | Contract() | Scatter() | Update():
            wide = [Node(_WIDEN, (x,)) if x.dtype == node.dtype else x for x in node.operands]
            return Node(Cast(node.dtype), (Node(node.primitive, tuple(wide)),))
    return None


def drop_round_trip(node: Node) -> Node | None:
    """Rounding what was only widened gives it back. Exact, and two nodes disappear."""
    match node:
        case Node(Cast(), [Node(primitive, [x])]) if is_bfloat16(x.dtype) and primitive == _WIDEN:
            return x if node.dtype == x.dtype else None
    return None
