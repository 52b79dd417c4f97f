"""Chooses how many iterations of each loop a kernel keeps in registers, and says what it costs.

For a matrix product with AVX-512 the search arrives at the usual 6 x 4 vectors. Convolutions,
attention, plain sums and gathered rows go through the same search.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from treadle.compiler.cpu.target import Target
from treadle.compiler.loops.kernels import Address, Compute, Kernel
from treadle.compiler.schedule import tuning
from treadle.compiler.schedule.costs import cycles_per_vector
from treadle.core.primitives import Combine, Multiply

# The iterations of each loop in one block: numbers, or arrays with an entry for each candidate.
Counts: TypeAlias = Any


class LookAhead(NamedTuple):
    """Prefetches what `address` will be, `distance` iterations of `loop` from now."""

    address: Address
    loop: int
    distance: int


class Blocking(NamedTuple):
    width: int  # Lanes in a vector.
    counts: tuple[int, ...]  # For each loop, the iterations (or vectors) in one block.
    order: tuple[int, ...]  # Outermost first; the reduced loops come last.
    cycles: float
    # The loops of the operands that stay in registers while the most numerous one passes through.
    held: frozenset[int] = frozenset()
    # The outermost reduced loop runs in blocks of this length, each through the whole result.
    reduction_block: int | None = None
    look_aheads: tuple[LookAhead, ...] = ()


@functools.lru_cache(maxsize=4096)
def block(kernel: Kernel, target: Target, is_compact: bool = False) -> Blocking:
    """The quickest blocking, or if `is_compact` one that is quick to compile."""
    if kernel.transposed_loop is not None:
        return _transposition(kernel, target)
    width = _width(kernel, target)
    model = _CostModel(kernel, width)
    counts, cycles = _best_counts(kernel, model, target, is_compact)
    outer = _outer_loops(kernel, width)
    inner = sorted(kernel.reduced, key=lambda loop: loop == kernel.lane)
    cycles = cycles if _can_vectorise(kernel) else math.inf
    reduction_block = _reduction_block(kernel, model, counts, inner, target)
    operands = sorted(model.loads, key=lambda loops: math.prod(counts[loop] for loop in loops))
    held = frozenset(itertools.chain(*operands[:-1]))
    order = (*outer, *inner)
    look_aheads = tuple(_look_aheads(kernel, order, counts, width, target))
    return Blocking(width, counts, order, cycles, held, reduction_block, look_aheads)


def _look_aheads(
    kernel: Kernel, order: tuple[int, ...], counts: tuple[int, ...], width: int, target: Target
) -> Iterator[LookAhead]:
    """The processor cannot guess which rows of a table come next."""
    for address in (*kernel.operations, kernel.writes[0].address):
        if not isinstance(address, Address) or not address.indirections:
            continue
        loops = {loop for each in address.indirections for loop in kernel.loops_of[each.value]}
        size = sum(each.extent * each.stride for each in address.indirections)
        if size <= tuning.LARGE_TABLE_MULTIPLE_OF_L2 * target.l2_bytes or kernel.lane in loops:
            continue
        lines = 1 if kernel.lane is None else counts[kernel.lane]
        is_owned = any(each.from_first_row for each in address.indirections)
        if is_owned and lines < tuning.FEWEST_PREFETCHED_LINES:
            continue  # Most rows are other tiles', and looking at each twice costs more.
        for loop in reversed(order):
            extent = kernel.extents[loop]
            if loop in loops:
                distance = math.ceil(tuning.LINES_AHEAD / lines)
                loops.remove(loop)
                if lines > tuning.MOST_LINES_AHEAD:
                    break
                furthest = extent / tuning.LOOP_MULTIPLE_OF_PREFETCH
                if distance <= furthest or not loops:
                    yield LookAhead(address, loop, min(distance, math.ceil(furthest)))
                    break
            lines *= math.ceil(extent / width / counts[loop]) if loop == kernel.lane else extent


def _outer_loops(kernel: Kernel, width: int) -> list[int]:
    lane, address = kernel.lane, kernel.writes[0].address
    outer = [loop for loop in range(len(kernel.extents)) if loop not in kernel.reduced]
    if lane is None or lane not in outer:
        return outer
    outer.remove(lane)
    # A load that straddles a recent store has to wait for it, so such loops go outermost.
    if kernel.writes[0].combine is not Combine.SET and not kernel.writes[0].fresh:
        reach = address.strides[lane] * min(width, kernel.extents[lane])
        outer.sort(key=lambda loop: not 0 < abs(address.strides[loop]) < reach)
    if not kernel.bounds_checks:
        # One strip of columns, a panel of weights say, is reused from cache.
        return [lane, *outer] if kernel.reduced else [*outer, lane]
    # So is a strip of a table, if its rows come up again. Otherwise whole rows stream best.
    looked_up = kernel.loops_of[kernel.bounds_checks[0].value]
    if math.prod(kernel.extents[loop] for loop in looked_up) >= kernel.bounds_checks[0].extent:
        return [lane, *outer]
    return [*outer[:1], lane, *outer[1:]]


def _width(kernel: Kernel, target: Target) -> int:
    if kernel.lane is None:
        return 1
    reads = [op for op in kernel.operations if isinstance(op, Address) and op.strides[kernel.lane]]
    narrowest = min(a.dtype.itemsize for a in (*reads, *(w.address for w in kernel.writes)))
    full = target.lanes // 2 if narrowest == 8 else target.lanes
    return min(full, 1 << (kernel.extents[kernel.lane] - 1).bit_length())


def _can_vectorise(kernel: Kernel) -> bool:
    """Lanes that scatter to one address would lose each other's writes."""
    address = kernel.writes[0].address
    if kernel.lane is None or not address.indirections:
        return True
    varies = any(kernel.lane in kernel.loops_of[i.value] for i in address.indirections)
    return not varies and address.strides[kernel.lane] != 0


def _transposition(kernel: Kernel, target: Target) -> Blocking:
    width = target.lanes // 2 if kernel.writes[0].address.dtype.itemsize == 8 else target.lanes
    swapped = kernel.lane, kernel.transposed_loop
    counts = tuple(width if loop in swapped else 1 for loop in range(len(kernel.extents)))
    squares = math.prod(math.ceil(n / count) for n, count in zip(kernel.extents, counts))
    cycles = tuning.CALL_CYCLES + squares * width * tuning.TRANSPOSE_CYCLES
    return Blocking(width, counts, tuple(range(len(counts))), cycles)


def is_alternate(address: Address, lane: int) -> bool:
    """Whether the lanes take every other element, as in pooling. Loading those needs no gather."""
    return address.strides[lane] == 2 * address.dtype.itemsize and not address.indirections


class _CostModel:
    def __init__(self, kernel: Kernel, width: int) -> None:
        self.kernel, self.width = kernel, width
        self.steps = [
            math.ceil(extent / width) if loop == kernel.lane else extent
            for loop, extent in enumerate(kernel.extents)
        ]
        value = kernel.operations[kernel.writes[0].value]
        is_product = isinstance(value, Compute) and isinstance(value.primitive, Multiply)
        self.fused = is_product and kernel.writes[0].combine is Combine.ADD
        # Costs by the loops that they depend on: a block shares a value among all the others.
        self.arithmetic: dict[tuple[int, ...], float] = defaultdict(float)
        self.loads: dict[tuple[int, ...], float] = defaultdict(float)
        for operation, loops in zip(kernel.operations, kernel.loops_of):
            if isinstance(operation, Address):
                self.loads[loops] += self.access_cycles(operation, is_load=True)
            elif isinstance(operation, Compute) and not (self.fused and operation is value):
                self.arithmetic[loops] += cycles_per_vector(operation.primitive)
        self.write = sum(
            tuning.STORE_COST * self.access_cycles(write.address)
            + (write.combine is not Combine.SET)
            for write in kernel.writes
        )
        self.kept = [
            loop
            for loop in range(len(self.steps))
            if loop not in kernel.reduced or loop == kernel.lane
        ]

    def access_cycles(self, address: Address, is_load: bool = False) -> float:
        lane = self.kernel.lane
        if lane is None:
            return tuning.SCALAR_LOAD_CYCLES + len(address.indirections)
        varies = any(lane in self.kernel.loops_of[i.value] for i in address.indirections)
        if is_alternate(address, lane) and is_load:
            return tuning.ALTERNATE_LOAD_CYCLES
        if varies or address.strides[lane] not in (0, address.dtype.itemsize):
            return tuning.GATHER_CYCLES * self.width
        return tuning.VECTOR_LOAD_CYCLES if address.strides[lane] else tuning.SCALAR_LOAD_CYCLES

    def registers(self, counts: Counts) -> Any:
        """The accumulators, and all but the most numerous operand, which passes through one."""
        operands = [math.prod([counts[loop] for loop in loops]) for loops in self.loads]
        held = sum(operands) - functools.reduce(np.maximum, operands, 0)
        return math.prod([counts[loop] for loop in self.kept]) + held + tuning.SPARE_REGISTERS

    def cycles(self, counts: Counts) -> Any:
        kernel = self.kernel
        trips = [-(-steps // count) for steps, count in zip(self.steps, counts)]
        mean = [steps / trip for steps, trip in zip(self.steps, trips)]

        def per_block(costs: dict[tuple[int, ...], float]) -> Any:
            return sum([c * math.prod([mean[i] for i in loops]) for loops, c in costs.items()])

        points, blocks = math.prod(mean), math.prod(trips)
        arithmetic, loads = per_block(self.arithmetic), per_block(self.loads)
        checks = tuning.BOUNDS_CHECK_CYCLES * len(kernel.bounds_checks)
        if not kernel.reduced:
            memory = loads + points * self.write
            step = np.maximum(arithmetic, memory) + tuning.MAP_TRIP_CYCLES + checks
            return tuning.CALL_CYCLES + blocks * step
        accumulators = math.prod([mean[loop] for loop in self.kept])
        chain = tuning.ADD_LATENCY * points / accumulators
        step = np.maximum(np.maximum(arithmetic + points * tuning.INSTRUCTION_CYCLES, loads), chain)
        step = step + loads * tuning.LOAD_INTERFERENCE + tuning.SUM_TRIP_CYCLES + checks
        results = blocks / math.prod([trips[loop] for loop in kernel.reduced])
        halvings = math.log2(self.width) if kernel.lane in kernel.reduced else 0
        finish = self.write + halvings * tuning.ACROSS_LANES_CYCLES
        remainders = sum(steps % count > 0 for steps, count in zip(self.steps, counts))
        total = blocks * step + results * (accumulators * finish + tuning.SUM_SETUP_CYCLES)
        return tuning.CALL_CYCLES + total * (1 + tuning.REMAINDER_PENALTY * remainders)


def _best_counts(
    kernel: Kernel, model: _CostModel, target: Target, is_compact: bool
) -> tuple[tuple[int, ...], float]:
    """The quickest block that fits in the registers, and its cycles."""
    steps, size = list(model.steps), len(kernel.operations)
    if kernel.lane is not None and kernel.lane not in kernel.reduced:
        steps[kernel.lane] = min(steps[kernel.lane], _widest_strip(kernel, model.width, target))
    if not kernel.reduced or kernel.bounds_checks:
        unrolling = tuning.CHECKED_UNROLLING if kernel.bounds_checks else tuning.UNROLLING
        most = next((vectors for operations, vectors in unrolling if size <= operations), 1)
        if kernel.bounds_checks and kernel.lane is not None and most >= tuning.WHOLE_ROW_FROM:
            row = steps[kernel.lane]  # In one block, each position is checked only once.
            most = row if row <= tuning.WHOLE_ROW_SHARE * target.registers else most
        if kernel.bounds_checks and kernel.sums_bfloat16:  # As many cache lines for each check.
            most = min(2 * most, target.registers * 3 // 4)
        most = 1 if is_compact else most
        only = tuple(min(n, most) if loop == kernel.lane else 1 for loop, n in enumerate(steps))
        return only, float(model.cycles(only))
    accumulators = target.registers if model.fused else tuning.MOST_PLAIN_ACCUMULATORS
    accumulators = tuning.MOST_COMPACT_ACCUMULATORS if is_compact else accumulators
    most = max(1, min(accumulators, tuning.MOST_UNROLLED_OPERATIONS // size))
    counts = _candidates(
        tuple([n if i in model.kept else 1 for i, n in enumerate(steps)]), kernel.lane, most
    ).copy()
    points = counts.prod(axis=0)
    allowed = (points == 1) | (model.registers(counts) <= target.registers)

    if is_compact:  # A last block would be a second copy of the code.
        allowed &= (np.array(model.steps)[:, None] % counts == 0).all(axis=0)

    # Short reductions, such as a pooling window, are written out.
    terms = math.prod(steps[loop] for loop in kernel.reduced)
    is_short = terms <= tuning.LONGEST_WRITTEN_OUT_SUM and kernel.lane not in kernel.reduced
    if is_short and not model.fused:
        allowed &= points <= tuning.MOST_WRITTEN_OUT_SUMS
        for loop in kernel.reduced:
            counts[loop] = steps[loop]
    cycles = np.where(allowed, model.cycles(counts), math.inf)
    best = cycles.argmin()
    return tuple(map(int, counts[:, best])), float(cycles[best])


@functools.lru_cache(maxsize=1024)
def _candidates(steps: tuple[int, ...], lane: int | None, most: int) -> np.ndarray:
    """A column of counts for each block of at most `most` iterations. The first is all ones."""
    blocks: list[tuple[tuple[int, ...], int, int]] = [((), most, tuning.MOST_UNROLLED_LOOPS)]
    for loop, length in enumerate(steps):
        lengths = range(1, min(length, tuning.LONGEST_BLOCK) + 1)
        choices = [n for n in lengths if length % n == 0 or n in tuning.RAGGED_BLOCKS]
        blocks = [
            ((*counts, n), room // n, loops_left - (n > 1 and loop != lane))
            for counts, room, loops_left in blocks
            for n in (choices if loops_left or loop == lane else (1,))
            if n <= room
        ]
    return np.array([counts for counts, _, _ in blocks], float).T


def _usable_l1_bytes(target: Target) -> int:
    return round(target.l1_bytes * tuning.USABLE_SHARE_OF_L1)


def _widest_strip(kernel: Kernel, width: int, target: Target) -> int:
    """In vectors. A table of a few rows is walked in strips that stay in L1, if those are wide."""
    for address in (*kernel.operations, kernel.writes[0].address):
        if isinstance(address, Address) and address.indirections:
            loops = enumerate(zip(kernel.extents, address.strides))
            lines = math.prod(
                extent for i, (extent, stride) in loops if stride and i != kernel.lane
            )
            lines *= math.prod(indirection.extent for indirection in address.indirections)
            vectors = _usable_l1_bytes(target) // (lines * width * address.dtype.itemsize)
            if vectors >= tuning.NARROWEST_TABLE_STRIP:
                return vectors
    return target.registers


def _reduction_block(
    kernel: Kernel, model: _CostModel, counts: tuple[int, ...], inner: list[int], target: Target
) -> int | None:
    """Splits a long sum of products, to keep its vectors in L1 and its rounding small."""
    if not model.fused or not inner:
        return None
    most = tuning.LONGEST_RUNNING_SUM
    outer = [loop for loop in model.kept if loop != kernel.lane]
    is_reused = any(model.steps[loop] > counts[loop] for loop in outer)
    if kernel.lane is not None and kernel.lane not in inner and is_reused:
        most = min(most, _usable_l1_bytes(target) // (counts[kernel.lane] * target.lanes * 4))
    trips = [math.ceil(model.steps[loop] / counts[loop]) for loop in inner]
    blocks = math.ceil(math.prod(trips) / max(most, 1))
    step = counts[inner[0]] * (model.width if inner[0] == kernel.lane else 1)
    return step * math.ceil(trips[0] / blocks) if blocks > 1 else None
