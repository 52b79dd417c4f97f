"""Groups nests into regions, and regions into phases.

A *region* is nests that one tile can go through without waiting for any other tile. A *phase* is
regions that do not depend on each other; a barrier ends it. The scheduler plans the whole step
for each of a few promising row axes, and keeps the cheapest plan.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass
from typing import TypeAlias

from treadle.compiler.loops.lower import Lowered
from treadle.compiler.loops.nests import CHUNK, Access, Axis, Buffer, Nest
from treadle.compiler.schedule.arena import round_up
from treadle.compiler.schedule.axes import Partition, is_fixed_column
from treadle.compiler.schedule.costs import (
    BARRIER_CYCLES,
    CONTENDED_LINE_CYCLES,
    LARGEST_CACHED_BYTES,
    SMALLEST_CHUNK_CYCLES,
    STREAMED_BYTES_PER_CYCLE,
    Machine,
    rescan_cycles,
    transfer_cycles,
    work,
)
from treadle.compiler.schedule.tiling import Tiled, Tiling, ranked_axes, tile
from treadle.core.memory import CACHE_LINE

CANDIDATE_AXES = 3

# For each nest, those that must run before it, and whether a barrier must come between.
Dependencies: TypeAlias = dict[Nest, dict[Nest, bool]]


@dataclass(eq=False)
class Region:
    """Nests with their row axes. An untiled region has none, and is one tile of one row."""

    tiling: Tiling
    nests: dict[Nest, Axis | None]
    first_worker: int = 0  # Its chunks go to consecutive workers.

    @property
    def on_host(self) -> bool:
        return next(iter(self.nests)).on_host


Phase: TypeAlias = list[Region]
UNTILED = Tiling(extent=1, tile=1, chunks=1)


def schedule(lowered: Lowered, machine: Machine) -> list[Phase]:
    ranked = ranked_axes(lowered.nests, machine)
    # The optimizer can outweigh the model, so the axis that most nests share is always tried.
    widest = max((axis for _, axis in ranked), key=len, default={})
    best = [axis for score, axis in ranked[:CANDIDATE_AXES] if score >= ranked[0][0] * 0.8]
    plans = []
    for axis in best + [widest] * all(axis is not widest for axis in best):
        phases = _phases(tile(lowered.nests, axis, machine), lowered)
        local = tile_local_buffers(phases)
        cycles = sum(_share_out(phase, local, machine) for phase in phases)
        plans.append((cycles, phases))
        if cycles < SMALLEST_CHUNK_CYCLES:
            break
    return min(plans, key=lambda plan: plan[0])[1]


def tile_local_buffers(phases: list[Phase]) -> dict[Buffer, int | None]:
    """The buffers that never leave a tile, each with its row dimension (None if untiled)."""
    uses: dict[Buffer, set[tuple[Region, int | None]]] = defaultdict(set)
    for phase in phases:
        for region in phase:
            for nest, axis in region.nests.items():
                for access in nest.accesses:
                    dimension = None if axis is None else access.dimension_of.get(axis, -1)
                    uses[access.buffer].add((region, dimension))
    return {
        buffer: dimension
        for buffer, found in uses.items()
        if len(found) == 1 and not buffer.row_major and not buffer.per_chunk
        for _, dimension in found
        if dimension != -1
    }


def _phases(tiled: Tiled, lowered: Lowered) -> list[Phase]:
    dependencies = _dependencies(tiled, lowered)
    levels = _levels(tiled, dependencies, lowered.stores)
    # Untiled nests that do not depend on each other stay apart, so that threads can share them.
    together: Partition[Nest] = Partition()
    for nest, earlier in dependencies.items():
        for other in earlier:
            if nest not in tiled.splits and levels[other] == levels[nest]:
                together.join(nest, other)
    phases: dict[tuple[int, int], dict[Hashable, Region]] = defaultdict(dict)
    for position, nest in enumerate(tiled.nests):
        tiling, axis = tiled.splits.get(nest, (UNTILED, None))
        regions = phases[levels[nest], position if nest.on_host else -1]
        key = together.find(nest) if axis is None else tiling
        regions.setdefault(key, Region(tiling, {})).nests[nest] = axis
    return [list(phases[key].values()) for key in sorted(phases)]


def _dependencies(tiled: Tiled, lowered: Lowered) -> Dependencies:
    def needs_barrier(first: Nest, access: Access, second: Nest, other: Access) -> bool:
        splits = tiled.splits.get(first), tiled.splits.get(second)
        if splits[0] is None or splits[1] is None:
            return splits[0] is not splits[1] or first.on_host or second.on_host
        if splits[0].tiling is not splits[1].tiling:
            return True
        if CHUNK in access.axes and CHUNK in other.axes:
            return False
        return access.dimension_of.get(splits[0].axis, -1) != other.dimension_of.get(splits[1].axis)

    dependencies: Dependencies = {}
    last_write: dict[Buffer, list[tuple[Nest, Access]]] = defaultdict(list)
    reads_since: dict[Buffer, list[tuple[Nest, Access]]] = defaultdict(list)
    for nest in tiled.nests:
        (target,) = nest.writes
        conflicts = [
            (*use, access) for access in nest.accesses for use in last_write[access.buffer]
        ]
        conflicts += [(*use, target) for use in reads_since.pop(target.buffer, [])]
        earlier = dependencies[nest] = {}
        for other, theirs, ours in conflicts:
            earlier[other] = earlier.get(other, False) or needs_barrier(other, theirs, nest, ours)
        if target.buffer in lowered.stores:
            earlier.update(dict.fromkeys(lowered.exits, True))
        for read in nest.reads:
            reads_since[read.buffer].append((nest, read))
        last_write[target.buffer] = [(nest, target)]
    return dependencies


def _levels(tiled: Tiled, dependencies: Dependencies, stores: set[Buffer]) -> dict[Nest, int]:
    """How many barriers come before each nest.

    Nests run as late as they can, next to what uses them. Then those whose results are smaller
    than what they read, or leave the program, move back up to their operands.
    """
    levels: dict[Nest, int] = {}

    def earliest(nest: Nest) -> int:
        return max((levels[x] + barrier for x, barrier in dependencies[nest].items()), default=0)

    users: dict[Nest, list[Nest]] = defaultdict(list)
    for nest, earlier in dependencies.items():
        levels[nest] = earliest(nest)
        for other in earlier:
            users[other].append(nest)

    last = max(levels.values(), default=0)
    moves_up: set[Nest] = set()
    for nest in reversed(tiled.nests):
        after = users[nest]
        levels[nest] = min((levels[x] - dependencies[x][nest] for x in after), default=last)
        buffer = nest.writes[0].buffer
        is_end = buffer.per_chunk or not after or not nest.variables
        if buffer not in stores and (is_end or (len(after) == 1 and after[0] in moves_up)):
            moves_up.add(nest)
    for nest in tiled.nests:
        has_neighbour = not all(dependencies[nest].values())
        if nest in moves_up and (
            has_neighbour or not nest.variables or nest.writes[0].buffer.per_chunk
        ):
            levels[nest] = earliest(nest)
    return levels


def _share_out(phase: Phase, local: dict[Buffer, int | None], machine: Machine) -> float:
    """Gives each region its workers, and returns the cycles that the phase will take."""
    costs = {region: _chunk_cycles(region, local, machine) for region in phase}
    total = sum(cost * region.tiling.chunks for region, cost in costs.items())
    widest = max(region.tiling.chunks for region in phase)
    loads = [0.0] * max(widest, min(int(total / SMALLEST_CHUNK_CYCLES), machine.threads))
    for region in sorted(phase, key=lambda region: (-region.tiling.chunks, -costs[region])):
        chunks = region.tiling.chunks
        starts = range(0, len(loads) - chunks + 1, chunks)
        region.first_worker = min(starts, key=lambda start: max(loads[start : start + chunks]))
        for worker in range(region.first_worker, region.first_worker + chunks):
            loads[worker] += costs[region]
    return max(loads) + BARRIER_CYCLES * (len(loads) > 1)


def _chunk_cycles(region: Region, local: dict[Buffer, int | None], machine: Machine) -> float:
    tiling = region.tiling
    sliced: dict[Buffer, int] = {}
    shared: dict[Buffer, int] = {}
    each_tile: dict[Buffer, float] = {}
    computed = 0.0
    for nest, axis in region.nests.items():
        in_use = 1.0  # Of a vector or a cache line, along a row axis that has to be contiguous.
        for access in nest.accesses:
            if axis and is_fixed_column(access, axis):
                in_use = tiling.tile / round_up(tiling.tile, machine.lanes)
                if access.nbytes > LARGEST_CACHED_BYTES:  # Memory is slow to serve short runs.
                    computed += transfer_cycles(access.nbytes) * tiling.largest_share
            if access.buffer in local:
                continue
            if axis in access.axes:
                sliced[access.buffer] = access.nbytes
                if axis and is_fixed_column(access, axis) and access in nest.writes:
                    # Threads fight over the lines where their strips meet.
                    rows = access.nbytes // (tiling.extent * access.dtype.itemsize)
                    is_ragged = tiling.extent * access.dtype.itemsize % CACHE_LINE != 0
                    computed += rows * CONTENDED_LINE_CYCLES * is_ragged * (tiling.chunks > 1)
            else:
                shared[access.buffer] = access.nbytes
                touched = nest.points * access.dtype.itemsize / tiling.tiles
                each_tile[access.buffer] = min(access.nbytes, touched)
        computed += work(nest, machine) * tiling.largest_share / in_use
        computed += rescan_cycles(nest, axis) * tiling.tiles_per_chunk
    once = sum(transfer_cycles(size) for size in shared.values())
    once += sum(transfer_cycles(size) for size in sliced.values()) * tiling.largest_share
    if sum(shared.values()) <= machine.l2_bytes:
        return computed + once
    # What does not fit in L2 streams past every tile, while the tile computes.
    streamed = sum(each_tile.values()) * (tiling.tiles_per_chunk - 1) / STREAMED_BYTES_PER_CYCLE
    return max(computed, streamed) + once
