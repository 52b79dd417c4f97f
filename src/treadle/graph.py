"""What a rule for `treadle.compile(fn, rewrites=[rule])` is written with.

A rule takes a `Node`, and returns a node of the same shape and dtype to replace it, or None:

    def drop_double_negation(node):
        match node:
            case Node(primitives.Negate(), [Node(primitives.Negate(), [x])]):
                return x
"""

from treadle.compiler.graph import Node
from treadle.compiler.graph.simplify import Rule
from treadle.compiler.graph.verify import VerificationError
from treadle.core import primitives

__all__ = ["Node", "Rule", "VerificationError", "primitives"]
