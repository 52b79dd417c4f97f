"""Packs buffers into one block of memory, reusing the space of those that are dead."""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from treadle.compiler.graph import Graph, HostCall
from treadle.compiler.loops.nests import Access, Apply, Buffer
from treadle.compiler.schedule.regions import Region
from treadle.core.memory import CACHE_LINE


def round_up(value: int, multiple: int) -> int:
    """The least multiple of `multiple` that is not below `value`."""
    return -(-value // multiple) * multiple


def pack(
    steps: Sequence[Iterable[Buffer]],
    sizes: Mapping[Buffer, int],
    overwrites: Mapping[Buffer, Sequence[Buffer]] | None = None,
) -> tuple[dict[Buffer, int], int]:
    """The offset of each buffer in `sizes`, and the size of the whole block.

    A buffer is live from the first of the `steps` that names it to the last. `overwrites` lists,
    for a buffer, those of its size whose space it may take in the step where they die.
    """
    used = [[buffer for buffer in step if buffer in sizes] for step in steps]
    last_step = {buffer: time for time, step in enumerate(used) for buffer in step}
    dying = defaultdict(list)
    for buffer, time in last_step.items():
        dying[time].append(buffer)

    offsets: dict[Buffer, int] = {}
    total = 0
    # The best fit, and among equals the latest to be freed, which is still in cache.
    free: list[tuple[int, int, int]] = []
    for time, step in enumerate(used):
        for buffer in step:
            if buffer in offsets:
                continue
            spent = [other for other in (overwrites or {}).get(buffer, ()) if other in dying[time]]
            if spent:
                offsets[buffer] = offsets[spent[0]]
                dying[time].remove(spent[0])
                continue
            size = round_up(sizes[buffer], CACHE_LINE)
            found = bisect.bisect_left(free, (size, -time, 0))
            if found == len(free):
                offsets[buffer], total = total, total + size
                continue
            room, age, offsets[buffer] = free.pop(found)
            if room > size:
                bisect.insort(free, (room - size, age, offsets[buffer] + size))
        for buffer in dying[time]:
            bisect.insort(free, (round_up(sizes[buffer], CACHE_LINE), -time, offsets[buffer]))
    return offsets, total


def host_call(graph: Graph, region: Region, offsets: Mapping[Buffer, int]) -> HostCall:
    """The node and the arena offsets with which NumPy runs a region that is `on_host`."""
    (nest,) = region.nests
    call = nest.statements[0].value
    assert isinstance(call, Apply)
    number = [node.primitive for node in graph.nodes].index(call.primitive)
    return number, [_place(access, offsets[access.buffer]) for access in nest.accesses]


def _place(access: Access, offset: int) -> tuple[int, tuple[int, ...], str]:
    """The offset, shape and dtype of a host call's operand: a buffer, or a run of a flat one."""
    shape, dtype = access.buffer.shape, access.dtype
    if len(shape) == 1 and access.axes:
        offset += access.indices[0].offset * dtype.itemsize
        shape = tuple(axis.extent for axis in access.axes)
    return offset, shape, dtype.name
