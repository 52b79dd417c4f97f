"""Maps a kernel's loops to the threads of a block.

Each bit of a thread's number belongs to one loop, and each thread writes out several copies of an
iteration, so that a contraction loads a few operands for many multiply-adds. A short search picks
both, by counting what a warp's addresses cost: cache lines in global memory, and conflicts between
banks in shared memory. The threads of a warp that share a summed loop add up by shuffles.
"""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from treadle.compiler.cuda.hardware import BLOCK_BITS, THREADS, WARP, WARP_BITS
from treadle.compiler.cuda.products import Product, large_product
from treadle.compiler.loops.kernels import Address, Compute, Kernel, Strides
from treadle.compiler.schedule.costs import cycles_per_vector

LINE_BYTES, BANK_BYTES = 128, 4
GLOBAL_LATENCY, SHARED_LATENCY, SHUFFLE_LATENCY = 100, 20, 10  # What other warps do not hide.
ATOMIC_COST = 4  # In plain writes.
LOOKUP_INSTRUCTIONS = 8  # To check a row's number, and find where it starts.
MOST_RESULTS = 32  # Accumulators for each thread.
MOST_UNROLLED = 160  # Operations in a loop's body, which bounds the time to compile.
BEAM_WIDTH = 3
LOAD_INSTRUCTIONS = 2  # Its address, and the load itself.
INSTRUCTIONS_PER_CPU_CYCLE = 2  # Converts the CPU's price of an elementwise primitive.
WARPS_PER_CYCLE = 4  # A multiprocessor has so many schedulers, each issuing one instruction.


@dataclass(frozen=True)
class Task:
    """A kernel, with all else that its code depends on. Pointers are known by number.

    One more pointer follows the kernel's own in two cases. With `stores`, it is to the flag that
    says whether a check has failed. For a `product`, it is to the shared memory for the slabs.
    """

    kernel: Kernel
    shared: frozenset[int]  # The pointers into shared memory.
    stores: frozenset[int]  # Those into inputs, which stay as they are after a failed check.
    is_atomic: bool  # Whether threads may write the same element.
    processors: int | None  # How many multiprocessors share it, if it is spread over the grid.

    @cached_property
    def product(self) -> Product | None:
        """The task as a large matrix product, if it can be run as one."""
        if self.processors is None or self.is_atomic or self.stores:
            return None
        return large_product(self.kernel, self.processors)


@dataclass(frozen=True)
class Mapping:
    """Which of a kernel's iterations each thread of a block takes."""

    extents: tuple[int, ...]
    bits: tuple[int, ...]  # The loop that each bit of the thread's number counts along.
    copies: tuple[int, ...]  # For each loop, how many iterations a thread has unrolled.

    def threads(self, loop: int) -> int:
        """How many threads share a loop."""
        return 1 << self.bits.count(loop)

    def stride(self, loop: int) -> int:
        """How much of a loop the block covers at once."""
        return self.threads(loop) * self.copies[loop]

    @property
    def warps(self) -> int:
        """How many warps have work."""
        return 1 << len(self.bits[WARP_BITS:])

    @cached_property
    def trips(self) -> list[int]:
        """For each loop, how many strides cover it."""
        return [-(-extent // self.stride(loop)) for loop, extent in enumerate(self.extents)]


def inner_loops(kernel: Kernel) -> tuple[int, ...]:
    """The loops that are run through for each result: the reduced ones, or the serial one."""
    return kernel.reduced if kernel.serial is None else (kernel.serial,)


def outer_loops(kernel: Kernel) -> list[int]:
    """The loops whose iterations give separate results."""
    return [loop for loop in range(len(kernel.extents)) if loop not in inner_loops(kernel)]


def patches(task: Task) -> int:
    """The number of patches in the task. A patch is the results that a block computes at once."""
    if task.product:
        return task.product.blocks
    return _product(map_threads(task).trips, outer_loops(task.kernel))


def warps(task: Task) -> int:
    """How many of a block's warps have work."""
    return THREADS // WARP if task.product else map_threads(task).warps


@functools.lru_cache(maxsize=4096)
def map_threads(task: Task) -> Mapping:
    """The cheapest mapping that the search finds."""
    search = _Search(task)
    extents = task.kernel.extents
    warp = search.grow([Mapping(extents, (), (1,) * len(extents))], search.more_lanes)
    # Threads that are placed first can take a loop that copies would have made more of.
    in_turn = search.grow(search.grow(warp, search.more_threads), search.more_copies)
    together = search.grow(warp, search.more_threads, search.more_copies)
    return min(in_turn + together, key=search.cycles)


class _Search:
    """A beam search over mappings, whose moves add threads or unrolled copies to one loop."""

    def __init__(self, task: Task) -> None:
        self.task, self.kernel = task, task.kernel
        self.inner, self.outer = inner_loops(task.kernel), outer_loops(task.kernel)
        self.loops = [loop for loop in (*self.outer, *self.inner) if loop != self.kernel.serial]
        self.instructions: Counter[tuple[int, ...]] = Counter()  # By the loops that they vary in.
        self.loads: list[tuple[Address, tuple[int, ...]]] = []
        for operation, loops in zip(self.kernel.operations, self.kernel.loops_of):
            if isinstance(operation, Compute):
                cycles = cycles_per_vector(operation.primitive)
                self.instructions[loops] += round(INSTRUCTIONS_PER_CPU_CYCLE * cycles)
            elif isinstance(operation, Address):
                self.instructions[loops] += LOAD_INSTRUCTIONS
                self.loads.append((operation, loops))
        for address in (*(x for x, _ in self.loads), *(x.address for x in self.kernel.writes)):
            for row in address.indirections:
                self.instructions[self.kernel.loops_of[row.value]] += LOOKUP_INSTRUCTIONS
        is_all_shared = all(address.pointer in task.shared for address, _ in self.loads)
        self.latency = SHARED_LATENCY if is_all_shared else GLOBAL_LATENCY
        self.cycles = functools.cache(self._cycles)

    def grow(
        self, beam: list[Mapping], *moves: Callable[[Mapping], Iterable[Mapping]]
    ) -> list[Mapping]:
        """The best few mappings that are met by making `moves` until none is left."""
        seen = list(beam)
        while beam:
            following = dict.fromkeys(new for old in beam for move in moves for new in move(old))
            beam = sorted(following, key=self.cycles)[:BEAM_WIDTH]
            seen += beam
        return sorted(seen, key=self.cycles)[:BEAM_WIDTH]

    def more_lanes(self, mapping: Mapping) -> Iterable[Mapping]:
        return self.more_threads(mapping) if len(mapping.bits) < WARP_BITS else ()

    def more_threads(self, mapping: Mapping) -> Iterator[Mapping]:
        # Only atomics can add up what several warps have summed.
        may_sum = len(mapping.bits) < WARP_BITS or self.task.is_atomic
        for loop in reversed(self.loops) if len(mapping.bits) < BLOCK_BITS else ():
            if mapping.trips[loop] > 1 and (may_sum or loop in self.outer):
                yield replace(mapping, bits=(*mapping.bits, loop))

    def more_copies(self, mapping: Mapping) -> Iterator[Mapping]:
        for loop in self.loops:
            if mapping.trips[loop] == 1:
                continue
            old, each = mapping.copies[loop], -(-mapping.extents[loop] // mapping.threads(loop))
            new = next((n for n in range(old + 1, 2 * old + 4) if each % n == 0), 2 * old)
            copies = (*mapping.copies[:loop], new, *mapping.copies[loop + 1 :])
            results = _product(copies, self.outer)
            if results <= MOST_RESULTS and self.body(copies) <= MOST_UNROLLED:
                yield replace(mapping, copies=copies)

    def body(self, copies: tuple[int, ...]) -> int:
        """The number of instructions in a loop body that is unrolled by these counts."""
        written = sum(n * _product(copies, loops) for loops, n in self.instructions.items())
        return written + math.prod(copies)

    def _cycles(self, mapping: Mapping) -> float:
        copies, warp, warps = mapping.copies, mapping.bits[:WARP_BITS], mapping.warps
        loading = sum(
            self.transactions(x, warp) * _product(copies, loops) for x, loops in self.loads
        )
        trip = self.latency + warps * max(loading, self.body(copies) / WARPS_PER_CYCLE)
        shuffles = sum(loop in self.inner for loop in warp)
        writing = sum(self.transactions(write.address, warp) for write in self.kernel.writes)
        writing *= ATOMIC_COST if self.task.is_atomic else 1
        results = _product(copies, self.outer)
        finish = shuffles * SHUFFLE_LATENCY + warps * results * (shuffles + writing)
        rounds = math.ceil(_product(mapping.trips, self.outer) / (self.task.processors or 1))
        return rounds * (_product(mapping.trips, self.inner) * trip + finish)

    def transactions(self, address: Address, warp: tuple[int, ...]) -> int:
        """How many memory transactions one load or store of a warp takes."""
        looked_up = {loop for x in address.indirections for loop in self.kernel.loops_of[x.value]}
        together = tuple(loop for loop in warp if loop not in looked_up)
        rows = 1 << (len(warp) - len(together))
        return rows * _transactions(address.strides, together, address.pointer in self.task.shared)


@functools.lru_cache(maxsize=1 << 14)
def _transactions(strides: Strides, bits: tuple[int, ...], is_shared: bool) -> int:
    offsets = {0}
    for place, loop in enumerate(bits):
        offsets |= {offset + (abs(strides[loop]) << bits[:place].count(loop)) for offset in offsets}
    if not is_shared:
        return len({offset // LINE_BYTES for offset in offsets})
    words = {offset // BANK_BYTES for offset in offsets}
    return max(Counter(word % WARP for word in words).values())


def _product(numbers: tuple[int, ...] | list[int], loops: Iterable[int]) -> int:
    return math.prod([numbers[loop] for loop in loops])
