"""Shows what the compiler made of a graph for the CPU."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from treadle.compiler.cpu import jit
from treadle.compiler.cpu.blocking import block
from treadle.compiler.cpu.plan import Routine, Step
from treadle.compiler.cpu.target import current
from treadle.compiler.graph import Graph
from treadle.compiler.pipeline import CpuPipeline
from treadle.compiler.report import Report
from treadle.core.threads import get_num_threads


class CpuReport(Report):
    """The report for the host's processor. If `stamped`, its code reads the clock for a profile."""

    def __init__(self, traced: Graph, stamped: bool = False) -> None:
        self.target = current()
        super().__init__(pipeline := CpuPipeline(traced, self.target, get_num_threads()))
        self.plan, self.linker = pipeline.plan, pipeline.link(stamped)
        self.routines = list(itertools.chain(*self.plan.phases))
        self.arena_bytes = self.linker.arena_bytes

    def llvm_ir(self) -> str:
        return self.linker.source(self.linker.kernels)

    def assembly(self) -> str:
        return jit.assembly(self.llvm_ir(), self.target)

    def schedule(self) -> str:
        lines = []
        for heading, routine in self.headings():
            lines.append(heading)
            for step in routine.setup + routine.body:
                once = "once: " if step in routine.setup else ""
                lines += self._nest_lines(step.nest, once + self.loops(step, routine))
        return "\n".join(lines)

    def headings(self) -> Iterator[tuple[str, Routine]]:
        """Each routine, with a line that says when and where it runs."""
        for number, phase in enumerate(self.plan.phases):
            for routine in phase:
                region, where = routine.region, str(routine.region)
                if region.on_host:
                    where = f"host call: {self.printer.statements(*region.nests)[0]}"
                yield f"phase {number}, {where}", routine

    def loops(self, step: Step, routine: Routine) -> str:
        """Describes a step's loops: its tile, its lanes and its register block."""
        tile = routine.region.tiling.tile
        ((_, kernel, _),) = self.plan.calls([step], tile)
        loops = self.printer.loops(step.nest, step.row_axis, tile, step.lane)
        counts = [count for count in block(kernel, self.target).counts if count > 1]
        if kernel.transposed_loop is not None:
            loops += ", transposing"
        elif kernel.reduced and counts:
            loops += f", blocks of {' x '.join(map(str, counts))}"
        return loops

    def summary(self) -> str:
        return f"{super().summary()}, {len(self.linker.kernels)} kernels"

    def _regions(self) -> str:
        return f"{len(self.routines)} regions in {len(self.plan.phases)} phases"

    def _resources(self) -> str:
        return (
            f"Code: {len(self.linker.kernels)} kernels for {self.target.cpu}, "
            f"{self.target.lanes} lanes\n"
            f"Arena: {self.arena_bytes} bytes, of which {self.linker.scratch_bytes} are scratch "
            f"for each of {self.linker.workers} workers"
        )
