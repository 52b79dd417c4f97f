"""Rewrites a graph into a smaller one that computes the same bits.

Nodes are rebuilt operands first. Each passes through the rules until none applies, and equal
nodes are merged. A rule builds on nodes that are already simple, so one pass is enough.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np

from treadle.compiler.graph.nodes import Graph, Input, Node
from treadle.compiler.graph.sorting import spell_out_sort
from treadle.compiler.graph.verify import VerificationError, describe, fault_of
from treadle.compiler.graph.widening import accumulate_in_float32, drop_round_trip, widen_last
from treadle.core.primitives import (
    Cast,
    Concatenate,
    Constant,
    Contract,
    Divide,
    Elementwise,
    Expand,
    Gather,
    Multiply,
    Permute,
    Primitive,
    Reduce,
    Require,
    Reshape,
    Scatter,
    Slice,
    Transfer,
    Update,
    View,
    Window,
)
from treadle.core.sizes import is_symbolic, whole

# It returns a node of the same type to take the place of the one given, or None to leave it.
Rule = Callable[[Node], Node | None]

# A larger result is cheaper to compute where it is used than to store.
LARGEST_FOLDED = 64
MOST_NESTED_REWRITES = 50  # Rules that still match their own results by then never stop.


def _filled(value: float, like: Node) -> Node:
    return Node(Expand(like.shape), (Node(Constant(np.array(value, like.dtype))),))


def drop_empty_work(node: Node) -> Node | None:
    """After this, only a constant is empty. Exact, and it removes an empty operand or result."""
    if node.type.size == 0:
        if is_symbolic(node.shape):
            return None if isinstance(node.primitive, Expand | Input) else _filled(0, node)
        return Node(Constant(np.empty(*node.type))) if node.operands else None
    if all(operand.type.size for operand in node.operands):
        return None
    match node.primitive:
        case Reduce(combine):
            return _filled(combine.identity(node.dtype), node)
        case Contract() | Gather():
            return _filled(0, node)
        case Require():
            return _filled(True, node)
        case Update() | Scatter():
            return node.operands[0]
        case Concatenate():
            return Node(node.primitive, tuple(part for part in node.operands if part.type.size))
    if node.primitive.has_effect or any(operand.type.size for operand in node.operands):
        return None
    empties = [np.empty(*operand.type) for operand in node.operands]
    return Node(Constant(np.array(node.primitive.evaluate(*empties), order="C")))


def drop_identity(node: Node) -> Node | None:
    """An operation that returns its operand. Exact, and a node disappears."""
    match node:
        case Node(Reshape() | Expand() | Reduce() | Cast(), [x]) if x.type == node.type:
            return x
        case Node(Permute(order), [x]) if list(order) == sorted(order):
            return x
        case Node(Slice(ranges), [x]) if list(ranges) == whole(x.shape):
            return x
        case Node(Concatenate() | Transfer(), [x]):
            return x
        case Node(Multiply() | Divide(), [x, Node(Constant(one))]) | Node(
            Multiply(), [Node(Constant(one)), x]
        ) if x.type == node.type and (one == 1).all():
            return x
    return None


def merge_views(node: Node) -> Node | None:
    """Two views of a kind in a row are one. Exact, and the chain gets shorter."""
    match node:
        case Node(Permute(second), [Node(Permute(first), [x])]):
            return Node(Permute(tuple(first[axis] for axis in second)), (x,))
        case Node(Reshape(), [Node(Reshape(), [x])]) | Node(Expand(), [Node(Expand(), [x])]):
            return Node(node.primitive, (x,))
        case Node(View(), [Node(Expand(), [x])]) if not x.shape:
            return Node(Expand(node.shape), (x,))
    return None


def expand_last(node: Node) -> Node | None:
    """Computes before broadcasting, on fewer elements. Exact, and the expansion moves later."""
    if not isinstance(node.primitive, Elementwise):
        return None
    narrow = tuple(x.operands[0] if isinstance(x.primitive, Expand) else x for x in node.operands)
    if narrow == node.operands:
        return None
    return Node(Expand(node.shape), (Node(node.primitive, narrow),))


def window_last(node: Node) -> Node | None:
    """Computes before taking overlapping windows, as when masking a convolution's input.

    The other operands must be the same in every place of every window. Exact, and the windows move
    later.
    """
    if not isinstance(node.primitive, Elementwise):
        return None
    windows = next((x for x in node.operands if isinstance(x.primitive, Window)), None)
    if windows is None or windows.shape != node.shape:
        return None
    window, (source,) = windows.primitive, windows.operands
    assert isinstance(window, Window)
    if source.type.size >= windows.type.size:
        return None
    operands = []
    for x in node.operands:
        shape = (1,) * (len(node.shape) - len(x.shape)) + x.shape
        if x is not windows and (shape[window.axis], shape[-1]) != (1, 1):
            return None
        operands.append(source if x is windows else Node(Reshape(x.shape[:-1]), (x,)))
    return Node(window, (Node(node.primitive, tuple(operands)),))


def fold_constants(node: Node) -> Node | None:
    """Evaluates now what depends on no input. Exact, and operands disappear."""
    arrays = [x.primitive.array for x in node.operands if isinstance(x.primitive, Constant)]
    if not arrays or len(arrays) < len(node.operands) or is_symbolic(node.primitive):
        return None
    if node.type.size > LARGEST_FOLDED:
        return None
    if isinstance(node.primitive, Expand):
        return None  # Later stages recognise a fill in this form.
    if isinstance(node.primitive, Require) and not arrays[0].all():
        return None  # It fails when the graph runs.
    with np.errstate(all="ignore"):
        return Node(Constant(np.array(node.primitive.evaluate(*arrays), order="C")))


SHRINKING: list[Rule] = [drop_empty_work, drop_identity, merge_views, expand_last, fold_constants]
RULES = [
    *SHRINKING,
    window_last,
    spell_out_sort,
    accumulate_in_float32,
    drop_round_trip,
    widen_last,
]


def rule_name(rule: Rule) -> str:
    """What errors and `explain` call a rule."""
    return getattr(rule, "__name__", None) or repr(rule)


def simplify(
    graph: Graph, rules: Sequence[Rule] = RULES, fired: Counter[str] | None = None
) -> Graph:
    """The graph after `rules`. Each rewrite is verified, and counted by name in `fired`."""
    known: dict[tuple[Primitive, tuple[Node, ...]], Node] = {}
    simple: dict[Node, Node] = {}
    under_way: list[str] = []  # The rules whose results are being simplified in their turn.

    def rebuild(node: Node, source: str) -> Node:
        if node in simple:
            return simple[node]
        if under_way and (fault := fault_of(node, graph)):
            where = f" at {source}" if source and not node.source else ""
            raise VerificationError(
                f"rewrite {under_way[-1]} made {describe(node)}{where}: {fault}"
            )
        key = node.primitive, tuple([rebuild(operand, source) for operand in node.operands])
        if (found := known.get(key)) is None:
            found = known[key] = rewritten(Node(*key, source))
            simple[found] = found
        simple[node] = found
        return found

    def rewritten(node: Node) -> Node:
        try:
            for rule in rules:
                if (better := rule(node)) is not None and better is not node:
                    break
            else:
                return node
        except Exception as error:
            error.add_note(f"raised by rewrite {rule_name(rule)}, on {describe(node)}")
            raise
        name = rule_name(rule)
        if not isinstance(better, Node) or better.type != node.type:
            made = better.type if isinstance(better, Node) else repr(better)
            raise VerificationError(
                f"rewrite {name} replaced {describe(node)}, which gives {node.type}, by {made}"
            )
        if len(under_way) == MOST_NESTED_REWRITES:
            raise VerificationError(f"rewrite {name} keeps firing, on {describe(node)}")
        if fired is not None:
            fired[name] += 1
        under_way.append(name)
        better = rebuild(better, node.source)
        under_way.pop()
        return better

    for node in graph.nodes_as_written:
        rebuild(node, node.source)
    checks = dict.fromkeys(simple[check] for check in graph.checks)
    return Graph(
        graph.inputs,
        tuple(simple[output] for output in graph.outputs),
        {position: simple[value] for position, value in graph.stores.items()},
        tuple(check for check in checks if isinstance(check.primitive, Require)),
    )
