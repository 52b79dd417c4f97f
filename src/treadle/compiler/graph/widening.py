"""Rewrites for bfloat16, which is a type to store values in, and not one to add them up in."""

from __future__ import annotations

import numpy as np

from treadle.compiler.graph.nodes import Node
from treadle.core.kinds import is_bfloat16, numpy_bfloat16
from treadle.core.primitives import (
    Cast,
    Combine,
    Concatenate,
    Constant,
    Contract,
    Expand,
    Gather,
    Reduce,
    Scan,
    Scatter,
    Update,
    View,
    Where,
    Window,
)

WIDEN = Cast(np.dtype(np.float32))


def is_widening(node: Node) -> bool:
    """Whether it makes a float32 of a bfloat16."""
    return (
        type(node.primitive) is Cast
        and node.primitive == WIDEN
        and is_bfloat16(node.operands[0].dtype)
    )


def widen_last(node: Node) -> Node | None:
    """Moves values while they are half the size. Exact, and the widening comes later.

    Then a table is read in bfloat16, and a product sees that its padded or masked operand is one.
    """
    if node.dtype != WIDEN.dtype or not any(map(is_widening, node.operands)):
        return None
    match node.primitive:
        case Expand() | Window():
            return None  # Other rules move these later still.
        case View() | Gather() | Concatenate() | Where() | Update(_, Combine.SET):
            floats = [x for x in node.operands if x.dtype == node.dtype]
            if all(is_widening(x) or _is_zero(x) for x in floats):
                narrow = Cast(numpy_bfloat16())
                operands = [Node(narrow, (x,)) if x in floats else x for x in node.operands]
                return Node(WIDEN, (Node(node.primitive, tuple(operands)),))
    return None


def _is_zero(node: Node) -> bool:
    fill = node.operands[0] if isinstance(node.primitive, Expand) else node
    return isinstance(fill.primitive, Constant) and not fill.primitive.array.any()


def accumulate_in_float32(node: Node) -> Node | None:
    """A running total is rounded once, at its end, as in NumPy. No such bfloat16 node remains."""
    if not is_bfloat16(node.dtype):
        return None
    match node.primitive:
        case Scatter(Combine.SET) | Update(_, Combine.SET):
            return None
        case Reduce() | Scan() | Contract() | Scatter() | Update():
            wide = [Node(WIDEN, (x,)) if x.dtype == node.dtype else x for x in node.operands]
            return Node(Cast(node.dtype), (Node(node.primitive, tuple(wide)),))
    return None


def drop_round_trip(node: Node) -> Node | None:
    """Rounding what was only widened gives it back. Exact, and two nodes disappear."""
    if is_bfloat16(node.dtype) and type(node.primitive) is Cast and is_widening(node.operands[0]):
        return node.operands[0].operands[0]
    return None
