"""Gives each nest a row axis, and cuts that axis into tiles and chunks.

A *tile* is the rows that go through a region together while they are in cache. A *chunk* is one
thread's share of the tiles. A nest that sums over its row axis is a *sink*: each chunk adds into a
copy of its own, and a later nest adds up the copies, in order. A sink too large to copy is left to
be split along an axis of its result instead.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import NamedTuple

from treadle.compiler.lazy import lazy
from treadle.compiler.loops.nests import (
    CHUNK,
    COMBINERS,
    Access,
    Apply,
    Axis,
    Buffer,
    Expr,
    Index,
    Lookup,
    Nest,
    Statement,
    Var,
    variables_in,
    whole,
)
from treadle.compiler.schedule import tuning
from treadle.compiler.schedule.axes import SharedAxis, is_fixed_column, is_sink, shared_axes
from treadle.compiler.schedule.costs import Machine, contention_cycles, rescan_cycles, work
from treadle.core.primitives import Combine


@dataclass(frozen=True, eq=False)
class Tiling:
    extent: int
    tile: int
    chunks: int
    is_packed: bool = False  # Its rows are not padded to whole vectors.

    @lazy
    def tiles(self) -> int:
        return math.ceil(self.extent / self.tile)

    @lazy
    def tiles_per_chunk(self) -> int:
        return math.ceil(self.tiles / self.chunks)

    @lazy
    def largest_share(self) -> float:
        return max(len(self.rows_of(chunk)) for chunk in range(self.chunks)) / self.extent

    def rows_of(self, chunk: int) -> range:
        first, end = (self.tiles * c // self.chunks * self.tile for c in (chunk, chunk + 1))
        return range(first, min(end, self.extent))


class Split(NamedTuple):
    tiling: Tiling
    axis: Axis


@dataclass
class Tiled:
    """Nests in order. Those without a split run whole, on one thread."""

    nests: list[Nest]
    splits: dict[Nest, Split]


def ranked_axes(nests: list[Nest], machine: Machine) -> list[tuple[float, SharedAxis]]:
    """Axes with the work that each could spread over the threads, most first."""
    scored = [(_coverage(axis, machine), axis) for axis in shared_axes(nests)]
    return sorted(scored, key=lambda pair: -pair[0])


def tile(nests: list[Nest], first: SharedAxis, machine: Machine) -> Tiled:
    """Splits along `first`, then what is left along its own best axes, until nothing is left."""
    tiled = Tiled(nests, {})
    decided = _split_along([first], tiled, machine) if first else set()
    while True:
        left = [nest for nest in tiled.nests if nest not in decided and nest not in tiled.splits]
        newly = _split_along([shared for _, shared in ranked_axes(left, machine)], tiled, machine)
        if not newly:
            return tiled
        decided |= newly


def _split_along(ranked: list[SharedAxis], tiled: Tiled, machine: Machine) -> set[Nest]:
    """Takes each axis that shares no nest with a better one. Returns the nests that it settled."""
    decided: set[Nest] = set()
    disturbed: set[Nest] = set()
    for shared in ranked:
        if disturbed.isdisjoint(shared):
            tiling, axes = _choose_tiling(shared, machine)
            if not axes:
                continue
            decided.update(axes)
            if tiling.tiles > 1:
                tiled.splits.update({nest: Split(tiling, axis) for nest, axis in axes.items()})
        disturbed.update(shared)  # Lesser axes of these nests wait to be ranked again.
    _give_sinks_copies(tiled)
    return decided


def _coverage(shared: SharedAxis, machine: Machine) -> float:
    total = 0.0
    for nest, axes in shared.items():
        axis = axes[0]
        per_thread = math.ceil(axis.extent / machine.threads)
        usefulness = axis.extent / (per_thread * machine.threads) if len(axes) == 1 else 0.0
        if isinstance(axis, Lookup):
            usefulness *= tuning.OWNER_EFFICIENCY
        for access in nest.accesses:
            if is_fixed_column(access, axis):
                run = per_thread * access.dtype.itemsize
                in_strips = tuning.STRIP_EFFICIENCY * run / max(run, tuning.SHORTEST_RUN_BYTES)
                usefulness = min(usefulness, in_strips)
        total += work(nest, machine) * usefulness - contention_cycles(nest, axis, machine)
    return total


def _choose_tiling(shared: SharedAxis, machine: Machine) -> tuple[Tiling, dict[Nest, Axis]]:
    """The tiling of an axis, and the nests that take it."""
    axes = {nest: min(own, key=functools.partial(is_sink, nest)) for nest, own in shared.items()}
    tiling = _tiling_for(axes, machine)
    kept = {
        nest: axis
        for nest, axis in axes.items()
        if not is_sink(nest, axis) or _is_worth_copying(nest, axis, tiling, machine)
    }
    return (_tiling_for(kept, machine) if 0 < len(kept) < len(axes) else tiling), kept


def _tiling_for(axes: dict[Nest, Axis], machine: Machine) -> Tiling:
    extent = next(iter(axes.values())).extent
    far = {
        access.buffer: machine.transfer_cycles(access.nbytes, access.buffer.per_chunk)
        for nest, axis in axes.items()
        for access in nest.accesses
        if axis in access.axes and (access.buffer.slot is not None or access.buffer.per_chunk)
    }
    total = sum(work(nest, machine) for nest in axes) + sum(far.values())
    chunks = max(1, min(int(total / tuning.SMALLEST_CHUNK_CYCLES), machine.threads, extent))

    row_bytes = max(peak_live_bytes(axes) / extent, tuning.LEAST_ROW_BYTES)
    shared_bytes = _bytes_for_each_tile(axes)
    # Whole vectors of rows, unless rows are so few or so large that they have lanes of their own.
    room = tuning.VECTOR_OF_ROWS_MULTIPLE_OF_L2 * machine.l2_bytes
    fills_lanes = extent > machine.lanes and machine.lanes * row_bytes <= room
    if row_bytes >= machine.vector_bytes and all(nest.is_elementwise for nest in axes):
        fills_lanes = False
    is_column = any(
        is_fixed_column(access, axis) and access.nbytes > machine.l1_bytes
        for nest, axis in axes.items()
        for access in nest.accesses
    )
    granule = machine.lanes if fills_lanes or is_column else 1
    fewest = tuning.USUAL_TILE if is_column else granule
    rows = tuning.USUAL_TILE * max(1, int(machine.usable_l1_bytes / row_bytes / tuning.USUAL_TILE))
    if any(_repays_sorting(nest, axis, machine) for nest, axis in axes.items()):
        rows = max(rows, tuning.SORTED_TILE)
    most_bytes = max(machine.l2_bytes * tuning.USABLE_SHARE_OF_L2, shared_bytes)
    while rows > fewest and rows * row_bytes > most_bytes:
        rows //= 2
    rescan = sum(itertools.starmap(rescan_cycles, axes.items()))
    rows = max(rows, math.ceil(extent * min(tuning.WORK_PER_RESCAN * rescan / total, 1)))
    tiling = _even_tiles(extent, rows, chunks, granule)
    if fills_lanes and not is_column and _is_mostly_windows(axes, machine):
        return _packed_tiles(tiling, chunks, machine.lanes)
    return tiling


def _repays_sorting(nest: Nest, axis: Axis, machine: Machine) -> bool:
    """Whether it adds long rows to a large table, and a long tile has many equal indices."""
    match nest.statements[0]:
        case Statement(Access(lookups=[row]) as table, _, Combine.ADD) if axis not in table.axes:
            picks = variables_in(row.value)
        case _:
            return False
    columns = [variable.extent for variable in nest.variables if variable not in picks]
    is_long = len(columns) == 1 and columns[0] >= tuning.SHORTEST_SORTED_ROW * machine.lanes
    is_large = table.buffer.nbytes > machine.l2_bytes * tuning.RESIDENT_SHARE_OF_L2
    in_tile = math.prod(variable.extent for variable in picks) * tuning.SORTED_TILE / axis.extent
    return is_long and is_large and in_tile >= tuning.FEWEST_SORTED_PER_ROW * row.extent


def _is_mostly_windows(axes: dict[Nest, Axis], machine: Machine) -> bool:
    def slides(access: Access) -> bool:
        return any([step for _, step in terms].count(1) > 1 for terms, _ in access.indices[-1:])

    works = {nest: work(nest, machine) for nest in axes}
    windowed = sum(cycles for nest, cycles in works.items() if any(map(slides, nest.accesses)))
    return windowed >= tuning.WINDOWED_SHARE * sum(works.values())


def _packed_tiles(usual: Tiling, chunks: int, lanes: int) -> Tiling:
    """Equal tiles of any size, if whole vectors of rows would share a convolution out badly.

    Without padding, the rows at one position run on into those at the next. The two loops merge,
    and so fill every vector: 40 images go as 20 and 20, and not as 16 and 16 + 8.
    """

    def vectors(tiling: Tiling) -> float:
        each = tiling.tile / lanes * tuning.PACKED_ROW_COST + tuning.PACKED_TILE_VECTORS
        return tiling.tiles_per_chunk * each

    extent = usual.extent
    sizes = [n for n in range(lanes // 2, tuning.LONGEST_PACKED_TILE * lanes) if extent % n == 0]
    packed = [Tiling(extent, n, min(chunks, extent // n), is_packed=True) for n in sizes]
    best = min(packed, key=vectors, default=usual)
    most = tuning.BETTER_TILING * _longest_chunk(usual, lanes)
    return best if best.tiles > 1 and vectors(best) < most else usual


def _longest_chunk(tiling: Tiling, granule: int) -> int:
    """In granules, since a partly filled vector costs as much as a full one."""
    sizes = (len(tiling.rows_of(chunk)) for chunk in range(tiling.chunks))
    parts = (divmod(size, tiling.tile) for size in sizes)
    per_tile = math.ceil(tiling.tile / granule)
    return max(tiles * per_tile + math.ceil(left / granule) for tiles, left in parts)


def _even_tiles(extent: int, most_rows: int, chunks: int, granule: int) -> Tiling:
    def of(rows: int) -> Tiling:
        return Tiling(extent, min(rows, extent), min(chunks, math.ceil(extent / rows)))

    longest_chunk = functools.partial(_longest_chunk, granule=granule)
    tiles = chunks * math.ceil(extent / chunks / most_rows)
    rows = granule * math.ceil(extent / tiles / granule)
    # Without a short last tile, there are half as many kernels to compile.
    is_even = extent % tiles == 0 and extent // tiles >= tuning.SHORTEST_EVEN_TILE
    usual = of(extent // tiles if is_even else rows)
    sizes = [math.ceil(rows / 2)] if granule == 1 else range(rows, 2 * rows, granule)
    sizes = sizes[: tuning.MOST_TILE_SIZES]
    other = min(map(of, sizes), key=longest_chunk)
    best = other if longest_chunk(other) < tuning.BETTER_TILING * longest_chunk(usual) else usual
    # Tiles that fill no more vectors but are more even help the nests with other lanes.
    level = of(math.ceil(extent / chunks / best.tiles_per_chunk))
    is_more_even = level.largest_share < tuning.BETTER_TILING * best.largest_share
    is_better = level.tile > tuning.FEWEST_EVEN_VECTORS * granule and is_more_even
    return level if is_better and longest_chunk(level) <= longest_chunk(best) else best


def _bytes_for_each_tile(axes: dict[Nest, Axis]) -> int:
    """The weights and sinks that a tile goes through, however few rows it has.

    One that a single row hardly reuses counts each time, as in every step of a recurrent layer.
    """
    sizes: dict[Buffer | tuple[Nest, Buffer], int] = {}
    for nest, axis in axes.items():
        for access in nest.accesses:
            if axis not in access.axes:
                reuse = nest.points / axis.extent * access.dtype.itemsize / access.nbytes
                is_dense = 1 <= reuse < tuning.WELL_REUSED and not access.lookups
                sizes[(nest, access.buffer) if is_dense else access.buffer] = access.nbytes
    return sum(sizes.values())


def peak_live_bytes(axes: dict[Nest, Axis]) -> int:
    """The most memory that the intermediates along an axis take at once."""
    first: dict[Buffer, int] = {}
    last: dict[Buffer, int] = {}
    for time, (nest, axis) in enumerate(axes.items()):
        for access in nest.accesses:
            if access.buffer.slot is None and axis in access.dimension_of:
                first.setdefault(access.buffer, time)
                last[access.buffer] = time
    changes = [0] * (len(axes) + 1)
    for buffer, time in first.items():
        changes[time] += buffer.nbytes
        changes[last[buffer] + 1] -= buffer.nbytes
    return max(itertools.accumulate(changes))


def _is_worth_copying(sink: Nest, axis: Axis, tiling: Tiling, machine: Machine) -> bool:
    """Whether copies of a sink move fewer bytes than keeping its operands for a later region."""
    (target,) = sink.writes
    size = target.buffer.nbytes
    if size <= machine.l1_bytes * tuning.SMALL_SHARE_OF_L1:
        return True
    if size * tiling.chunks > tuning.COPIES_MULTIPLE_OF_SHARED_CACHE * machine.shared_cache_bytes:
        return False
    if (
        target.lookups
        and size <= tuning.LARGE_TABLE_MULTIPLE_OF_L2 * machine.l2_bytes
        and size / tuning.TRADED_RATE * tiling.chunks <= work(sink, machine)
    ):
        return True  # Any other split of a small table leaves threads idle, or scanning indices.
    passes = tuning.COPY_PASSES
    if not target.lookups and size > machine.l2_bytes * tuning.RESIDENT_SHARE_OF_L2:
        passes += tiling.tiles_per_chunk - 1
    operands = sum(read.nbytes for read in sink.reads if axis in variables_in(read))
    return size * passes * tiling.chunks <= tuning.OPERAND_PASSES * operands


def _give_sinks_copies(tiled: Tiled) -> None:
    """Points sinks at their chunk's copy, and adds up the copies before the sum is next touched."""
    nests: list[Nest] = []
    # For each sum under way: the first statement that each tiling added to it, and its copies.
    open_sums: dict[Buffer, dict[tuple[Tiling, Combine], tuple[Nest, Buffer]]] = defaultdict(dict)

    def close(buffer: Buffer) -> None:
        if buffer in open_sums:
            nests.extend(itertools.starmap(_sum_of_copies, open_sums.pop(buffer).values()))

    for nest in tiled.nests:
        for read in nest.reads:
            close(read.buffer)
        (statement,) = nest.statements
        target, split = statement.target, tiled.splits.get(nest)
        if split is None or target.buffer.per_chunk or not is_sink(nest, split.axis):
            close(target.buffer)
            nests.append(nest)
            continue
        key = split.tiling, statement.combine
        if any(combine is not statement.combine for _, combine in open_sums[target.buffer]):
            close(target.buffer)
        sums = open_sums[target.buffer]
        if is_first := key not in sums:
            shape = (split.tiling.chunks, *target.buffer.shape)
            sums[key] = nest, Buffer(shape, target.dtype, per_chunk=True)
        own = replace(target, buffer=sums[key][1], indices=(Index.of(CHUNK), *target.indices))
        nests.append(nest.with_statement(target=own, fresh=is_first))
        tiled.splits[nests[-1]] = tiled.splits.pop(nest)
    for buffer in list(open_sums):
        close(buffer)
    tiled.nests = nests


def _sum_of_copies(sink: Nest, copies: Buffer) -> Nest:
    (statement,) = sink.statements
    variables = tuple(map(Var, statement.target.buffer.shape))
    target = whole(statement.target.buffer, variables)
    chunks = copies.shape[0]
    if chunks > tuning.MOST_COPIES_WRITTEN_OUT or not statement.fresh:
        variables = (Var(chunks, serial=True), *variables)
        total = Statement(target, whole(copies, variables), statement.combine, statement.fresh)
        return Nest(variables, (total,), sink.source)
    # Written out, the sum is elementwise, and fuses with the optimizer's update.
    terms: list[Expr] = [Access(copies, (Index((), c), *target.indices)) for c in range(chunks)]
    combiner = COMBINERS[statement.combine]
    value = functools.reduce(lambda x, y: Apply(combiner, (x, y), target.dtype), terms)
    return Nest(variables, (Statement(target, value),), sink.source)
