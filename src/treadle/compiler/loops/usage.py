"""What lowering needs to know in advance of how a graph's nodes are used."""

from __future__ import annotations

from collections import Counter

from treadle.compiler.graph import Graph, Input, Node
from treadle.compiler.graph.widening import is_widening
from treadle.core import primitives as p
from treadle.core.primitives import Combine, Shape


def input_dimensions(graph: Graph) -> dict[int, Shape]:
    """The buffer shapes of the inputs whose rows a later reshape will split.

    Splitting them from the start gives `model(x).view(-1, 20)` one row axis throughout. It is a
    heuristic, and any split is correct.
    """
    groups: dict[Node, int] = {}
    for node in reversed(graph.nodes):
        match node:
            case Node(p.Reshape([count, *_]), [x]) if x.shape and 1 < count < x.shape[0]:
                if x.shape[0] % count == 0:
                    groups.setdefault(x, count)
            case Node(p.Gather(), [_, index]) if node in groups and index.shape:
                groups.setdefault(index, groups[node])
            case _ if node in groups and not isinstance(node.primitive, p.Gather):
                for x in node.operands:
                    if x.shape[:1] == node.shape[:1]:
                        groups.setdefault(x, groups[node])
    return {
        node.primitive.position: (count, node.shape[0] // count, *node.shape[1:])
        for node, count in groups.items()
        if isinstance(node.primitive, Input) and node.primitive.position not in graph.stores
    }


def shared_paddings(graph: Graph, uses: Counter[Node]) -> set[Node]:
    """The zero-padded slices, such as a slice's gradient, that several sums use.

    They are lowered anew for each, so that a sum adds just the slice and never the zeros.
    """
    found = set()
    for node in graph.nodes:
        match node:
            case Node(p.Update(p.Slice(), Combine.ADD), [Node(p.Expand(), [fill]), _]):
                if uses[node] > 1 and isinstance(fill.primitive, p.Constant):
                    found.add(node)
    others = (x for x in graph.nodes if not isinstance(x.primitive, p.Add))
    return found.difference(*(x.operands for x in others), graph.outputs, graph.stores.values())


def read_in_passing(graph: Graph) -> set[Node]:
    """The nodes whose users read each element at most once, so that it need not be stored."""
    found = set(graph.nodes) - {*graph.outputs, *graph.stores.values()}
    sizes = {node: node.type.size for node in graph.nodes}
    for user in reversed(graph.nodes):
        is_plain = isinstance(user.primitive, (p.Elementwise, p.Reduce, p.Require))
        is_plain = is_plain and not is_widening(user)
        for operand in user.operands:
            if is_plain:
                passes = sizes[user] <= sizes[operand]
            elif isinstance(user.primitive, p.View) or is_widening(user):
                passes = user in found and sizes[user] <= sizes[operand]
            elif isinstance(user.primitive, p.Contract):
                labels = user.primitive.left, user.primitive.right
                passes = len(operand.shape) == len({*labels[0], *labels[1]})
            else:
                passes = False
            if not passes:
                found.discard(operand)
    return found
