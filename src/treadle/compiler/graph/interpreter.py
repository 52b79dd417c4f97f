"""Runs a graph in NumPy, for as long as it has not repeated enough to repay compiling."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from treadle.compiler.graph.nodes import Graph, Input, Node
from treadle.core.execution import context
from treadle.core.primitives import Require, View

FOLDED_UP_TO = 1024  # Constant values with more elements are computed on each run, and not kept.


class Interpreter:
    """Evaluates a graph node by node, and frees each value after its last use.

    Like a native program, it fills the outputs, and stores nothing if a check fails.
    """

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        numbers: dict[Node, int] = {}
        self._constants: list[Any] = []  # By number. None marks a value that a run provides.
        self._inputs: list[tuple[int, int]] = []
        computed = []
        for node in graph.nodes_as_written:
            number = numbers[node] = len(numbers)
            operands = [numbers[operand] for operand in node.operands]
            known = [self._constants[operand] for operand in operands]
            self._constants.append(None)
            if isinstance(node.primitive, Input):
                self._inputs.append((number, node.primitive.position))
            elif _can_fold(node) and all(value is not None for value in known):
                self._constants[-1] = context.numpy.quietly(node.primitive.evaluate, *known)
            else:
                computed.append((number, node.primitive.evaluate, operands))
        self._outputs = [numbers[node] for node in graph.outputs]
        self._stores = [
            (position, numbers[node], isinstance(node.primitive, Input | View))
            for position, node in graph.stores.items()
        ]

        needed = {*self._outputs, *(number for _, number, _ in self._stores)}
        self._steps = []
        for number, evaluate, operands in reversed(computed):
            last_uses = set(operands) - needed
            needed |= last_uses
            self._steps.append((number, evaluate, operands, tuple(last_uses)))
        self._steps.reverse()

    def run(self, arrays: Sequence[Any]) -> None:
        """Runs the graph. `arrays` are the inputs and then the outputs."""
        values = context.numpy.quietly(self._evaluate, arrays)
        for output, number in zip(arrays[len(self._graph.inputs) :], self._outputs):
            output[...] = values[number]
        # A value that is a view of an input must be read before that input is stored to.
        stores = [
            (arrays[position], values[number].copy() if is_view else values[number])
            for position, number, is_view in self._stores
        ]
        try:
            _store(stores)
        except KeyboardInterrupt:
            _store(stores)  # A step happens in full or not at all.
            raise

    def _evaluate(self, arrays: Sequence[Any]) -> list[Any]:
        values = self._constants.copy()
        for number, position in self._inputs:
            values[number] = arrays[position]
        for number, evaluate, operands, last_uses in self._steps:
            if len(operands) == 2:
                values[number] = evaluate(values[operands[0]], values[operands[1]])
            else:
                values[number] = evaluate(*[values[operand] for operand in operands])
            for operand in last_uses:
                values[operand] = None
        return values


def _can_fold(node: Node) -> bool:
    may_act = node.primitive.has_effect or isinstance(node.primitive, Require)
    return node.type.size <= FOLDED_UP_TO and not may_act


def _store(stores: list[tuple[np.ndarray, np.ndarray]]) -> None:
    for target, value in stores:
        target[...] = value
