"""Turns a graph into kernel calls: the whole pipeline, short of machine code."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import NamedTuple

from treadle.compiler.cpu.lanes import choose_lanes, wanted_dimension
from treadle.compiler.cpu.layouts import CONFLICT_BYTES, Layouts
from treadle.compiler.cpu.target import Target
from treadle.compiler.graph import Graph
from treadle.compiler.loops.kernels import Argument, Kernel, specialise
from treadle.compiler.loops.lower import Lowered, lower
from treadle.compiler.loops.nests import (
    CHUNK,
    Access,
    Axis,
    Buffer,
    Index,
    Literal,
    Nest,
    Statement,
    Var,
    rewrite,
    whole,
)
from treadle.compiler.schedule.costs import Machine
from treadle.compiler.schedule.fusion import fuse
from treadle.compiler.schedule.regions import Region, tile_local_buffers
from treadle.compiler.schedule.search import schedule
from treadle.core.memory import CACHE_LINE

# How often a worker must read each element of a badly strided matrix to repay a tidy copy.
REPACKING_REUSE = 32


class Step(NamedTuple):
    nest: Nest
    row_axis: Axis | None
    lane: Var | None


class Call(NamedTuple):
    step: Step
    kernel: Kernel
    arguments: list[Argument]


@dataclass(eq=False)
class Routine:
    """What a worker does for a region: `setup` once, then `body` for each of its tiles."""

    region: Region
    setup: list[Step] = field(default_factory=list)
    body: list[Step] = field(default_factory=list)


@dataclass
class Plan:
    lowered: Lowered
    phases: list[list[Routine]]
    layouts: Layouts

    def calls(self, steps: list[Step], rows: int) -> list[Call]:
        def strides(access: Access) -> tuple[int, ...]:
            return self.layouts.strides(access.buffer)

        return [Call(s, *specialise(s.nest, s.row_axis, rows, s.lane, strides)) for s in steps]


def make_plan(graph: Graph, target: Target, threads: int) -> Plan:
    """`graph` must be simplified."""
    lowered = lower(graph)
    phases = schedule(lowered, Machine(threads, target.lanes, target.l1_bytes, target.l2_bytes))
    fuse(phases)
    local, layouts = tile_local_buffers(phases), Layouts()
    routines = [
        [_RoutineBuilder(region, local, layouts).build(target) for region in phase]
        for phase in phases
    ]
    return Plan(lowered, routines, layouts)


class _RoutineBuilder:
    """Adds to a region's nests the copies that their lanes need, and the fills that sums need."""

    def __init__(self, region: Region, local: dict[Buffer, int | None], layouts: Layouts) -> None:
        self.region, self.layouts = region, layouts
        self.routine = Routine(region)
        self.copies: dict[Buffer, dict[tuple[int, int | None], Buffer]] = {}
        for nest in region.nests:
            for access in nest.writes:
                if access.buffer in local:
                    self.keep_in_scratch(access.buffer, local[access.buffer])

    def build(self, target: Target) -> Routine:
        if self.region.on_host:
            return self.routine
        for nest, lane in choose_lanes(self.region, self.layouts, target).items():
            step = self.with_copies(Step(nest, self.region.nests[nest], lane))
            for access in nest.writes:
                self.copies.pop(access.buffer, None)
            self.routine.body.append(self.with_fill(step))
        return self.routine

    def keep_in_scratch(self, buffer: Buffer, row_dimension: int | None) -> None:
        tile = self.region.tiling.tile
        shape = tuple(tile if d == row_dimension else n for d, n in enumerate(buffer.shape))
        self.layouts.scratch[buffer] = shape

    def with_copies(self, step: Step) -> Step:
        nest, axis, lane = step
        written = {access.buffer for access in nest.writes}
        chosen: list[Buffer] = []
        for read in nest.reads:
            innermost = wanted_dimension(read, lane)
            if innermost is None or read.buffer in written or self.suits(nest, read, innermost):
                chosen.append(read.buffer)
            else:
                rows = read.dimension_of.get(axis) if axis else None
                chosen.append(self.copy(read.buffer, innermost, rows, nest.source))
        if chosen == [read.buffer for read in nest.reads]:
            return step
        buffers = iter(chosen)
        nest = rewrite(nest, {}, lambda read: replace(read, buffer=next(buffers)))
        if axis is not None and not isinstance(axis, Var):  # A lookup, rebuilt with its operand.
            axis = nest.writes[0].lookups[step.nest.writes[0].lookups.index(axis)]  # type: ignore[arg-type]
        return Step(nest, axis, lane)

    def suits(self, nest: Nest, read: Access, innermost: int) -> bool:
        buffer = read.buffer
        home = self.layouts.home(buffer)
        if innermost != (len(buffer.shape) - 1 if home is None else home):
            return False
        if not buffer.row_major or len(buffer.shape) < 2:
            return True
        row = buffer.shape[-1] * buffer.dtype.itemsize
        straddles = bool(read.lookups) and row >= 3 * CACHE_LINE and row % CACHE_LINE != 0
        reuse = nest.points / self.region.tiling.chunks / (buffer.nbytes / buffer.dtype.itemsize)
        return reuse < REPACKING_REUSE or not (straddles or row % CONFLICT_BYTES == 0)

    def copy(self, source: Buffer, innermost: int, row_dimension: int | None, line: str) -> Buffer:
        known = self.copies.setdefault(source, {})
        if (innermost, row_dimension) not in known:
            copy = known[innermost, row_dimension] = Buffer(source.shape, source.dtype)
            self.layouts.innermost[copy] = innermost
            self.keep_in_scratch(copy, row_dimension)
            variables = tuple(map(Var, source.shape))
            statement = Statement(whole(copy, variables), whole(source, variables))
            self.add_over_rows(Nest(variables, (statement,), line), row_dimension, innermost)
        return known[innermost, row_dimension]

    def with_fill(self, step: Step) -> Step:
        """A fresh sum that skips or revisits elements needs its buffer to hold the identity."""
        nest, axis, lane = step
        statement = nest.statements[0]
        target, buffer = statement.target, statement.target.buffer
        if not statement.fresh or target.covers_buffer:
            return step
        own = (Index.of(CHUNK),) * buffer.per_chunk
        variables = tuple(map(Var, buffer.shape[len(own) :]))
        identity = Literal.of(statement.combine.identity(buffer.dtype), buffer.dtype)
        fill = Statement(Access(buffer, own + tuple(map(Index.of, variables))), identity)
        home = self.layouts.home(buffer)
        self.add_over_rows(
            Nest(variables, (fill,), nest.source),
            target.dimension_of.get(axis) if axis else None,
            -1 if home is None else home - len(own),
        )
        return Step(nest.with_statement(fresh=False), axis, lane)

    def add_over_rows(self, nest: Nest, row_dimension: int | None, innermost: int) -> None:
        """Adds a nest over one whole buffer: for each tile if it has rows, and otherwise once."""
        variables = nest.variables
        axis = None if row_dimension is None else variables[row_dimension]
        once = axis is None and self.region.tiling.tiles > 1
        steps = self.routine.setup if once else self.routine.body
        steps.append(Step(nest, axis, variables[innermost] if variables else None))
