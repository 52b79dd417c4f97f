"""Estimates of time in cycles, from the numbers in `tuning`."""

from __future__ import annotations

import math
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from treadle.compiler.loops.nests import Apply, Axis, Lookup, Nest, Var, variables_in
from treadle.compiler.schedule import tuning
from treadle.core import primitives as p


@dataclass(frozen=True)
class Machine:
    """What the scheduler needs to know of the processor."""

    threads: int
    lanes: int  # float32 values in a vector
    l1_bytes: int
    l2_bytes: int

    @property
    def vector_bytes(self) -> int:
        return 4 * self.lanes

    @property
    def usable_l1_bytes(self) -> int:
        return round(self.l1_bytes * tuning.USABLE_SHARE_OF_L1)

    @property
    def shared_cache_bytes(self) -> int:
        """The last-level cache that a program can count on, which grows with the cores."""
        return max(
            tuning.LEAST_SHARED_CACHE_BYTES, tuning.SHARED_CACHE_BYTES_PER_THREAD * self.threads
        )

    def cycles_per_byte(self, footprint: int) -> float:
        """The cost of streaming data too large for L2, from the shared cache or from memory."""
        cached = min(1, self.shared_cache_bytes / footprint)
        return cached / tuning.STREAM_RATE + (1 - cached) / tuning.MEMORY_RATE

    def transfer_cycles(self, nbytes: int, is_traded: bool = False) -> float:
        """The cost of moving a buffer in or out. If `is_traded`, another core just used it."""
        near = min(nbytes, self.l2_bytes * tuning.RESIDENT_SHARE_OF_L2)
        per_far_byte = max(1 / tuning.FETCH_RATE, self.cycles_per_byte(nbytes))
        return near / tuning.TRADED_RATE * is_traded + (nbytes - near) * per_far_byte


_WORK: WeakKeyDictionary[Nest, float] = WeakKeyDictionary()


def cycles_per_vector(primitive: p.Primitive) -> float:
    """The cost of an elementwise primitive on one full vector."""
    return tuning.SLOW_CYCLES.get(type(primitive), tuning.INSTRUCTION_CYCLES)


def rescan_cycles(nest: Nest, row_axis: Axis | None) -> float:
    """The cost for a tile that owns some rows of a table to search all indices for its own."""
    if not isinstance(row_axis, Lookup):
        return 0
    indices = math.prod(v.extent for v in variables_in(row_axis.value) if isinstance(v, Var))
    return tuning.RESCAN_CYCLES * indices


def contention_cycles(nest: Nest, row_axis: Axis, machine: Machine) -> float:
    """The cost of false sharing, where threads write strips of columns of the caller's matrix.

    Each one's prefetcher runs on into the next one's strip.
    """
    (target,) = nest.writes
    buffer = target.buffer
    if machine.threads == 1 or not buffer.row_major:
        return 0
    steps = {
        axis: coefficient * math.prod(buffer.shape[dimension + 1 :])
        for dimension, index in enumerate(target.indices)
        for axis, coefficient in index.terms
    }
    runs = math.prod(a.extent for a, step in steps.items() if step > steps.get(row_axis, math.inf))
    return (runs - 1) * tuning.CONTENDED_LINE_CYCLES


def work(nest: Nest, machine: Machine) -> float:
    """The cycles that a nest takes on one core, with full vectors and the data in cache."""
    if (cycles := _WORK.get(nest)) is None:
        applied = [expr.primitive for expr in nest.expressions if isinstance(expr, Apply)]
        lookups = tuning.LOOKUP_CYCLES * sum([len(access.lookups) for access in nest.accesses])
        each = max(sum(map(cycles_per_vector, applied)) + lookups, tuning.INSTRUCTION_CYCLES)
        if nest.statements[0].bfloat16_factors:
            each = tuning.INSTRUCTION_CYCLES / 2 + lookups  # One instruction takes two terms.
        moved = sum([access.nbytes for access in nest.accesses])
        cycles = _WORK[nest] = nest.points * each + moved / tuning.CACHED_RATE_PER_LANE
    return cycles / machine.lanes
