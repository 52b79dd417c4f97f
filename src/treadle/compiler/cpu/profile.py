"""Times each part of a program, by running a build of it that reads the clock between kernels."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np

from treadle.compiler.cpu.image import Image
from treadle.compiler.cpu.plan import Routine, Step
from treadle.compiler.cpu.program import Program
from treadle.compiler.cpu.report import CpuReport
from treadle.compiler.graph import Graph
from treadle.compiler.loops.nests import Apply, unwidened
from treadle.compiler.pipeline import CpuPipeline
from treadle.compiler.report import with_source
from treadle.core.kinds import is_float
from treadle.core.memory import aligned_empty
from treadle.core.primitives import Combine, Primitive

PROFILE_SECONDS = 0.5
FEWEST_SAMPLES = 3
HEAVY_SHARE = 0.02  # Of a call's time. Lighter parts are not listed.
STATEMENT_COLUMNS = 70


class Profile:
    """Prints as the time of each region and of each heavy step in it, on its slowest worker."""

    def __init__(
        self,
        graph: Graph,
        inputs: Sequence[np.ndarray],
        names: Sequence[str] = (),
    ) -> None:
        self._report = report = CpuReport(graph, stamped=True)
        report.printer.names, linker = names, report.linker

        class Stamped(Program):
            def _image(self, pipeline: CpuPipeline) -> Image:
                return linker.image()

            def _filler(self, primitive: Primitive) -> Callable[..., None]:
                return primitive.rehearse

        program = Stamped(graph)
        arrays = [
            aligned_empty(*type_) for type_ in (*graph.inputs, *(x.type for x in graph.outputs))
        ]
        for slot, array in enumerate(arrays):
            program.addresses[slot] = array.ctypes.data
        stamps = np.ndarray(
            (linker.workers, 1 + len(linker.stamps)),
            np.int64,
            program.arena,
            linker.stamps_start,
            (linker.scratch_bytes, 8),
        )
        stamps[...] = 0
        samples: list[tuple[float, float, int, np.ndarray]] = []
        start = time.perf_counter()
        while len(samples) < FEWEST_SAMPLES or time.perf_counter() < start + PROFILE_SECONDS:
            for array, original in zip(arrays, inputs):
                if not samples or not is_float(array.dtype):
                    array[...] = original
            stamps[:, 1:] = 0
            before = time.perf_counter()
            program.run()
            samples.append((before, time.perf_counter(), stamps[:, 0].max(), stamps[:, 1:].copy()))
        befores, afters, clocks, ticks = map(np.array, zip(*samples))
        tick = (afters[-1] - afters[0]) / max(clocks[-1] - clocks[0], 1)
        self.seconds = float(np.median(afters - befores))
        typical = np.median(ticks, axis=0).max(axis=0) * tick
        self.step_seconds = {step: float(typical[i]) for step, i in linker.stamps.items() if step}

    def __str__(self) -> str:
        lines = [f"{self.seconds * 1e6:.1f} µs a call", f"{'µs':>10} {'GFLOP/s':>8} {'GB/s':>6}"]
        for heading, routine in self._report.headings():
            steps = routine.setup + routine.body
            if not self._is_heavy(steps):
                continue
            lines.append(f"{self._rates(steps)}  {heading}")
            for alike in filter(self._is_heavy, self._alike(routine)):
                what = self._report.printer.statements(alike[0].nest)[-1]
                how = with_source(self._report.loops(alike[0], routine), alike[0].nest)
                times = f"  ({len(alike)} times)" if len(alike) > 1 else ""
                lines.append(f"{self._rates(alike)}    {what[:STATEMENT_COLUMNS]}  {how}{times}")
        return "\n".join(lines)

    __repr__ = __str__

    def _alike(self, routine: Routine) -> list[list[Step]]:
        """The steps by kernel and source line, so that those of an unrolled loop count as one."""
        groups = defaultdict(list)
        plan, tile = self._report.plan, routine.region.tiling.tile
        for step, kernel, _ in plan.calls(routine.setup + routine.body, tile):
            groups[kernel, step.nest.source].append(step)
        return list(groups.values())

    def _is_heavy(self, steps: list[Step]) -> bool:
        return sum(self.step_seconds[step] for step in steps) >= HEAVY_SHARE * self.seconds

    def _rates(self, steps: list[Step]) -> str:
        seconds = sum(self.step_seconds[step] for step in steps)
        operations = sum(
            nest.points * sum(isinstance(x, Apply) and not unwidened(x) for x in nest.expressions)
            + nest.points * (nest.statements[0].combine is not Combine.SET)
            for nest, _, _ in steps
        )
        moved = sum(access.nbytes for step in steps for access in step.nest.accesses)
        scale = 1e-9 / seconds if seconds else 0
        return f"{seconds * 1e6:10.1f} {operations * scale:8.1f} {moved * scale:6.1f}"
