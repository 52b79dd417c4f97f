"""The primitive that runs the graph of one step many times, moving only addresses in between."""

from __future__ import annotations

import functools
import hashlib
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from treadle.compiler.capture.trie import heat_of_run
from treadle.compiler.graph import Graph
from treadle.compiler.program import address, executable_for, packed
from treadle.core import settings
from treadle.core.execution import NumpyExecutor, context
from treadle.core.memory import aligned_empty
from treadle.core.primitives import Primitive, Shape, TensorType

# What a trip counts toward compiling, where a run of a stretch of the same size counts one. A
# single call makes many trips, so they say less about whether more will follow.
HEAT_OF_TRIP = 0.25
MAX_BODIES = 256
MAX_LAYOUTS = 1024

_DIGEST_BYTES = 16


class Block(NamedTuple):
    """The part of a loop's result that holds one output of its body, or one total."""

    elements: range
    shape: Shape


@dataclass(frozen=True)
class Loop(Primitive):
    """Runs `body` once for each row of some sequences. Compiled code makes it a host call.

    The operands are `carried` initial states, then `stepped` sequences, then invariants. The body
    takes the states, a row of each sequence and the invariants, and its first outputs are the next
    states. Any further inputs are totals, which start as zeros and which it stores to.

    The result is flat, and holds the `blocks` end to end. Its gradient is the caller's.
    """

    body: Graph = field(compare=False, repr=False)
    carried: int
    stepped: int
    reverse: bool  # Whether it goes from the last row to the first.
    digest: str = field(init=False)  # It stands for the body where programs are compared.

    def __post_init__(self) -> None:
        digest = hashlib.blake2b(self.body.fingerprint(), digest_size=_DIGEST_BYTES)
        object.__setattr__(self, "digest", digest.hexdigest())

    def blocks(self, trips: int) -> list[Block]:
        """Those of the outputs, with a row for each trip, and then those of the totals.

        A state has one more row, for its initial value. In `reverse` that is the last.
        """
        return _blocks(self, trips)

    def rows_of_states(self, trips: int) -> tuple[range, range]:
        """The rows of a state's block that the trips read, and those that they write."""
        lower, upper = range(trips), range(1, trips + 1)
        return (upper, lower) if self.reverse else (lower, upper)

    def infer(self, *operands: Any) -> TensorType:
        blocks = self.blocks(operands[self.carried].shape[0])
        return TensorType((blocks[-1].elements.stop,), self.body.outputs[0].dtype)

    def evaluate(self, *operands: np.ndarray) -> np.ndarray:
        result = aligned_empty(*self.infer(*operands))
        runner = _runner(self, settings.counts_version[0])
        is_hot = runner.warm_up(len(operands[self.carried]))
        run = runner.natively if is_hot else runner.in_numpy
        outer = context.numpy
        try:
            context.numpy = NumpyExecutor()  # The one that called this cannot be entered again.
            self._run(run, result, [*map(packed, operands)])
        finally:
            context.numpy = outer
        return result

    def fill(self, result: np.ndarray, *operands: np.ndarray) -> None:
        self._run(_runner(self, settings.counts_version[0]).natively, result, operands)

    def _run(
        self,
        run: Callable[[list[np.ndarray], range, range], None],
        result: np.ndarray,
        operands: Sequence[np.ndarray],
    ) -> None:
        carried, trips = self.carried, len(operands[self.carried])
        read, written = self.rows_of_states(trips)
        blocks = [result[x.start : x.stop].reshape(shape) for x, shape in self.blocks(trips)]
        for block, initial in zip(blocks[:carried], operands):
            block[trips if self.reverse else 0] = initial
        outputs, totals = blocks[: len(self.body.outputs)], blocks[len(self.body.outputs) :]
        for total in totals:
            total.fill(0)
        arrays = [
            *[block[read.start : read.stop] for block in outputs[:carried]],
            *operands[carried:],
            *totals,
            *[block[written.start : written.stop] for block in outputs[:carried]],
            *outputs[carried:],
        ]
        invariants = range(carried + self.stepped, len(self.body.inputs))
        run(arrays, invariants, range(trips)[:: -1 if self.reverse else 1])


@functools.lru_cache(MAX_LAYOUTS)
def _blocks(loop: Loop, trips: int) -> list[Block]:
    outputs = enumerate(loop.body.outputs)
    shapes = [(trips + (position < loop.carried), *x.shape) for position, x in outputs]
    shapes += [total.shape for total in loop.body.stores.values()]
    bounds = itertools.pairwise(itertools.accumulate(map(math.prod, shapes), initial=0))
    return [Block(range(*ends), shape) for ends, shape in zip(bounds, shapes)]


class _Runner:
    """Runs a body on the given rows of its inputs and outputs, and on the whole of `invariants`."""

    def __init__(self, body: Graph) -> None:
        self._executable = executable_for(body)
        self._heat, self._heat_of_trip = 0.0, HEAT_OF_TRIP * heat_of_run(body)

    def warm_up(self, trips: int) -> bool:
        """Counts these trips, and says whether there have been enough to repay compiling."""
        self._heat += trips * self._heat_of_trip
        return self._heat >= settings.hot_threshold

    def in_numpy(self, arrays: list[np.ndarray], invariants: range, rows: range) -> None:
        interpret = self._executable.interpret
        for row in rows:
            interpret([x if i in invariants else x[row, ...] for i, x in enumerate(arrays)])

    def natively(self, arrays: list[np.ndarray], invariants: range, rows: range) -> None:
        steps = [0 if i in invariants else x.nbytes // len(rows) for i, x in enumerate(arrays)]
        starts = [address(x) + rows[0] * step for x, step in zip(arrays, steps)]
        trips = np.array([len(rows), len(steps), *[rows.step * step for step in steps]], np.int64)
        repeat = self._repeat
        with self._executable.lock:
            self._executable.program.addresses[: len(starts)] = starts
            repeat(trips)

    @functools.cached_property
    def _repeat(self) -> Callable[[np.ndarray], object]:
        from treadle.compiler.cpu.runtime import built_in

        call: Any = self._executable.program.run
        words, *objects = call.__self__
        return built_in("repeat", memoryview(words).cast("q"), *objects)


@functools.lru_cache(MAX_BODIES)
def _runner(loop: Loop, counts_version: object) -> _Runner:
    """A new seed starts the count again, so that a seeded run turns native at the same trip."""
    return _Runner(loop.body)
