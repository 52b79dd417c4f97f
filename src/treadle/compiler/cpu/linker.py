"""Links a plan into an image: object code, a table of calls, and the size of the arena."""

from __future__ import annotations

import functools
import itertools
from collections import Counter
from collections.abc import Iterable

import numpy as np

from treadle.compiler.cpu.image import Image
from treadle.compiler.cpu.objects import compile_templates, source_of
from treadle.compiler.cpu.plan import Call, Plan, Routine, Step
from treadle.compiler.cpu.protocol import WORD
from treadle.compiler.cpu.store import Finder
from treadle.compiler.cpu.table import Invocation, Pointer, Run, Table
from treadle.compiler.cpu.target import Target
from treadle.compiler.cpu.templates import Template, instantiate
from treadle.compiler.graph import Graph, HostCall
from treadle.compiler.loops.kernels import Argument, Kernel
from treadle.compiler.loops.nests import Buffer
from treadle.compiler.schedule.arena import host_call, pack, round_up

PAGE = 4096
_STAMP, _FIRST_KERNEL = 1, 2  # Their slots, counted from the arena's.


class Linker:
    """Places a plan's buffers in the arena, and writes the table that calls its kernels.

    If `stamped`, each worker adds up the time of each step in the arena, at `stamps[step]`.
    """

    def __init__(self, graph: Graph, plan: Plan, target: Target, stamped: bool = False) -> None:
        self.graph, self.plan, self.target, self.stamped = graph, plan, target, stamped
        self.arena_slot = len(graph.inputs) + len(graph.outputs) + len(plan.lowered.fixtures)
        self.calls = {routine: _calls_of(routine, plan) for x in plan.phases for routine in x}
        self.instances = instantiate(self.call_counts(), target)
        templates = dict.fromkeys(instance.template for instance in self.instances.values())
        self.kernels = {template: number for number, template in enumerate(templates)}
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

    def call_counts(self) -> Counter[Kernel]:
        """How often the busiest worker of each region calls each kernel."""
        counts: Counter[Kernel] = Counter()
        for routine, (setup, body, last) in self.calls.items():
            tiles = routine.region.tiling.tiles_per_chunk
            for calls, times in ((setup, 1), (body, tiles), (last, 1)):
                for call in calls:
                    counts[call.kernel] += times
        return counts

    def source(self, templates: Iterable[Template]) -> str:
        """The LLVM IR of these templates."""
        return source_of(self.symbols(templates))

    def symbols(self, templates: Iterable[Template]) -> dict[Template, str]:
        """The name of each template's function."""
        return {template: f"kernel_{self.kernels[template]}" for template in templates}

    def image(self, find: Finder = lambda _: {}) -> Image:
        """The finished image. Only the kernels that `find` does not have are compiled."""
        found = find([template.digest for template in self.kernels])
        missing = self.symbols(x for x in self.kernels if x.digest not in found)
        found |= {x.digest: x for x in compile_templates(missing, self.target)}
        return Image(
            [found[template.digest] for template in self.kernels],
            np.array(self.table.words, np.int64).tobytes(),
            self.segments,
            [(array.tobytes(), array.dtype.name) for array in self.plan.lowered.fixtures],
            self.arena_bytes,
            self.workers,
        )

    def place_buffers(self) -> None:
        """Lays out the arena: first what outlives a tile, then each worker's scratch memory."""
        layouts = self.plan.layouts
        lifetimes = [
            [buffer for routine in phase for buffer in _buffers(routine)]
            for phase in self.plan.phases
        ]
        used = dict.fromkeys(itertools.chain(*lifetimes))
        sizes = {buffer: layouts.nbytes(buffer) for buffer in used if buffer.slot is None}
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
        if length := max((template.workspace for template in self.kernels), default=0):
            self.workspace = Buffer((length,), np.dtype(np.int32))
            layouts.scratch[self.workspace] = self.workspace.shape
            self.offsets[self.workspace] = self.scratch_bytes
            self.scratch_bytes += round_up(self.workspace.nbytes, PAGE)
        self.stamps_start = self.scratch_start + self.scratch_bytes
        if self.stamped:
            steps_in_all = sum(len(routine.setup) + len(routine.body) for routine in routines)
            self.scratch_bytes += round_up((steps_in_all + 2) * WORD, PAGE)
        self.arena_bytes = self.scratch_start + self.workers * self.scratch_bytes

    def overwrites(self, routine: Routine) -> dict[Buffer, list[Buffer]]:
        """For each elementwise result, the operands whose cached memory it may take over."""
        layouts = self.plan.layouts

        @functools.cache
        def form(buffer: Buffer) -> object:
            return buffer.dtype, layouts.strides(buffer), layouts.nbytes(buffer)

        found: dict[Buffer, list[Buffer]] = {}
        for nest, _, _ in routine.body:
            for target in nest.writes:
                if target.buffer in layouts.scratch and target.buffer not in found:
                    uses = Counter([access.buffer for access in nest.accesses])
                    found[target.buffer] = [
                        read.buffer
                        for read in (nest.reads if nest.is_elementwise else ())
                        if read.indices == target.indices and uses[read.buffer] == 1
                        if read.buffer in layouts.scratch
                        if form(read.buffer) == form(target.buffer)
                    ]
        return found

    def jobs(self, phase: list[Routine]) -> list[int]:
        """Appends each worker's job for a phase to the table, and gives their places."""
        workers = max(r.region.first_worker + r.region.tiling.chunks for r in phase)
        runs: list[list[Run]] = [[] for _ in range(workers)]
        if self.stamped:  # The time since this worker's last job is nobody's.
            runs = [[Run(1, 0, 1, self.table.calls([self.stamp(None)]))] for _ in runs]
        for routine in phase:
            tiling = routine.region.tiling
            short = tiling.extent % tiling.tile
            setup, body, last = (self.invoke(routine, calls) for calls in self.calls[routine])
            for chunk in range(tiling.chunks):
                own, rows = runs[routine.region.first_worker + chunk], tiling.rows_of(chunk)
                end = min(rows.stop, tiling.extent - short)
                if routine.setup:
                    own.append(Run(1, 0, 1, setup))
                if rows.start < end:
                    own.append(Run(tiling.tile, rows.start, end, body, rows.start))
                if end < rows.stop:
                    own.append(Run(short, end, rows.stop, last, rows.start))
        return [self.table.job(own) for own in runs]

    def invoke(self, routine: Routine, calls: list[Call]) -> int:
        """Appends a list of calls to the table, and gives its place."""
        invocations = []
        for step, kernel, arguments in calls:
            template, sizes = self.instances[kernel]
            slot = self.arena_slot + _FIRST_KERNEL + self.kernels[template]
            pointers = [self.pointer(each, routine) for each in arguments]
            if template.workspace:
                pointers.append(self.pointer(Argument(self.workspace, 0, 0, 0), routine))
            invocations.append(Invocation(slot, pointers, sizes))
            if self.stamped:
                invocations.append(self.stamp(step))
        return self.table.calls(invocations)

    def pointer(self, argument: Argument, routine: Routine) -> Pointer:
        """The table's entry for a kernel's argument."""
        buffer, offset, per_row, per_chunk = argument
        if buffer.slot is not None:
            return Pointer(buffer.slot, offset, per_row, 0)
        offset += self.offsets[buffer]
        in_scratch, first_worker = (
            self.plan.layouts.scratch.get(buffer),
            routine.region.first_worker,
        )
        if in_scratch is None:
            offset, per_worker = offset - first_worker * per_chunk, per_chunk
        else:
            offset, per_worker = offset + self.scratch_start, self.scratch_bytes
            per_row = per_row if in_scratch == buffer.shape else 0  # Tiles use the same memory.
        if routine.region.tiling.chunks == 1:  # Then more pointers have one base.
            offset, per_worker = offset + first_worker * per_worker, 0
        return Pointer(self.arena_slot, offset, per_row, per_worker)

    def stamp(self, step: Step | None) -> Invocation:
        """A call that adds the time since the last stamp to a step's total."""
        total = self.stamps_start + WORD * (1 + self.stamps.setdefault(step, len(self.stamps)))
        places = self.stamps_start, total
        pointers = [Pointer(self.arena_slot, place, 0, self.scratch_bytes) for place in places]
        return Invocation(self.arena_slot + _STAMP, pointers)


def _calls_of(routine: Routine, plan: Plan) -> list[list[Call]]:
    """The calls of a routine's setup, of a whole tile, and of the short last tile if any."""
    tiling = routine.region.tiling
    short = tiling.extent % tiling.tile
    last = plan.calls(routine.body, short) if short else []
    return [plan.calls(routine.setup, tiling.tile), plan.calls(routine.body, tiling.tile), last]


def _buffers(routine: Routine) -> Iterable[Buffer]:
    nests = [step.nest for step in routine.setup + routine.body] or routine.region.nests
    return (access.buffer for nest in nests for access in nest.accesses)
