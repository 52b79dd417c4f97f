"""The compiler from top to bottom: graph -> simplify -> nests -> schedule -> back end.

Programs and reports take each stage from here. A stage is a value that prints, and is made when it
is first asked for. Each imports its own passes, because a program that is found in the disk cache
needs only the simplified graph, and starts sooner without the rest of the compiler.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING

from treadle.compiler.graph import Graph
from treadle.compiler.graph.simplify import RULES, Rule, simplify
from treadle.compiler.graph.verify import verify_graph
from treadle.core.devices import CUDA

if TYPE_CHECKING:
    from treadle.compiler.cpu import linker as cpu_linker
    from treadle.compiler.cpu import plan as cpu_plan
    from treadle.compiler.cpu.target import Target
    from treadle.compiler.cuda import linker as cuda_linker
    from treadle.compiler.cuda import plan as cuda_plan
    from treadle.compiler.loops.lower import Lowered
    from treadle.compiler.schedule.regions import Schedule


class Pipeline:
    """The stages that both back ends share.

    `rules` simplify the graph. `fired` counts, by name, how often each of them replaced a node.
    """

    multiplies_pairs = False  # Whether the back end has an instruction for products of bfloat16.

    def __init__(self, traced: Graph, rules: Sequence[Rule] = RULES) -> None:
        verify_graph(traced)
        self.traced = traced
        self.fired: Counter[str] = Counter()
        # The simplifier verifies each node that a rule makes, so that it can name the rule.
        self.graph = simplify(traced, rules, self.fired)

    @cached_property
    def nests(self) -> Lowered:
        """The graph as loop nests, with views and elementwise operations inlined."""
        from treadle.compiler.loops.lower import lower
        from treadle.compiler.loops.verify import verify_nests

        lowered = lower(self.graph, self.multiplies_pairs)
        verify_nests(lowered)
        return lowered


class CpuPipeline(Pipeline):
    """The stages down to machine code for `target`, on at most `threads` threads."""

    def __init__(self, traced: Graph, target: Target, threads: int) -> None:
        super().__init__(traced)
        self.target, self.threads = target, threads
        self.multiplies_pairs = target.pair_instruction is not None

    @cached_property
    def schedule(self) -> Schedule:
        """The nests in regions of row tiles, shared out among the threads."""
        from treadle.compiler.schedule.costs import Machine
        from treadle.compiler.schedule.fusion import fuse
        from treadle.compiler.schedule.search import cheapest_schedule

        target = self.target
        machine = Machine(self.threads, target.lanes, target.l1_bytes, target.l2_bytes)
        # Fusing comes second, since only nests of one region may merge.
        return fuse(cheapest_schedule(self.nests, machine))

    @cached_property
    def plan(self) -> cpu_plan.Plan:
        """Each nest's vector lanes and each buffer's layout, with the copies that they need."""
        from treadle.compiler.cpu.plan import make_plan

        return make_plan(self.schedule, self.target)

    def link(self, stamped: bool = False) -> cpu_linker.Linker:
        """The kernels, the table that calls them and the arena. Its `image()` runs LLVM."""
        from treadle.compiler.cpu.linker import Linker

        return Linker(self.graph, self.plan, self.target, stamped)


class CudaPipeline(Pipeline):
    """The stages down to PTX, for the part of a graph that ends on the GPU."""

    def __init__(self, traced: Graph, processors: int) -> None:
        from treadle.compiler.cuda.scatters import keep_last_picks

        super().__init__(traced.ending_on(CUDA), [*RULES, keep_last_picks])
        self.processors = processors

    @cached_property
    def schedule(self) -> Schedule:
        """The nests in regions, each of which takes some blocks of a launch."""
        from treadle.compiler.cuda.plan import cheapest_schedule, spread_lone_nests
        from treadle.compiler.schedule.fusion import fuse

        schedule = cheapest_schedule(self.nests, len(self.graph.checks), self.processors)
        return spread_lone_nests(fuse(schedule))

    @cached_property
    def plan(self) -> cuda_plan.Plan:
        """Each buffer's place, in a block's shared memory or in the workspace."""
        from treadle.compiler.cuda.plan import Plan

        return Plan(self.schedule, self.processors)

    def link(self) -> cuda_linker.Linker:
        """One kernel for each phase. Its `image()` runs LLVM."""
        from treadle.compiler.cuda.linker import Linker

        return Linker(self.graph, self.plan)
