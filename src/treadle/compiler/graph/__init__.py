"""The tensor graph: its nodes, its verifier, its rewrites and its drawing."""

from treadle.compiler.graph.nodes import (
    PASSED,
    Graph,
    HostCall,
    Input,
    Node,
    Strided,
    operands_first,
)

__all__ = ["PASSED", "Graph", "HostCall", "Input", "Node", "Strided", "operands_first"]
