"""Writes a kernel's LLVM function, by choosing the emitter for its form.

A *form*, from `templates`, is a kind of kernel with all that its code depends on: ordinary loops,
clearing memory, a transposition, or one of three special cases of indexing. The emitter for
`Groups` is also here; `grouping` says what that is for.
"""

from __future__ import annotations

from llvmlite import ir

from treadle.compiler.codegen import instructions as code
from treadle.compiler.codegen.instructions import I32, INT64, POINTER
from treadle.compiler.codegen.values import INT32, Value
from treadle.compiler.cpu import table
from treadle.compiler.cpu.emit import Emitter, Span
from treadle.compiler.cpu.halves import HalvingEmitter
from treadle.compiler.cpu.owners import SiftingEmitter
from treadle.compiler.cpu.sorted_scatter import SortingEmitter
from treadle.compiler.cpu.templates import Clearing, Form, Groups, Loops, Sifted, Sorted
from treadle.compiler.cpu.transpose import Transposition, transpose
from treadle.compiler.loops.kernels import Address, Kernel


def define(module: ir.Module, name: str, form: Form) -> None:
    """Adds the function `name`, which runs `form`, to `module`."""
    match form:
        case Clearing():
            with table.kernel_function(module, name, 1) as frame:  # One pointer: the memory.
                code.clear(frame.first_row.builder, frame.pointers[0], next(frame.sizes))
        case Transposition():
            with table.kernel_function(module, name, 2) as frame:  # Two pointers: the two buffers.
                transpose(form, frame.sizes, *frame.pointers)
        case Loops(kernel):
            with table.kernel_function(module, name, _pointers_of(kernel)) as frame:
                (HalvingEmitter if kernel.sums_bfloat16 else Emitter)(form, frame).run()
        case Groups():
            with table.kernel_function(module, name, _pointers_of(form.plain.kernel)) as frame:
                _GroupEmitter(form, frame).run()
        case Sifted():
            with table.kernel_function(module, name, _pointers_of(form.plain.kernel)) as frame:
                SiftingEmitter(form, frame).run()
        case Sorted():
            with table.kernel_function(module, name, _pointers_of(form.plain.kernel) + 1) as frame:
                SortingEmitter(form, frame).run()


def _pointers_of(kernel: Kernel) -> int:
    """How many pointers the kernel's function takes."""
    addresses = (*kernel.operations, *(write.address for write in kernel.writes))
    return 1 + max(address.pointer for address in addresses if isinstance(address, Address))


class _GroupEmitter:
    """For each matrix, lists the rows that pick it, and runs the kernel for one matrix on those."""

    def __init__(self, form: Groups, frame: table.Frame) -> None:
        self.form, self.frame, self.grouping = form, frame, form.grouping
        self.builder, self.zero = frame.first_row.builder, frame.first_row.like(0)
        self.rows = form.plain.kernel.extents[self.grouping.loop]
        self.block = self.grouping.blocking.counts[self.grouping.loop]
        # The list of rows, with room to fill up its last block.
        memory = self.builder.alloca(ir.ArrayType(I32, self.rows + self.block))
        self.listed = self.builder.bitcast(memory, POINTER)

    def run(self) -> None:
        def all_groups() -> None:
            code.repeat(self.zero, self.grouping.choice.extent, 1, [], self.one_group)

        def count_absent(row: Value, carried: list[Value]) -> list[Value]:
            return [carried[0] + (~self.choice_of(row)[1]).astype(INT64)]

        # A row whose index is out of range picks no matrix, and so is in no group.
        if self.form.plain.kernel.writes[0].address.indirections:
            all_groups()  # The matrices are the result, and such a row adds nothing to them.
            return
        # The matrices are read, so such a row still needs a result: run the ungrouped kernel.
        (absent,) = code.repeat(self.zero, self.rows, 1, [self.zero], count_absent)
        code.either(absent.equals(0), all_groups, Emitter(self.form.plain, self.frame).run)

    def choice_of(self, row: Value) -> tuple[Value, Value]:
        """The matrix that a row picks, and whether there is such a one."""
        plain = Emitter(self.form.plain, self.frame)
        plain.spans[self.grouping.loop] = Span(row, 1)
        return plain.position(self.grouping.choice, plain.origin)

    def entry(self, position: Value) -> ir.Value:
        """The address of this position in the list of rows."""
        return code.advance(self.builder, self.listed, position * INT32.itemsize)

    def one_group(self, matrix: Value, _: object) -> None:
        def list_row(row: Value, carried: list[Value]) -> list[Value]:
            # No branch: the next row overwrites this one, unless it picks the matrix.
            code.store(row.astype(INT32), self.entry(carried[0]))
            return [carried[0] + self.choice_of(row)[0].equals(matrix).astype(INT64)]

        def multiply() -> None:
            last = code.load(self.builder, self.entry(count - 1), INT32)
            for spare in range(self.block - 1):  # Repeat the last row, to make a whole block.
                code.store(last, self.entry(count + spare))
            pointers, at = list(self.frame.pointers), self.grouping.pointer
            distance = matrix * self.grouping.choice.stride
            pointers[at] = code.advance(self.builder, pointers[at], distance)
            _ListEmitter(self, self.frame._replace(pointers=pointers, sizes=iter([count]))).run()

        (count,) = code.repeat(self.zero, self.rows, 1, [self.zero], list_row, is_opaque=True)
        code.when(count > 0, [], multiply)


class _ListEmitter(Emitter):
    """Emits the kernel for one matrix, with its row numbers read from the group's list."""

    def __init__(self, groups: _GroupEmitter, frame: table.Frame) -> None:
        super().__init__(groups.form.single, frame)
        self.groups = groups

    def hoist(self) -> None:
        loop = self.groups.grouping.loop
        for copy in range(self.spans[loop].copies if loop in self.spans else 0):
            self.counter(loop, copy)
        super().hoist()

    def counter(self, loop: int, copy: int) -> tuple[Value | int, int]:
        if loop != self.groups.grouping.loop:
            return super().counter(loop, copy)
        if (key := ("row", copy)) not in self.known:
            entry = self.groups.entry(self.first_row.like(self.spans[loop].start) + copy)
            self.known[key] = code.load(self.builder, entry, INT32).astype(INT64)
        return self.known[key], 0
