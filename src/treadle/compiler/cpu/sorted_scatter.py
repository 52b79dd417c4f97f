"""Scatters long rows into a table that is short enough for many of them to meet.

In the order of their indices, each row would take a table row through the cache, in and out. So
the kernel first sorts the indices by counting. Then a strip of a table row stays in registers while
all of its terms are added, and those come from a strip of the tile, which stays in cache. The sort
is stable, so each element gets its terms in the same order as without it.
"""

from __future__ import annotations

import itertools

from llvmlite import ir

from treadle.compiler.codegen import instructions as code
from treadle.compiler.codegen.instructions import INT64
from treadle.compiler.codegen.values import INT32, Value, select
from treadle.compiler.cpu import table
from treadle.compiler.cpu.emit import Emitter, Span
from treadle.compiler.cpu.templates import Sorted
from treadle.compiler.schedule import tuning


class _Integers:
    """An array of 32-bit integers, which are read and written as 64-bit ones."""

    def __init__(self, builder: ir.IRBuilder, workspace: ir.Value, first: int) -> None:
        self.builder, self.start = builder, code.advance(builder, workspace, first * INT32.itemsize)

    def __getitem__(self, index: Value) -> Value:
        return code.load(self.builder, self._place(index), INT32).astype(INT64)

    def __setitem__(self, index: Value, value: Value) -> None:
        code.store(value.astype(INT32), self._place(index))

    def _place(self, index: Value) -> ir.Value:
        return code.advance(self.builder, self.start, index * INT32.itemsize)


class SortingEmitter(Emitter):
    """Emits the sort, and then for each strip a loop over the table rows that have any terms."""

    def __init__(self, form: Sorted, frame: table.Frame) -> None:
        super().__init__(form.plain, frame)
        self.form, self.zero = form, frame.first_row.like(0)
        self.outer = [loop for loop in self.outer if loop not in form.loops]
        (self.choice,) = self.kernel.bounds_checks
        self.total = form.lengths[0]
        # The positions of the indices, sorted, and for each table row where its part of them ends.
        # Indices that are out of range go to one more row, which is left out in the end.
        self.positions, self.ends_of_rows, self.used_rows = (
            _Integers(self.builder, frame.pointers[-1], first)
            for first in itertools.accumulate(form.lengths[:-1], initial=0)
        )
        self.used = self.zero

    def run(self) -> None:
        self.sort()
        code.when(self.used > 0, [], super().run)

    def sort(self) -> None:
        """Fills the three arrays, and counts the rows that are `used`."""
        rows, ends = self.choice.extent, self.ends_of_rows

        def row_at(position: Value) -> Value:
            self.known = {}
            self.go_to(position)
            row, is_inside = self.position(self.choice, self.origin)
            return select(is_inside, row, rows)

        def count(position: Value, _: object) -> None:
            ends[row_at(position)] += 1

        def start_row(row: Value, carried: list[Value]) -> list[Value]:
            (start, used), length = carried, ends[row]
            ends[row], self.used_rows[used] = start, row
            return [start + length, used + (length > 0).astype(INT64)]

        def place(position: Value, _: object) -> None:
            entry = ends[row := row_at(position)]
            self.positions[entry], ends[row] = position, entry + 1

        code.clear(self.builder, ends.start, self.zero.like((rows + 1) * INT32.itemsize))
        code.repeat(self.zero, self.total, 1, [], count, is_opaque=True)
        ends[self.zero.like(rows)], self.used = code.repeat(
            self.zero, rows, 1, [self.zero] * 2, start_row, is_opaque=True
        )
        code.repeat(self.zero, self.total, 1, [], place, is_opaque=True)
        self.known, self.spans = {}, {}

    def go_to(self, position: Value) -> None:
        """Sets the loops over the indices to the index at this position."""
        rest = position.view("u8")
        for loop in self.form.loops:
            extent = self.kernel.extents[loop]
            counter = rest if loop == self.form.loops[-1] else rest % extent
            self.spans[loop], rest = Span(counter.view(INT64), 1), rest / extent

    def map(self, _: list[Value]) -> list[Value]:
        """Emits all the additions to one strip of the table."""
        (write,), points, outside = self.kernel.writes, list(self.points(self.outer)), self.known
        first_row = write.address._replace(indirections=())
        strip = [self.locate(first_row, point, self.width)[:2] for point in points]

        def strip_of(row: Value) -> list[tuple[ir.Value, Value | None]]:
            distance = row * self.choice.stride
            return [(code.advance(self.builder, at, distance), mask) for at, mask in strip]

        def add_terms(entry: Value, totals: list[Value]) -> list[Value]:
            self.known = dict(outside)
            self.go_to(self.positions[entry])
            return [self.add_term(total, point) for total, point in zip(totals, points)]

        def one_row(number: Value, carried: list[Value]) -> list[Value]:
            later = number + tuning.SORTED_ROWS_AHEAD
            for at, _ in strip_of(self.used_rows[select(later < self.used, later, number)]):
                code.prefetch(self.builder, at, to_write=True)
            row, dtype = self.used_rows[number], write.address.dtype
            places, end = strip_of(row), self.ends_of_rows[row]
            totals = [code.load(self.builder, at, dtype, self.width, mask) for at, mask in places]
            totals = code.repeat(carried[0], end, 1, totals, add_terms, is_opaque=True)
            for total, (at, mask) in zip(totals, places):
                code.store(total, at, mask)
            return [end]

        code.repeat(self.zero, self.used, 1, [self.zero], one_row, is_opaque=True)
        self.known = outside
        for loop in self.form.loops:
            del self.spans[loop]
        return []
