"""Turns a schedule into kernel calls, by choosing lanes and layouts and adding copies."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from treadle.compiler.cpu.lanes import LanePrices, choose_lanes, other_dimension, wanted_dimension
from treadle.compiler.cpu.layouts import Layouts, gradients_of_ragged_rows
from treadle.compiler.cpu.pairs import (
    Paired,
    pair_up,
    paired_dimension,
    paired_variable,
    specialise,
)
from treadle.compiler.cpu.target import Target
from treadle.compiler.loops.kernels import Argument, Kernel
from treadle.compiler.loops.lower import Lowered
from treadle.compiler.loops.nests import (
    Access,
    Axis,
    Buffer,
    Literal,
    Nest,
    Statement,
    Var,
    identity_fill,
    on_twins,
    reading,
    whole,
)
from treadle.compiler.schedule import tuning
from treadle.compiler.schedule.regions import Region, Schedule, row_dimensions, tile_local_buffers
from treadle.core.memory import CACHE_LINE


class Step(NamedTuple):
    """A nest, with the axis that tiles cut and the loop that runs across the lanes."""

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
    """The routines of each phase, and the layout of each buffer."""

    lowered: Lowered
    phases: list[list[Routine]]
    layouts: Layouts

    def calls(self, steps: list[Step], rows: int) -> list[Call]:
        """The kernel and arguments of each step, for a tile of so many rows."""
        return [Call(s, *specialise(s.nest, s.row_axis, rows, s.lane, self.layouts)) for s in steps]


def make_plan(schedule: Schedule, target: Target) -> Plan:
    """Chooses each nest's lanes and each buffer's layout."""
    if instruction := target.pair_instruction:
        schedule = pair_up(schedule, instruction)
    phases = schedule.phases
    local, layouts = (
        tile_local_buffers(phases),
        Layouts(unpadded=gradients_of_ragged_rows(schedule)),
    )
    prices = LanePrices(layouts, target)
    writers = Counter(buffer for phase in phases for region in phase for buffer in region.written)
    routines = [
        [_RoutineBuilder(region, local, layouts).build(prices, writers) for region in phase]
        for phase in phases
    ]
    return Plan(schedule.lowered, routines, layouts)


class _RoutineBuilder:
    """Adds to a region's nests the copies that their lanes need, and the fills that sums need."""

    def __init__(self, region: Region, local: dict[Buffer, int | None], layouts: Layouts) -> None:
        self.region, self.layouts = region, layouts
        self.routine = Routine(region)
        self.copies: dict[Buffer, dict[tuple[int, int | None, int | None], Buffer]] = {}
        for buffer in region.written:
            if buffer in local:
                self.keep_in_scratch(buffer, local[buffer])

    def build(self, prices: LanePrices, writers: Counter[Buffer]) -> Routine:
        """The region's routine. `writers` counts the regions that write each buffer."""
        if self.region.on_host:
            return self.routine
        leaving = self.leaving_buffers(writers)
        lanes = choose_lanes(self.region, self.layouts, prices, leaving)
        # Threads would share the cache lines of these, so they are made in scratch and copied out.
        scratch_copies = {
            b: self.scratch_copy(b, d) for b, d in leaving.items() if self.layouts.home(b) == d
        }
        last_writers = {access.buffer: nest for nest in lanes for access in nest.writes}
        for nest, lane in lanes.items():
            step = self.with_copies(
                Step(*on_twins(nest, self.region.nests[nest], scratch_copies), lane)
            )
            for access in step.nest.writes:
                self.copies.pop(access.buffer, None)
            self.add(self.with_fill(step))
            for buffer in (access.buffer for access in nest.writes):
                if buffer in scratch_copies and last_writers[buffer] is nest:
                    self.add_copy(scratch_copies[buffer], buffer, leaving[buffer], nest.source)
        return self.routine

    def leaving_buffers(self, writers: Counter[Buffer]) -> dict[Buffer, int]:
        """New buffers that outlive the tile, with their row dimension, if chunks are short."""
        tiling, written = self.region.tiling, self.region.written
        if tiling.chunks == 1 or tiling.extent / tiling.chunks >= tuning.SHORTEST_SHARED_RUN:
            return {}
        return {
            buffer: dimension
            for buffer, dimension in row_dimensions(self.region).items()
            if dimension is not None and buffer in written and writers[buffer] == 1
            if self.layouts.home(buffer) is None and buffer not in self.layouts.scratch
        }

    def scratch_copy(self, buffer: Buffer, row_dimension: int) -> Buffer:
        twin = Buffer(buffer.shape, buffer.dtype)
        self.layouts.innermost[twin] = row_dimension
        self.keep_in_scratch(twin, row_dimension)
        self.layouts.innermost[buffer] = other_dimension(buffer, row_dimension)
        return twin

    def keep_in_scratch(self, buffer: Buffer, row_dimension: int | None) -> None:
        tile = self.region.tiling.tile
        shape = tuple(tile if d == row_dimension else n for d, n in enumerate(buffer.shape))
        self.layouts.scratch[buffer] = shape
        if self.region.tiling.is_packed:
            self.layouts.packed.add(buffer)

    def with_copies(self, step: Step) -> Step:
        """The step, reading a transposed copy of each operand whose layout does not suit it."""
        nest, axis, lane = step
        written = {access.buffer for access in nest.writes}
        chosen: list[Buffer] = []
        in_pairs = paired_variable(nest)
        for read in nest.reads:
            innermost, paired = wanted_dimension(read, lane), paired_dimension(read, in_pairs)
            rows = read.dimension_of.get(axis) if axis else None
            if paired is not None and in_pairs and in_pairs.is_ragged:
                is_along_lanes = paired == innermost
                evened = self.evened(read.buffer, paired, is_along_lanes, rows, nest.source)
                chosen.append(self.interleaved(evened, innermost, paired, rows, nest.source))
            elif paired is not None and paired != innermost:
                chosen.append(self.interleaved(read.buffer, innermost, paired, rows, nest.source))
            elif innermost is None or read.buffer in written or self.suits(nest, read, innermost):
                chosen.append(read.buffer)
            else:
                chosen.append(self.copy(read.buffer, innermost, rows, nest.source))
        return Step(*reading(nest, axis, chosen), lane)

    def evened(
        self, source: Buffer, dimension: int, is_innermost: bool, rows: int | None, line: str
    ) -> Buffer:
        """A copy that has a zero after its last element along `dimension`, if that one is odd."""
        copy, home = Buffer(source.shape, source.dtype), self.layouts.home(source)
        home = len(source.shape) - 1 if home is None else home
        innermost = self.layouts.innermost[copy] = dimension if is_innermost else home
        self.layouts.evened[copy] = dimension
        self.keep_in_scratch(copy, rows)
        variables = tuple(map(Var, self.layouts.allocated_shape(copy)))
        zeros = Statement(whole(copy, variables), Literal.of(0, copy.dtype))
        fill = Step(Nest(variables, (zeros,), line), None, variables[innermost])
        (self.add if rows is None else self.routine.body.append)(fill)
        self.add_copy(source, copy, rows, line)
        return copy

    def interleaved(
        self, source: Buffer, innermost: int | None, paired: int, rows: int | None, line: str
    ) -> Buffer:
        """`source` or a copy, with pairs along one dimension. Pairs transpose twice as fast."""
        home = self.layouts.home(source)
        home = len(source.shape) - 1 if home is None else home
        if home != paired:
            source = self.copy(source, home, rows, line, paired)
        if innermost is None or innermost == home:
            return source
        return self.copy(source, innermost, rows, line, paired)

    def suits(self, nest: Nest, read: Access, innermost: int) -> bool:
        buffer = read.buffer
        home = self.layouts.home(buffer)
        if innermost != (len(buffer.shape) - 1 if home is None else home):
            return False
        if not buffer.row_major or len(buffer.shape) < 2:
            return True
        row = buffer.shape[-1] * buffer.dtype.itemsize
        is_long = row >= tuning.SHORTEST_PADDED_LINES * CACHE_LINE
        straddles = bool(read.lookups) and is_long and row % CACHE_LINE != 0
        reuse = nest.points / self.region.tiling.chunks / (buffer.nbytes / buffer.dtype.itemsize)
        return reuse < tuning.REPACKING_REUSE or not (straddles or row % tuning.CONFLICT_BYTES == 0)

    def copy(
        self,
        source: Buffer,
        innermost: int,
        row_dimension: int | None,
        line: str,
        paired: int | None = None,
    ) -> Buffer:
        known, key = self.copies.setdefault(source, {}), (innermost, row_dimension, paired)
        if key not in known:
            copy = known[key] = Buffer(source.shape, source.dtype)
            self.layouts.innermost[copy] = innermost
            if paired is not None:
                self.layouts.paired[copy] = paired
            elif source in self.layouts.unpadded:
                self.layouts.unpadded.add(copy)
            self.keep_in_scratch(copy, row_dimension)
            self.add_copy(source, copy, row_dimension, line)
        return known[key]

    def add_copy(self, source: Buffer, copy: Buffer, row_dimension: int | None, line: str) -> None:
        paired = self.layouts.paired.get(copy)
        variables = tuple((Paired if d == paired else Var)(n) for d, n in enumerate(source.shape))
        statement = Statement(whole(copy, variables), whole(source, variables))
        innermost = self.layouts.innermost[copy]
        self.add_over_rows(Nest(variables, (statement,), line), row_dimension, innermost)

    def with_fill(self, step: Step) -> Step:
        """Adds a fill before a fresh sum that skips or revisits elements. Gives the sum's step."""
        nest, axis, lane = step
        statement = nest.statements[0]
        target, buffer = statement.target, statement.target.buffer
        if not statement.fresh or target.covers_buffer:
            return step
        home = self.layouts.home(buffer)
        self.add_over_rows(
            identity_fill(nest),
            target.dimension_of.get(axis) if axis else None,
            -1 if home is None else home - buffer.per_chunk,
        )
        return Step(nest.with_statement(fresh=False), axis, lane)

    def add_over_rows(self, nest: Nest, row_dimension: int | None, innermost: int) -> None:
        """Adds a nest over one whole buffer."""
        variables = nest.variables
        axis = None if row_dimension is None else variables[row_dimension]
        self.add(Step(nest, axis, variables[innermost] if variables else None))

    def add(self, step: Step) -> None:
        """A step without rows is taken once, before the first tile."""
        is_once = step.row_axis is None and self.region.tiling.tiles > 1
        (self.routine.setup if is_once else self.routine.body).append(step)
