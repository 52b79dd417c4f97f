"""Decides which nests a block takes tile by tile, and which are spread over the whole grid.

Rows are cut into about as many tiles as keep every multiprocessor busy. A sink adds each tile's
share atomically. A nest that would hold its tile up for longer than a launch takes, as one with
large weights does, leaves the region, and each block then computes a patch of its result.
"""

from __future__ import annotations

import functools
import math
from dataclasses import replace

from treadle.compiler.cuda.hardware import SECTOR, SHARED_BYTES, THREADS, WARP
from treadle.compiler.loops.nests import Axis, Nest, Var, variables_in
from treadle.compiler.schedule import costs
from treadle.compiler.schedule.axes import SharedAxis, is_fixed_column, is_sink, shared_axes
from treadle.compiler.schedule.regions import Phase, Region
from treadle.compiler.schedule.tiling import Split, Tiling, peak_live_bytes

GRID = Axis(0)  # In place of a row axis: the nest is spread over the grid.

# In cycles of one multiprocessor. These are estimates from data sheets, and none is measured.
LAUNCH_CYCLES = 4_000
SMALL_STEP_CYCLES = 3 * LAUNCH_CYCLES  # Below this, one block is done before several have met.
BYTES_PER_CYCLE = 32
ATOMICS_PER_CYCLE = 4
BLOCKS_PER_PROCESSOR = 8
FEWEST_REUSING_ROWS = 4
CANDIDATE_AXES = 4
AWKWARD_AXIS_PENALTY = 4  # For an axis that a nest loops over twice, or indexes by a constant.
LIGHT_SINK_CYCLES = LAUNCH_CYCLES / 4
SMALLEST_WEIGHT_BYTES = 4 * THREADS  # Less than a float for each thread is not worth reusing.
BLOCKS_PER_PROCESSOR_WITH_WEIGHTS = 2  # Each block reads all the weights, so fewer are better.

_PROCESSOR = costs.Machine(threads=1, lanes=WARP, l1_bytes=SHARED_BYTES, l2_bytes=SHARED_BYTES)


def work(nest: Nest) -> float:
    """The cycles that one multiprocessor would take for the whole nest."""
    return costs.work(nest, _PROCESSOR)


def candidate_splits(nests: list[Nest], processors: int) -> list[dict[Nest, Split]]:
    """The ways of tiling the nests that are worth pricing.

    There is one for each of the few axes that most nests share, with that axis tiled first.
    """
    if sum(map(work, nests)) < SMALL_STEP_CYCLES:
        return [{}]
    widest = sorted(_ranked_axes(nests, processors), key=len, reverse=True)[:CANDIDATE_AXES]
    return [split(nests, processors, first) for first in widest or [{}]]


def cycles(phase: Phase, processors: int) -> float:
    """The estimated time of a launch: that of its longest region, or of all shared evenly."""
    longest = total = 0.0
    for region in phase:
        taken, busy = 0.0, min(region.tiling.tiles / processors, 1)
        for nest, axis in region.nests.items():
            if axis is GRID:
                taken, busy = _cycles_on_grid(nest, processors) - LAUNCH_CYCLES, 1
            else:
                taken += (
                    _cycles_in_tiles(nest, axis, region.tiling, processors) if axis else work(nest)
                )
        total += taken * busy
        longest = max(longest, taken)
    return LAUNCH_CYCLES + max(longest, total)


def split(nests: list[Nest], processors: int, first: SharedAxis) -> dict[Nest, Split]:
    """Chooses each nest's row axis and tiles, beginning with the axis `first`.

    The nests that the result leaves out run whole, in one block.
    """
    splits = _split_along(first, processors) if first else {}
    left = [nest for nest in nests if not nest.on_host and nest not in first]
    while candidates := _ranked_axes(left, processors):
        disturbed: set[Nest] = set()
        decided: set[Nest] = set()
        for shared in candidates:
            if disturbed.isdisjoint(shared):
                splits |= _split_along(shared, processors)
                decided.update(shared)
            disturbed.update(shared)  # Lesser axes of these nests wait to be ranked again.
        left = [nest for nest in left if nest not in decided]
    for nest in nests:
        if (
            nest not in splits
            and not nest.on_host
            and _cycles_on_grid(nest, processors) < work(nest)
        ):
            splits[nest] = _spread()
    return splits


def spread_if_alone(region: Region) -> None:
    """Spreads a region of one elementwise nest over the grid, if its tiles cut across memory."""
    (nest, axis), *others = region.nests.items()
    is_alone = not others and nest.is_elementwise
    if is_alone and axis and region.tiling.tile < WARP and _cuts_across_memory({nest: axis}):
        region.tiling, region.nests[nest] = _spread()


def _ranked_axes(nests: list[Nest], processors: int) -> list[SharedAxis]:
    """The axes that the nests share, with the one that would parallelise most work first."""

    def score(shared: SharedAxis) -> float:
        total = 0.0
        for nest, (axis, *others) in shared.items():
            is_awkward = bool(others) or any(is_fixed_column(x, axis) for x in nest.accesses)
            penalty = AWKWARD_AXIS_PENALTY if is_awkward else 1
            total += work(nest) * min(axis.extent / processors, 1) / penalty
        return total

    # With atomics, no block needs to own the rows of a table.
    found = [
        {nest: own for nest, axes in shared.items() if (own := _variables(axes))}
        for shared in shared_axes(nests)
    ]
    return sorted(filter(None, found), key=score, reverse=True)


def _variables(axes: list[Axis]) -> list[Axis]:
    return [axis for axis in axes if isinstance(axis, Var)]


def _split_along(shared: SharedAxis, processors: int) -> dict[Nest, Split]:
    """Tiles the nests of one shared axis, except those that are quicker spread over the grid."""
    axes = {nest: min(own, key=functools.partial(is_sink, nest)) for nest, own in shared.items()}
    tiling = _tiling_for(axes, processors)
    splits = {}
    for nest, axis in axes.items():
        if _cycles_on_grid(nest, processors) < _cycles_in_tiles(nest, axis, tiling, processors):
            splits[nest] = _spread()
        elif tiling.tiles > 1 and not _is_light_sink(nest, axis):
            splits[nest] = Split(tiling, axis)
    return splits


def _spread() -> Split:
    return Split(Tiling(extent=1, tile=1, chunks=1), GRID)


def _is_light_sink(nest: Nest, axis: Axis) -> bool:
    """Whether it is a short sum over the inputs, such as a count or a check of the labels.

    One block does that alone, which saves a launch to clear the total beforehand.
    """
    reads_inputs = all(read.buffer.slot is not None for read in nest.reads)
    return is_sink(nest, axis) and reads_inputs and work(nest) < LIGHT_SINK_CYCLES


def _tiling_for(axes: dict[Nest, Axis], processors: int) -> Tiling:
    """The smallest tile, a power of two, that keeps a block busy and fits its shared memory."""
    extent = next(iter(axes.values())).extent
    row_points = max(nest.points for nest in axes) / extent
    row_bytes = peak_live_bytes(axes) / extent
    has_weights = any(
        _weight_bytes(nest, axis) > SMALLEST_WEIGHT_BYTES for nest, axis in axes.items()
    )
    blocks = BLOCKS_PER_PROCESSOR_WITH_WEIGHTS if has_weights else BLOCKS_PER_PROCESSOR
    most_tiles = processors * blocks
    fewest = max(extent / most_tiles, THREADS / row_points, FEWEST_REUSING_ROWS * has_weights)
    if _cuts_across_memory(axes):
        fewest = max(fewest, SECTOR)
    rows = 1
    while rows < fewest and 2 * rows * row_bytes <= SHARED_BYTES:
        rows *= 2
    tiling = Tiling(extent, min(rows, extent), chunks=1)
    return replace(tiling, chunks=tiling.tiles)


def _cuts_across_memory(axes: dict[Nest, Axis]) -> bool:
    """Whether most of the data has the axis last, so that a tile takes a little of every line."""
    across = along = 0
    for nest, axis in axes.items():
        for access in nest.accesses:
            if (dimension := access.dimension_of.get(axis)) == len(access.indices) - 1:
                across += access.nbytes
            elif dimension is not None:
                along += access.nbytes
    return across > along


def _weight_bytes(nest: Nest, axis: Axis) -> int:
    """The bytes that every tile reads in full, however few rows it has."""
    return sum(read.nbytes for read in nest.reads if axis not in variables_in(read))


def _cycles_in_tiles(nest: Nest, axis: Axis, tiling: Tiling, processors: int) -> float:
    """The estimated time of the nest as a part of a tiled region."""
    each = work(nest) / tiling.tiles + _weight_bytes(nest, axis) / BYTES_PER_CYCLE
    if is_sink(nest, axis) and not nest.writes[0].lookups:
        each += _results(nest) / ATOMICS_PER_CYCLE
    return each * math.ceil(tiling.tiles / processors)


def _cycles_on_grid(nest: Nest, processors: int) -> float:
    """The estimated time of the nest in a launch of its own.

    A warp can share the sum for one result. Operands and results go through global memory.
    """
    busy = min(math.ceil(min(_results(nest) * WARP, nest.points) / THREADS), processors)
    traffic = sum(access.nbytes for access in nest.accesses if access.buffer.slot is None)
    return LAUNCH_CYCLES + (work(nest) + 2 * traffic / BYTES_PER_CYCLE) / busy


def _results(nest: Nest) -> int:
    """How many writes can be made independently."""
    axes = variables_in(nest.writes[0])
    return math.prod(v.extent for v in nest.variables if v in axes and not v.serial)
