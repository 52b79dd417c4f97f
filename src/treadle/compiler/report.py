"""Shows what the compiler made of a graph, and where the time goes."""

from __future__ import annotations

import itertools
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from treadle.compiler.cpu import jit
from treadle.compiler.cpu.blocking import block
from treadle.compiler.cpu.image import Image
from treadle.compiler.cpu.plan import Routine, Step
from treadle.compiler.cpu.program import Program
from treadle.compiler.cpu.target import current
from treadle.compiler.graph import Graph, drawing
from treadle.compiler.loops.nests import Apply
from treadle.compiler.pipeline import CpuPipeline
from treadle.core.kinds import is_float
from treadle.core.memory import aligned_empty
from treadle.core.primitives import Combine, Primitive
from treadle.core.threads import get_num_threads

PROFILE_SECONDS = 0.5
HEAVY_SHARE = 0.02


class Explanation:
    """Prints as the graph and its schedule. The later stages are there on request."""

    def __init__(self, traced: Graph, stamped: bool = False) -> None:
        self.target = current()
        self.pipeline = CpuPipeline(traced, self.target, get_num_threads())
        self.traced, self.graph, self.plan = traced, self.pipeline.graph, self.pipeline.plan
        self.rewrites = self.pipeline.fired
        self.linker = self.pipeline.link(stamped)
        self.routines = list(itertools.chain(*self.plan.phases))
        self.arena_bytes = self.linker.arena_bytes
        self.printer = self.pipeline.nests.printer()

    def llvm_ir(self) -> str:
        return self.linker.source(self.linker.kernels)

    def assembly(self) -> str:
        return jit.assembly(self.llvm_ir(), self.target)

    def dot(self) -> str:
        """The simplified graph, for Graphviz."""
        return drawing.dot(self.graph)

    def schedule(self) -> str:
        lines = []
        for heading, routine in self.headings():
            lines.append(heading)
            for step in routine.setup + routine.body:
                once = "once: " if step in routine.setup else ""
                lines.append(f"  {once}{self.describe(step, routine)}")
                lines += [f"      {line}" for line in self.printer.statements(step.nest)]
        return "\n".join(lines)

    def headings(self) -> Iterator[tuple[str, Routine]]:
        for number, phase in enumerate(self.plan.phases):
            for routine in phase:
                region, where = routine.region, str(routine.region)
                if region.on_host:
                    where = f"host call: {self.printer.statements(*region.nests)[0]}"
                yield f"phase {number}, {where}", routine

    def describe(self, step: Step, routine: Routine) -> str:
        tile = routine.region.tiling.tile
        ((_, kernel, _),) = self.plan.calls([step], tile)
        loops = self.printer.loops(step.nest, step.row_axis, tile, step.lane)
        counts = [count for count in block(kernel, self.target).counts if count > 1]
        if kernel.transposed_loop is not None:
            loops += ", transposing"
        elif kernel.reduced and counts:
            loops += f", blocks of {' x '.join(map(str, counts))}"
        return f"{loops}  {Path(step.nest.source).name}".rstrip()

    def summary(self) -> str:
        return (
            f"{len(self.graph.nodes)} nodes, {len(self.routines)} regions in "
            f"{len(self.plan.phases)} phases, {len(self.linker.kernels)} kernels"
        )

    def __str__(self) -> str:
        fired = ", ".join(f"{count} {rule}" for rule, count in self.rewrites.items())
        return (
            f"Graph: {len(self.traced.nodes)} nodes traced, {len(self.graph.nodes)} simplified\n"
            f"{self.graph}\n"
            f"Rewrites: {fired or 'none'}\n\n"
            f"Schedule: {len(self.routines)} regions in {len(self.plan.phases)} phases\n"
            f"{self.schedule()}\n\n"
            f"Code: {len(self.linker.kernels)} kernels for {self.target.cpu}, "
            f"{self.target.lanes} lanes\n"
            f"Arena: {self.arena_bytes} bytes, of which {self.linker.scratch_bytes} are scratch "
            f"for each of {self.linker.workers} workers"
        )

    __repr__ = __str__


class Profile:
    """Prints as the time of each region and of each heavy step in it, on its slowest worker."""

    def __init__(
        self,
        graph: Graph,
        inputs: Sequence[np.ndarray],
        names: Sequence[str] = (),
    ) -> None:
        self._explanation = explanation = Explanation(graph, stamped=True)
        explanation.printer.names, linker = names, explanation.linker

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
        while len(samples) < 3 or time.perf_counter() < start + PROFILE_SECONDS:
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
        for heading, routine in self._explanation.headings():
            steps = routine.setup + routine.body
            if not self._is_heavy(steps):
                continue
            lines.append(f"{self._rates(steps)}  {heading}")
            for alike in filter(self._is_heavy, self._alike(routine)):
                what = self._explanation.printer.statements(alike[0].nest)[-1]
                how = self._explanation.describe(alike[0], routine)
                times = f"  ({len(alike)} times)" if len(alike) > 1 else ""
                lines.append(f"{self._rates(alike)}    {what[:70]}  {how}{times}")
        return "\n".join(lines)

    __repr__ = __str__

    def _alike(self, routine: Routine) -> list[list[Step]]:
        """The steps by kernel and source line, so that those of an unrolled loop count as one."""
        groups = defaultdict(list)
        plan, tile = self._explanation.plan, routine.region.tiling.tile
        for step, kernel, _ in plan.calls(routine.setup + routine.body, tile):
            groups[kernel, step.nest.source].append(step)
        return list(groups.values())

    def _is_heavy(self, steps: list[Step]) -> bool:
        return sum(self.step_seconds[step] for step in steps) >= HEAVY_SHARE * self.seconds

    def _rates(self, steps: list[Step]) -> str:
        seconds = sum(self.step_seconds[step] for step in steps)
        operations = sum(
            nest.points * sum(isinstance(expr, Apply) for expr in nest.expressions)
            + nest.points * (nest.statements[0].combine is not Combine.SET)
            for nest, _, _ in steps
        )
        moved = sum(access.nbytes for step in steps for access in step.nest.accesses)
        scale = 1e-9 / seconds if seconds else 0
        return f"{seconds * 1e6:10.1f} {operations * scale:8.1f} {moved * scale:6.1f}"


explain = Explanation
profile = Profile
