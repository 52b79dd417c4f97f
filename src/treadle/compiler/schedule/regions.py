"""Groups nests into regions, and regions into phases.

A *region* is nests that one tile can go through without waiting for any other tile. A *phase* is
regions that do not depend on each other; a barrier ends it.
"""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Hashable
from dataclasses import dataclass
from typing import TypeAlias

from treadle.compiler.loops.lower import Lowered
from treadle.compiler.loops.nests import CHUNK, Access, Axis, Buffer, Nest
from treadle.compiler.schedule.axes import Partition
from treadle.compiler.schedule.tiling import Tiled, Tiling
from treadle.core.primitives import Combine

# For each nest, those that must run before it, and whether a barrier must come between.
Dependencies: TypeAlias = dict[Nest, dict[Nest, bool]]


@dataclass(eq=False)
class Region:
    """Nests that one tile goes through in turn, each with its row axis.

    A nest whose axis is None runs whole. In an untiled region they all do.
    """

    tiling: Tiling
    nests: dict[Nest, Axis | None]
    first_worker: int = 0  # Its chunks go to consecutive workers.

    @property
    def on_host(self) -> bool:
        """Whether it is a host call, which has a region to itself."""
        return next(iter(self.nests)).on_host

    @property
    def written(self) -> dict[Buffer, None]:
        """The buffers that it writes, as an ordered set."""
        return dict.fromkeys(access.buffer for nest in self.nests for access in nest.writes)

    def __str__(self) -> str:
        tiling, first = self.tiling, self.first_worker
        if tiling.tiles == 1:
            return f"untiled, on worker {first}"
        workers = f"workers {first} to {first + tiling.chunks - 1}"
        return f"{tiling.extent} rows in tiles of {tiling.tile}, on {workers}"


Phase: TypeAlias = list[Region]
UNTILED = Tiling(extent=1, tile=1, chunks=1)


@dataclass(frozen=True)
class Schedule:
    """When and where each nest runs, and how many cycles the cost model expects that to take."""

    lowered: Lowered
    phases: list[Phase]
    cycles: float

    def __str__(self) -> str:
        printer, lines = self.lowered.printer(), [f"about {self.cycles:.0f} cycles"]
        for number, phase in enumerate(self.phases):
            for region in phase:
                lines.append(f"phase {number}, {region}")
                lines += [f"  {x}" for each in region.nests.items() for x in printer.nest(*each)]
        return "\n".join(lines)


def row_dimensions(region: Region) -> dict[Buffer, int | None]:
    """For each buffer that the region uses, the dimension that its tiles cut, if there is one."""
    found: dict[Buffer, int | None] = {}
    for nest, axis in region.nests.items():
        for access in nest.accesses:
            dimension = None if axis is None else access.dimension_of.get(axis)
            if found.setdefault(access.buffer, dimension) != dimension:
                found[access.buffer] = None
    return found


def tile_local_buffers(phases: list[Phase]) -> dict[Buffer, int | None]:
    """The buffers that never leave a tile, each with its row dimension if it has one."""
    uses = {region: row_dimensions(region) for phase in phases for region in phase}
    regions = Counter(itertools.chain(*uses.values()))
    made_whole = {
        access.buffer
        for region in uses
        for nest, axis in region.nests.items()
        for access in nest.writes
        if axis is None
    }
    return {
        buffer: dimension
        for region, dimensions in uses.items()
        for buffer, dimension in dimensions.items()
        if regions[buffer] == 1 and not buffer.row_major and not buffer.per_chunk
        if dimension is not None or buffer in made_whole
    }


def phases_of(tiled: Tiled, lowered: Lowered) -> list[Phase]:
    """Groups tiled nests into regions, and those into phases with a barrier after each."""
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
    """Finds which nests use a buffer in conflicting ways, and which of those need a barrier."""

    def needs_barrier(first: Nest, access: Access, second: Nest, other: Access) -> bool:
        splits = tiled.splits.get(first), tiled.splits.get(second)
        if splits[0] is None or splits[1] is None:
            return splits[0] is not splits[1] or first.on_host or second.on_host
        if splits[0].tiling is not splits[1].tiling:
            return True
        if CHUNK in access.axes and CHUNK in other.axes:
            return False
        if (combine := _atomic(first, access)) and combine is _atomic(second, other):
            return False
        if access.buffer in lowered.stores and access not in first.writes:
            # Old values only: rows in a split dimension are transposed before the first tile.
            return access.digit_of.get(splits[0].axis, -1) != other.digit_of.get(splits[1].axis)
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


def _atomic(nest: Nest, access: Access) -> Combine | None:
    """How the access combines if it is an atomic write, or else None. Equal ones commute."""
    statement = nest.statements[0]
    return statement.combine if statement.atomic and access is statement.target else None


def _is_shared_sum(nest: Nest) -> bool:
    """Whether it is a sink: several tiles add into its result."""
    return nest.writes[0].buffer.per_chunk or nest.statements[0].atomic


def _final_sums(tilings: dict[Nest, Tiling], dependencies: Dependencies) -> list[Nest]:
    """The sinks that sum a region's own values, and whose totals no nest of that tiling needs."""
    bits = {tiling: 1 << number for number, tiling in enumerate(set(tilings.values()))}
    awaited_by: dict[Nest, int] = defaultdict(int)
    for nest, earlier in reversed(dependencies.items()):
        own = bits[tilings[nest]] if nest in tilings else 0
        for other, barrier in earlier.items():
            awaited_by[other] |= awaited_by[nest] | (own * barrier)
    sinks = (x for x in tilings if _is_shared_sum(x) and not all(dependencies[x].values()))
    return [x for x in sinks if not awaited_by[x] & bits[tilings[x]]]


def _levels(tiled: Tiled, dependencies: Dependencies, stores: set[Buffer]) -> dict[Nest, int]:
    """How many barriers come before each nest.

    Nests run as late as they can, next to what uses them. Then those whose results are smaller
    than what they read, or leave the program, move back up to their operands.
    """
    tilings = {nest: tiling for nest, (tiling, _) in tiled.splits.items()}
    users: dict[Nest, list[Nest]] = defaultdict(list)
    for nest, earlier in dependencies.items():
        for other in earlier:
            users[other].append(nest)
    levels: dict[Nest, int] = {}

    def earliest(nest: Nest) -> int:
        return max((levels[x] + barrier for x, barrier in dependencies[nest].items()), default=0)

    def last_levels(floors: dict[Nest, int]) -> dict[Tiling | None, int]:
        last: dict[Tiling | None, int] = defaultdict(int)
        for nest in tiled.nests:
            levels[nest] = max(earliest(nest), floors.get(nest, 0))
            for key in (None, tilings.get(nest)):
                last[key] = max(last[key], levels[nest])
        return last

    # No nest starts a region later than any that its tiling needs. A check on the loss gets a
    # phase of its own, rather than pull the forward pass out of the backward pass's region.
    last = last_levels({})
    last = last_levels({x: last[tilings[x]] for x in _final_sums(tilings, dependencies)})
    moves_up: set[Nest] = set()
    for nest in reversed(tiled.nests):
        after = users[nest]
        deadlines = [levels[x] - dependencies[x][nest] for x in after]
        levels[nest] = min([last[tilings.get(nest)], *deadlines])
        buffer = nest.writes[0].buffer
        is_end = _is_shared_sum(nest) or not after or not nest.variables
        if buffer not in stores and (is_end or (len(after) == 1 and after[0] in moves_up)):
            moves_up.add(nest)
    for nest in tiled.nests:
        has_neighbour = not all(dependencies[nest].values())
        if nest in moves_up and (has_neighbour or not nest.variables or _is_shared_sum(nest)):
            levels[nest] = earliest(nest)
    return levels
