"""Runs a plan's graph: in NumPy until that has cost as much as compiling would, and then natively.

A graph whose sizes vary runs padded to a capacity. It gets a further program, for a smaller
capacity or for one exact size, once the work that this would have saved has paid for it too.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from treadle.compiler import costs
from treadle.compiler.graph import Graph
from treadle.compiler.graph.padding import CannotPad, Resolve, Sizes, specialized, with_lengths
from treadle.compiler.graph.padding_rules import padded
from treadle.compiler.graph.rewriting import rewrite
from treadle.compiler.graph.simplify import Rule
from treadle.compiler.looping.rolling import rolled
from treadle.compiler.program import Executable, executable_for
from treadle.core import settings
from treadle.core.devices import CPU
from treadle.core.memory import aligned_empty
from treadle.core.sizes import (
    Polynomial,
    Symbol,
    is_symbolic,
    polynomial_of,
    substitute,
    symbols_in,
)

SMALLEST_CAPACITY = 8
MARGIN = 1.25  # The largest of a few dozen sizes is seldom the largest that will come.
MOST_HEADROOM = 6  # How often a capacity may be doubled, where that adds next to no work.
# A size with this share of the runs that earned a program, and this many, gets it for itself.
# Only one does: if another then takes over, the sizes keep moving on.
DOMINANT_SHARE, DOMINANT_RUNS = 0.75, 4


class Runner:
    """Runs a graph of fixed shapes.

    A long loop in it is rolled up at first, since that compiles much sooner. It is unrolled again
    once the slower runs have cost as much as that will.
    """

    def __init__(self, graph: Graph, heat: float = 0) -> None:
        short = rolled(graph)
        self.executable = executable_for(short)
        self._unrolled = None if short is graph else graph
        self._rolled_runs = 0
        self.is_native = False
        self.heat = heat
        self.discount = 1.0  # What the next run counts for.
        self.heat_of_run, self._is_on_cpu = costs.heat_of_run(graph), graph.device is CPU

    @property
    def runs_natively(self) -> bool:
        """Whether it runs native code. Unlike a `SizedRunner`'s, this is just `is_native`."""
        return self.is_native

    def unroll(self) -> None:
        """Switches for good to the graph as it was traced, with no loop rolled up."""
        if self._unrolled is not None:
            self.executable, self._unrolled = executable_for(self._unrolled), None

    def expiry(self) -> Callable[[], bool] | None:
        """A run counter for a caller that runs the rolled program itself. None if not rolled.

        Each call of it counts a run, and returns True once the caller must use this runner again,
        so that the program is unrolled.
        """
        return None if self._unrolled is None else self._count_rolled_run

    def _count_rolled_run(self) -> bool:
        self._rolled_runs += 1
        return self._rolled_runs > costs.RUNS_BEFORE_UNROLLING

    def appoint(self, earlier_runs: float) -> None:
        """Picks NumPy or native code as if there had been `earlier_runs`, and stops counting."""
        self.unroll()
        self.heat = -math.inf
        self.is_native = (
            earlier_runs * self.heat_of_run >= settings.hot_threshold
            or not self._is_on_cpu
            or any(x.primitive.counts_its_runs for x in self.executable.graph.nodes)
        )

    def __call__(self, arrays: Sequence[Any]) -> None:
        if self._unrolled is not None and self._count_rolled_run():
            self.unroll()
        if not self.is_native:
            self.heat += self.heat_of_run * self.discount
            if self.heat < settings.hot_threshold and self._is_on_cpu:
                return self.executable.interpret(arrays)
            self.is_native = True
        self.executable.run(arrays)


class Bucket:
    """A graph padded to some capacities, and the arrays that its padded operands are copied to."""

    def __init__(self, owner: SizedGraph, capacities: Sizes, heat: float) -> None:
        self.capacities, self.work = capacities, owner.work(capacities)
        graph, self.sizes = padded(owner.graph, owner.resolve, capacities)
        self.runner = Runner(owner.rewritten(graph), heat)
        types = [*graph.inputs[: len(owner.graph.inputs)], *(x.type for x in graph.outputs)]
        self.staging = {i: aligned_empty(*types[i]) for i in owner.varying_operands}
        for array in self.staging.values():
            array[...] = 0  # Stray denormals would slow the arithmetic on the padding.

    def holds(self, sizes: Sizes) -> bool:
        """Whether each of these sizes is within its capacity."""
        return all(sizes[symbol] <= most for symbol, most in self.capacities.items())


class SizedGraph:
    """A graph with symbolic sizes, and the programs that all its sizes share."""

    def __init__(
        self, graph: Graph, resolve: Resolve, heat: float = 0, rewrites: Sequence[Rule] = ()
    ) -> None:
        self.graph, self._rewrites = graph, rewrites
        self.fired: Counter[str] = Counter()
        self.types = [*graph.inputs, *(node.type for node in graph.outputs)]
        self.varying_operands = [i for i, x in enumerate(self.types) if is_symbolic(x.shape)]
        shapes = [x.shape for x in graph.inputs] + [node.shape for node in graph.nodes]
        axes = {polynomial_of(x): None for shape in shapes for x in shape if type(x) is not int}
        self.resolve, self._lengths = with_lengths(resolve, axes)
        self._work = self.resolve(costs.native_work(graph))
        # Those that need a capacity. Any other is only a number, such as where a slice starts.
        self.symbols = sorted({x for axis in axes for x in self.resolve(axis).symbols})
        others = symbols_in([node.primitive for node in graph.nodes])
        self.is_fixed = not self.symbols and not any(
            resolve(Polynomial.of(symbol)).symbols for symbol in others
        )
        self.can_pad = graph.device is CPU and not self.is_fixed
        self.native: list[Bucket] = []
        self.cold: Bucket | None = None  # It holds each size so far that no native one holds.
        self.heat = heat  # Until there is a cold bucket to keep it.
        self.cold_runs = 0
        self.has_had_dominant = False
        self.appointed: dict[tuple[int, ...], Bucket | None] = {}  # By capacities.
        self.waste: dict[tuple[int, ...], float] = defaultdict(float)  # Heat, by capacities.

    @property
    def earned_heat(self) -> float:
        """The heat that it has toward a padded program: the hot threshold, once it has one."""
        if self.native:
            return settings.hot_threshold
        return self.heat if self.cold is None else self.cold.runner.heat

    def complete(self, sizes: Sizes) -> Sizes:
        """These sizes, and the lengths that follow from them."""
        sizes = dict(sizes)
        for symbol, length in self._lengths.items():
            sizes[symbol] = length.evaluate(sizes)
        return sizes

    def work(self, sizes: Sizes) -> float:
        """An upper bound on the work of one native run, for sizes up to these."""
        return self._work.bounds(lambda symbol: (0, sizes[symbol]))[1]

    def rewritten(self, graph: Graph) -> Graph:
        """The graph after the user's rewrites, which are counted in `fired`."""
        return rewrite(graph, self._rewrites, self.fired)

    def bucket_for(self, sizes: Sizes) -> Bucket | None:
        """The cheapest native bucket that holds these sizes, or None if padding is impossible.

        If no native one holds them, it gives the `cold` bucket, which still runs in NumPy. That is
        first enlarged if need be.
        """
        if self.cold is not None and self.cold.runner.is_native:
            self.native.append(self.cold)
            self.cold, self.heat, self.cold_runs = None, 0, 0
        if fitting := [bucket for bucket in self.native if bucket.holds(sizes)]:
            return min(fitting, key=lambda bucket: bucket.work)
        if self.cold is None or not self.cold.holds(sizes):
            wanted = {x: capacity_for(math.ceil(sizes[x] * MARGIN)) for x in self.symbols}
            if self.cold is not None:
                wanted = {x: max(wanted[x], self.cold.capacities[x]) for x in wanted}
                self.heat = self.cold.runner.heat
            self.cold = self.new_bucket(self._with_headroom(wanted), self.heat)
        return self.cold

    def new_bucket(self, capacities: Sizes, heat: float) -> Bucket | None:
        """A bucket of these capacities, or None if the graph cannot be padded."""
        try:
            return Bucket(self, capacities, heat) if self.can_pad else None
        except CannotPad:
            self.can_pad = False
            return None

    def tightest(self, sizes: Sizes) -> dict[Symbol, int]:
        """The smallest capacities that hold these sizes."""
        return {symbol: capacity_for(sizes[symbol]) for symbol in self.symbols}

    def _with_headroom(self, capacities: dict[Symbol, int]) -> dict[Symbol, int]:
        """Doubles the capacities while that adds next to no work.

        This leaves room for sizes that are yet to come, such as those of a text that keeps growing.
        """
        most = self.work(capacities) + costs.NEGLIGIBLE_WORK
        for _ in range(MOST_HEADROOM):
            for symbol in self.symbols:
                if self.work(doubled := capacities | {symbol: 2 * capacities[symbol]}) <= most:
                    capacities = doubled
        return capacities


def capacity_for(size: int) -> int:
    """The next power of two, or three quarters of it, so that padding adds at most a half."""
    power = max(1 << (size - 1).bit_length(), SMALLEST_CAPACITY)
    return power * 3 // 4 if power > SMALLEST_CAPACITY * 2 and size <= power * 3 // 4 else power


class SizedRunner:
    """Runs a `SizedGraph` at one set of sizes. It `is_native` once it has a program of its own."""

    def __init__(self, shared: SizedGraph, sizes: Sizes) -> None:
        self._shared, self._sizes = shared, shared.complete(sizes)
        self.discount = 1.0
        self._heat = 0.0  # Toward a program of its own.
        self._cold_runs = 0
        self._is_appointed = False
        self._own: Runner | None = None
        self._bucket: Bucket | None = None
        self._choices = -1  # How many native buckets there were when it chose its own.

    @property
    def is_native(self) -> bool:
        """Whether it has a native program for exactly its sizes."""
        return self._own is not None and self._own.is_native

    @property
    def runs_natively(self) -> bool:
        """Whether it runs native code, either padded or for exactly its sizes."""
        runner = self._own or (None if self._bucket is None else self._bucket.runner)
        return runner is not None and runner.is_native

    @property
    def executable(self) -> Executable:
        """The executable for exactly its sizes, which it must already have."""
        assert self._own is not None
        return self._own.executable

    def expiry(self) -> Callable[[], bool] | None:
        """`Runner.expiry` for the program of exactly its sizes, or None if it has none."""
        return None if self._own is None else self._own.expiry()

    def cost_in_numpy(self) -> float:
        """What making the stretch's calls one by one costs, in units of tracing one call."""
        nodes, work = len(self._shared.graph.nodes), self._shared.work(self._sizes)
        return nodes * costs.NUMPY_COST_OF_NODE + work / costs.WORK_PER_NUMPY_COST

    def appoint(self, earlier_runs: float) -> None:
        """Picks the program as if there had been `earlier_runs`, whatever has really run.

        That is NumPy if they are too few, and otherwise native code at the tightest capacities.
        """
        shared, self._is_appointed = self._shared, True
        if earlier_runs < math.inf or not shared.can_pad:
            self._own = self._own or self._exact(0)
            self._own.appoint(earlier_runs)
            if not self._own.is_native:
                return
        if self._bucket is None:
            tightest = shared.tightest(self._sizes)
            if (key := tuple(tightest.values())) not in shared.appointed:
                shared.appointed[key] = shared.new_bucket(tightest, 0)
            if (bucket := shared.appointed[key]) is None:
                self._own = self._own or self._exact(0)
                return self._own.appoint(math.inf)
            self._prepare(bucket)
            bucket.runner.appoint(math.inf)
        self._own = None

    def __call__(self, arrays: Sequence[Any]) -> None:
        if self._own is None and not self._is_appointed:
            self._choose()
        if self._own is not None:
            self._own.discount = self.discount
            return self._own(arrays)
        try:
            self._run_padded(arrays)
        except Exception:
            # Nothing has changed, and the graph for these very sizes has the right message.
            if not any(node.primitive.has_effect for node in self._shared.graph.nodes):
                self._exact(-math.inf)(arrays)
            raise

    def _choose(self) -> None:
        """Counts this run toward each program that would have been quicker, and takes the best."""
        shared, bucket, threshold = self._shared, self._bucket, settings.hot_threshold
        if bucket is None or self._choices != len(shared.native) or not bucket.runner.is_native:
            if (bucket := shared.bucket_for(self._sizes)) is None:
                self._own = self._exact(shared.heat if shared.is_fixed else 0)
                return
            self._choices = len(shared.native)
            if bucket is not self._bucket:
                self._prepare(bucket)
        if not bucket.runner.is_native:
            self._cold_runs += 1
            shared.cold_runs += 1
            is_due = bucket.runner.heat + bucket.runner.heat_of_run * self.discount >= threshold
            is_dominant = self._cold_runs >= max(DOMINANT_SHARE * shared.cold_runs, DOMINANT_RUNS)
            if is_due and is_dominant and not shared.has_had_dominant:
                self._own, shared.has_had_dominant = self._exact(threshold), True
                bucket.runner.heat = shared.cold_runs = 0
            return
        self._heat += self._own_saving
        if self._heat >= threshold:
            self._own = self._exact(threshold)
        elif self._tighter_saving:
            shared.waste[self._tightest] += self._tighter_saving
            if shared.waste[self._tightest] >= threshold:
                if tighter := shared.new_bucket(shared.tightest(self._sizes), threshold):
                    tighter.runner.is_native = True
                    shared.native.append(tighter)
                del shared.waste[self._tightest]

    def _exact(self, heat: float) -> Runner:
        return Runner(self._shared.rewritten(specialized(self._shared.graph, self._sizes)), heat)

    def _prepare(self, bucket: Bucket) -> None:
        shared, sizes, graph = self._shared, self._sizes, self._shared.graph
        self._bucket, count = bucket, len(graph.inputs)
        parts = {
            i: array[tuple(map(slice, substitute(shared.types[i].shape, sizes)))]
            for i, array in bucket.staging.items()
        }
        self._copied_in = [(i, part) for i, part in parts.items() if i < count]
        self._copied_out = [(i, x) for i, x in parts.items() if i >= count or i in graph.stores]
        self._values = [np.array(size.evaluate(sizes), np.int64) for size in bucket.sizes]
        tightest = shared.tightest(sizes)
        self._tightest = tuple(tightest.values())
        self._tighter_saving = costs.heat_of_work(graph, bucket.work - shared.work(tightest))
        saved = bucket.work - shared.work(sizes) + costs.OVERHEAD_OF_PADDED_RUN
        self._own_saving = costs.heat_of_work(graph, saved)

    def _run_padded(self, arrays: Sequence[Any]) -> None:
        bucket, count = self._bucket, len(self._shared.graph.inputs)
        assert bucket is not None
        operands = list(arrays)
        for position, array in bucket.staging.items():
            operands[position] = array
        operands[count:count] = self._values
        for position, part in self._copied_in:
            part[...] = arrays[position]
        bucket.runner.discount = self.discount
        try:
            bucket.runner(operands)
            self._copy_out(arrays)
        except KeyboardInterrupt:
            self._copy_out(arrays)  # A step happens in full or not at all.
            raise

    def _copy_out(self, arrays: Sequence[Any]) -> None:
        for position, part in self._copied_out:
            arrays[position][...] = part
