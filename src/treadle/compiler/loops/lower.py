"""Lowers a simplified graph to loop nests.

A node stays a formula, and so fuses into its consumer, unless that would compute it twice or it
needs a loop of its own. Results and stores are written last, by nests that only copy.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from treadle.compiler.graph import PASSED, Graph, Input, Node
from treadle.compiler.loops.builder import NestBuilder
from treadle.compiler.loops.formulas import (
    Digit,
    Factors,
    Formula,
    Point,
    broadcast_point,
    common_factors,
    coordinate_of,
    flat_index,
    loops_over,
    stored,
    unfactored,
)
from treadle.compiler.loops.nests import (
    COMBINERS,
    Access,
    Apply,
    Buffer,
    Expr,
    Index,
    Literal,
    Lookup,
    Nest,
    Position,
    Statement,
    Var,
)
from treadle.core import primitives as p
from treadle.core.primitives import Combine, Shape, TensorType

BOOL, INT64 = np.dtype(np.bool_), np.dtype(np.int64)
FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)

LARGEST_FORMULA = 48  # Keeps kernels, and the time to compile them, in proportion.
LONGEST_FLOAT32_SUM = 1024  # A longer running total drifts, so it is kept in float64.


@dataclass
class Lowered:
    """The nests, and what else they need: slots hold the inputs, the outputs, then `fixtures`."""

    nests: list[Nest]
    # Constants; then each check's witness, PASSED if it holds; last, whether any check failed.
    fixtures: list[np.ndarray] = field(default_factory=list)
    # The nests that can end a call early, by a failed check or in Python. Stores wait for them.
    exits: list[Nest] = field(default_factory=list)
    stores: set[Buffer] = field(default_factory=set)  # The inputs that are overwritten.


def lower(graph: Graph) -> Lowered:
    return _Lowering(graph).run()


class _Lowering(NestBuilder):
    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self.graph = graph
        self.result = Lowered(self.nests)
        self.formulas: dict[Node, Formula] = {}
        self.inputs = [_external(type_, slot) for slot, type_ in enumerate(graph.inputs)]
        self.uses = Counter(operand for node in graph.nodes for operand in set(node.operands))
        self.uses.update([*graph.outputs, *graph.stores.values()])
        self.read_in_passing = _read_in_passing(graph)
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
        for node in self.graph.nodes_as_written:
            skipped = node in self.in_place or isinstance(node.primitive, p.Require)
            if node.type.size and not skipped:
                self.source = node.source
                self.formulas[node] = self.settle(node, self.formula(node))
        self.write_checks()
        for slot, node in enumerate(self.graph.outputs, len(self.inputs)):
            if node.type.size:
                self.source = node.source
                value = self.formulas[node]
                buffer = _external(TensorType(value.dimensions, node.dtype), slot)
                self.assign(stored(buffer, node.shape), value)
        # Every new value is computed before any input changes.
        commits = [self.prepare_store(*item) for item in self.graph.stores.items()]
        for commit in commits:
            commit()
        return self.result

    def settle(self, node: Node, x: Formula) -> Formula:
        if node in self.tables:
            x = self.as_table(x, self.tables[node])
        if self.uses[node] > 1:
            is_recomputed = node in self.read_in_passing and x.is_trivial
            x = replace(x if is_recomputed else self.reusable(x), owned=None)
        if max(x.operations, x.depth) > LARGEST_FORMULA:
            x = replace(self.store(x), owned=None)
        return x

    def formula(self, node: Node) -> Formula:
        operands = [self.formulas[operand] for operand in node.operands]
        if len(set(node.operands)) < len(operands):
            operands = [replace(x, owned=None) for x in operands]
        match primitive := node.primitive:
            case Input(position):
                return stored(self.inputs[position], node.shape)
            case p.Constant(array) if array.size == 1:
                literal = Literal(array.tobytes(), array.dtype)
                return Formula(unfactored(node.shape), node.dtype, lambda _: literal)
            case p.Constant(array):
                return stored(self.fixture(array), node.shape)
            case p.Iota():
                return Formula(unfactored(node.shape), INT64, lambda at: Position(flat_index(*at)))
            case p.View():
                return self.view(primitive, *operands)
            case p.Add() if total := self.merged_sum(*operands):
                return total
            case p.Elementwise():
                return self.elementwise(primitive, node.dtype, *operands)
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
        return self.on_host(node, operands)

    def fixture(self, array: np.ndarray) -> Buffer:
        slot = len(self.inputs) + len(self.graph.outputs) + len(self.result.fixtures)
        self.result.fixtures.append(array)
        return _external(TensorType(array.shape, array.dtype), slot)

    def align(
        self, operands: Sequence[Formula], labels: Sequence[Sequence[Hashable]]
    ) -> tuple[Sequence[Formula], dict[Any, Factors]]:
        """Factors for each label that suit every operand, flattening them all if there are none."""
        factors: dict[Any, Factors] = {}
        for x, own in zip(operands, labels):
            for label, split in zip(own, x.factors):
                common = common_factors(factors.get(label, split), split)
                if common is None:
                    return self.align([self.flattened(x) for x in operands], labels)
                factors[label] = common
        return operands, factors

    def elementwise(self, primitive: p.Primitive, dtype: np.dtype[Any], *given: Formula) -> Formula:
        shape = np.broadcast_shapes(*(x.shape for x in given))
        size = math.prod(shape)
        distinct = {id(x): x if math.prod(x.shape) == size else self.reusable(x) for x in given}
        operands, factors = self.align(
            list(distinct.values()), [range(-len(x.factors), 0) for x in distinct.values()]
        )
        order = [list(distinct).index(id(x)) for x in given]

        def at(point: Point) -> Expr:
            values = [x.at(broadcast_point(point, x)) for x in operands]
            return Apply(primitive, tuple(values[i] for i in order), dtype)

        return Formula(
            tuple(factors[axis] for axis in range(-len(shape), 0)),
            dtype,
            at,
            operations=1 + sum(x.operations for x in operands),
            depth=1 + max(x.depth for x in operands),
        )

    def merged_sum(self, x: Formula, y: Formula) -> Formula | None:
        """Adds two sums by letting the later one go on in the earlier one's buffer."""
        x_start, y_start = self.first_write_of_sum(x), self.first_write_of_sum(y)
        if x_start is None or y_start is None or x.shape != y.shape:
            return None
        earlier, later = (x, y) if x_start < y_start else (y, x)
        return earlier if self.redirect(later, earlier, fresh=False) else None

    def reduce(self, combine: Combine, axes: Sequence[int], x: Formula) -> Formula:
        count = math.prod(x.shape[axis] for axis in axes)
        if combine is Combine.ADD and x.dtype == FLOAT32 and count > LONGEST_FLOAT32_SUM:
            total = self.reduce(combine, axes, self.elementwise(p.Cast(FLOAT64), FLOAT64, x))
            return self.elementwise(p.Cast(FLOAT32), FLOAT32, total)
        kept = replace(x, factors=tuple(() if i in axes else f for i, f in enumerate(x.factors)))
        result = self.allocate(kept.shape, x.dtype, kept.dimensions)
        variables, point = loops_over(x.factors)
        target = result.access(broadcast_point(point, kept))
        self.add(variables, Statement(target, x.at(point), combine, fresh=True))
        return result

    def contract(self, labels: p.Contract, x: Formula, y: Formula) -> Formula:
        sizes = dict(zip(labels.left + labels.right, x.shape + y.shape))
        points = math.prod(sizes.values())
        (x, y), factors = self.align(
            [z if math.prod(z.shape) == points else self.reusable(z) for z in (x, y)],
            [labels.left, labels.right],
        )

        def product(where: dict[int, tuple[Digit, ...]]) -> Expr:
            left = x.at(tuple(where.get(label, ()) for label in labels.left))
            right = y.at(tuple(where.get(label, ()) for label in labels.right))
            return Apply(p.Multiply(), (left, right), x.dtype)

        outer = Formula(
            tuple(factors[label] for label in labels.result),
            x.dtype,
            lambda point: product(dict(zip(labels.result, point))),
            operations=1 + x.operations + y.operations,
            depth=2 + max(x.depth, y.depth),
        )
        if math.prod(outer.shape) == points:
            return outer
        result = self.allocate(outer.shape, x.dtype, outer.dimensions)
        variables, point = loops_over(factors.values())
        where = dict(zip(factors, point))
        target = result.access(tuple(where[label] for label in labels.result))
        self.add(variables, Statement(target, product(where), Combine.ADD, fresh=True))
        return result

    def scan(self, combine: Combine, axis: int, x: Formula) -> Formula:
        size = x.shape[axis]
        if size == 1:
            return x
        result = self.store(x, x.shape)
        variables, point = loops_over(result.factors[:axis] + result.factors[axis + 1 :])
        step = Var(size - 1, serial=True)
        previous, current = (
            result.access(
                (*point[:axis], (Digit(Index(((step, 1),), offset), size),), *point[axis:])
            )
            for offset in (0, 1)
        )
        total = Apply(COMBINERS[combine], (previous, current), x.dtype)
        self.add((step, *variables), Statement(current, total))
        return result

    def concatenate(self, axis: int, shape: Shape, parts: list[Formula]) -> Formula:
        result = self.allocate(shape, parts[0].dtype)
        ranges = [range(size) for size in shape]
        start = 0
        for part in parts:
            ranges[axis] = range(start, start + part.shape[axis])
            start += part.shape[axis]
            self.assign(self.view(p.Slice(tuple(ranges)), result), part)
        return result

    def as_table(self, x: Formula, axis: int) -> Formula:
        """`x` in memory, with a single dimension for the rows along `axis`."""
        is_stored = not x.operations and isinstance(x.at(loops_over(x.factors)[1]), Access)
        return x if is_stored and len(x.factors[axis]) <= 1 else self.store(x, x.shape)

    def gather(self, batch_axes: int, table: Formula, index: Formula) -> Formula:
        table = self.as_table(table, batch_axes)
        features = table.factors[batch_axes + 1 :]
        if any(features):
            index = self.reusable(index)
        (table, index), shared = self.align([table, index], [range(batch_axes)] * 2)
        picks = len(index.factors)

        def at(point: Point) -> Expr:
            return _row(
                table, batch_axes, index.at(point[:picks]), point[:batch_axes], point[picks:]
            )

        factors = (*shared.values(), *index.factors[batch_axes:], *table.factors[batch_axes + 1 :])
        depth = 2 + max(table.depth, index.depth)
        return Formula(factors, table.dtype, at, 2 + index.operations, depth)

    def edited_copy(self, edit: p.Update | p.Scatter, base: Formula, *rest: Formula) -> Formula:
        zero = Literal.of(0, base.dtype)
        fresh = edit.combine is Combine.ADD and base.at(loops_over(base.factors)[1]) == zero
        if fresh:
            base = self.allocate(base.shape, base.dtype)
        elif base.owned is None or base.factors != unfactored(base.shape):
            base = self.store(base, base.shape)
        self.edit(edit, base, rest, fresh)
        return base

    def edit(
        self, edit: p.Update | p.Scatter, base: Formula, rest: Sequence[Formula], fresh: bool
    ) -> None:
        if isinstance(edit, p.Update):
            (value,) = rest
            target = self.view(edit.view, base)
            is_sum = fresh and self.first_write_of_sum(value) is not None
            if not (is_sum and self.redirect(value, target, fresh)):
                self.assign(target, value, edit.combine, fresh)
            return
        index, values = rest
        picks, batch_axes = len(index.factors), edit.batch_axes
        if any(values.factors[picks:]):
            index = self.reusable(index)
        (index, values), factors = self.align(
            [index, values], [range(picks), range(len(values.factors))]
        )
        variables, point = loops_over(factors.values())
        row = _row(base, batch_axes, index.at(point[:picks]), point[:batch_axes], point[picks:])
        self.add(variables, Statement(row, values.at(point), edit.combine, fresh))

    def on_host(self, node: Node, operands: list[Formula]) -> Formula:
        def anchored(shape: Shape, dtype: np.dtype[Any]) -> Formula:
            return stored(Buffer(shape, dtype, row_major=True), shape)

        def everything(x: Formula) -> Access:
            return x.access(loops_over(x.factors)[1])

        copies = [anchored(x.shape, x.dtype) for x in operands]
        for copy, x in zip(copies, operands):
            self.assign(copy, x)
        result = anchored(node.shape, node.dtype)
        call = Apply(node.primitive, tuple(map(everything, copies)), node.dtype)
        self.add((), Statement(everything(result), call), on_host=True)
        self.result.exits.append(self.nests[-1])
        return result

    def write_checks(self) -> None:
        passed, lowest = (
            Formula((), INT64, lambda _, value=value: Literal.of(value, INT64))  # type: ignore[misc]
            for value in (PASSED, PASSED + 1)
        )
        witnesses = []
        for check in self.graph.checks:
            self.source = check.source
            holds, witness = (self.formulas[operand] for operand in check.operands)
            witness = self.elementwise(p.Cast(INT64), INT64, witness)
            witness = self.elementwise(p.Maximum(), INT64, witness, lowest)
            witness = self.elementwise(p.Where(), INT64, holds, passed, witness)
            witnesses.append(self.reduce(Combine.MAX, range(len(witness.factors)), witness))
        worst = [Access(self.fixture(np.array(PASSED)), ()) for _ in witnesses]
        failed = Access(self.fixture(np.array(0)), ())
        for target, witness in zip(worst, witnesses):
            value = witness.at(witness.factors)  # type: ignore[arg-type]
            self.add((), Statement(target, value))
            fails = Apply(p.Less(), (Literal.of(PASSED, INT64), value), BOOL)
            flag = Apply(p.Cast(INT64), (fails,), INT64)
            self.add((), Statement(failed, flag, Combine.MAX, fresh=target is worst[0]))
        self.result.exits += self.nests[-1:] if witnesses else []

    def prepare_store(self, position: int, node: Node) -> Callable[[], None]:
        if not node.type.size or node.primitive == Input(position, node.type):
            return lambda: None
        self.source = node.source
        self.result.stores.add(self.inputs[position])
        target = stored(self.inputs[position], node.shape)
        edit = node.primitive if node in self.in_place else None
        values = [self.snapshot(x) for x in (node.operands[1:] if edit else [node])]

        def commit() -> None:
            self.source = node.source
            if isinstance(edit, p.Update | p.Scatter):
                self.edit(edit, target, values, fresh=False)
            else:
                self.assign(target, *values)  # type: ignore[arg-type]

        return commit

    def snapshot(self, node: Node) -> Formula:
        """The node's value, in memory that no store changes."""
        x = self.reusable(self.formulas[node])
        element = x.at(loops_over(x.factors)[1])
        return self.store(x) if isinstance(element, Access) and element.buffer.row_major else x


def _read_in_passing(graph: Graph) -> set[Node]:
    """The nodes whose every user reads each element at most once, so needs none in memory."""
    found = set(graph.nodes) - {*graph.outputs, *graph.stores.values()}
    for user in reversed(graph.nodes):
        for operand in user.operands:
            if isinstance(user.primitive, p.View):
                passes = user in found and user.type.size <= operand.type.size
            else:
                passes = isinstance(user.primitive, p.Elementwise | p.Reduce | p.Require)
                passes = passes and user.type.size <= operand.type.size
            if not passes:
                found.discard(operand)
    return found


def _external(type_: TensorType, slot: int) -> Buffer:
    shape = tuple(size for size in type_.shape if size != 1)
    return Buffer(shape, type_.dtype, slot, row_major=True)


def _row(table: Formula, axis: int, index: Expr, before: Point, after: Point) -> Access:
    """The element of `table` whose position along `axis` is the value of `index`."""
    rows = table.shape[axis]
    lookup = Lookup(rows, index)
    element = table.access((*before, coordinate_of(Index.of(lookup), rows), *after))
    # Where the position does not move the address, as in a table of one row, it is still checked.
    return element if lookup in element.lookups else replace(element, guards=(lookup,))
