"""A program is a table of 64-bit words that says which kernels to call, and on what.

    program = phase ... 0
    phase   = workers, then for each of them: where its job is
    job     = run ... 0
    run     = rows in a tile, first row, end row, where its calls are, the chunk's first row
    calls   = group ... 0
    group   = how many offsets, a base pointer, the offsets, other ... 0, call ... 0
    pointer = slot, offset, per row, per worker
    other   = which of the group's pointers, counted from 1, and the pointer that it is instead
    call    = the kernel's slot, where its pointers start among the group's, its sizes

The pointers of a group are worked out before its calls; in each kernel, that would be a third of
its code. Most are the base plus an offset, which takes one vector addition for several.

A place in the table is a distance in bytes from its start, and every address comes from a slot. So
a table holds nothing of one process, and no code is generated to glue kernels together.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from llvmlite import ir

from treadle.compiler.codegen import instructions as code
from treadle.compiler.codegen.instructions import I64, POINTER
from treadle.compiler.codegen.values import Value
from treadle.compiler.cpu.protocol import WORD

# Takes its call, its pointers, the tile's first row, and whether the tile is its chunk's first.
# Returns the next call.
KERNEL = ir.FunctionType(POINTER, [POINTER, POINTER, I64, I64])
OFFSET_LANES = 8
FIRST_SIZE = 2  # The word of a call.
MOST_POINTERS = 448  # In a group. More than any kernel takes, and less than a page of the stack.


class Pointer(NamedTuple):
    """The address `slots[slot] + offset + per_row * first_row + per_worker * worker`."""

    slot: int
    offset: int
    per_row: int
    per_worker: int


class Invocation(NamedTuple):
    """One call of a kernel, with its pointers and the lengths of its loops."""

    kernel_slot: int
    pointers: Sequence[Pointer]
    sizes: Sequence[int] = ()


class Run(NamedTuple):
    """A loop that makes a list of calls for each tile from `first_row` to `end_row`."""

    tile: int
    first_row: int
    end_row: int
    calls: int
    chunk_start: int = 0


class Frame(NamedTuple):
    """The arguments of a kernel, as its body sees them."""

    first_row: Value
    is_first_tile: Value
    pointers: list[ir.Value]
    sizes: Iterator[Value]  # Each is loaded where it is taken.


class Table:
    """A table under construction. Each method appends a list, and returns its place."""

    def __init__(self) -> None:
        self.words: list[int] = []

    def calls(self, calls: Sequence[Invocation]) -> int:
        groups: list[tuple[list[Pointer], list[int]]] = []
        for slot, pointers, sizes in calls:
            assert len(pointers) <= MOST_POINTERS
            if not groups or len(groups[-1][0]) + len(pointers) > MOST_POINTERS:
                groups.append(([], []))
            gathered, words = groups[-1]
            words += [slot, len(gathered), *sizes]
            gathered += pointers
        return self._append([[*_encoded(pointers), *words, 0] for pointers, words in groups])

    def job(self, runs: Sequence[Run]) -> int:
        return self._append(runs)

    def program(self, phases: Sequence[Sequence[int]]) -> int:
        return self._append([[len(jobs), *jobs] for jobs in phases])

    def _append(self, entries: Sequence[Sequence[int]]) -> int:
        start = len(self.words) * WORD
        self.words += [word for entry in entries for word in entry]
        self.words.append(0)
        return start


def _encoded(pointers: Sequence[Pointer]) -> list[int]:
    """The words that begin a group: its commonest base, the offsets, and the other pointers."""
    bases = [pointer._replace(offset=0) for pointer in pointers]
    ((base, _),) = Counter(bases).most_common(1)
    offsets = [pointer.offset for pointer in pointers] + [0] * (-len(pointers) % OFFSET_LANES)
    others = [(i + 1, *pointer) for i, pointer in enumerate(pointers) if bases[i] != base]
    return [len(offsets), *base, *offsets, *itertools.chain(*others), 0]


def word(builder: ir.IRBuilder, pointer: ir.Value, index: Value | int = 0) -> Value:
    """Emits a load of the 64-bit word at `index`."""
    return code.load(builder, code.advance(builder, pointer, index * WORD))


def address_in(builder: ir.IRBuilder, pointer: ir.Value, index: Value | int) -> ir.Value:
    """Emits a load of the word at `index`, as a pointer."""
    return builder.inttoptr(word(builder, pointer, index).llvm, POINTER)


@contextmanager
def kernel_function(module: ir.Module, name: str, pointers: int) -> Iterator[Frame]:
    """Defines a kernel around the body of the `with`."""
    builder, (call, addresses, first_row, is_first) = code.define(module, name, KERNEL)
    taken = itertools.count(FIRST_SIZE)
    places = (code.advance(builder, addresses, i * WORD) for i in range(pointers))
    loaded = [builder.load(place, align=WORD, typ=POINTER) for place in places]
    yield Frame(first_row, is_first > 0, loaded, (word(builder, call, i) for i in taken))
    builder.ret(code.advance(builder, call, next(taken) * WORD))


def each_entry(start: Value, body: Callable[[ir.Value], ir.Value]) -> Value:
    """Emits a loop over the list at address `start`, and gives the address of its closing zero.

    `body` takes an entry and gives the next.
    """
    builder = start.builder

    def is_entry(address: Value) -> Value:
        return ~word(builder, builder.inttoptr(address.llvm, POINTER)).equals(0)

    def step(carried: list[Value]) -> tuple[list[Value], Value]:
        following = body(builder.inttoptr(carried[0].llvm, POINTER))
        address = start.holding(builder.ptrtoint(following, I64))
        return [address], is_entry(address)

    return code.when(is_entry(start), [start], lambda: code.loop([start], step))[0]


def job_function(module: ir.Module) -> ir.Function:
    """Defines the function that carries out a job: it takes its place, table, slots and worker."""
    signature = ir.FunctionType(ir.VoidType(), [I64, I64, POINTER, I64])
    builder, (job, table, slots, worker) = code.define(module, "run_job", signature)
    builder.function.linkage = "internal"
    memory = builder.alloca(ir.ArrayType(I64, MOST_POINTERS))
    memory.align = OFFSET_LANES * WORD
    addresses = builder.bitcast(memory, POINTER)
    pointer_words = len(Pointer._fields)

    def address_of(entry: ir.Value, row: Value) -> Value:
        """Of the pointer that follows the first word of a group, or of one of its others."""
        slot, offset, per_row, per_worker = (
            word(builder, entry, 1 + i) for i in range(pointer_words)
        )
        return word(builder, slots, slot) + offset + per_row * row + per_worker * worker

    def resolve(group: ir.Value, row: Value) -> Value:
        """Fills `addresses` from a group's pointers, and gives the address of its first call."""
        base, size = address_of(group, row).splat(OFFSET_LANES), word(builder, group) * WORD
        offsets = code.advance(builder, group, (1 + pointer_words) * WORD)

        def add_base(at: Value, _: object) -> None:
            own = code.load(builder, code.advance(builder, offsets, at), lanes=OFFSET_LANES)
            code.store(base + own, code.advance(builder, addresses, at))

        def replace(entry: ir.Value) -> ir.Value:
            place = code.advance(builder, addresses, (word(builder, entry) - 1) * WORD)
            code.store(address_of(entry, row), place)
            return code.advance(builder, entry, (1 + pointer_words) * WORD)

        code.repeat(row.like(0), size, OFFSET_LANES * WORD, [], add_base)
        return each_entry(size + row.holding(builder.ptrtoint(offsets, I64)), replace) + WORD

    def run(entry: ir.Value) -> ir.Value:
        fields = [word(builder, entry, i) for i in range(len(Run._fields))]
        tile, first_row, end_row, calls, chunk_start = fields

        def one_tile(row: Value, _: list[Value]) -> None:
            is_first = row.equals(chunk_start).astype(code.INT64)

            def call(entry: ir.Value) -> ir.Value:
                address = word(builder, slots, word(builder, entry))
                kernel = builder.inttoptr(address.llvm, KERNEL.as_pointer())
                own = code.advance(builder, addresses, word(builder, entry, 1) * WORD)
                return builder.call(kernel, [entry, own, row.llvm, is_first.llvm])

            def group(entry: ir.Value) -> ir.Value:
                end = each_entry(resolve(entry, row), call)
                return builder.inttoptr((end + WORD).llvm, POINTER)

            each_entry(table + calls, group)

        code.repeat(first_row, end_row, tile, [], one_tile)
        return code.advance(builder, entry, len(fields) * WORD)

    each_entry(table + job, run)
    builder.ret_void()
    return builder.function
