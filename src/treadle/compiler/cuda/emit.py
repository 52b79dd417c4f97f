"""Writes a task as a function that every thread of a block calls.

The block goes through the results a patch at a time. Where a patch hangs over the end of a loop,
a thread repeats an iteration and keeps nothing, so no access is out of bounds. One with no work at
all stays with its warp if there are shuffles to come, and otherwise touches nothing.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from treadle.compiler.codegen import instructions as code
from treadle.compiler.codegen.emitter import KernelEmitter, Point
from treadle.compiler.codegen.instructions import INT64
from treadle.compiler.codegen.values import Value, select
from treadle.compiler.cuda import hardware, products
from treadle.compiler.cuda.hardware import INT32, WARP, WARP_BITS
from treadle.compiler.cuda.mapping import Task, inner_loops, map_threads, outer_loops, patches
from treadle.compiler.loops.kernels import Address, AffineIndex, Write, inputs_of

_INT32_LIMIT = 1 << 30  # Offsets below this cannot overflow 32 bits when two are added.


class Place(NamedTuple):
    """A copy's position in its loop is `moving + fixed`. It counts only if it is `inside`."""

    moving: Value
    fixed: int
    inside: Value | None


def emit(module: ir.Module, name: str, task: Task, types: list[ir.Type]) -> ir.Function:
    """Defines the function for a task.

    Its arguments are the tile's first row (or the patch's number, if the task is spread), the
    thread's number, and the pointers.
    """
    builder, (start, thread, *pointers) = code.define(
        module, name, ir.FunctionType(ir.VoidType(), types)
    )
    builder.function.linkage = "internal"
    builder.function.attributes.add("convergent")
    if task.product:
        products.emit(task.product, start, start.holding(thread, INT32), pointers)
    else:
        _Emitter(task, start, start.holding(thread, INT32), pointers).run()
    builder.ret_void()
    return builder.function


class _Emitter(KernelEmitter):
    """Emits one thread's share of a task. `places` has its position in each loop entered."""

    def __init__(self, task: Task, start: Value, thread: Value, pointers: list[ir.Value]) -> None:
        super().__init__(task.kernel, start.builder)
        self.task, self.mapping = task, map_threads(task)
        self.start, self.pointers = start, pointers
        self.outer, self.inner = outer_loops(self.kernel), inner_loops(self.kernel)
        bits = self.mapping.bits
        self.shuffled_bits = [
            bit for bit, loop in enumerate(bits[:WARP_BITS]) if loop in self.inner
        ]
        self.thread = thread.astype(self.index_type())
        self.write_conditions: dict[int, Value] = {}  # What a write through a pointer depends on.
        self.places: dict[int, list[Place]] = {}

    def index_type(self) -> np.dtype[Any]:
        """The type of offsets: 32 bits if they fit, since 64-bit arithmetic takes twice as long."""
        kernel = self.kernel
        walks = [x.strides for x in kernel.operations if isinstance(x, Address | AffineIndex)]
        walks += [write.address.strides for write in kernel.writes]
        reach = [sum(abs(s) * n for s, n in zip(strides, kernel.extents)) for strides in walks]
        return INT32 if max(*reach, *kernel.extents, patches(self.task)) < _INT32_LIMIT else INT64

    # Loops.

    def run(self) -> None:
        """Emits the whole task, for the threads that have work."""
        count, first = patches(self.task), self.thread.like(0)
        working = max(1 << len(self.mapping.bits), WARP if self.shuffled_bits else 1)
        conditions = [self.thread < working]
        if self.task.stores:
            may_store = code.load(self.builder, self.pointers[-1]).equals(0)
            # LLVM moves loads into the branch that uses them, so one branch for all is best.
            if all(write.address.pointer in self.task.stores for write in self.kernel.writes):
                conditions.append(may_store)
            else:
                self.write_conditions = dict.fromkeys(self.task.stores, may_store)
        with self.builder.if_then(_all(conditions).llvm):
            if self.task.processors is not None:
                self.patch(self.start.astype(first.dtype))
            elif count > 1:
                code.repeat(first, count, 1, [], lambda number, _: self.patch(number))
            else:
                self.patch(first)

    def patch(self, number: Value) -> None:
        """Emits the work for the patch of results with this number."""
        rest = number.view(f"u{number.dtype.itemsize}")
        for loop in reversed(self.outer):
            trips = self.mapping.trips[loop]
            self.enter(loop, (rest % trips).view(number.dtype) * self.mapping.stride(loop))
            rest = rest / trips
        inside = self.inside(self.outer, (0,) * len(self.kernel.extents))
        if inside and not self.shuffled_bits:
            with self.builder.if_then(_all(inside).llvm):
                self.work()
        else:
            self.work()

    def work(self) -> None:
        for operation, loops in enumerate(self.kernel.loops_of):
            if self.inner and all(loop in self.outer for loop in loops):
                for point in self.points(loops):
                    self.value(operation, point)
        if self.kernel.reduced:
            self.reduce()
        else:
            self.nest(self.inner, [], self.map)

    def nest(
        self, loops: Sequence[int], carried: list[Value], body: Callable[[list[Value]], list[Value]]
    ) -> list[Value]:
        """Emits `loops`, outermost first, around `body`. `carried` are the loop-carried values."""
        if not loops:
            return body(carried)
        loop, outside = loops[0], self.known

        def trip(start: Value, carried: list[Value]) -> list[Value]:
            self.known = dict(outside)
            self.enter(loop, start)
            return self.nest(loops[1:], carried, body)

        extent, stride = self.kernel.extents[loop], self.mapping.stride(loop)
        carried = code.repeat(self.thread.like(0), extent, stride, carried, trip)
        self.known = outside
        return carried

    def enter(self, loop: int, start: Value) -> None:
        """Works out where this thread's copies lie, when the block is at `start`."""
        mapping, extent = self.mapping, self.kernel.extents[loop]
        own = [bit for bit, owner in enumerate(mapping.bits) if owner == loop]
        # Neighbouring bits move together.
        for shift, run in itertools.groupby(enumerate(own), lambda pair: pair[1] - pair[0]):
            start = start + (self.thread >> shift & sum(1 << place for place, _ in run))
        threads, last_start = 1 << len(own), (mapping.trips[loop] - 1) * mapping.stride(loop)
        self.places[loop] = []
        for offset in range(0, mapping.stride(loop), threads):
            place = Place(start, offset, None)
            if last_start + offset + threads > extent:
                inside = start < extent - offset
                # Its own first iteration is the only one that no other thread may be changing.
                spare = self.places[loop][0].moving if offset else extent - 1
                place = Place(select(inside, start + offset, spare), 0, inside)
            self.places[loop].append(place)

    def points(self, loops: Iterable[int]) -> Iterator[Point]:
        varying = set(loops)
        counts = [n if loop in varying else 1 for loop, n in enumerate(self.mapping.copies)]
        return itertools.product(*map(range, counts))

    def inside(self, loops: Iterable[int], point: Point) -> list[Value]:
        """The conditions under which a point is within the ends of these loops."""
        places = (self.places[loop][point[loop]] for loop in loops)
        return [place.inside for place in places if place.inside is not None]

    # Statements.

    def map(self, _: list[Value]) -> list[Value]:
        """Emits a body that reduces nothing. All loads come first, so that their waits overlap."""
        writes, points = self.kernel.writes, list(self.points(self.outer))
        for point, write in itertools.product(points, writes):
            for number in (write.value, *inputs_of(write.address)):
                self.value(number, point)
        for point, write in itertools.product(points, writes):
            self.write(write, point, self.value(write.value, point))
        return []

    def reduce(self) -> None:
        """Emits the reduced loops, the shuffles that add up a warp's parts, and the writes."""
        (write,) = self.kernel.writes
        results = list(self.points(self.outer))

        def accumulate(totals: list[Value]) -> list[Value]:
            totals = list(totals)
            for copy in self.points(self.inner):
                inside = self.inside(self.inner, copy)
                for i, result in enumerate(results):
                    total = self.add_term(totals[i], tuple(map(operator.add, result, copy)))
                    totals[i] = select(_all(inside), total, totals[i]) if inside else total
            return totals

        totals = self.nest(self.inner, [self.identity()] * len(results), accumulate)
        for bit in self.shuffled_bits:
            totals = [self.combine(x, hardware.exchange(x, bit)) for x in totals]
        for point, total in zip(results, totals):
            self.write(write, point, total)

    def write(self, write: Write, point: Point, value: Value) -> None:
        pointer, conditions = self.locate(write.address, point)
        conditions += self.inside(self.outer, point)
        # One thread writes for all that share its sum, and for those of its warp without work.
        silent = [*self.shuffled_bits, *range(len(self.mapping.bits), WARP_BITS)]
        conditions.append((self.thread & sum(1 << bit for bit in silent)).equals(0))
        if write.address.pointer in self.write_conditions:
            conditions.append(self.write_conditions[write.address.pointer])
        with self.builder.if_then(_all(conditions).llvm):
            if self.task.is_atomic:
                hardware.combine_atomically(write.combine, value, pointer)
            else:
                hardware.commit(write, value, pointer)

    # Values and addresses.

    def index(self, index: AffineIndex, point: Point, lanes: int) -> Value:
        moving, fixed = self.distance(index.strides, point)
        return self.start * index.row_stride + moving.astype(INT64) + (index.offset + fixed)

    def load(self, address: Address, point: Point, lanes: int) -> Value:
        pointer, present = self.locate(address, point)
        value = code.load(self.builder, pointer, address.dtype)
        return select(_all(present), value, 0) if present else value

    def locate(self, address: Address, point: Point) -> tuple[ir.Value, list[Value]]:
        """A pointer that is safe to read, and whether each row that it looks up is present."""
        moving, fixed = self.distance(address.strides, point)
        pointer = code.advance(self.builder, self.pointers[address.pointer], moving)
        present = []
        for number, extent, stride, _ in address.indirections:
            row = self.value(number, point).astype(INT64)
            present.append(row.view("u8") < extent)
            pointer = code.advance(self.builder, pointer, select(present[-1], row, 0) * stride)
        return code.advance(self.builder, pointer, fixed), present

    def distance(self, strides: Sequence[int], point: Point) -> tuple[Value, int]:
        """The sum of positions times strides: the part known only at run time, and the rest."""
        moving, fixed = self.known.setdefault("zero", self.thread.like(0)), 0
        for loop in (*self.outer, *self.inner):
            if strides[loop]:
                place = self.places[loop][point[loop]]
                key = moving, place.moving, strides[loop]
                if key not in self.known:
                    self.known[key] = moving + place.moving * strides[loop]
                moving, fixed = self.known[key], fixed + place.fixed * strides[loop]
        return moving, fixed


def _all(conditions: list[Value]) -> Value:
    return functools.reduce(operator.and_, conditions)
