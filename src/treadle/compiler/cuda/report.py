"""Shows what the compiler made of a graph for the GPU."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from treadle.compiler.cuda.linker import ptx_of
from treadle.compiler.cuda.mapping import Task, map_threads
from treadle.compiler.cuda.plan import Routine
from treadle.compiler.graph import Graph, drawing
from treadle.compiler.pipeline import CudaPipeline
from treadle.core.devices import CUDA


class Explanation:
    """Prints as the graph and its launches. It needs no GPU, only how many processors one has."""

    def __init__(self, traced: Graph, processors: int) -> None:
        self.pipeline = CudaPipeline(traced, processors)
        self.graph, self.rewrites = self.pipeline.graph, self.pipeline.fired
        self.plan, self.linker = self.pipeline.plan, self.pipeline.link()
        self.printer = self.pipeline.nests.printer()

    def llvm_ir(self) -> str:
        return str(self.linker.module)

    def assembly(self) -> str:
        """PTX."""
        return ptx_of(self.llvm_ir())

    def dot(self) -> str:
        return drawing.dot(self.graph)

    def schedule(self) -> str:
        lines = []
        for number, phase in enumerate(self.plan.phases):
            for routine in phase:
                lines += [f"phase {number}, {self._heading(routine)}", *self._nests(routine)]
        return "\n".join(lines)

    def _heading(self, routine: Routine) -> str:
        tiling = routine.region.tiling
        if routine.region.on_host:
            return f"NumPy: {self.printer.statements(*routine.region.nests)[0]}"
        if routine.is_spread:
            return f"spread over {self.plan.blocks(routine)} blocks"
        rows = f"{tiling.extent} rows in tiles of {tiling.tile}" if tiling.tiles > 1 else "untiled"
        return f"{rows}, {len(routine.stages)} stages, {routine.shared_bytes} shared bytes"

    def _nests(self, routine: Routine) -> Iterator[str]:
        for nest in () if routine.region.on_host else routine.region.nests:
            task, _ = self.plan.call(routine, nest, routine.region.tiling.tile)
            yield f"  {_summary(task)}  {Path(nest.source).name}".rstrip()
            yield from (f"      {line}" for line in self.printer.statements(nest))

    def summary(self) -> str:
        return f"{len(self.graph.nodes)} nodes in {len(self.plan.phases)} phases on {CUDA}"

    def __str__(self) -> str:
        fired = ", ".join(f"{count} {rule}" for rule, count in self.rewrites.items())
        return (
            f"Graph: {len(self.graph.nodes)} nodes simplified\n{self.graph}\n"
            f"Rewrites: {fired or 'none'}\n\n"
            f"Schedule: {len(self.plan.phases)} phases\n{self.schedule()}\n\n"
            f"Code: {len(self.linker.functions)} functions for {CUDA}\n"
            f"Workspace: {self.plan.workspace_bytes} bytes"
        )

    __repr__ = __str__


def _summary(task: Task) -> str:
    if task.product:
        return "a product through shared memory"
    mapping = map_threads(task)
    loops = [
        f"{extent} as {mapping.threads(loop)} threads x {mapping.copies[loop]}"
        for loop, extent in enumerate(mapping.extents)
    ]
    return ", ".join(loops + ["atomic"] * task.is_atomic) or "one thread"


def explain(graph: Graph) -> Explanation:
    from treadle.compiler.cuda.program import runtime

    return Explanation(graph, runtime().gpu.processors)
