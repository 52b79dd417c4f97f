"""Links the programs for each block of rows into one object file, behind its C entry points.

A program is what `treadle.compile` would run on one thread: kernels, a table of calls, and the
function that walks the table. The entry point only fills the slots that the table refers to. They
are in the caller's scratch memory, with the arena and all else that a program writes.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from llvmlite import binding as llvm
from llvmlite import ir

from treadle.compiler.codegen import instructions as code
from treadle.compiler.codegen.instructions import I32, I64, INT64, POINTER
from treadle.compiler.codegen.values import Value
from treadle.compiler.cpu import table
from treadle.compiler.cpu.functions import define
from treadle.compiler.cpu.linker import Linker
from treadle.compiler.cpu.protocol import WORD
from treadle.compiler.cpu.templates import Template
from treadle.compiler.schedule.arena import round_up
from treadle.core.memory import CACHE_LINE
from treadle.deploy.freestanding import freestanding_source
from treadle.deploy.interface import Interface, Status
from treadle.deploy.targets import Platform

MOST_BYTES = 1 << 30  # Of constants, and of scratch memory. Code reaches 2 GB around itself.


class ObjectFile(NamedTuple):
    content: bytes
    scratch_bytes: int


def object_file(
    programs: Mapping[int, Linker], interface: Interface, platform: Platform
) -> ObjectFile:
    """`programs` are keyed by their numbers of rows, largest first."""
    module = _Module(interface, platform)
    scratch_bytes = module.define_run(programs)
    if interface.state:
        module.define_init()
    constant_bytes = sum(map(len, module.constants))
    for what, size in ("weights", constant_bytes), ("scratch memory", scratch_bytes):
        if size > MOST_BYTES:
            raise ValueError(
                f"deploy.export: the {what} would take {size:,} bytes; the most is {MOST_BYTES:,}"
            )
    source = freestanding_source(module.ir, platform) + module.constants_source()
    machine, parsed = platform.machine(), llvm.parse_assembly(source, llvm.create_context())
    parsed.triple, parsed.data_layout = platform.target.triple, str(machine.target_data)
    parsed.name = interface.prefix
    parsed.verify()
    return ObjectFile(machine.emit_object(parsed), scratch_bytes)


class _Module:
    def __init__(self, interface: Interface, platform: Platform) -> None:
        self.interface, self.size_type = interface, ir.IntType(platform.pointer_bits)
        self.alignment = WORD if platform.is_microcontroller else CACHE_LINE
        self.ir = ir.Module()
        self.run_job = table.job_function(self.ir)
        self.kernels: dict[bytes, ir.Function] = {}
        self.constants: dict[bytes, ir.Value] = {}

    def kernel(self, template: Template) -> ir.Function:
        if template.digest not in self.kernels:
            name = f"kernel.{len(self.kernels)}"
            define(self.ir, name, template.form)
            function = self.kernels[template.digest] = self.ir.get_global(name)
            function.linkage = "internal"
        return self.kernels[template.digest]

    def constant(self, content: bytes) -> ir.Value:
        """The address of these bytes, which all programs share."""
        name = f"@constant.{len(self.constants)}"
        return self.constants.setdefault(content, ir.FormattedConstant(POINTER, name))

    def constants_source(self) -> str:
        """As text, since llvmlite would escape the bytes one by one."""
        lines = []
        for content, address in self.constants.items():
            escaped = "\\" + content.hex("\\") if content else ""
            lines.append(
                f"{address.get_reference()} = internal constant [{len(content)} x i8] "
                f'c"{escaped}", align {self.alignment}'
            )
        return "\n".join(["", *lines])

    def define_init(self) -> None:
        signature = ir.FunctionType(ir.VoidType(), [POINTER])
        builder, (state,) = code.define(self.ir, f"{self.interface.prefix}_init", signature)
        content = b"".join(field.initial.tobytes() for field in self.interface.state)
        initial = self.constant(content)

        def copy(at: Value, _: object) -> None:
            byte = code.load(builder, code.advance(builder, initial, at), code.BYTE)
            code.store(byte, code.advance(builder, state, at))

        code.repeat(code.integer(builder, 0), len(content), 1, [], copy)
        builder.ret_void()

    def define_run(self, programs: Mapping[int, Linker]) -> int:
        """Defines the entry point, and returns the size of its scratch memory."""
        interface = self.interface
        arrays = [*interface.inputs, *interface.outputs]
        pointers = [POINTER] * (bool(interface.state) + len(arrays))
        signature = ir.FunctionType(I32, [*pointers, self.size_type, POINTER])
        builder, _ = code.define(self.ir, f"{interface.prefix}_run", signature)
        *given, count, scratch = builder.function.args
        rows = Value(builder, builder.zext(count, I64), INT64, 1)
        start = (_address(builder, scratch) + (self.alignment - 1)) & -self.alignment

        fixed: dict[int, Value] = {}
        if interface.state:
            sizes = (field.initial.nbytes for field in interface.state)
            state = _address(builder, given.pop(0))
            for field, offset in zip(interface.state, itertools.accumulate(sizes, initial=0)):
                fixed[field.slot] = state + offset
        fixed |= {each.slot: _address(builder, pointer) for each, pointer in zip(arrays, given)}
        steps = {each.slot: each.row_bytes for each in arrays if each.row_bytes is not None}

        if interface.fixed_rows is None:
            _return_if(rows < 0, Status.BAD_ROWS)
        else:
            _return_if(~rows.equals(interface.fixed_rows), Status.BAD_ROWS)
        done, most_bytes = rows.like(0), 0
        for size, linker in programs.items():
            program = _Program(self, linker, start)
            most_bytes = max(most_bytes, program.nbytes)
            if interface.fixed_rows is None:
                done = program.run_blocks(fixed, steps, size, done, rows)
            else:
                program.prepare(fixed)
                program.run()
        builder.ret(I32(Status.OK.value))
        return most_bytes + self.alignment - 1


class _Program:
    """Emits the calls of one program. Scratch holds its slots, its checks' words and its arena."""

    def __init__(self, module: _Module, linker: Linker, scratch: Value) -> None:
        self.module, self.linker, self.builder = module, linker, scratch.builder
        self.slots = self.builder.inttoptr(scratch.llvm, POINTER)
        fixtures = linker.plan.lowered.fixtures
        self.has_checks = bool(linker.graph.checks)
        self.constants = fixtures[: -1 - len(linker.graph.checks)]
        self.first_kernel_slot = linker.arena_slot + 2  # After the arena, and the profiler's stamp.
        reports_at = (self.first_kernel_slot + len(linker.kernels)) * WORD
        reports = len(fixtures) - len(self.constants)
        arena_at = round_up(reports_at + reports * WORD, module.alignment)
        self.nbytes = arena_at + _used_bytes(linker)
        self.reports = [scratch + (reports_at + i * WORD) for i in range(reports)]
        self.arena = scratch + arena_at
        self.failed = self.builder.inttoptr(self.reports[-1].llvm, POINTER)

    def prepare(self, addresses: Mapping[int, Value]) -> None:
        """Fills the slots, with these `addresses` for the inputs and outputs."""
        module, builder = self.module, self.builder
        constants = [_address(builder, module.constant(x.tobytes())) for x in self.constants]
        own = [*constants, *self.reports, self.arena]
        self.fill(dict(enumerate(own, self.linker.arena_slot + 1 - len(own))))
        kernels = (_address(builder, module.kernel(x)) for x in self.linker.kernels)
        self.fill(dict(enumerate(kernels, self.first_kernel_slot)))
        self.fill(addresses)
        code.store(self.arena.like(0), self.failed)

    def fill(self, addresses: Mapping[int, Value]) -> None:
        for slot, address in addresses.items():
            code.store(address, code.advance(self.builder, self.slots, slot * WORD))

    def run(self) -> None:
        """Runs the phases in turn. A failed check ends the call before any store."""
        builder, words = self.builder, self.linker.table.words
        start = _address(builder, self.module.constant(np.array(words, "<i8").tobytes()))

        def phase(entry: ir.Value) -> ir.Value:
            job = table.word(builder, entry, 1)  # That of the only worker.
            builder.call(self.module.run_job, [job.llvm, start.llvm, self.slots, I64(0)])
            if self.has_checks:
                _return_if(table.word(builder, self.failed) > 0, Status.BAD_VALUE)
            return code.advance(builder, entry, 2 * WORD)

        for segment in self.linker.segments:
            assert isinstance(segment, int) and self.linker.workers == 1
            table.each_entry(start + segment, phase)

    def run_blocks(
        self,
        addresses: Mapping[int, Value],
        row_bytes: Mapping[int, int],
        size: int,
        done: Value,
        rows: Value,
    ) -> Value:
        """Runs on each whole block of `size` rows from row `done`, and gives the next row."""

        def block(carried: list[Value]) -> tuple[list[Value], Value]:
            (row,) = carried
            self.fill({slot: addresses[slot] + row * step for slot, step in row_bytes.items()})
            self.run()
            return [row + size], rows - row >= 2 * size

        def blocks() -> list[Value]:
            self.prepare({slot: x for slot, x in addresses.items() if slot not in row_bytes})
            return code.loop([done], block)

        return code.when(rows - done >= size, [done], blocks)[0]


def _used_bytes(linker: Linker) -> int:
    """Of the arena, which ends with a whole page: more than a microcontroller can spare."""
    layouts = linker.plan.layouts
    ends = (
        offset + layouts.nbytes(buffer) + (linker.scratch_start if buffer in layouts.scratch else 0)
        for buffer, offset in linker.offsets.items()
    )
    return round_up(max(ends, default=0), CACHE_LINE)


def _address(builder: ir.IRBuilder, pointer: ir.Value) -> Value:
    """As a 64-bit word, which is what a slot holds on any target."""
    return Value(builder, builder.ptrtoint(pointer, I64), INT64, 1)


def _return_if(condition: Value, status: Status) -> None:
    with condition.builder.if_then(condition.llvm):
        condition.builder.ret(I32(status.value))
