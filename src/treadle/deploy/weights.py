"""Does at export time the work that depends on weights alone, since those never change."""

from __future__ import annotations

import numpy as np

from treadle.compiler.graph import Graph, Input, Node
from treadle.compiler.graph.simplify import SHRINKING, simplify
from treadle.core import primitives as p

MOST_PADDING = 1 / 12  # Of a matrix's size.
FEWEST_PADDED_LANES = 8  # Narrower vectors seldom cross a cache line.


def freeze_weights(graph: Graph, weights: dict[int, np.ndarray], lanes: int) -> Graph:
    """The graph with constants for the inputs in `weights`, and for what follows from them."""

    def embed_weight(node: Node) -> Node | None:
        match node.primitive:
            case Input(position) if position in weights:
                return _constant(weights[position])
        return None

    def pad_weight(node: Node) -> Node | None:
        return _padded(node, lanes) if lanes >= FEWEST_PADDED_LANES else None

    folded = simplify(graph, [embed_weight, *SHRINKING, fold_weights, transpose_weight])
    return simplify(folded, [pad_weight])


def fold_weights(node: Node) -> Node | None:
    """Evaluates a node of constants, unless its result would take more room than they do."""
    arrays = [x.primitive.array for x in node.operands if isinstance(x.primitive, p.Constant)]
    may_act = node.primitive.has_effect or isinstance(node.primitive, p.Require)
    if may_act or not arrays or len(arrays) < len(node.operands):
        return None
    if node.type.size * node.dtype.itemsize > sum(array.nbytes for array in arrays):
        return None
    with np.errstate(all="ignore"):
        return _constant(node.primitive.evaluate(*arrays))


def transpose_weight(node: Node) -> Node | None:
    """Stores a product's weights with the summed axes first. Exact, and done once for each.

    Then the outputs of one row lie across the vector lanes, and no call has to transpose anything.
    """
    match node:
        case Node(p.Contract(left, right, result), [Node(p.Constant()) as weight, x]):
            if not isinstance(x.primitive, p.Constant):
                return Node(p.Contract(right, left, result), (x, weight))
        case Node(p.Contract(left, right, result), [x, Node(p.Constant(array))]):
            labels = tuple(sorted(right, key=lambda label: label not in left))
            if labels != right:
                weight = _constant(array.transpose([right.index(label) for label in labels]))
                return Node(p.Contract(left, labels, result), (x, weight))
    return None


def _padded(product: Node, lanes: int) -> Node | None:
    """Makes each row of a product's weights whole vectors long, if that takes little room.

    One row of input reads each weight once, and a load across two cache lines takes twice as long.
    Exact, and done once for each.
    """
    match product:
        case Node(p.Contract(), [x, Node(p.Constant(array))]) if array.ndim > 1:
            *others, length = array.shape
            if 0 < (spare := -length % lanes) <= MOST_PADDING * length:
                padded = _constant(np.pad(array, [(0, 0)] * len(others) + [(0, spare)]))
                weight = Node(p.Slice(tuple(map(range, array.shape))), (padded,))
                return Node(product.primitive, (x, weight))
    return None


def _constant(array: np.ndarray) -> Node:
    return Node(p.Constant(np.asarray(array, order="C")))
