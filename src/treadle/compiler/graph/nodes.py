"""The pure graph of primitives that tracing produces and back ends compile."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
from numpy.lib.stride_tricks import as_strided

from treadle.core.devices import CPU, CUDA, Device
from treadle.core.primitives import Constant, Placed, Primitive, Require, Shape, TensorType, View

PASSED = np.iinfo(np.int64).min  # What compiled code reports as the witness of a check that holds.

# The number of a graph node, and the arena offset, shape and dtype of its operands and its result.
HostCall: TypeAlias = tuple[int, list[tuple[int, tuple[int, ...], str]]]


@dataclass(frozen=True)
class Input(Placed):
    """The graph's input number `position`: C-contiguous memory of this type."""

    position: int
    type: TensorType

    def infer(self) -> TensorType:
        return self.type

    def __repr__(self) -> str:
        return f"Input({self.position}{'' if self.device is CPU else f', {self.device}'})"


@dataclass(frozen=True)
class Strided(View):
    """A view of flat memory as an array of any layout. `steps` are strides, counted in elements."""

    shape: Shape
    steps: tuple[int, ...]

    @cached_property
    def first(self) -> int:
        """The position of the array's first element, which negative steps move away from zero."""
        return sum((size - 1) * -step for size, step in zip(self.shape, self.steps) if step < 0)

    @property
    def span(self) -> int:
        """The number of elements from the lowest that it uses to the highest."""
        return 1 + sum((size - 1) * abs(step) for size, step in zip(self.shape, self.steps))

    def infer(self, x: TensorType) -> TensorType:
        return TensorType(self.shape, x.dtype)

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        return as_strided(x[self.first :], self.shape, [step * x.itemsize for step in self.steps])


class Node:
    """A primitive applied to other nodes, its `operands`.

    `source` is the user's line, as `file:line`. `type` and `device` are inferred, and `serial`
    counts nodes in the order that they were made. A node is never changed.
    """

    __match_args__ = ("primitive", "operands")
    __slots__ = ("device", "operands", "primitive", "serial", "source", "type")
    _serials = itertools.count()

    def __init__(
        self, primitive: Primitive, operands: Sequence[Node] = (), source: str = ""
    ) -> None:
        self.primitive = primitive
        self.operands = operands = tuple(operands)
        self.source = source
        self.serial = next(self._serials)
        self.type: TensorType = primitive.infer(*[operand.type for operand in operands])
        self.device: Device = primitive.device if isinstance(primitive, Placed) else CPU
        for operand in () if isinstance(primitive, Placed) else operands:
            if operand.device is CUDA:
                self.device = CUDA

    def on(self, operands: tuple[Node, ...]) -> Node:
        """A copy with the same serial, on operands of the same types, so nothing is inferred."""
        copy = object.__new__(Node)
        copy.primitive, copy.operands, copy.source = self.primitive, operands, self.source
        copy.serial, copy.type, copy.device = self.serial, self.type, self.device
        return copy

    @property
    def shape(self) -> Shape:
        """The shape of its result."""
        return self.type.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        """The NumPy dtype of its result."""
        return self.type.dtype

    def __repr__(self) -> str:
        return f"<Node {self.primitive}: {self.type}>"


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
        """The nodes that the checks, outputs and stores depend on, each after its operands."""
        return operands_first([*self.checks, *self.outputs, *self.stores.values()])

    @cached_property
    def nodes_as_written(self) -> list[Node]:
        """The same nodes in the order that they were made, in which values die soonest."""
        return sorted(self.nodes, key=lambda node: node.serial)

    @cached_property
    def device(self) -> Device:
        """The device whose back end runs it: the GPU if any check, output or store is there.

        Nothing on the CPU depends on the GPU, so the CPU's part can run as a program of its own.
        """
        ends = [*self.checks, *self.outputs, *self.stores.values()]
        return CUDA if any(node.device is CUDA for node in ends) else CPU

    def ending_on(self, device: Device) -> Graph:
        """Only the outputs and stores on `device`, with empty outputs in the others' places."""
        nothing = Node(Constant(np.empty(0)))
        return Graph(
            self.inputs,
            tuple(node if node.device is device else nothing for node in self.outputs),
            {position: node for position, node in self.stores.items() if node.device is device},
            self.checks if device is self.device else (),
        )

    def fingerprint(self) -> bytes:
        """Bytes that identify the graph in the disk cache: all that compiled code depends on."""
        arrays = [x.primitive.array for x in self.nodes if isinstance(x.primitive, Constant)]
        numbers = {node: number for number, node in enumerate(self.nodes)}
        # NumPy is slow to print a dtype by name.
        inputs = [(x.shape, x.dtype.str) for x in self.inputs]
        steps = [
            (x.primitive, x.shape, x.dtype.str, [numbers[operand] for operand in x.operands])
            for x in self.nodes
        ]
        ends = self.outputs, self.stores.values(), self.checks
        text = f"{inputs} {steps} {[[numbers[x] for x in end] for end in ends]} {[*self.stores]}"
        return text.encode() + b"".join(array.tobytes() for array in arrays)

    def failure(self, witnesses: Sequence[int]) -> Exception:
        """The error of the first check that did not pass."""
        check, witness = next(pair for pair in zip(self.checks, witnesses) if pair[1] != PASSED)
        assert isinstance(check.primitive, Require)
        error = check.primitive.failure(witness)
        if check.source:
            error.add_note(f"raised by compiled code, at {check.source}")
        return error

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
    """The nodes behind `roots`, each after its operands. It does not recurse: graphs run deep."""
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
