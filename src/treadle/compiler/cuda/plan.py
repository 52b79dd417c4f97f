"""Schedules nests as launches, and gives each buffer its place."""

from __future__ import annotations

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from treadle.compiler.cuda import tiling
from treadle.compiler.cuda.hardware import SHARED_BYTES
from treadle.compiler.cuda.mapping import Task, patches
from treadle.compiler.loops.kernels import Argument, specialise
from treadle.compiler.loops.lower import Lowered
from treadle.compiler.loops.nests import Access, Buffer, Nest, Statement, identity_fill
from treadle.compiler.schedule.arena import pack
from treadle.compiler.schedule.axes import is_sink
from treadle.compiler.schedule.regions import Region, Schedule, phases_of, tile_local_buffers
from treadle.compiler.schedule.tiling import Split, Tiled
from treadle.core.primitives import Combine, Shape

KEPT_SHARE = 7 / 8  # Of the buffers in shared memory, each time that they do not fit.

_SLABS = Buffer((), np.dtype(np.uint8))  # Stands for the shared memory of a product.


class Call(NamedTuple):
    """A task, with the buffers that its pointers are to."""

    task: Task
    arguments: list[Argument]


@dataclass(eq=False)
class BlockPlan:
    """What a block does for a region: its stages, with a barrier between each and the next."""

    region: Region
    stages: list[list[Nest]]
    shapes: dict[Buffer, Shape]  # Those in shared memory, as one tile has them.
    offsets: dict[Buffer, int]
    shared_bytes: int

    @property
    def is_spread(self) -> bool:
        """Whether its one nest is spread over the grid, and not taken tile by tile."""
        return tiling.GRID in self.region.nests.values()


class Plan:
    """The block plans of each launch, and the place of each buffer.

    A buffer that is in no block's shared memory is in the workspace, at `offsets`.
    """

    def __init__(self, schedule: Schedule, processors: int) -> None:
        self.processors, self.lowered, phases = processors, schedule.lowered, schedule.phases
        self.failed = Buffer((), self.lowered.fixtures[-1].dtype, _last_slot(self.lowered))
        local = tile_local_buffers(phases)
        self.phases = [[_block_plan(region, local) for region in phase] for phase in phases]
        for block_plan in itertools.chain(*self.phases):
            if block_plan.is_spread and (product := self.spread_task(block_plan).product):
                block_plan.offsets, block_plan.shared_bytes = {_SLABS: 0}, product.shared_bytes
        lifetimes = [
            [b for x in phase for b in _buffers(x.region.nests) if b not in x.shapes]
            for phase in self.phases
        ]
        sizes = {b: b.nbytes for phase in lifetimes for b in phase if b.slot is None}
        self.offsets, self.workspace_bytes = pack(lifetimes, sizes)

    def call(self, block_plan: BlockPlan, nest: Nest, rows: int) -> Call:
        """The call that takes a tile of so many rows through one nest."""

        def strides(access: Access) -> tuple[int, ...]:
            shape = block_plan.shapes.get(access.buffer, access.buffer.shape)
            return tuple(
                math.prod(shape[d + 1 :]) * access.dtype.itemsize for d in range(len(shape))
            )

        kernel, arguments = specialise(nest, block_plan.region.nests[nest], rows, None, strides)
        shared = frozenset(i for i, x in enumerate(arguments) if x.buffer in block_plan.shapes)
        written = (write.address.pointer for write in kernel.writes)
        stores = frozenset(i for i in written if arguments[i].buffer in self.lowered.stores)
        spread = self.processors if block_plan.is_spread else None
        task = Task(kernel, shared, stores, _collides(nest.statements[0]), spread)
        if task.stores or task.product:
            arguments.append(Argument(_SLABS if task.product else self.failed, 0, 0, 0))
        return Call(task, arguments)

    def spread_task(self, block_plan: BlockPlan) -> Task:
        (nest,) = block_plan.region.nests
        return self.call(block_plan, nest, 1).task

    def blocks(self, block_plan: BlockPlan) -> int:
        """How many blocks of its launch the block plan takes."""
        if block_plan.is_spread:
            return patches(self.spread_task(block_plan))
        return block_plan.region.tiling.tiles


def _with_sticky_checks(lowered: Lowered, reports: range) -> Lowered:
    """Makes checks add to their reports, and not overwrite them.

    The host does not read them after each call, so a later call must not erase a failure.
    """
    sticky = {
        nest: nest.with_statement(combine=Combine.MAX, fresh=False)
        for nest in lowered.nests
        if nest.writes[0].buffer.slot in reports
    }
    nests, exits = ([sticky.get(x, x) for x in each] for each in (lowered.nests, lowered.exits))
    return replace(lowered, nests=nests, exits=exits)


def cheapest_schedule(lowered: Lowered, checks: int, processors: int) -> Schedule:
    """The candidate tiling of the nests that has the lowest estimated time."""
    last_slot = _last_slot(lowered)
    lowered = _with_sticky_checks(lowered, range(last_slot - checks, last_slot + 1))
    nests = []
    for nest in lowered.nests:
        is_partial = not nest.writes[0].covers_buffer
        nests += _filled_first(nest) if is_partial else [nest]
    schedules = []
    for splits in tiling.candidate_splits(nests, processors):
        phases = phases_of(_with_atomic_sinks(nests, splits, processors), lowered)
        cycles = sum(tiling.cycles(phase, processors) for phase in phases)
        schedules.append(Schedule(lowered, phases, cycles))
    return min(schedules, key=lambda schedule: schedule.cycles)


def spread_lone_nests(schedule: Schedule) -> Schedule:
    """Lets each region that fusion has left with one nest take a whole grid, where that pays."""
    for region in itertools.chain(*schedule.phases):
        tiling.spread_if_alone(region)
    return schedule


def _last_slot(lowered: Lowered) -> int:
    """The slot of the flag that says whether a check has failed."""
    return lowered.inputs + lowered.outputs + len(lowered.fixtures) - 1


def _with_atomic_sinks(nests: list[Nest], splits: dict[Nest, Split], processors: int) -> Tiled:
    """Makes each sink add atomically, after a nest that clears its total."""
    tiled, fills = Tiled([], {}), []
    for nest in nests:
        if split := splits.get(nest):
            if split.axis is not tiling.GRID and is_sink(nest, split.axis):
                *fill, nest = _filled_first(nest.with_statement(atomic=True))
                fills += fill
                tiled.nests += fill
            tiled.splits[nest] = split
        tiled.nests.append(nest)
    tiled.splits |= tiling.split(fills, processors, {})
    return tiled


def _filled_first(nest: Nest) -> list[Nest]:
    """A fresh sum as two nests: one that sets its buffer to the identity, and one that adds."""
    (statement,) = nest.statements
    if not statement.fresh:
        return [nest]
    return [identity_fill(nest), nest.with_statement(fresh=False)]


def _collides(statement: Statement) -> bool:
    """Whether two threads may combine values into one element, as overlapping windows do."""
    if statement.combine is Combine.SET:
        return False
    for index in statement.target.indices:
        reach = 0
        for axis, step in sorted(index.terms, key=lambda term: abs(term[1])):
            if abs(step) <= reach:
                return True
            reach += abs(step) * (axis.extent - 1)
    return statement.atomic or bool(statement.target.lookups)


def _block_plan(region: Region, local: dict[Buffer, int | None]) -> BlockPlan:
    """Orders a region's nests in stages, and places its tile-local buffers in shared memory."""
    stages = _stages(region.nests)
    steps = [list(_buffers(stage)) for stage in stages]
    shapes = {
        b: tuple(region.tiling.tile if d == local[b] else n for d, n in enumerate(b.shape))
        for b in itertools.chain(*steps)
        if b in local
    }
    sizes = {b: math.prod(shape) * b.dtype.itemsize for b, shape in shapes.items()}
    # The largest go to global memory until the rest fit. A barrier orders that just the same.
    kept = sorted((b for b in sizes if sizes[b] <= SHARED_BYTES), key=sizes.__getitem__)
    while (packed := pack(steps, {b: sizes[b] for b in kept}))[1] > SHARED_BYTES:
        del kept[int(len(kept) * KEPT_SHARE) :]
    return BlockPlan(region, stages, {b: shapes[b] for b in kept}, *packed)


def _stages(nests: Iterable[Nest]) -> list[list[Nest]]:
    """Groups nests in stages, each as early as it can be. None touches what another of its stage
    writes.
    """
    stages: dict[int, list[Nest]] = defaultdict(list)
    readable: Counter[Buffer] = Counter()  # From which stage on.
    writable: Counter[Buffer] = Counter()
    for nest in nests:
        reads = [readable[access.buffer] for access in nest.reads]
        stage = max(reads + [writable[access.buffer] for access in nest.writes])
        stages[stage].append(nest)
        for buffer in _buffers([nest]):
            writable[buffer] = max(writable[buffer], stage + 1)
        for access in nest.writes:
            readable[access.buffer] = stage + 1
    return list(stages.values())


def _buffers(nests: Iterable[Nest]) -> Iterable[Buffer]:
    return (access.buffer for nest in nests for access in nest.accesses)
