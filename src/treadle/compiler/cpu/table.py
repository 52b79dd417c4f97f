"""A program is a table of 64-bit words that says which kernels to call, and on what.

    program = phase ... 0
    phase   = workers, then for each of them: where its job is
    job     = run ... 0
    run     = rows in a tile, first row, end row, where its calls are, the chunk's first row
    calls   = call ... 0
    call    = the kernel's slot, then for each pointer: slot, offset, per row, per worker

A place in the table is a distance in bytes from its start, and every address comes from a slot. So
a table holds nothing of one process, and no code is generated to glue kernels together.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from llvmlite import ir

from treadle.compiler.codegen import instructions as code
from treadle.compiler.codegen.instructions import I64, POINTER
from treadle.compiler.codegen.values import Value
from treadle.compiler.cpu.protocol import WORD

# Takes its call, the slots, the tile's first row, whether the tile is its chunk's first, and the
# worker. Returns the next call.
KERNEL = ir.FunctionType(POINTER, [POINTER, POINTER, I64, I64, I64])


class Pointer(NamedTuple):
    slot: int
    offset: int
    per_row: int
    per_worker: int


class Run(NamedTuple):
    tile: int
    first_row: int
    end_row: int
    calls: int
    chunk_start: int = 0


class Frame(NamedTuple):
    """What the body of a kernel starts from."""

    first_row: Value
    is_first_tile: Value
    pointers: list[ir.Value]


class Table:
    """Each method appends a list, and returns where it is."""

    def __init__(self) -> None:
        self.words: list[int] = []

    def calls(self, calls: Sequence[tuple[int, Sequence[Pointer]]]) -> int:
        return self._append(
            [[slot, *(word for p in pointers for word in p)] for slot, pointers in calls]
        )

    def job(self, runs: Sequence[Run]) -> int:
        return self._append(runs)

    def program(self, phases: Sequence[Sequence[int]]) -> int:
        return self._append([[len(jobs), *jobs] for jobs in phases])

    def _append(self, entries: Sequence[Sequence[int]]) -> int:
        start = len(self.words) * WORD
        self.words += [word for entry in entries for word in entry]
        self.words.append(0)
        return start


def word(builder: ir.IRBuilder, pointer: ir.Value, index: Value | int = 0) -> Value:
    return code.load(builder, code.advance(builder, pointer, index * WORD))


def address_in(builder: ir.IRBuilder, pointer: ir.Value, index: Value | int) -> ir.Value:
    return builder.inttoptr(word(builder, pointer, index).llvm, POINTER)


@contextmanager
def kernel_function(module: ir.Module, name: str, pointers: int) -> Iterator[Frame]:
    """Defines a kernel around the body of the `with`."""
    builder, (call, slots, first_row, is_first, worker) = code.define(module, name, KERNEL)
    size = len(Pointer._fields)

    def decode(start: int) -> ir.Value:
        slot, offset, per_row, per_worker = (word(builder, call, start + i) for i in range(size))
        distance = offset + per_row * first_row + per_worker * worker
        return code.advance(builder, address_in(builder, slots, slot), distance)

    yield Frame(first_row, is_first > 0, [decode(1 + size * i) for i in range(pointers)])
    builder.ret(code.advance(builder, call, (1 + size * pointers) * WORD))


def each_entry(start: Value, body: Callable[[ir.Value], ir.Value]) -> None:
    """Emits a loop over the list at address `start`. `body` takes an entry and gives the next."""
    builder = start.builder

    def is_entry(address: Value) -> Value:
        return ~word(builder, builder.inttoptr(address.llvm, POINTER)).equals(0)

    def step(carried: list[Value]) -> tuple[list[Value], Value]:
        following = body(builder.inttoptr(carried[0].llvm, POINTER))
        address = start.holding(builder.ptrtoint(following, I64))
        return [address], is_entry(address)

    code.when(is_entry(start), [], lambda: code.loop([start], step))


def job_function(module: ir.Module) -> ir.Function:
    """Defines the function that carries out a job: it takes its place, table, slots and worker."""
    signature = ir.FunctionType(ir.VoidType(), [I64, I64, POINTER, I64])
    builder, (job, table, slots, worker) = code.define(module, "run_job", signature)
    builder.function.linkage = "internal"

    def run(entry: ir.Value) -> ir.Value:
        fields = [word(builder, entry, i) for i in range(len(Run._fields))]
        tile, first_row, end_row, calls, chunk_start = fields

        def one_tile(row: Value, _: list[Value]) -> None:
            is_first = row.equals(chunk_start).astype(code.INT64)

            def call(entry: ir.Value) -> ir.Value:
                address = word(builder, slots, word(builder, entry))
                kernel = builder.inttoptr(address.llvm, KERNEL.as_pointer())
                return builder.call(kernel, [entry, slots, row.llvm, is_first.llvm, worker.llvm])

            each_entry(table + calls, call)

        code.repeat(first_row, end_row, tile, [], one_tile)
        return code.advance(builder, entry, len(fields) * WORD)

    each_entry(table + job, run)
    builder.ret_void()
    return builder.function
