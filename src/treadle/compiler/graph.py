"""The pure graph of primitives that tracing produces and back ends compile."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from treadle.core.primitives import Primitive, Shape, TensorType

PASSED = np.iinfo(np.int64).min  # What compiled code reports as the witness of a check that holds.


@dataclass(frozen=True)
class Input(Primitive):
    """The graph's input number `position`: C-contiguous memory of this type."""

    position: int
    type: TensorType

    def infer(self) -> TensorType:
        return self.type

    def __repr__(self) -> str:
        return f"Input({self.position})"


class Node:
    """A primitive applied to other nodes. `source` is the user's line, as `file:line`."""

    __match_args__ = ("primitive", "operands")
    __slots__ = ("operands", "primitive", "serial", "source", "type")
    _serials = itertools.count()

    def __init__(
        self, primitive: Primitive, operands: tuple[Node, ...] = (), source: str = ""
    ) -> None:
        self.primitive = primitive
        self.operands = operands
        self.source = source
        self.serial = next(self._serials)
        self.type = primitive.infer(*(operand.type for operand in operands))

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.type.dtype


@dataclass(frozen=True, eq=False)
class Graph:
    """What one call computes.

    Every node sees the inputs as they were before the call. If all `checks` (`Require` nodes)
    pass, each output fills memory of its own, and `stores[i]` overwrites input `i`. An input
    that is stored to overlaps no other.
    """

    inputs: tuple[TensorType, ...]
    outputs: tuple[Node, ...]
    stores: dict[int, Node]
    checks: tuple[Node, ...]

    @cached_property
    def nodes(self) -> list[Node]:
        """Every node that matters, after its operands."""
        return operands_first([*self.checks, *self.outputs, *self.stores.values()])

    @cached_property
    def nodes_as_written(self) -> list[Node]:
        """The same nodes in the order that they were made, in which values die soonest."""
        return sorted(self.nodes, key=lambda node: node.serial)

    def __str__(self) -> str:
        names = {node: f"%{number}" for number, node in enumerate(self.nodes)}
        lines = [
            f"{names[node]}: {node.type} = {node.primitive}"
            + "".join(f" {names[operand]}" for operand in node.operands)
            for node in self.nodes
        ]
        lines += [f"output {i} = {names[node]}" for i, node in enumerate(self.outputs)]
        lines += [f"input {i} <- {names[node]}" for i, node in self.stores.items()]
        return "\n".join(lines)


def operands_first(roots: Iterable[Node]) -> list[Node]:
    """A depth-first order, without recursion: unrolled graphs run deep."""
    order: list[Node] = []
    seen: set[Node] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, expanded = stack.pop()
        if expanded:
            order.append(node)
        elif node not in seen:
            seen.add(node)
            stack.append((node, True))
            stack.extend((operand, False) for operand in reversed(node.operands))
    return order
