"""Collects nests: puts formulas into memory, and redirects sums into other buffers."""

from __future__ import annotations

import itertools
import math
from collections import Counter, defaultdict
from dataclasses import replace
from typing import Any

import numpy as np

from treadle.compiler.loops.formulas import (
    Digit,
    Formula,
    common_factors,
    loops_over,
    shared_dimensions,
    stored,
    unfactored,
    viewed,
)
from treadle.compiler.loops.nests import Access, Buffer, Nest, Statement, Var
from treadle.core.primitives import Combine, Expand, Reshape, Shape, View, Window


class NestBuilder:
    """The nests so far, in order. `source` is the user's line, which each new nest is given."""

    multiplies_pairs = False

    def __init__(self) -> None:
        self.nests: list[Nest] = []
        self.source = ""
        self._writers: dict[Buffer, list[int]] = defaultdict(list)
        self._not_sums: set[Buffer] = set()
        self._widened: dict[Buffer, Formula] = {}

    def add(self, variables: tuple[Var, ...], statement: Statement, on_host: bool = False) -> None:
        """Appends a nest of one statement."""
        if statement.combine is not Combine.ADD:
            self._not_sums.add(statement.target.buffer)
        self._writers[statement.target.buffer].append(len(self.nests))
        self.nests.append(Nest(variables, (statement,), self.source, on_host))

    def allocate(
        self, shape: Shape, dtype: np.dtype[Any], dimensions: Shape | None = None
    ) -> Formula:
        """A tensor of `shape` in a new buffer, which has these `dimensions` if they are given."""
        sizes = shape if dimensions is None else dimensions
        buffer = Buffer(tuple(size for size in sizes if size != 1), dtype)
        return stored(buffer, shape).owning(buffer)

    def assign(
        self, target: Formula, value: Formula, combine: Combine = Combine.SET, fresh: bool = False
    ) -> None:
        """Writes `value` to `target`, a view of a buffer that splits its axes no finer."""
        variables, point = loops_over(value.factors)
        self.add(variables, Statement(target.access(point), value.at(point), combine, fresh))

    def store(self, x: Formula, dimensions: Shape | None = None) -> Formula:
        """Computes `x` into a new buffer, by default with a dimension for each of its factors."""
        result = self.allocate(x.shape, x.dtype, x.dimensions if dimensions is None else dimensions)
        self.assign(result, x)
        return result

    def flattened(self, x: Formula) -> Formula:
        """`x` with no factored axis, which takes a copy if it has one."""
        return x if x.factors == unfactored(x.shape) else self.store(x, x.shape)

    def reusable(self, x: Formula) -> Formula:
        """`x` as a plain load, for a reader that takes each element many times."""
        if not x.operations:
            return x
        if (narrow := x.narrow) is not None and (self.multiplies_pairs or not narrow.operations):
            return self.reusable(narrow).widened()
        return self.store(x)

    def widened_in_memory(self, x: Formula) -> Formula | None:
        """`x` read from a float32 copy of the buffer that it widens, if it is no smaller.

        So overlapping windows, and the products that share an operand, widen each element once.
        """
        if (narrow := x.narrow) is None or not isinstance(load := narrow.element, Access):
            return None
        source = load.buffer
        if math.prod(source.shape) > math.prod(x.shape):
            return None
        if source not in self._widened:
            self._widened[source] = self.store(stored(source, source.shape).widened())
        copy = self._widened[source].owned
        assert copy is not None
        return replace(
            narrow, dtype=x.dtype, at=lambda point: replace(narrow.access(point), buffer=copy)
        )

    def view(self, view: View, x: Formula) -> Formula:
        """The formula of a view. `x` is stored first if the view repeats it, or cannot index it."""
        if isinstance(view, Expand) or (isinstance(view, Window) and view.size > view.step):
            x = self.reusable(x)
        if (result := viewed(view, x)) is not None:
            return result
        if isinstance(view, Reshape):
            buffer = self.allocate(x.shape, x.dtype, shared_dimensions(x.dimensions, view.shape))
            assert buffer.owned is not None
            self.assign(buffer, x)
            return stored(buffer.owned, view.shape)
        return self.view(view, self.flattened(x))

    def first_write_of_sum(self, x: Formula) -> int | None:
        """The position of the first nest that writes `x`, if it owns a buffer that is a sum."""
        if x.owned is None or x.owned in self._not_sums:
            return None
        return self._writers[x.owned][0]

    def set_disjoint_parts(self) -> None:
        """Turns a sum of slices that tile a buffer, like the gradient of `chunk`, into stores."""
        for buffer, positions in self._writers.items():
            nests = [self.nests[position] for position in positions]
            is_sum = buffer not in self._not_sums and nests[0].statements[0].fresh
            if is_sum and _are_slabs(nests, buffer):
                for position, nest in zip(positions, nests):
                    self.nests[position] = nest.with_statement(combine=Combine.SET, fresh=False)

    def redirect(self, total: Formula, target: Formula, fresh: bool) -> bool:
        """Makes the nests that add up `total` add into `target` instead, if their indices can."""
        assert total.owned is not None
        if any(common_factors(a, b) != a for a, b in zip(total.factors, target.factors)):
            return False
        variables, point = loops_over(total.factors)
        dimension_of = total.access(point).dimension_of
        if len(dimension_of) < len(variables):
            return False
        for position in self._writers.pop(total.owned):
            nest = self.nests[position]
            (statement,) = nest.statements
            written = iter(statement.target.indices[dimension_of[v]] for v in variables)
            moved = tuple(tuple(Digit(next(written), size) for size in f) for f in total.factors)
            access = replace(target.access(moved), guards=statement.target.guards)
            self.nests[position] = nest.with_statement(
                target=access, fresh=fresh and statement.fresh
            )
            self._writers[access.buffer].append(position)
        return True


def _are_slabs(nests: list[Nest], buffer: Buffer) -> bool:
    """Whether they write each element of the buffer once, in slabs along one dimension."""
    if len(nests) < 2 or sum(nest.points for nest in nests) != math.prod(buffer.shape):
        return False
    boxes = []
    for nest in nests:
        (target,) = nest.writes
        is_box = all([c for _, c in terms] in ([], [1]) for terms, _ in target.indices)
        if not is_box or Counter(target.axes) != Counter(nest.variables) or target.lookups:
            return False
        boxes.append(
            [(at, at + math.prod(axis.extent for axis, _ in terms)) for terms, at in target.indices]
        )
    return any(
        all(first[1] <= second[0] for first, second in itertools.pairwise(sorted(spans)))
        for spans in zip(*boxes)
    )
