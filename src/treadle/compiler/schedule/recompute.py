"""Lets each worker compute for itself a cheap value that all of them read whole.

When a layer is shared out by its units, every worker needs the whole batch. Scaling or gathering
that batch again takes less time than fetching the other workers' parts of it.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from treadle.compiler.loops.lower import Lowered
from treadle.compiler.loops.nests import Axis, Buffer, Nest, on_twins
from treadle.compiler.schedule import tuning
from treadle.compiler.schedule.costs import Machine, work
from treadle.compiler.schedule.regions import Phase, Region


def cheap_producers(lowered: Lowered, machine: Machine) -> dict[Buffer, Nest]:
    """The nests that make a buffer from the inputs, in less time than it takes to fetch."""
    writers = Counter(nest.writes[0].buffer for nest in lowered.nests)
    small = machine.l1_bytes * tuning.SMALL_SHARE_OF_L1
    largest = machine.l2_bytes * tuning.LARGEST_RECOMPUTED_SHARE_OF_L2

    def is_at_hand(source: Buffer) -> bool:
        if source.slot is None:  # Indices, say.
            return writers[source] == 1 and source.nbytes <= small
        return source not in lowered.stores

    return {
        buffer: nest
        for nest in lowered.nests
        if nest.is_elementwise and writers[buffer := nest.writes[0].buffer] == 1
        if not buffer.row_major and machine.l1_bytes < buffer.nbytes <= largest
        if all(is_at_hand(read.buffer) for read in nest.reads)
        if work(nest, machine) < machine.transfer_cycles(buffer.nbytes, is_traded=True)
    }


def recompute(phases: list[Phase], producers: dict[Buffer, Nest]) -> list[Phase]:
    """Gives regions copies of the `producers` that they read whole, and drops unused ones."""
    regions = [region for phase in phases for region in phase]
    if not producers:
        return phases
    for region in regions:
        _add_twins(region, producers)
    read = {x.buffer for region in regions for nest in region.nests for x in nest.reads}
    unused = {producers[buffer] for buffer in producers.keys() - read}
    for region in regions:
        region.nests = {nest: axis for nest, axis in region.nests.items() if nest not in unused}
    return [kept for phase in phases if (kept := [region for region in phase if region.nests])]


def _add_twins(region: Region, producers: dict[Buffer, Nest]) -> None:
    """Makes the region compute, into buffers of its own, the cheap values that it reads whole."""
    is_whole: dict[Buffer, bool] = {}
    for nest, axis in region.nests.items() if region.tiling.chunks > 1 else ():
        for read in nest.reads:
            if read.buffer in producers:
                is_sliced = axis in read.axes or bool(read.lookups)
                is_whole[read.buffer] = is_whole.get(read.buffer, True) and not is_sliced
    twins = {buffer: replace(buffer) for buffer, whole in is_whole.items() if whole}
    nests: dict[Nest, Axis | None] = dict(
        on_twins(producers[buffer], None, {buffer: twin}) for buffer, twin in twins.items()
    )
    region.nests = nests | dict(on_twins(*each, twins) for each in region.nests.items())
