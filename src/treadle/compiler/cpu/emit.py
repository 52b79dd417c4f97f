"""Writes a kernel's loops in LLVM IR. One emitter serves every kind of nest.

Each loop advances by a block: several iterations, or several vectors of them, written out. Within
a block each value is computed once for the iterations that share it, which is what makes a
contraction load a few operands for many multiply-adds. What a loop cannot change is computed
before it. The last vector of a loop is masked, so nothing is touched out of bounds.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from treadle.compiler.codegen import elementwise
from treadle.compiler.codegen import instructions as code
from treadle.compiler.codegen.emitter import KernelEmitter, Point
from treadle.compiler.codegen.instructions import INT64
from treadle.compiler.codegen.values import BOOL, Value, constant, select
from treadle.compiler.cpu import table
from treadle.compiler.cpu.blocking import is_alternate
from treadle.compiler.cpu.templates import Loops
from treadle.compiler.loops.kernels import Address, AffineIndex, Indirection, Write
from treadle.compiler.loops.nests import COMBINERS
from treadle.compiler.schedule import tuning
from treadle.core.primitives import Combine

# Strength reduction would take 40% of LLVM's time, and make these loops no faster.
_repeat = functools.partial(code.repeat, is_opaque=True)


class Span(NamedTuple):
    """The part of a loop that the current block covers."""

    start: Value | int
    copies: int
    tail: int | Value = 0  # How many lanes of the last vector are in use if not all, or a mask.


class Emitter(KernelEmitter):
    """Emits the loops of one kernel. `spans` has the loops that the builder is now inside."""

    def __init__(self, form: Loops, frame: table.Frame) -> None:
        kernel, blocking = form.kernel, form.blocking
        super().__init__(kernel, frame.first_row.builder, blocking.width)
        self.blocking, self.lane = blocking, kernel.lane
        self.first_row, self.is_first_tile, self.pointers, sizes = frame
        self.loops = form.loops
        self.ends: list[Value | int] = []
        self.tails: list[Value | int] = []
        for end, _, _, tail in form.loops:
            self.ends.append(next(sizes) if end is None else end)
            self.tails.append(code.mask_of(next(sizes), blocking.width) if tail is None else tail)
        self.outer = [loop for loop in blocking.order if loop not in kernel.reduced]
        self.inner = [loop for loop in blocking.order if loop in kernel.reduced]
        self.origin: Point = (0,) * len(kernel.extents)
        self.spans: dict[int, Span] = {}
        self.reduction_start: Value | None = None

    def run(self) -> None:
        """Emits the whole kernel. A long sum goes one reduction block at a time."""

        def whole_result(reduction_start: Value | None = None, _: object = None) -> None:
            self.reduction_start = reduction_start
            self.nest(self.outer, [], self.reduce if self.inner else self.map)

        if self.blocking.reduction_block is None:
            whole_result()
        else:
            end = self.ends[self.inner[0]]
            _repeat(self.first_row.like(0), end, self.blocking.reduction_block, [], whole_result)

    # Loops.

    def unit(self, loop: int) -> int:
        """How far one unrolled copy advances a loop."""
        return self.width if loop == self.lane else 1

    def nest(
        self, loops: Sequence[int], carried: list[Value], body: Callable[[list[Value]], list[Value]]
    ) -> list[Value]:
        """Emits `loops`, outermost first, around `body`. `carried` are the loop-carried values."""
        if not loops:
            return body(carried)
        loop, count = loops[0], self.blocking.counts[loops[0]]
        _, may_be_empty, last, _ = self.loops[loop]
        end, step = self.ends[loop], count * self.unit(loop)

        def block(span: Span, carried: list[Value]) -> list[Value]:
            outside = self.known
            self.known, self.spans[loop] = dict(outside), span
            carried = self.nest(loops[1:], carried, body)
            self.known = outside
            del self.spans[loop]
            return carried

        def full_block(start: Value, carried: list[Value]) -> list[Value]:
            return block(Span(start, count), carried)

        def full_blocks() -> list[Value]:
            return _repeat(self.first_row.like(0), end, step, carried, full_block)

        def last_block() -> list[Value]:
            return block(Span(end, last, self.tails[loop]), carried)

        self.hoist()
        if self.reduction_start is not None and loop == self.inner[0]:
            stop = self.reduction_start + (self.blocking.reduction_block or 0)
            stop = select(stop < end, stop, end)
            carried = _repeat(self.reduction_start, stop, step, carried, full_block)
            return code.when(stop.equals(end), carried, last_block) if last else carried
        if isinstance(end, Value):
            carried = code.when(end > 0, carried, full_blocks) if may_be_empty else full_blocks()
        elif end > step:
            carried = full_blocks()
        elif end:
            carried = block(Span(0, count), carried)
        return last_block() if last else carried

    def hoist(self) -> None:
        """Emits the operations that the loops still to be entered cannot change."""
        for number, loops in enumerate(self.kernel.loops_of):
            if all(loop in self.spans for loop in loops):
                for point in self.points(loops):
                    self.value(number, point)

    def points(self, loops: Iterable[int]) -> Iterator[Point]:
        """The current block's iterations along these loops."""
        order = sorted(loops, key=lambda loop: loop in self.blocking.held)
        point = [0] * len(self.kernel.extents)
        for copies in itertools.product(*(range(self.spans[loop].copies) for loop in order)):
            for loop, copy in zip(order, copies):
                point[loop] = copy
            yield tuple(point)

    def if_in_bounds(self, carried: list[Value], body: Callable[[], list[Value]]) -> list[Value]:
        """Skips the block when the row that it gathers or scatters is an empty slot."""
        self.look_ahead()
        if not self.kernel.bounds_checks or "checked" in self.known:
            return body()
        present = [self.position(each, self.origin)[1] for each in self.kernel.bounds_checks]
        self.known["checked"] = self.kernel.bounds_checks
        return code.when(functools.reduce(operator.and_, present), carried, body)

    def look_ahead(self) -> None:
        """Prefetches the rows of a large table that a later iteration will look up."""
        for address, loop, distance in self.blocking.look_aheads:
            outside, span = self.known, self.spans[loop]
            later = self.first_row.like(distance) + span.start
            end = self.ends[loop]
            assert isinstance(end, int)
            last = end + self.loops[loop].last - span.copies
            self.known, self.spans[loop] = {}, Span(select(later < last, later, last), span.copies)
            places = [self.locate(address, point, 1)[0] for point in self.points(self.spans)]
            if (lane := self.lane) is not None:  # The row may end some way into another line.
                tail = self.spans[lane].tail
                assert isinstance(tail, int)
                reach = ((tail or self.width) - 1) * address.strides[lane]
                places.append(code.advance(self.builder, places[-1], reach))
            for place in places:
                code.prefetch(self.builder, place, to_write=address not in self.kernel.operations)
            self.known, self.spans[loop] = outside, span

    # Statements.

    def map(self, _: list[Value]) -> list[Value]:
        """Emits the body of a kernel that reduces nothing."""

        def write_all() -> list[Value]:
            for point in self.points(self.outer):
                values = [self.vector(write.value, point) for write in self.kernel.writes]
                for write, value in zip(self.kernel.writes, values):
                    self.write(write, {point: value})
                    if write.address in self.kernel.operations and self.width > 1:
                        # Other cores have read what is updated in place, and must give it up.
                        here = self.locate(write.address, point, 1)[0]
                        ahead = code.advance(self.builder, here, tuning.UPDATE_AHEAD_BYTES)
                        code.prefetch(self.builder, ahead, to_write=True)
            return []

        return self.if_in_bounds([], write_all)

    def reduce(self, _: list[Value]) -> list[Value]:
        """Emits the reduced loops for a block of results, and then writes those."""
        (write,) = self.kernel.writes
        results = list(self.points(self.outer))
        # Along the lanes, each vector of a block has an accumulator of its own.
        across = self.lane if self.lane in self.inner else None
        copies = 1 if across is None else self.blocking.counts[across]
        first_of = {point: i * copies for i, point in enumerate(results)}

        def accumulate(totals: list[Value]) -> list[Value]:
            totals = list(totals)
            for point in self.points(self.spans):
                result = tuple(0 if loop in self.inner else i for loop, i in enumerate(point))
                i = first_of[result] + (0 if across is None else point[across])
                total = self.add_term(totals[i], point)
                mask = None if across is None else self.mask(point)
                totals[i] = total if mask is None else select(mask, total, totals[i])
            return totals

        if write.is_sink and across is None:
            # Another core read these lines last. Fetching them back overlaps with the sum.
            for point in results:
                code.prefetch(self.builder, self.locate(write.address, point, 1)[0], to_write=True)
        totals = self.nest(
            self.inner,
            [self.identity()] * (len(results) * copies),
            lambda totals: self.if_in_bounds(totals, lambda: accumulate(totals)),
        )
        if across is not None:
            groups = (totals[i : i + copies] for i in first_of.values())
            vectors = [functools.reduce(self.combine, group) for group in groups]
            totals = _across_lanes(vectors, self.combine)
        self.write(write, dict(zip(results, totals)))
        return []

    def write(self, write: Write, results: dict[Point, Value]) -> None:
        """Stores results, combined with what is in memory unless that is to be ignored."""
        places = [self.locate(write.address, at, value.lanes) for at, value in results.items()]
        values = list(results.values())

        def with_old(value: Value, pointer: ir.Value, mask: Value | None) -> Value:
            old = code.load(self.builder, pointer, value.dtype, value.lanes, mask)
            return elementwise.emit(COMBINERS[write.combine], [old, value])

        def all_with_old() -> list[Value]:
            return [with_old(value, *place[:2]) for value, place in zip(values, places)]

        if write.fresh and (begun := self.has_begun(write)):
            values = code.when(begun, values, all_with_old)
        for value, (pointer, mask, _) in zip(values, places):
            # One at a time, since the elements of a sum that is not fresh may overlap.
            adds = write.combine is not Combine.SET and not write.fresh
            code.store(with_old(value, pointer, mask) if adds else value, pointer, mask)

    def has_begun(self, write: Write) -> Value | None:
        """Whether an earlier tile or reduction block has written a fresh sum. None if never."""
        reasons = [~self.is_first_tile] if write.is_sink else []
        reasons += [self.reduction_start > 0] if self.reduction_start else []
        return functools.reduce(operator.or_, reasons) if reasons else None

    # Values.

    def index(self, index: AffineIndex, point: Point, lanes: int) -> Value:
        moving, fixed = self.distance(index.strides, point)
        first = self.first_row * index.row_stride + (index.offset + fixed)
        return self.spread(first if moving is None else first + moving, index.strides, lanes)

    def load(self, address: Address, point: Point, lanes: int) -> Value:
        if lanes > 1 and self.lane is not None and is_alternate(address, self.lane):
            start = self.locate(address, point, 1)[0]
            return _load_alternate(self.builder, start, address.dtype, lanes, self.mask(point))
        pointer, mask, present = self.locate(address, point, lanes)
        value = code.load(self.builder, pointer, address.dtype, lanes, mask)
        return value if present is None else select(present, value, 0)

    # Addresses.

    def locate(
        self, address: Address, point: Point, lanes: int
    ) -> tuple[ir.Value, Value | None, Value | None]:
        """A pointer (or one for each lane), the lanes in use, and whether its row is present."""
        moving, fixed = self.distance(address.strides, point)
        pointer = self.pointers[address.pointer]
        if moving is not None:
            key = address.pointer, moving
            if key not in self.known:
                self.known[key] = code.advance(self.builder, pointer, moving)
            pointer = self.known[key]
        present, per_lane = None, None
        for indirection in address.indirections:
            row, inside = self.position(indirection, point)
            if indirection not in self.known.get("checked", ()):
                row = row * inside.astype(INT64)  # LLVM would turn a choice into a branch.
                if present is not None:
                    inside = inside.splat(lanes) & present.splat(lanes)
                present = inside
            distance = row * indirection.stride
            if row.lanes == 1:
                pointer = code.advance(self.builder, pointer, distance)
            else:
                per_lane = distance if per_lane is None else per_lane + distance
        pointer = code.advance(self.builder, pointer, fixed)
        if lanes == 1 or self.lane is None:
            return pointer, None, present
        mask = self.mask(point)
        if per_lane is None and address.strides[self.lane] == address.dtype.itemsize:
            return pointer, mask, present
        distances = self.spread(self.first_row.like(0), address.strides, lanes)
        distances = distances if per_lane is None else distances + per_lane
        mask = mask or constant(self.builder, True, BOOL, lanes)
        return code.advance(self.builder, pointer, distances), mask, present

    def position(self, indirection: Indirection, point: Point) -> tuple[Value, Value]:
        """The row that an indirection names, and whether it is in range."""
        row = self.value(indirection.value, point).astype(INT64)
        if indirection.from_first_row:
            row = row - self.first_row
        return row, row.view("u8") < indirection.extent

    def counter(self, loop: int, copy: int) -> tuple[Value | int, int]:
        """Where a copy of the block is in its loop, as the block's start and a constant."""
        return self.spans[loop].start, copy * self.unit(loop)

    def distance(self, strides: Sequence[int], point: Point) -> tuple[Value | None, int]:
        """The sum of counters times strides: the part known only at run time, and the rest."""
        fixed, terms = 0, []
        for loop, stride in enumerate(strides):
            if stride:
                start, offset = self.counter(loop, point[loop])
                fixed += offset * stride
                if isinstance(start, int):
                    fixed += start * stride
                else:
                    terms.append((start, stride))
        key = tuple(terms)
        if terms and key not in self.known:
            self.known[key] = functools.reduce(operator.add, (x * stride for x, stride in terms))
        return self.known.get(key), fixed

    def spread(self, first: Value, strides: Sequence[int], lanes: int) -> Value:
        """`first` in lane zero, and one stride of the lane loop more in each next lane."""
        if lanes == 1 or self.lane is None:
            return first
        steps = [i * strides[self.lane] for i in range(lanes)]
        return first.splat(lanes) + code.vector_of(self.builder, steps, INT64)

    def mask(self, point: Point) -> Value | None:
        """The lanes in use at this point, or None if all are."""
        assert self.lane is not None
        _, count, tail = self.spans[self.lane]
        if not tail or point[self.lane] < count - 1:
            return None
        if isinstance(tail, Value):
            return tail
        return code.vector_of(self.builder, [i < tail for i in range(self.width)], BOOL)


def _load_alternate(
    builder: ir.IRBuilder, start: ir.Value, dtype: np.dtype[Any], lanes: int, mask: Value | None
) -> Value:
    """Every other element, from two vectors. The second ends on the last element that is wanted."""
    halves = []
    for first in (0, lanes - 1):
        own = None
        if mask is not None:
            order = [lanes if i % 2 else i // 2 for i in range(first, first + lanes)]
            own = code.shuffle(mask, mask.like(False), order)
        pointer = code.advance(builder, start, first * dtype.itemsize)
        halves.append(code.load(builder, pointer, dtype, lanes, own))
    return code.shuffle(halves[0], halves[1], [2 * i + (2 * i >= lanes) for i in range(lanes)])


def _across_lanes(vectors: list[Value], combine: Callable[[Value, Value], Value]) -> list[Value]:
    """Combines the lanes of each vector, by halves. The halves of two vectors share one."""
    places = [(number, 0) for number in range(len(vectors))]  # Each result's vector and first lane.
    half = vectors[0].lanes // 2
    while half:
        width = vectors[0].lanes
        lanes = range(max(half, 2) if len(places) == 1 else width)  # A lone vector narrows.
        lower = [width + i - half if i & half else i for i in lanes]
        orders = lower, [i + half for i in lower]
        pairs = itertools.zip_longest(vectors[::2], vectors[1::2], fillvalue=vectors[-1])
        vectors = [combine(*(code.shuffle(*pair, order) for order in orders)) for pair in pairs]
        places = [(number // 2, lane + half * (number % 2)) for number, lane in places]
        half //= 2
    builder, dtype = vectors[0].builder, vectors[0].dtype
    found = (builder.extract_element(vectors[i].llvm, code.I32(lane)) for i, lane in places)
    return [Value(builder, result, dtype, 1) for result in found]
