"""A large matrix product, whose operands go through shared memory a slab at a time.

A block computes a square of the result, and each thread a few rows and columns of that. So an
element is fetched once for a whole block, whichever way its operand lies, and the next slab is on
its way while this one is multiplied. Rows, columns and depth may each be several loops.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from llvmlite import ir

from treadle.compiler.codegen import instructions as code
from treadle.compiler.codegen.instructions import I32, INT64
from treadle.compiler.codegen.values import Value, constant, fma, llvm_type, select
from treadle.compiler.cuda import hardware
from treadle.compiler.cuda.hardware import BLOCK_BITS, SECTOR, THREADS
from treadle.compiler.loops.kernels import Address, Compute, Kernel, Write
from treadle.core.primitives import Combine, Multiply

RUN = 4  # A thread's rows, and its columns. One instruction reads a run from shared memory.
SIDE, DEPTH = RUN * math.isqrt(THREADS), 32
PITCH = SIDE + RUN  # From one level of a slab to the next, so that levels start in other banks.
RUN_ALIGNMENT = 16  # In bytes, as the widest load from shared memory needs.


class Loops(NamedTuple):
    """Several loops that are flattened into one, with the fastest first."""

    numbers: tuple[int, ...]
    extents: tuple[int, ...]

    @property
    def extent(self) -> int:
        return math.prod(self.extents)

    def parts(self, size: int) -> int:
        """How many pieces of this size cover them."""
        return -(-self.extent // size)

    def distance(self, address: Address, position: Value) -> Value:
        """The offset in bytes of a flattened position. One past the end counts as the last."""
        rest, total = position.view("u8"), position.like(0)
        rest = select(rest < self.extent, rest, self.extent - 1) if self.extent % SIDE else rest
        for loop, extent in zip(self.numbers, self.extents):
            digit = rest if loop == self.numbers[-1] else rest % extent
            total, rest = total + digit.view(INT64) * address.strides[loop], rest / extent
        return total


class Product(NamedTuple):
    """A kernel as a batched product of a `(rows, depth)` and a `(depth, columns)` matrix."""

    left: Address
    right: Address
    write: Write
    batch: Loops
    rows: Loops
    columns: Loops
    depth: Loops

    @property
    def blocks(self) -> int:
        """One for each square of the result."""
        return self.batch.extent * self.rows.parts(SIDE) * self.columns.parts(SIDE)

    @property
    def shared_bytes(self) -> int:
        """The size of the two slabs."""
        return 2 * DEPTH * PITCH * self.left.dtype.itemsize


def large_product(kernel: Kernel, processors: int) -> Product | None:
    """The kernel as a product, if it is one whose squares are mostly full and occupy the GPU."""
    match kernel.operations, kernel.writes:
        case [Address() as x, Address() as y, Compute(Multiply(), [0, 1])], [write]:
            result = write.address
        case _:
            return None
    if not kernel.factors or write.combine is not Combine.ADD:
        return None
    if x.indirections or y.indirections or result.indirections:
        return None

    def loops(order: Address, *within: bool) -> Loops:
        numbers = [
            loop
            for loop, strides in enumerate(zip(x.strides, y.strides, result.strides))
            if tuple(map(bool, strides)) == within
        ]
        numbers.sort(key=lambda loop: abs(order.strides[loop]))
        return Loops(tuple(numbers), tuple(kernel.extents[loop] for loop in numbers))

    batch, depth = loops(result, True, True, True), loops(x, True, True, False)
    rows, columns = loops(x, True, False, True), loops(y, False, True, True)
    product = Product(x, y, write, batch, rows, columns, depth)
    results = batch.extent * rows.extent * columns.extent
    is_whole = results * depth.extent == math.prod(kernel.extents)
    is_large = depth.extent >= DEPTH and 2 * results >= max(product.blocks, processors) * SIDE**2
    return product if is_whole and is_large else None


def emit(product: Product, block: Value, thread: Value, pointers: Sequence[ir.Value]) -> None:
    """Emits one block's square of the product. The last pointer is to the slabs' shared memory."""
    left, right, write, batch, rows, columns, depth = product
    builder, thread, block = thread.builder, thread.astype(INT64), block.view("u8")
    left_column = (block % columns.parts(SIDE)).view(INT64) * SIDE
    block = block / columns.parts(SIDE)
    top_row, block = (block % rows.parts(SIDE)).view(INT64) * SIDE, block / rows.parts(SIDE)

    def matrix(address: Address) -> ir.Value:
        distance = batch.distance(address, block.view(INT64))
        return code.advance(builder, pointers[address.pointer], distance)

    second = code.advance(builder, pointers[-1], product.shared_bytes // 2)
    slabs = [
        _Slab(left, matrix(left), rows, top_row, depth, thread, pointers[-1]),
        _Slab(right, matrix(right), columns, left_column, depth, thread, second),
    ]
    # Taking the thread's bits in turn keeps down how many runs a warp reads from each slab.
    row = column = thread.like(0)
    for bit in range(BLOCK_BITS // 2):
        column = column + (thread >> 2 * bit & 1) * (RUN << bit)
        row = row + (thread >> 2 * bit + 1 & 1) * (RUN << bit)

    def multiply(level: Value, carried: list[Value]) -> list[Value]:
        totals, fetched = carried[: RUN * RUN], iter(carried[RUN * RUN :])
        for slab in slabs:
            slab.fill(level, itertools.islice(fetched, len(slab.places)))
        # Before the barrier, or else ptxas moves these loads down below the multiplications.
        following = select(level < depth.extent - DEPTH, level + DEPTH, level)
        prefetched = [value for slab in slabs for value in slab.fetch(following)]
        hardware.barrier(builder)
        for below in range(DEPTH):
            pairs = itertools.product(slabs[0].run(below, row), slabs[1].run(below, column))
            totals = [fma(x, y, total) for (x, y), total in zip(pairs, totals)]
        hardware.barrier(builder)
        return totals + prefetched

    start, zeros = thread.like(0), [constant(builder, 0, left.dtype)] * (RUN * RUN)
    first = [value for slab in slabs for value in slab.fetch(start)]
    totals = code.repeat(start, depth.extent, DEPTH, zeros + first, multiply)
    result = matrix(write.address)
    for (down, along), total in zip(itertools.product(range(RUN), repeat=2), totals):
        i, j = top_row + row + down, left_column + column + along
        with builder.if_then(((i < rows.extent) & (j < columns.extent)).llvm):
            distance = rows.distance(write.address, i) + columns.distance(write.address, j)
            hardware.commit(write, total, code.advance(builder, result, distance))


class _Slab:
    """`SIDE` rows or columns of an operand by `DEPTH` levels of the sum, held in shared memory."""

    def __init__(
        self,
        address: Address,
        matrix: ir.Value,
        side: Loops,
        first: Value,
        depth: Loops,
        thread: Value,
        memory: ir.Value,
    ) -> None:
        self.address, self.depth, self.memory, self.builder = address, depth, memory, thread.builder
        # Neighbouring threads fetch neighbouring elements.
        along_side, along_depth = (abs(address.strides[x.numbers[0]]) for x in (side, depth))
        if along_side < along_depth:
            width, across, down = SIDE, thread & SIDE - 1, thread / SIDE
        else:
            width, across, down = THREADS // SECTOR, thread / SECTOR, thread & SECTOR - 1
        self.places = []
        for offset in range(0, SIDE, width):
            distance = side.distance(address, first + across + offset)
            line = code.advance(self.builder, matrix, distance)
            for below in range(0, DEPTH, THREADS // width):
                self.places.append((line, down + below, across + offset))

    def fetch(self, level: Value) -> list[Value]:
        """Loads this thread's elements of the slab that starts at `level`, from global memory."""
        values = []
        for line, below, _ in self.places:
            distance = self.depth.distance(self.address, level + below)
            pointer = code.advance(self.builder, line, distance)
            values.append(code.load(self.builder, pointer, self.address.dtype))
        return values

    def fill(self, level: Value, values: Iterable[Value]) -> None:
        """Stores fetched elements in shared memory, with zeros past the end of the sum."""
        for (_, below, across), value in zip(self.places, values):
            if self.depth.extent % DEPTH:
                value = select(level + below < self.depth.extent, value, 0)
            code.store(value, self.pointer(below, across))

    def run(self, below: int, across: Value) -> list[Value]:
        """Loads `RUN` neighbouring elements from shared memory."""
        dtype, builder = self.address.dtype, self.builder
        run = builder.load(
            self.pointer(below, across), align=RUN_ALIGNMENT, typ=llvm_type(dtype, RUN)
        )
        return [Value(builder, builder.extract_element(run, I32(i)), dtype, 1) for i in range(RUN)]

    def pointer(self, below: Value | int, across: Value) -> ir.Value:
        element = across + below * PITCH
        return code.advance(self.builder, self.memory, element * self.address.dtype.itemsize)
