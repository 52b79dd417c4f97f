"""Lowers a simplified graph to loop nests.

A node stays a formula, and so fuses into its consumer, unless that would compute it twice or it
needs a loop of its own. Results and stores are written last, by nests that only copy.

A check's *witness* is the integer that its error message shows, such as an index out of range.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from treadle.compiler.graph import PASSED, Graph, Input, Node
from treadle.compiler.loops import usage
from treadle.compiler.loops.formulas import (
    Formula,
    flat_index,
    literal,
    stored,
    unfactored,
)
from treadle.compiler.loops.nests import (
    Access,
    Apply,
    Buffer,
    Literal,
    Nest,
    Position,
    Statement,
)
from treadle.compiler.loops.operations import Operations
from treadle.compiler.loops.printing import NestPrinter
from treadle.core import primitives as p
from treadle.core.primitives import Combine, TensorType

BOOL, INT64 = np.dtype(np.bool_), np.dtype(np.int64)

# A formula with more operations or depth than this is stored, so that kernels compile quickly.
LARGEST_FORMULA = 48


@dataclass
class Lowered:
    """A graph's nests, with the memory that they use.

    Slots number the external buffers: the inputs, the outputs, and then the `fixtures`, which are
    arrays that the program brings with it.
    """

    nests: list[Nest]
    inputs: int
    outputs: int
    # Constants; then each check's witness, PASSED if it holds; last, whether any check failed.
    fixtures: list[np.ndarray] = field(default_factory=list)
    # The nests that can end a call early, by a failed check or in Python. Stores wait for them.
    exits: list[Nest] = field(default_factory=list)
    stores: set[Buffer] = field(default_factory=set)  # The inputs that are overwritten.

    def printer(self) -> NestPrinter:
        return NestPrinter(self.inputs, self.outputs)

    def __str__(self) -> str:
        printer = self.printer()
        return "\n".join(line for nest in self.nests for line in printer.nest(nest))


def lower(graph: Graph, multiplies_pairs: bool = False) -> Lowered:
    """The nests that compute the graph, in an order in which they can run.

    `multiplies_pairs` says whether the processor has a dot product of bfloat16 pairs.
    """
    return _Lowering(graph, multiplies_pairs).run()


class _Lowering(Operations):
    """The state of one call of `lower`: the nests so far, and the formula of each node."""

    def __init__(self, graph: Graph, multiplies_pairs: bool) -> None:
        super().__init__()
        self.multiplies_pairs = multiplies_pairs
        self.graph = graph
        self.result = Lowered(self.nests, len(graph.inputs), len(graph.outputs))
        self.formulas: dict[Node, Formula] = {}
        shapes = usage.input_dimensions(graph)
        self.inputs = [
            _external(TensorType(shapes.get(slot, shape), dtype), slot)
            for slot, (shape, dtype) in enumerate(graph.inputs)
        ]
        self.uses = Counter(operand for node in graph.nodes for operand in set(node.operands))
        self.uses.update([*graph.outputs, *graph.stores.values()])
        self.lowered_for_each_use = usage.shared_paddings(graph, self.uses)
        self.uses.update(node.operands[1] for node in self.lowered_for_each_use)
        self.read_in_passing = usage.read_in_passing(graph)
        self.tables = {
            node.operands[0]: node.primitive.batch_axes
            for node in graph.nodes
            if isinstance(node.primitive, p.Gather)
        }
        self.in_place = {
            node for position, node in graph.stores.items() if self.can_edit(position, node)
        }

    def can_edit(self, position: int, value: Node) -> bool:
        """Whether a store changes only a part of its input, so that the rest need not move."""
        match value:
            case Node(p.Update() | p.Scatter(), [Node(Input(base)), *_]):
                return base == position and self.uses[value] == 1
        return False

    def run(self) -> Lowered:
        """Lowers every node, and then writes the checks, the outputs and the stores."""
        later = {*self.in_place, *self.lowered_for_each_use, *self.graph.checks}
        for node in self.graph.nodes_as_written:
            if node.type.size and node not in later:
                self.source = node.source
                self.formulas[node] = self.settle(node, self.formula(node))
        self.write_checks()
        for slot, node in enumerate(self.graph.outputs, len(self.inputs)):
            if node.type.size:
                self.source = node.source
                value = self.formulas[node]
                buffer = _external(TensorType(value.dimensions, node.dtype), slot)
                self.assign(stored(buffer, node.shape), value)
        self.write_stores()
        self.set_disjoint_parts()
        return self.result

    def settle(self, node: Node, x: Formula) -> Formula:
        """Decides whether a node stays a formula. It is stored if shared, large or a table."""
        if node in self.tables:
            x = self.as_table(x, self.tables[node])
        if self.uses[node] > 1:
            is_recomputed = node in self.read_in_passing and x.is_trivial
            x = (x if is_recomputed else self.reusable(x)).owning(None)
        if max(x.operations, x.depth) > LARGEST_FORMULA:
            x = self.store(x).owning(None)
        return x

    def formula(self, node: Node) -> Formula:
        """Lowers one node, given the formulas of its operands."""
        operands = [
            self.formula(x) if x in self.lowered_for_each_use else self.formulas[x]
            for x in node.operands
        ]
        if len(set(node.operands)) < len(operands):
            operands = [x.owning(None) for x in operands]
        match primitive := node.primitive:
            case p.Add() if total := self.merged_sum(*operands):
                return total
            case p.Elementwise():
                return self.elementwise(primitive, node.dtype, *operands)
            case Input(position):
                return stored(self.inputs[position], node.shape)
            case p.Constant(array) if array.size == 1:
                return literal(Literal(array.tobytes(), array.dtype), node.shape)
            case p.Constant(array):
                return stored(self.fixture(array), node.shape)
            case p.Iota():
                return Formula(unfactored(node.shape), INT64, lambda at: Position(flat_index(*at)))
            case p.View():
                return self.view(primitive, *operands)
            case p.Reduce(combine, axes):
                return self.reduce(combine, axes, *operands)
            case p.Contract():
                return self.contract(primitive, *operands)
            case p.Scan(combine, axis):
                return self.scan(combine, axis, *operands)
            case p.Concatenate(axis):
                return self.concatenate(axis, node.shape, operands)
            case p.Gather(batch_axes):
                return self.gather(batch_axes, *operands)
            case p.Update() | p.Scatter():
                return self.edited_copy(primitive, *operands)
        return self.on_host(primitive, node.type, operands)

    def fixture(self, array: np.ndarray) -> Buffer:
        """A buffer in the next slot, which starts out holding `array`."""
        slot = len(self.inputs) + len(self.graph.outputs) + len(self.result.fixtures)
        self.result.fixtures.append(array)
        return _external(TensorType(array.shape, array.dtype), slot)

    def write_checks(self) -> None:
        """Adds the nests that report each check's witness, and whether any check failed."""
        passed, lowest = (literal(Literal.of(value, INT64)) for value in (PASSED, PASSED + 1))
        witnesses = []
        for check in self.graph.checks:
            self.source = check.source
            holds, witness = (self.formulas[operand] for operand in check.operands)
            witness = self.elementwise(p.Cast(INT64), INT64, witness)
            witness = self.elementwise(p.Maximum(), INT64, witness, lowest)
            witness = self.elementwise(p.Where(), INT64, holds, passed, witness)
            witnesses.append(self.reduce(Combine.MAX, range(len(witness.factors)), witness).element)
        reported = [Access(self.fixture(np.array(PASSED)), ()) for _ in witnesses]
        failed = Access(self.fixture(np.array(0)), ())
        for target, worst in zip(reported, witnesses):
            self.add((), Statement(target, worst))
            fails = Apply(p.Less(), (passed.element, worst), BOOL)
            flag = Apply(p.Cast(INT64), (fails,), INT64)
            self.add((), Statement(failed, flag, Combine.MAX, fresh=target is reported[0]))
        self.result.exits = [nest for nest in self.nests if nest.on_host]
        if witnesses:
            self.result.exits.append(self.nests[-1])

    def write_stores(self) -> None:
        """Adds the nests that overwrite inputs."""
        stores = {
            position: node
            for position, node in self.graph.stores.items()
            if node.type.size and node.primitive != Input(position, node.type)
        }
        # Every new value is computed before any input changes.
        values = [
            [self.snapshot(x) for x in (node.operands[1:] if node in self.in_place else [node])]
            for node in stores.values()
        ]
        for (position, node), new in zip(stores.items(), values):
            self.source = node.source
            self.result.stores.add(self.inputs[position])
            target = stored(self.inputs[position], node.shape)
            if node in self.in_place:
                assert isinstance(node.primitive, p.Update | p.Scatter)
                self.edit(node.primitive, target, new, fresh=False)
            else:
                self.assign(target, new[0])

    def snapshot(self, node: Node) -> Formula:
        """The node's value, in memory that no store changes."""
        self.source = node.source
        x = self.formulas[node]
        is_external = isinstance(x.element, Access) and x.element.buffer.row_major
        return self.store(x) if x.operations or is_external else x


def _external(type_: TensorType, slot: int) -> Buffer:
    shape = tuple(size for size in type_.shape if size != 1)
    return Buffer(shape, type_.dtype, slot, row_major=True)
