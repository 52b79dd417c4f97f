"""Schedules the whole step for each of a few promising row axes, and keeps the cheapest."""

from __future__ import annotations

import itertools
from collections.abc import Container
from dataclasses import replace

from treadle.compiler.loops.lower import Lowered
from treadle.compiler.loops.nests import Access, Axis, Buffer, Nest
from treadle.compiler.schedule import tuning
from treadle.compiler.schedule.arena import round_up
from treadle.compiler.schedule.axes import SharedAxis, is_fixed_column
from treadle.compiler.schedule.costs import Machine, contention_cycles, rescan_cycles, work
from treadle.compiler.schedule.recompute import cheap_producers, recompute
from treadle.compiler.schedule.regions import (
    Phase,
    Region,
    Schedule,
    phases_of,
    row_dimensions,
    tile_local_buffers,
)
from treadle.compiler.schedule.tiling import Tiling, ranked_axes, tile


def cheapest_schedule(lowered: Lowered, machine: Machine) -> Schedule:
    """The candidate schedule with the lowest estimated time. A small step may get one thread.

    No schedule takes less than the work divided by the threads, so the search stops near that
    bound.
    """
    total = sum(work(nest, machine) for nest in lowered.nests)
    is_small = total < tuning.SMALL_STEP_CYCLES
    schedules: list[Schedule] = []
    if machine.threads > 1 and (not is_small or total > 2 * tuning.SMALLEST_CHUNK_CYCLES):
        least = total / machine.threads
        slack = (
            tuning.GOOD_ENOUGH_IF_SHORT if least < tuning.SHORT_STEP_CYCLES else tuning.GOOD_ENOUGH
        )
        schedules.append(_cheapest(lowered, machine, least * slack))
    if not schedules or (is_small and schedules[0].cycles >= total):
        schedules.insert(
            0, _cheapest(lowered, replace(machine, threads=1), total * tuning.GOOD_ENOUGH)
        )
    return min(schedules, key=lambda schedule: schedule.cycles)


def _cheapest(lowered: Lowered, machine: Machine, good_enough: float) -> Schedule:
    """The cheapest of the schedules up to the first that is `good_enough`."""
    producers = cheap_producers(lowered, machine)

    def schedule_along(axis: SharedAxis) -> Schedule:
        phases = recompute(phases_of(tile(lowered.nests, axis, machine), lowered), producers)
        local, private = tile_local_buffers(phases), _private_buffers(phases)
        cycles = 0.0
        for phase in phases:
            each = {region: _chunk_cycles(region, local, private, machine) for region in phase}
            cycles += _assign_workers(each, machine)
        return Schedule(lowered, phases, cycles)

    (first, *likely), unlikely = _candidate_axes(lowered, machine)
    best = schedule_along(first)
    # Axes are ranked by arithmetic, which is a poor guide to a step that mostly waits for memory.
    for axes, enough in (likely, good_enough), (unlikely, good_enough * tuning.MEMORY_BOUND):
        for axis in axes:
            if int(best.cycles) > enough and best.cycles > (other := schedule_along(axis)).cycles:
                best = other
    return best


def _candidate_axes(
    lowered: Lowered, machine: Machine
) -> tuple[list[SharedAxis], list[SharedAxis]]:
    """The promising row axes, and the runners-up."""
    ranked = ranked_axes(lowered.nests, machine)
    best = ranked[: tuning.CANDIDATE_AXES]
    axes = [axis for score, axis in best if score >= best[0][0] * tuning.CANDIDATE_COVERAGE]
    # The optimizer can outweigh the model, so the axes that most nests share are always tried.
    widest = sorted((axis for _, axis in ranked), key=len, reverse=True)[: tuning.WIDEST_AXES]
    others = [x for x in widest or [{}] if not any(x is y for y in axes)]
    most = max(map(len, widest), default=0)
    return axes + [x for x in others if len(x) == most], [x for x in others if len(x) < most]


def _private_buffers(phases: list[Phase]) -> set[Buffer]:
    """Those that every region cuts in the same way, so that each part stays with one worker."""
    cuts: dict[Buffer, tuple[Tiling, int | None]] = {}
    traded = set()
    for region in itertools.chain(*phases):
        for buffer, dimension in row_dimensions(region).items():
            cut = region.tiling, dimension
            is_shared_out = dimension is not None and region.tiling.chunks > 1
            if not is_shared_out or cuts.setdefault(buffer, cut) != cut:
                traded.add(buffer)
    return cuts.keys() - traded


def _assign_workers(cycles: dict[Region, float], machine: Machine) -> float:
    """Gives each region of a phase its workers, and returns the cycles that the phase will take."""
    total = sum(each * region.tiling.chunks for region, each in cycles.items())
    widest = max(region.tiling.chunks for region in cycles)
    loads = [0.0] * max(widest, min(int(total / tuning.SMALLEST_CHUNK_CYCLES), machine.threads))
    for region in sorted(cycles, key=lambda region: (-region.tiling.chunks, -cycles[region])):
        chunks = region.tiling.chunks
        starts = range(0, len(loads) - chunks + 1, chunks)
        if not any(nest.variables for nest in region.nests):
            starts = range(1)  # Scalars share cache lines, with each other and with Python.
        region.first_worker = min(starts, key=lambda start: max(loads[start : start + chunks]))
        for worker in range(region.first_worker, region.first_worker + chunks):
            loads[worker] += cycles[region]
    return max(loads) + tuning.BARRIER_CYCLES * (len(loads) > 1)


def _chunk_cycles(
    region: Region, local: Container[Buffer], private: Container[Buffer], machine: Machine
) -> float:
    """The estimated time of one worker's share of a region, memory traffic included."""
    tiling = region.tiling
    once: dict[Buffer, float] = {}
    each_tile: dict[Buffer, float] = {}
    shared: dict[Buffer, int] = {}
    spilled: dict[Buffer, int] = {}  # Even one tile of these is too large for the cache.
    for nest, axis in region.nests.items():
        for access in nest.accesses:
            buffer, size = access.buffer, access.nbytes
            is_sliced = axis is None or axis in access.axes
            if (
                is_sliced
                and size / tiling.tiles > tuning.SPILLING_MULTIPLE_OF_L2 * machine.l2_bytes
            ):
                spilled[buffer] = size
            if buffer in local:
                continue
            # The caller's rows go to the same worker on every call, and so stay in its cache.
            stays = buffer in private or (is_sliced and buffer.slot is not None)
            is_traded = machine.threads > 1 and not stays
            once[buffer] = machine.transfer_cycles(size, is_traded)
            if is_sliced:
                once[buffer] *= tiling.largest_share
            else:
                shared[buffer] = size
                touched = nest.points * access.dtype.itemsize / tiling.tiles
                missed = touched / tuning.LOOKUPS_PER_MISS if access.lookups else touched
                each_tile[buffer] = min(size, missed)
    computed = sum(
        _nest_cycles(nest, axis, tiling, machine)
        * _packing_cost(nest, axis, tiling, local, machine)
        for nest, axis in region.nests.items()
    )
    if sum(shared.values()) > machine.l2_bytes:
        # What does not fit in L2 streams past every tile, while the tile computes.
        streamed = sum(each_tile.values()) * (tiling.tiles_per_chunk - 1)
        footprint = sum(shared.values()) * tiling.chunks
        computed = max(computed, streamed * machine.cycles_per_byte(footprint))
    if spilled:  # They come back from the shared cache, if that holds every worker's tile.
        at_once = sum(spilled.values()) * tiling.chunks // tiling.tiles
        computed += machine.transfer_cycles(at_once) * tiling.tiles_per_chunk / tiling.chunks
    return computed + sum(once.values())


def _nest_cycles(nest: Nest, axis: Axis | None, tiling: Tiling, machine: Machine) -> float:
    """The estimated time of one worker's share of a nest, with its data in cache."""
    cycles = work(nest, machine) * (tiling.largest_share if axis else 1)
    strips = [access for access in nest.accesses if axis and is_fixed_column(access, axis)]
    if strips:
        cycles *= round_up(tiling.tile, machine.lanes) / tiling.tile
        cycles += sum(_strip_cycles(access, tiling, machine) for access in strips)
    if axis and tiling.chunks > 1:
        cycles += contention_cycles(nest, axis, machine)
    return cycles + rescan_cycles(nest, axis) * tiling.tiles_per_chunk


def _packing_cost(
    nest: Nest, axis: Axis | None, tiling: Tiling, local: Container[Buffer], machine: Machine
) -> float:
    """The factor by which unpadded tiles slow a nest down.

    Only a tile's own buffers are packed. The rows of any other leave a vector partly empty.
    """
    if not tiling.is_packed or axis is None:
        return 1
    sliced = (x.buffer for x in nest.accesses if axis in x.axes and x.buffer.slot is None)
    if all(buffer in local for buffer in sliced):
        return tuning.PACKED_ROW_COST
    return round_up(tiling.tile, machine.lanes) / tiling.tile


def _strip_cycles(access: Access, tiling: Tiling, machine: Machine) -> float:
    """The extra cost of going through a row-major matrix in strips of columns."""
    cycles = 0.0
    if access.nbytes > machine.shared_cache_bytes:  # Memory is slow to serve short runs.
        cycles += machine.transfer_cycles(access.nbytes) * tiling.largest_share
    rows = access.nbytes / (tiling.extent * access.dtype.itemsize)
    if access.nbytes > machine.l1_bytes and not access.lookups:
        cycles += rows * tiling.tiles_per_chunk * tuning.NEW_RUN_CYCLES
    return cycles
