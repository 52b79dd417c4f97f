"""Each kind of primitive as a formula, or as nests where it needs loops of its own."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from treadle.compiler.loops.builder import NestBuilder
from treadle.compiler.loops.formulas import (
    GATHER_OPERATIONS,
    Digit,
    Factors,
    Formula,
    Point,
    broadcast_point,
    common_factors,
    coordinate_of,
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
    Statement,
    Var,
)
from treadle.core import primitives as p
from treadle.core.primitives import Combine, Shape, TensorType

FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)

SHORTEST_ODD_PAIRED = 31  # A shorter odd sum of bfloat16 does not repay its padded copies.
LONGEST_FLOAT32_SUM = 1024  # A longer running total drifts, so it is kept in float64.


class Operations(NestBuilder):
    """A method for each family of primitives, from its operands' formulas to its result's."""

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
        """Fuses the primitive into its reader. An operand that is broadcast is stored first."""
        distinct = {id(x): x for x in given}
        order = [list(distinct).index(id(x)) for x in given]
        operands: Sequence[Formula] = list(distinct.values())
        splits = {x.factors for x in operands if x.factors or x.operations}
        if len(splits) <= 1:  # Nothing is broadcast but scalars that cost nothing to read.
            factors = splits.pop() if splits else ()
        else:
            shape = np.broadcast_shapes(*{x.shape for x in operands})
            size = math.prod(shape)
            operands, found = self.align(
                [x if math.prod(x.shape) == size else self.reusable(x) for x in operands],
                [range(-len(x.factors), 0) for x in operands],
            )
            factors = tuple([found[axis] for axis in range(-len(shape), 0)])

        def at(point: Point) -> Expr:
            values = [x.at(broadcast_point(point, x)) for x in operands]
            return Apply(primitive, tuple([values[i] for i in order]), dtype)

        operations = 1 + sum([x.operations for x in operands])
        return Formula(factors, dtype, at, operations, 1 + max([x.depth for x in operands]))

    def merged_sum(self, x: Formula, y: Formula) -> Formula | None:
        """Adds two sums by accumulating the later in the earlier one's buffer, if it can."""
        x_start, y_start = self.first_write_of_sum(x), self.first_write_of_sum(y)
        if x_start is None or y_start is None or x.shape != y.shape:
            return None
        earlier, later = (x, y) if x_start < y_start else (y, x)
        return earlier if self.redirect(later, earlier, fresh=False) else None

    def reduce(self, combine: Combine, axes: Sequence[int], x: Formula) -> Formula:
        """One nest that combines `x` along `axes`."""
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
        """One nest that sums the products. An outer product sums nothing, and stays a formula."""
        sizes = dict(zip(labels.left + labels.right, x.shape + y.shape))
        points = math.prod(sizes.values())
        summed = [size for label, size in sizes.items() if label not in labels.result]
        has_pairs = any(size % 2 == 0 or size >= SHORTEST_ODD_PAIRED for size in summed)
        in_pairs = self.multiplies_pairs and has_pairs and x.narrow and y.narrow

        def operand(z: Formula) -> Formula:
            if in_pairs:
                return self.reusable(z)
            if not z.operations or math.prod(z.shape) == points:
                return z
            return self.widened_in_memory(z) or self.store(z)

        (x, y), factors = self.align(
            [operand(x), operand(y)],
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
        total = Statement(target, product(where), Combine.ADD, fresh=True, is_contraction=True)
        self.add(variables, total)
        return result

    def scan(self, combine: Combine, axis: int, x: Formula) -> Formula:
        """Copies `x`, and then accumulates in place along a serial loop."""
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
        """A nest for each part, which writes it into its slice of the result."""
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
        is_stored = not x.operations and isinstance(x.element, Access)
        return x if is_stored and len(x.factors[axis]) <= 1 else self.store(x, x.shape)

    def gather(self, batch_axes: int, table: Formula, index: Formula) -> Formula:
        """A formula that loads from the table at a computed row."""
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
        return Formula(factors, table.dtype, at, GATHER_OPERATIONS + index.operations, depth)

    def edited_copy(self, edit: p.Update | p.Scatter, base: Formula, *rest: Formula) -> Formula:
        """The result of an update or a scatter.

        It reuses `base`'s buffer if nothing else has that.
        """
        zero = Literal.of(0, base.dtype)
        fresh = edit.combine is Combine.ADD and base.element == zero
        if fresh:
            base = self.allocate(base.shape, base.dtype)
        elif base.owned is None or base.factors != unfactored(base.shape):
            base = self.store(base, base.shape)
        self.edit(edit, base, rest, fresh)
        return base

    def edit(
        self, edit: p.Update | p.Scatter, base: Formula, rest: Sequence[Formula], fresh: bool
    ) -> None:
        """Applies an update or a scatter to `base` in place. `rest` are its other operands."""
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

    def on_host(
        self, primitive: p.Primitive, type_: TensorType, operands: list[Formula]
    ) -> Formula:
        """A host call, for a primitive that has no nest. Its operands and result are row-major."""

        def row_major_buffer(shape: Shape, dtype: np.dtype[Any]) -> Formula:
            return stored(Buffer(shape, dtype, row_major=True), shape)

        def whole_access(x: Formula) -> Access:
            return x.access(loops_over(x.factors)[1])

        def row_major_operand(x: Formula) -> Access:
            if (run := _consecutive_run(x)) is not None:
                run.buffer.row_major = True
                return run
            copy = row_major_buffer(x.shape, x.dtype)
            self.assign(copy, x)
            return whole_access(copy)

        accesses = tuple(map(row_major_operand, operands))
        result = row_major_buffer(*type_)
        call = Apply(primitive, accesses, type_.dtype)
        self.add((), Statement(whole_access(result), call), on_host=True)
        return result


def _consecutive_run(x: Formula) -> Access | None:
    """`x` with a variable for each axis, if it lies in row-major order in a flat arena buffer."""
    variables, point = loops_over(x.factors)
    match x.at(point):
        case Access(Buffer(slot=None) as buffer, [Index(terms, offset)], []) if x.shape:
            if len(terms) == len(variables) and set(terms) == set(_row_major(variables)):
                return Access(buffer, (Index(_row_major([*map(Var, x.shape)]), offset),))
    return None


def _row_major(variables: Sequence[Var]) -> tuple[tuple[Var, int], ...]:
    extents = [variable.extent for variable in variables]
    return tuple((v, math.prod(extents[i + 1 :])) for i, v in enumerate(variables))


def _row(table: Formula, axis: int, index: Expr, before: Point, after: Point) -> Access:
    """The element of `table` whose position along `axis` is the value of `index`."""
    rows = table.shape[axis]
    lookup = Lookup(rows, index)
    element = table.access((*before, coordinate_of(Index.of(lookup), rows), *after))
    # Where the position does not move the address, as in a table of one row, it is still checked.
    return element if lookup in element.lookups else replace(element, guards=(lookup,))
