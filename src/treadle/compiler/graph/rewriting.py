"""Applies the rules given to `treadle.compile(fn, rewrites=...)` to a traced graph.

This happens before the graph reaches any cache or back end. Caches are keyed by the rewritten
graph, so no function can be given a program that another function's rules made, even if a rule
depends on state of its own. The interpreter runs the same graph as native code does.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from treadle.compiler.graph.nodes import Graph, Node
from treadle.compiler.graph.simplify import SHRINKING, Rule, rule_name, simplify
from treadle.compiler.graph.verify import VerificationError, describe
from treadle.core.devices import CPU
from treadle.core.execution import context
from treadle.core.primitives import Require, Transfer


def rewrite(graph: Graph, rules: Sequence[Rule], fired: Counter[str]) -> Graph:
    """The graph after the user's `rules`, whose replacements are counted by name in `fired`.

    The built-in rules that shrink a graph run first, so a pattern need not allow for a reshape
    that does nothing, or for two permutes in a row.
    """
    if not rules:
        return graph
    recorder, context.recorder = context.recorder, None  # A rule may compute with tensors.
    try:
        return simplify(graph, [_keeping_device(rule) for rule in (*SHRINKING, *rules)], fired)
    finally:
        context.recorder = recorder


def _keeping_device(rule: Rule) -> Rule:
    """`rule`, with its results on the device of the node that they replace.

    A constant is on the CPU, and the devices of a graph's results choose its back end.
    """

    def apply(node: Node) -> Node | None:
        if isinstance(node.primitive, Transfer | Require):
            return None  # The pipeline simplifies these later. No rule may remove a check.
        replacement = rule(node)
        if not isinstance(replacement, Node) or replacement.device is node.device:
            return replacement
        if node.device is CPU:
            raise VerificationError(f"rewrite {rule_name(rule)} moved {describe(node)} off the CPU")
        return Node(Transfer(device=node.device), (replacement,))

    apply.__name__ = rule_name(rule)
    return apply
