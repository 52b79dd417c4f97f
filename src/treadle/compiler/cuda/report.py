"""Shows what the compiler made of a graph for the GPU."""

from __future__ import annotations

from collections.abc import Iterator

from treadle.compiler.cuda.linker import ptx_of
from treadle.compiler.cuda.mapping import Task, map_threads
from treadle.compiler.cuda.plan import BlockPlan
from treadle.compiler.graph import Graph
from treadle.compiler.pipeline import CudaPipeline
from treadle.compiler.report import Report
from treadle.core.devices import CUDA


class CudaReport(Report):
    """The report for a GPU with so many multiprocessors. Making one needs no GPU."""

    def __init__(self, traced: Graph, processors: int) -> None:
        super().__init__(pipeline := CudaPipeline(traced, processors))
        self.plan, self.linker = pipeline.plan, pipeline.link()

    def llvm_ir(self) -> str:
        return str(self.linker.module)

    def assembly(self) -> str:
        return ptx_of(self.llvm_ir())

    def schedule(self) -> str:
        lines = []
        for number, phase in enumerate(self.plan.phases):
            for block_plan in phase:
                lines += [f"phase {number}, {self._heading(block_plan)}", *self._nests(block_plan)]
        return "\n".join(lines)

    def _heading(self, block_plan: BlockPlan) -> str:
        tiling = block_plan.region.tiling
        if block_plan.region.on_host:
            return f"NumPy: {self.printer.statements(*block_plan.region.nests)[0]}"
        if block_plan.is_spread:
            return f"spread over {self.plan.blocks(block_plan)} blocks"
        rows = f"{tiling.extent} rows in tiles of {tiling.tile}" if tiling.tiles > 1 else "untiled"
        return f"{rows}, {len(block_plan.stages)} stages, {block_plan.shared_bytes} shared bytes"

    def _nests(self, block_plan: BlockPlan) -> Iterator[str]:
        for nest in () if block_plan.region.on_host else block_plan.region.nests:
            task, _ = self.plan.call(block_plan, nest, block_plan.region.tiling.tile)
            yield from self._nest_lines(nest, _summary(task))

    def _regions(self) -> str:
        regions = sum(map(len, self.plan.phases))
        return f"{regions} regions in {len(self.plan.phases)} phases on {CUDA}"

    def _resources(self) -> str:
        return (
            f"Code: {len(self.linker.functions)} functions for {CUDA}\n"
            f"Workspace: {self.plan.workspace_bytes} bytes"
        )


def _summary(task: Task) -> str:
    if task.product:
        return "a product through shared memory"
    mapping = map_threads(task)
    loops = [
        f"{extent} as {mapping.threads(loop)} threads x {mapping.copies[loop]}"
        for loop, extent in enumerate(mapping.extents)
    ]
    return ", ".join(loops + ["atomic"] * task.is_atomic) or "one thread"
