"""Links a plan into an image: object code, a table of calls, and the size of the arena."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterable

import numpy as np
from llvmlite import ir

from treadle.compiler.cpu.blocking import block
from treadle.compiler.cpu.emit import emit
from treadle.compiler.cpu.image import Image
from treadle.compiler.cpu.objects import compile_modules
from treadle.compiler.cpu.plan import Plan, Routine, Step
from treadle.compiler.cpu.protocol import WORD
from treadle.compiler.cpu.table import Pointer, Run, Table
from treadle.compiler.cpu.target import Target
from treadle.compiler.graph import Graph, HostCall
from treadle.compiler.loops.kernels import Argument, Kernel
from treadle.compiler.loops.nests import Access, Buffer
from treadle.compiler.pipeline import CpuPipeline
from treadle.compiler.schedule.arena import host_call, pack, round_up

PAGE = 4096
MODULE_KERNELS = 8


def build_image(graph: Graph, target: Target, threads: int) -> Image:
    """The machine code of a graph, for any target. Nothing is loaded."""
    return CpuPipeline(graph, target, threads).link().image()


class Linker:
    """If `stamped`, the time of each step adds up in the arena, at `stamps[step]` per worker."""

    def __init__(self, graph: Graph, plan: Plan, target: Target, stamped: bool = False) -> None:
        self.graph, self.plan, self.target, self.stamped = graph, plan, target, stamped
        self.arena_slot = len(graph.inputs) + len(graph.outputs) + len(plan.lowered.fixtures)
        self.kernels: dict[Kernel, int] = {}
        self.table = Table()
        self.stamps: dict[Step | None, int] = {None: 0}
        regions = [routine.region for phase in plan.phases for routine in phase]
        self.workers = max((r.first_worker + r.tiling.chunks for r in regions), default=1)
        self.place_buffers()
        self.segments: list[int | HostCall] = []
        for on_host, group in itertools.groupby(plan.phases, lambda p: p[0].region.on_host):
            if on_host:
                self.segments += [
                    host_call(graph, routine.region, self.offsets) for (routine,) in group
                ]
            else:
                self.segments.append(self.table.program([self.jobs(phase) for phase in group]))

    def source(self, kernels: Iterable[Kernel]) -> str:
        module = ir.Module()
        for kernel in kernels:
            emit(module, f"kernel_{self.kernels[kernel]}", kernel, block(kernel, self.target))
        return str(module)

    def image(self) -> Image:
        # Transpositions share their functions, so they go in one module.
        copies = [kernel for kernel in self.kernels if kernel.transposed_loop is not None]
        others = [kernel for kernel in self.kernels if kernel.transposed_loop is None]
        modules = [others[i : i + MODULE_KERNELS] for i in range(0, len(others), MODULE_KERNELS)]
        sources = map(self.source, filter(None, [copies, *modules]))
        return Image(
            compile_modules(sources, self.target),
            len(self.kernels),
            np.array(self.table.words, np.int64).tobytes(),
            self.segments,
            [(array.tobytes(), array.dtype.name) for array in self.plan.lowered.fixtures],
            self.arena_bytes,
            self.workers,
        )

    def place_buffers(self) -> None:
        """The arena holds what outlives a tile, and after that each worker's scratch memory."""
        layouts = self.plan.layouts
        lifetimes = [
            [buffer for routine in phase for buffer in _buffers(routine)]
            for phase in self.plan.phases
        ]
        sizes = {b: layouts.nbytes(b) for phase in lifetimes for b in phase if b.slot is None}
        in_scratch = {buffer: sizes.pop(buffer) for buffer in layouts.scratch if buffer in sizes}
        self.offsets, shared_bytes = pack(lifetimes, sizes)
        self.scratch_start = round_up(shared_bytes, PAGE)
        self.scratch_bytes = 0
        routines = list(itertools.chain(*self.plan.phases))
        for routine in routines:
            steps = [[a.buffer for a in s.nest.accesses] for s in routine.setup + routine.body]
            set_up = [buffer for step in steps[: len(routine.setup)] for buffer in step]
            offsets, size = pack([*steps, set_up], in_scratch, self.overwrites(routine))
            self.offsets.update(offsets)
            self.scratch_bytes = max(self.scratch_bytes, round_up(size, PAGE))
        self.stamps_start = self.scratch_start + self.scratch_bytes
        if self.stamped:
            steps_in_all = sum(len(routine.setup) + len(routine.body) for routine in routines)
            self.scratch_bytes += round_up((steps_in_all + 2) * WORD, PAGE)
        self.arena_bytes = self.scratch_start + self.workers * self.scratch_bytes

    def overwrites(self, routine: Routine) -> dict[Buffer, list[Buffer]]:
        """An elementwise result can replace an operand, whose lines are already in cache."""
        layouts = self.plan.layouts

        def form(access: Access) -> object:
            buffer = access.buffer
            return access.indices, access.dtype, layouts.strides(buffer), layouts.nbytes(buffer)

        found: dict[Buffer, list[Buffer]] = {}
        for nest, _, _ in routine.body:
            uses = Counter(access.buffer for access in nest.accesses)
            reads = [read for read in nest.reads if uses[read.buffer] == 1]
            for target in nest.writes:
                same = [read.buffer for read in reads if form(read) == form(target)]
                found.setdefault(target.buffer, same if nest.is_elementwise else [])
        return found

    def jobs(self, phase: list[Routine]) -> list[int]:
        workers = max(r.region.first_worker + r.region.tiling.chunks for r in phase)
        runs: list[list[Run]] = [[] for _ in range(workers)]
        if self.stamped:  # The time since this worker's last job is nobody's.
            runs = [[Run(1, 0, 1, self.table.calls([self.stamp(None)]))] for _ in runs]
        for routine in phase:
            tiling = routine.region.tiling
            short = tiling.extent % tiling.tile
            setup = self.calls(routine, routine.setup, tiling.tile)
            body = self.calls(routine, routine.body, tiling.tile)
            for chunk in range(tiling.chunks):
                own, rows = runs[routine.region.first_worker + chunk], tiling.rows_of(chunk)
                end = min(rows.stop, tiling.extent - short)
                if routine.setup:
                    own.append(Run(1, 0, 1, setup))
                if rows.start < end:
                    own.append(Run(tiling.tile, rows.start, end, body, rows.start))
                if end < rows.stop:
                    last = self.calls(routine, routine.body, short)
                    own.append(Run(short, end, rows.stop, last, rows.start))
        return [self.table.job(own) for own in runs]

    def calls(self, routine: Routine, steps: list[Step], rows: int) -> int:
        calls = []
        for step, kernel, arguments in self.plan.calls(steps, rows):
            slot = self.arena_slot + 2 + self.kernels.setdefault(kernel, len(self.kernels))
            calls.append((slot, [self.pointer(each, routine) for each in arguments]))
            if self.stamped:
                calls.append(self.stamp(step))
        return self.table.calls(calls)

    def pointer(self, argument: Argument, routine: Routine) -> Pointer:
        buffer, offset, per_row, per_chunk = argument
        if buffer.slot is not None:
            return Pointer(buffer.slot, offset, per_row, 0)
        offset += self.offsets[buffer]
        in_scratch = self.plan.layouts.scratch.get(buffer)
        if in_scratch is None:
            offset -= routine.region.first_worker * per_chunk
            return Pointer(self.arena_slot, offset, per_row, per_chunk)
        per_row = per_row if in_scratch == buffer.shape else 0  # Every tile uses the same memory.
        return Pointer(self.arena_slot, self.scratch_start + offset, per_row, self.scratch_bytes)

    def stamp(self, step: Step | None) -> tuple[int, list[Pointer]]:
        total = self.stamps_start + WORD * (1 + self.stamps.setdefault(step, len(self.stamps)))
        places = self.stamps_start, total
        return self.arena_slot + 1, [
            Pointer(self.arena_slot, place, 0, self.scratch_bytes) for place in places
        ]


def _buffers(routine: Routine) -> Iterable[Buffer]:
    nests = [step.nest for step in routine.setup + routine.body] or routine.region.nests
    return (access.buffer for nest in nests for access in nest.accesses)
