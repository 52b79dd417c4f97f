"""Chooses, for each nest of a region, the loop that goes across the vector lanes.

A nest wants each buffer that it walks to be contiguous along that loop. A buffer is laid out as
its writer wants, and a reader that wants otherwise pays for a transposed copy. The search starts
from a few natural assignments, such as rows in lanes everywhere, and improves one nest at a time.
"""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from typing import NamedTuple, TypeAlias

from treadle.compiler.cpu.grouping import cycles_of
from treadle.compiler.cpu.layouts import Layouts
from treadle.compiler.cpu.pairs import specialise
from treadle.compiler.cpu.target import Target
from treadle.compiler.loops.nests import Access, Axis, Buffer, Nest, Var, structure_of, variables_in
from treadle.compiler.schedule import tuning
from treadle.compiler.schedule.axes import shared_axes
from treadle.compiler.schedule.regions import Region
from treadle.compiler.schedule.tiling import Tiling


def wanted_dimension(access: Access, lane: Axis | None) -> int | None:
    """The dimension that must be innermost for `lane` to load `access` as whole vectors."""
    if lane is None or access.axes.count(lane) != 1:
        return None
    if any(lane in variables_in(lookup.value) for lookup in access.lookups):
        return None
    for dimension, (terms, _) in enumerate(access.indices):
        if (lane, 1) in terms or (lane, 2) in terms:  # Every other element takes two vectors.
            return dimension
    return None


def other_dimension(buffer: Buffer, taken: int) -> int:
    """The last one that is not `taken`."""
    last = len(buffer.shape) - 1
    return last - (taken == last)


def choose_lanes(
    region: Region, layouts: Layouts, prices: LanePrices, leaving: Mapping[Buffer, int]
) -> dict[Nest, Var | None]:
    """Also settles the layout of every buffer that the region is the first to write.

    Those that are `leaving` take a copy if the dimension given with them is innermost.
    """
    options = {nest: _options(nest, axis, region, prices) for nest, axis in region.nests.items()}
    starts: list[Mapping[Nest, list[Axis]]] = [{}]
    if any(len(nest.variables) > 1 for nest in options):
        starts += sorted(shared_axes(options), key=len, reverse=True)[: tuning.STARTING_LANE_AXES]
    copies = _Copies(region.tiling, layouts, prices.target.lanes, leaving)
    least = sum(min([option.cycles for option in own]) for own in options.values())
    best, total = None, math.inf
    for start in starts:
        if total > least * tuning.GOOD_ENOUGH_LANES:
            search = _Search(copies, options, start)
            if (cycles := search.total()) < total:
                best, total = search, cycles
    assert best is not None
    for buffer in best.written:
        layouts.innermost[buffer] = copies.home(buffer, best.read[buffer], best.written[buffer])
    return {nest: option.lane for nest, option in best.chosen.items()}


class _Want(NamedTuple):
    buffer: Buffer
    innermost: int
    row_dimension: int | None  # Where a copy would be cut into tiles; else it is made only once.


class _Option(NamedTuple):
    lane: Var | None
    cycles: float
    reads: list[_Want]
    writes: list[_Want]


class _Price(NamedTuple):
    lane: int | None  # Which of the nest's variables.
    cycles: float  # For one tile.
    wanted: list[int | None]  # For each access, its `wanted_dimension`.


class LanePrices:
    """What a nest costs with each of its loops in the lanes, if layouts are as that loop wants.

    Layers of one size, and the steps of an unrolled loop, are priced only once.
    """

    def __init__(self, layouts: Layouts, target: Target) -> None:
        self.layouts, self.target = layouts, target
        self._known: dict[Hashable, list[_Price]] = {}

    def of(self, nest: Nest, axis: Axis | None, rows: int) -> list[_Price]:
        key = structure_of(nest, axis, self.layouts.traits), rows
        if (known := self._known.get(key)) is None:
            lanes = [i for i, variable in enumerate(nest.variables) if not variable.serial]
            prices = [self._price(nest, axis, rows, lane) for lane in reversed(lanes)]
            points = nest.points * rows / axis.extent if axis else nest.points
            least = min([price.cycles for price in prices], default=math.inf)
            if least > points * tuning.WELL_VECTORISED_CYCLES:
                prices.append(self._price(nest, axis, rows, None))
            known = self._known[key] = [price for price in prices if price.cycles < math.inf]
        return known

    def _price(self, nest: Nest, axis: Axis | None, rows: int, number: int | None) -> _Price:
        lane = None if number is None else nest.variables[number]
        wanted = [wanted_dimension(access, lane) for access in nest.accesses]
        kernel, _ = specialise(
            nest, axis, rows, lane, self.layouts, dict(zip(nest.accesses, wanted))
        )
        return _Price(number, cycles_of(kernel, self.target), wanted)


def _options(nest: Nest, axis: Axis | None, region: Region, prices: LanePrices) -> list[_Option]:
    if not nest.variables:
        return [_Option(None, 0, [], [])]
    tiling, written = region.tiling, [access.buffer for access in nest.writes]
    rows = [access.dimension_of.get(axis) if axis else None for access in nest.accesses]
    options = []
    for number, cycles, wanted in prices.of(nest, axis, tiling.tile):
        wants = [
            _Want(access.buffer, innermost, row_dimension)
            for access, innermost, row_dimension in zip(nest.accesses, wanted, rows)
            if innermost is not None and len(access.indices) > 1
        ]
        # A copy would not see what the nest itself writes, so reading that counts as a write.
        reads = [want for want in wants if want.buffer not in written]
        writes = [want for want in wants if want.buffer in written]
        lane = None if number is None else nest.variables[number]
        options.append(_Option(lane, cycles * tiling.tiles_per_chunk, reads, writes))
    return options if nest.matrices else [min(options, key=lambda option: option.cycles)]


# How many accesses want each layout of a buffer.
_Wants: TypeAlias = dict[_Want, int]


class _Copies:
    """What it costs a region that the accesses to a buffer want different layouts."""

    def __init__(
        self, tiling: Tiling, layouts: Layouts, lanes: int, leaving: Mapping[Buffer, int]
    ) -> None:
        self.tiling, self.lanes, self.leaving = tiling, lanes, leaving
        self.settled = functools.cache(layouts.home)
        self.copy_cycles = functools.cache(self._copy_cycles)

    def home(self, buffer: Buffer, read: _Wants, written: _Wants) -> int:
        if (settled := self.settled(buffer)) is not None:
            return settled
        wants = written or read
        if len(wants) == 1:
            return next(iter(wants)).innermost
        return max(wants, key=wants.__getitem__).innermost if wants else len(buffer.shape) - 1

    def cycles(self, buffer: Buffer, read: _Wants, written: _Wants) -> float:
        home, last = self.home(buffer, read, written), len(buffer.shape) - 1
        cycles = 0.0
        for want in read:
            if want.innermost != home:
                cycles += self.copy_cycles(want, home)
        for want, count in written.items():
            if want.innermost != home:
                shape, times = self._visited(want)
                cycles += count * math.prod(shape) * times * tuning.SCATTER_CYCLES
        if self.leaving.get(buffer) == home:
            cycles += self.copy_cycles(_Want(buffer, other_dimension(buffer, home), home), home)
        if buffer.per_chunk and home != last:  # The optimizer will want it like its parameter.
            cycles += self.copy_cycles(_Want(buffer, last, None), home) / buffer.shape[0]
        return cycles

    def _copy_cycles(self, want: _Want, home: int) -> float:
        shape, times = self._visited(want)
        for dimension in (home, want.innermost):
            shape[dimension] = math.ceil(shape[dimension] / self.lanes)
        return times * (
            tuning.CALL_CYCLES + math.prod(shape) * self.lanes * tuning.TRANSPOSE_CYCLES
        )

    def _visited(self, want: _Want) -> tuple[list[int], int]:
        """The part of a buffer that a chunk handles at once, and how many times it does."""
        shape = list(want.buffer.shape)
        if want.row_dimension is None:
            return shape, 1
        shape[want.row_dimension] = self.tiling.tile
        return shape, self.tiling.tiles_per_chunk


class _Search:
    """Starts with the `preferred` axes in lanes, and improves one nest at a time."""

    def __init__(
        self,
        copies: _Copies,
        options: dict[Nest, list[_Option]],
        preferred: Mapping[Nest, list[Axis]],
    ) -> None:
        self.copies = copies
        self.chosen: dict[Nest, _Option] = {}
        self.read: dict[Buffer, _Wants] = defaultdict(dict)
        self.written: dict[Buffer, _Wants] = defaultdict(dict)
        for nest, own in options.items():
            # A sum over the preferred axis is free to use another.
            axes = [a for a in preferred.get(nest, ()) if a in nest.writes[0].axes]
            self.choose(nest, [option for option in own if option.lane in axes] or own)
        unsettled = set(self.written) | set(self.read)
        for _ in range(tuning.LANE_SWEEPS):
            looked_at, unsettled = unsettled, set()
            for nest, own in reversed(options.items()):
                buffers, before = nest.matrices, self.chosen[nest]
                is_settled = looked_at.isdisjoint(buffers) and unsettled.isdisjoint(buffers)
                if len(own) > 1 and not is_settled:
                    self.count(before, -1)
                    self.choose(nest, own)
                    unsettled.update(() if self.chosen[nest] is before else buffers)

    def choose(self, nest: Nest, options: list[_Option]) -> None:
        # No layout can save an option that alone costs more than another does with its copies.
        best, least = options[0], math.inf
        for option in sorted(options, key=lambda option: option.cycles) if options[1:] else ():
            if option.cycles >= least:
                break
            self.count(option, 1)
            if (total := option.cycles + self.layout_cycles(nest.matrices)) < least:
                best, least = option, total
            self.count(option, -1)
        self.chosen[nest] = best
        self.count(best, 1)

    def count(self, option: _Option, change: int) -> None:
        for counters, wants in ((self.read, option.reads), (self.written, option.writes)):
            for want in wants:
                counter = counters[want.buffer]
                if count := counter.get(want, 0) + change:
                    counter[want] = count
                else:
                    del counter[want]

    def total(self) -> float:
        kernels = sum(option.cycles for option in self.chosen.values())
        return kernels + self.layout_cycles(dict.fromkeys([*self.read, *self.written]))

    def layout_cycles(self, buffers: Iterable[Buffer]) -> float:
        return sum([self.copies.cycles(x, self.read[x], self.written[x]) for x in buffers])
