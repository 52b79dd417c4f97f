"""A kernel is a nest with its addresses worked out, and without its buffers.

Buffers and constant offsets become arguments. Nests that differ only in those give equal kernels,
so layers of one size, and the steps of an unrolled loop, share their machine code.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from treadle.compiler.graph.widening import WIDEN
from treadle.compiler.lazy import lazy
from treadle.compiler.loops.nests import (
    CHUNK,
    Access,
    Apply,
    Axis,
    Buffer,
    Expr,
    Literal,
    Lookup,
    Nest,
    Position,
    Var,
    operands_of,
)
from treadle.core.kinds import is_bfloat16
from treadle.core.primitives import Combine, Elementwise

Strides: TypeAlias = tuple[int, ...]

_FIXED: dict[Axis | None, int] = {None: 0}  # The steps of a scalar.


class Indirection(NamedTuple):
    """A computed row: it adds `stride` bytes times operation `value`, if that is below `extent`."""

    value: int
    extent: int
    stride: int
    from_first_row: bool  # The tile owns only the rows from its first one on.


class Address(NamedTuple):
    """The place `pointer + sum(counter[i] * strides[i])`, in bytes, plus its `indirections`.

    `pointer` is the number of an argument. As an operation, it is the load from that place.
    """

    pointer: int
    strides: Strides
    indirections: tuple[Indirection, ...]
    dtype: np.dtype[Any]


class AffineIndex(NamedTuple):
    """The integer `offset + sum(counter[i] * strides[i]) + first_row * row_stride`."""

    strides: Strides
    offset: int
    row_stride: int


class Compute(NamedTuple):
    """An elementwise primitive, applied to earlier operations."""

    primitive: Elementwise
    operands: tuple[int, ...]


Operation: TypeAlias = Address | AffineIndex | Literal | Compute


class Write(NamedTuple):
    """Stores operation `value` at `address`, or combines it with what is there."""

    address: Address
    value: int
    combine: Combine
    fresh: bool  # What the address holds is to be ignored.
    is_sink: bool  # It is fresh only in a chunk's first tile.


@dataclass
class Kernel:
    """A box of loops with these `extents`, and the operations and writes of each iteration.

    Loops and operations are known by number, and an operation follows its operands. `lane` is the
    loop that runs across the lanes of a vector. It never changes, and so keeps its hash.
    """

    extents: tuple[int, ...]
    lane: int | None
    operations: tuple[Operation, ...]
    writes: tuple[Write, ...]
    serial: int | None = None  # The loop whose iterations must run in order.
    factors: tuple[int, ...] = ()  # Of a contraction of floats: each step is one multiply-add.
    owners: int = 1  # How many such tiles make up the table, if a tile owns some of its rows.

    def __hash__(self) -> int:
        return self._hash

    @lazy
    def _hash(self) -> int:
        return hash((self.extents, self.lane, self.operations, self.writes))

    @lazy
    def loops_of(self) -> list[tuple[int, ...]]:
        """For each operation, the loops that its value depends on."""
        found: list[tuple[int, ...]] = []
        for operation in self.operations:
            loops = {loop for operand in inputs_of(operation) for loop in found[operand]}
            if isinstance(operation, (Address, AffineIndex)):
                loops.update([loop for loop, stride in enumerate(operation.strides) if stride])
            found.append(tuple(sorted(loops)))
        return found

    @lazy
    def reduced(self) -> tuple[int, ...]:
        """The loops whose values are combined in registers before they are written."""
        address, _, combine, *_ = self.writes[0]
        if combine is Combine.SET or address.indirections:
            return ()
        return tuple(loop for loop, stride in enumerate(address.strides) if not stride)

    @lazy
    def bounds_checks(self) -> tuple[Indirection, ...]:
        """The computed rows whose being out of range lets a whole iteration be skipped."""
        address, value, combine, *_ = self.writes[0]
        if address.indirections:
            return address.indirections
        added = self.operations[value]
        if isinstance(added, Compute) and added.primitive == WIDEN:
            added = self.operations[added.operands[0]]
        if combine is Combine.ADD and self.reduced and isinstance(added, Address):
            return tuple(i for i in added.indirections if self.lane not in self.loops_of[i.value])
        return ()

    @lazy
    def sums_bfloat16(self) -> bool:
        """Whether it sums outside the lanes, and reads only contiguous bfloat16 along them."""
        if (lane := self.lane) is None or not self.reduced or lane in self.reduced:
            return False
        varying = [x for x, loops in zip(self.operations, self.loops_of) if lane in loops]
        sources = [x for x in varying if not isinstance(x, Compute)]
        return bool(sources) and all(
            isinstance(x, Address)
            and is_bfloat16(x.dtype)
            and x.strides[lane] == x.dtype.itemsize
            and set(x.indirections) <= set(self.bounds_checks)
            for x in sources
        )

    @lazy
    def zeroed_bytes(self) -> int:
        """The length of the run of memory that it clears, if that is all that it does, or zero."""
        match self.extents, self.operations, self.writes:
            case [extent], [Literal(bits)], [Write(Address(_, [stride], ()), _, Combine.SET)]:
                return extent * stride if stride == len(bits) and not any(bits) else 0
        return 0

    @lazy
    def transposed_loop(self) -> int | None:
        """The loop that is contiguous in the source, if the kernel is just a transposing copy."""
        match self.operations, self.writes:
            case [Address(_, strides, (), dtype)], [Write(target, _, Combine.SET)]:
                size = dtype.itemsize
                if self.lane is None or target.strides[self.lane] != size or size not in strides:
                    return None
                is_swap = strides[self.lane] not in (0, size) and not target.indirections
                return strides.index(size) if is_swap else None
        return None


class Argument(NamedTuple):
    """A pointer into `buffer`, in bytes, that moves with the tile's first row and the chunk."""

    buffer: Buffer
    offset: int
    per_row: int
    per_chunk: int


def inputs_of(operation: Operation) -> Iterable[int]:
    """The numbers of the operations that this one reads."""
    if isinstance(operation, Address):
        return [indirection.value for indirection in operation.indirections]
    return operation.operands if isinstance(operation, Compute) else ()


def specialise(
    nest: Nest,
    row_axis: Axis | None,
    rows: int,
    lane: Var | None,
    strides_of: Callable[[Access], Strides],
) -> tuple[Kernel, list[Argument]]:
    """The kernel for a tile of `rows` rows, with `lane` across the vectors."""

    def extent(axis: Axis) -> int:
        return rows if axis is row_axis else axis.extent

    steps: dict[Expr, dict[Axis | None, int]] = {}
    for expr in (*nest.writes, *nest.expressions):
        if isinstance(expr, Access):
            steps[expr] = _steps(zip(expr.indices, strides_of(expr))) if expr.indices else _FIXED
        elif isinstance(expr, Position):
            steps[expr] = _steps([(expr.index, 1)])
    loops = _merged_loops(nest, {v: extent(v) for v in nest.variables}, list(steps.values()))

    arguments: dict[Argument, int] = {}
    operations: dict[Operation, int] = {}
    numbers: dict[Expr, int] = {}

    def movement(own: dict[Axis | None, int]) -> tuple[Strides, int]:
        """The stride of each loop, and that of the tile's first row."""
        strides = tuple([own.get(variable, 0) for variable in loops])
        return strides, own.get(row_axis, 0) if row_axis else 0

    def address(access: Access) -> Address:
        own = steps[access]
        strides, per_row = movement(own)
        argument = Argument(access.buffer, own[None], per_row, own.get(CHUNK, 0))
        indirections = [
            Indirection(numbers[at.value], extent(at), own.get(at, 0), at is row_axis)
            for at in access.lookups
        ]
        pointer = arguments.setdefault(argument, len(arguments))
        return Address(pointer, strides, tuple(indirections), access.dtype)

    for expr in nest.expressions:
        operation: Operation
        if isinstance(expr, Access):
            operation = address(expr)
        elif isinstance(expr, Apply):
            assert isinstance(expr.primitive, Elementwise)
            operation = Compute(expr.primitive, tuple([numbers[x] for x in expr.operands]))
        elif isinstance(expr, Position):
            strides, per_row = movement(steps[expr])
            operation = AffineIndex(strides, steps[expr][None], per_row)
        else:
            operation = expr
        numbers[expr] = operations.setdefault(operation, len(operations))
    writes = tuple(
        Write(address(s.target), numbers[s.value], s.combine, s.fresh, s.target.buffer.per_chunk)
        for s in nest.statements
    )
    lane_loop = next((i for i, variable in enumerate(loops) if variable is lane), None)
    serial = next((i for i, variable in enumerate(loops) if variable.serial), None)
    first = nest.statements[0]
    is_fused = first.is_contraction and first.value.dtype.kind == "f"
    factors = tuple(numbers[x] for x in operands_of(first.value)) if is_fused else ()
    owners = -(-row_axis.extent // rows) if isinstance(row_axis, Lookup) else 1
    extents = tuple(loops.values())
    kernel = Kernel(extents, lane_loop, tuple(operations), writes, serial, factors, owners)
    return kernel, list(arguments)


def _steps(scaled: Iterable[tuple[Any, int]]) -> dict[Axis | None, int]:
    """How far each axis moves a sum of scaled indices. The constant part is under None."""
    steps: dict[Axis | None, int] = {None: 0}
    for index, scale in scaled:
        steps[None] += index.offset * scale
        for axis, coefficient in index.terms:
            steps[axis] = steps.get(axis, 0) + coefficient * scale
    return steps


def _merged_loops(
    nest: Nest, extents: dict[Var, int], steps: list[dict[Axis | None, int]]
) -> dict[Var, int]:
    """The loops, outermost first. One that only continues another's run of memory joins it."""
    loops = {variable: extent for variable, extent in extents.items() if extent > 1}
    if len(loops) < 2:
        return loops
    statement = nest.statements[0]
    if statement.target.lookups:
        if statement.combine is Combine.SET:
            return loops  # The last write stays, so their order matters.
        order = list(loops)
    else:
        order = sorted(loops, key=lambda v: [-abs(own.get(v, 0)) for own in steps])
    for inner in reversed(order):
        for outer in reversed(order):
            if inner is outer or inner.serial or outer.serial or not {inner, outer} <= loops.keys():
                continue
            if all(own.get(outer, 0) == own.get(inner, 0) * loops[inner] for own in steps):
                loops[inner] *= loops.pop(outer)
    return {variable: loops[variable] for variable in order if variable in loops}
