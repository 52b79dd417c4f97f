"""A recurrence as an exporter keeps it: one primitive, whose sizes may all be symbolic."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from treadle.compiler.graph import Graph, Input, Node
from treadle.core.primitives import Primitive, TensorType


class Instruction(NamedTuple):
    """A node of a step, with its operands by number. Unlike a node, it compares by value."""

    primitive: Primitive
    operands: tuple[int, ...]


@dataclass(frozen=True)
class Recurrence(Primitive):
    """The value of state number `state` after each step, along a first axis.

    The operands are the initial states, then `stepped` sequences, then invariants. A step takes
    the states, a row of each sequence and the invariants, and gives the next states.
    """

    instructions: tuple[Instruction, ...]
    results: tuple[int, ...]
    stepped: int
    reverse: bool
    state: int

    @staticmethod
    def of(step: Graph, stepped: int, reverse: bool) -> list[Recurrence]:
        """Makes a `Recurrence` for each state, from the graph of one step."""
        numbers = {node: number for number, node in enumerate(step.nodes)}
        listed = tuple(
            Instruction(x.primitive, (*map(numbers.__getitem__, x.operands),)) for x in numbers
        )
        results = tuple(numbers[node] for node in step.outputs)
        return [Recurrence(listed, results, stepped, reverse, i) for i in range(len(results))]

    def step(self) -> Graph:
        """The graph of one step. It lists no types for its inputs."""
        nodes: list[Node] = []
        for primitive, operands in self.instructions:
            nodes.append(Node(primitive, [nodes[number] for number in operands]))
        return Graph((), tuple(nodes[number] for number in self.results), {}, ())

    def infer(self, *operands: TensorType) -> TensorType:
        """The state's type, with a first axis as long as the sequences."""
        shape, dtype = operands[self.state]
        return TensorType((operands[len(self.results)].shape[0], *shape), dtype)

    def evaluate(self, *operands: np.ndarray) -> np.ndarray:
        """Runs the steps one by one in NumPy."""
        carried, order, history = len(self.results), -1 if self.reverse else 1, []
        states, sequences = operands[:carried], operands[carried : carried + self.stepped]
        for rows in zip(*(sequence[::order] for sequence in sequences)):
            inputs, values = [*states, *rows, *operands[carried + self.stepped :]], []
            for primitive, numbers in self.instructions:
                if isinstance(primitive, Input):
                    values.append(inputs[primitive.position])
                else:
                    values.append(primitive.evaluate(*(values[x] for x in numbers)))
            states = tuple(values[number] for number in self.results)
            history.append(states[self.state])
        return np.stack(history[::order])

    def __repr__(self) -> str:
        return f"Recurrence(state {self.state})"
