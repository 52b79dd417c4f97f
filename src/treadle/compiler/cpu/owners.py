"""Scatters into the rows of a table that a tile owns, when most indices name other tiles' rows.

Testing each index with a branch mostly costs mispredictions, and hides which rows come next. So
the kernel lists its own indices without branching, and then goes through the list, prefetching.
"""

from __future__ import annotations

import math

from llvmlite import ir

from treadle.compiler.codegen import instructions as code
from treadle.compiler.codegen.instructions import I64, INT64, POINTER
from treadle.compiler.codegen.values import Value, select
from treadle.compiler.cpu import table
from treadle.compiler.cpu.emit import Emitter, Span
from treadle.compiler.cpu.protocol import WORD
from treadle.compiler.cpu.templates import Sifted
from treadle.compiler.loops.kernels import Address
from treadle.compiler.schedule import tuning


class SiftingEmitter:
    def __init__(self, form: Sifted, frame: table.Frame) -> None:
        self.form, self.frame, self.kernel = form, frame, form.plain.kernel
        self.builder, self.zero = frame.first_row.builder, frame.first_row.like(0)
        memory = self.builder.alloca(ir.ArrayType(I64, tuning.LISTED_INDICES))
        self.listed = self.builder.bitcast(memory, POINTER)
        self.total = math.prod(self.kernel.extents[loop] for loop in form.loops)

    def run(self) -> None:
        def one_list(carried: list[Value]) -> tuple[list[Value], Value]:
            position, count = code.loop([carried[0], self.zero], self.sift)
            code.when(count > 0, [], lambda: self.scatter(count))
            return [position], position < self.total

        code.loop([self.zero], one_list)

    def sift(self, carried: list[Value]) -> tuple[list[Value], Value]:
        """Looks at one index, and goes on until the list is full."""
        position, count = carried
        emitter = Emitter(self.form.plain, self.frame)
        # The indices are contiguous, so the fastest loop alone can reach them all.
        emitter.spans = dict.fromkeys(self.form.loops, Span(0, 1))
        emitter.spans[self.form.loops[0]] = Span(position, 1)
        (choice,) = self.kernel.writes[0].address.indirections
        _, is_ours = emitter.position(choice, emitter.origin)
        code.store(position, code.advance(self.builder, self.listed, count * WORD))
        position, count = position + 1, count + is_ours.astype(INT64)
        return [position, count], (position < self.total) & (count < tuning.LISTED_INDICES)

    def scatter(self, count: Value) -> None:
        def one_index(entry: Value, _: object) -> None:
            later = entry + tuning.INDICES_AHEAD
            self.prefetch(self.emitter_at(select(later < count, later, entry)))
            self.emitter_at(entry).run()

        code.repeat(self.zero, count, 1, [], one_index, is_opaque=True)

    def emitter_at(self, entry: Value) -> Emitter:
        """For the loops that are left, once an entry of the list has settled the others."""
        emitter = Emitter(self.form.plain, self.frame)
        rest = table.word(self.builder, self.listed, entry).view("u8")
        for loop in self.form.loops:
            extent = self.kernel.extents[loop]
            counter = rest if loop == self.form.loops[-1] else rest % extent
            emitter.spans[loop], rest = Span(counter.view(INT64), 1), rest / extent
            emitter.outer.remove(loop)
        emitter.known["checked"] = self.kernel.bounds_checks
        return emitter

    def prefetch(self, emitter: Emitter) -> None:
        """Fetches the start of the row, and of each operand that has a row for every index."""
        emitter.spans |= dict.fromkeys(emitter.outer, Span(0, 1))
        (write,) = self.kernel.writes
        reads = [x for x in self.kernel.operations if isinstance(x, Address)]
        for address in (write.address, *reads):
            is_row = self.kernel.lane is not None and address.strides[self.kernel.lane]
            if address is write.address or (is_row and address.strides[self.form.loops[0]]):
                pointer, *_ = emitter.locate(address, emitter.origin, 1)
                code.prefetch(self.builder, pointer, to_write=address is write.address)
