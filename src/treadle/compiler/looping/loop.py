"""The primitive that runs the graph of one step many times, moving only addresses in between."""

from __future__ import annotations

import functools
import hashlib
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from treadle.compiler.costs import heat_of_run
from treadle.compiler.graph import Graph, Node
from treadle.compiler.graph.padding import Padder
from treadle.compiler.graph.padding_rules import require_same, rule_for
from treadle.compiler.program import Executable, executable_for, packed
from treadle.core import settings
from treadle.core.execution import NumpyExecutor, context
from treadle.core.memory import address, aligned_empty
from treadle.core.primitives import Primitive, Shape, Slice, TensorType
from treadle.core.sizes import span

if TYPE_CHECKING:
    from treadle.compiler.cpu.repeater import Repeater

# What a trip counts toward compiling, where a run of a stretch of the same size counts one. A
# single call makes many trips, so they say less about whether more will follow.
HEAT_OF_TRIP = 0.25
MAX_BODIES = 256
MAX_LAYOUTS = 1024

_DIGEST_BYTES = 16
_RESULT = -1  # The position of the result in a list of the operands and then the result.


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

    The result is flat, and holds the `blocks` end to end. It has no `vjp`: `recur` records one.
    """

    counts_its_runs = True

    body: Graph = field(compare=False, repr=False)
    carried: int
    stepped: int
    reverse: bool  # Whether it goes from the last row to the first.
    parts: int = 1  # The body takes one of so many equal parts of a batch, on its first axis.
    is_counted: bool = False  # Whether a last operand says how many rows are not padding.
    digest: str = field(init=False)  # It stands for the body where programs are compared.

    def __post_init__(self) -> None:
        digest = hashlib.blake2b(self.body.fingerprint(), digest_size=_DIGEST_BYTES)
        object.__setattr__(self, "digest", digest.hexdigest())

    def blocks(self, trips: int) -> list[Block]:
        """Lays out the result: a block for each output, with a row per trip, then for each total.

        A state has one more row, for its initial value. In `reverse` that is the last. A total has
        a row for each part.
        """
        outputs = enumerate(self.body.outputs)
        shapes = [(trips + (i < self.carried), *self.whole(x.shape)) for i, x in outputs]
        shapes += [(self.parts, *total.shape) for total in self.body.stores.values()]
        counts = [*map(math.prod, shapes)]
        starts = itertools.accumulate(counts, initial=0)
        return [Block(span(at, count), shape) for at, count, shape in zip(starts, counts, shapes)]

    def whole(self, shape: Shape) -> Shape:
        """The shape of a value of the body, with all the parts of the batch."""
        return shape if self.parts == 1 else (shape[0] * self.parts, *shape[1:])

    def rows_of_states(self, trips: int) -> tuple[range, range]:
        """The rows of a state's block that the trips read, and those that they write."""
        lower, upper = span(0, trips), span(1, trips)
        return (upper, lower) if self.reverse else (lower, upper)

    def infer(self, *operands: Any) -> TensorType:
        """The type of the flat result, which is as long as all the blocks together."""
        blocks = self.blocks(operands[self.carried].shape[0])
        size = sum(math.prod(block.shape) for block in blocks)
        return TensorType((size,), self.body.outputs[0].dtype)

    def evaluate(self, *operands: np.ndarray) -> np.ndarray:
        """Runs the trips in NumPy, or natively once the body has run often enough."""
        layout, runner = self._layout(operands), _runner(self, settings.counts_version[0])
        result = aligned_empty((layout.size,), self.body.outputs[0].dtype)
        run = runner.natively if runner.warm_up(layout.trips) else runner.in_numpy
        outer = context.numpy
        try:
            context.numpy = NumpyExecutor()  # The one that called this cannot be entered again.
            run(layout, [*map(packed, operands), result])
        finally:
            context.numpy = outer
        return result

    def fill(self, result: np.ndarray, *operands: np.ndarray) -> None:
        """Runs the trips natively, into memory that compiled code provides."""
        runner = _runner(self, settings.counts_version[0])
        runner.natively(self._layout(operands), [*operands, result])

    def _layout(self, operands: Sequence[np.ndarray]) -> _Layout:
        rows = len(operands[self.carried])
        return _layout(self, min(int(operands[-1]), rows) if self.is_counted else rows, rows)


class WholeBlock(Slice):
    """One block of a loop's result. Where sizes vary, each block has padding of its own."""


@rule_for.register
def _pad_loop(loop: Loop, padder: Padder, node: Node, *operands: Node) -> Node:
    sequences = node.operands[loop.carried : loop.carried + loop.stepped]
    lengths = [padder.axes(x.shape[:1]) for x in sequences]
    require_same(*lengths)
    if (trips := lengths[0][0]).constant is not None:
        return padder.node(loop, *operands)
    return padder.node(replace(loop, is_counted=True), *operands, padder.value(trips))


@rule_for.register
def _pad_block(block: WholeBlock, padder: Padder, node: Node, result: Node) -> Node:
    return padder.node(padder.at_capacity(block), result)


class _Cursor(NamedTuple):
    """Where an input or output of the body is on the first trip, and how far it moves, in bytes."""

    array: int  # The position of an operand, or `_RESULT`.
    start: int
    step: int
    next_part: int
    type: TensorType


class _Layout:
    """The place of each input and output of the body, for `trips` trips over `rows` rows.

    There are more rows than trips if the sequences are padded. Wherever a list of `arrays` goes
    with a layout, it has the operands and then the result.
    """

    def __init__(self, loop: Loop, trips: int, rows: int) -> None:
        body, carried = loop.body, loop.carried
        self.trips, self.parts, self.blocks = trips, loop.parts, loop.blocks(rows)
        self.size = self.blocks[-1].elements.stop

        def cursor(array: int, element: int, type: TensorType, rows: range | None) -> _Cursor:
            start, width = element * type.dtype.itemsize, type.size * type.dtype.itemsize
            if rows is None:  # An invariant is shared, and each part has a total of its own.
                return _Cursor(array, start, 0, width if array == _RESULT else 0, type)
            rows, row = rows[::-1] if loop.reverse else rows, width * loop.parts
            return _Cursor(array, start + rows[0] * row, rows.step * row, width, type)

        (read, written), every = loop.rows_of_states(trips), range(trips)
        starts = [block.elements.start for block in self.blocks]
        states = [cursor(_RESULT, at, x, read) for at, x in zip(starts, body.inputs[:carried])]
        given = [
            cursor(i, 0, body.inputs[i], every if i < carried + loop.stepped else None)
            for i in range(carried, len(body.inputs) - len(body.stores))
        ]
        of_totals = zip(starts[len(body.outputs) :], body.stores.values())
        totals = [cursor(_RESULT, at, x.type, None) for at, x in of_totals]
        outputs = [
            cursor(_RESULT, at, x.type, written if i < carried else every)
            for i, (at, x) in enumerate(zip(starts, body.outputs))
        ]
        self.cursors = [*states, *given, *totals, *outputs]
        # What the kernel `trips` takes.
        self.words = np.array([trips, len(self.cursors), *[x.step for x in self.cursors]], np.int64)
        self._states = states
        self._first_total = self.blocks[len(body.outputs) - 1].elements.stop

    def begin(self, arrays: Sequence[np.ndarray]) -> None:
        """Sets the initial states and the totals."""
        result = arrays[_RESULT]
        for state, initial in zip(self._states, arrays):
            np.ndarray(initial.shape, initial.dtype, result, state.start)[...] = initial
        result[self._first_total :] = 0


_layout = functools.lru_cache(MAX_LAYOUTS)(_Layout)


class _Runner:
    """Runs the trips of a body, and counts them."""

    def __init__(self, loop: Loop) -> None:
        self._executable, self._parts = executable_for(loop.body), loop.parts
        self._heat, self._heat_of_trip = 0.0, HEAT_OF_TRIP * heat_of_run(loop.body) * loop.parts

    def warm_up(self, trips: int) -> bool:
        """Counts these trips, and says whether there have been enough to repay compiling."""
        self._heat += trips * self._heat_of_trip
        return self._heat >= settings.hot_threshold

    def in_numpy(self, layout: _Layout, arrays: Sequence[np.ndarray]) -> None:
        """Interprets the body once for each trip and each part of the batch."""
        layout.begin(arrays)
        for trip, part in itertools.product(range(layout.trips), range(layout.parts)):
            self._executable.interpret(
                [
                    np.ndarray(*type, arrays[array], start + trip * step + part * next_part)
                    for array, start, step, next_part, type in layout.cursors
                ]
            )

    def natively(self, layout: _Layout, arrays: Sequence[np.ndarray]) -> None:
        """Runs all the trips in a native loop."""
        layout.begin(arrays)
        bases, repeater = [*map(address, arrays)], _repeater(self._executable, self._parts)
        starts = [
            [bases[x.array] + x.start + part * x.next_part for x in layout.cursors]
            for part in range(self._parts)
        ]
        with self._executable.lock:
            repeater(starts, layout.words)


@functools.lru_cache(MAX_BODIES)
def _repeater(body: Executable, parts: int) -> Repeater:
    from treadle.compiler.cpu.repeater import Repeater  # LLVM loads only when it is needed.

    return Repeater(body.graph, parts)


def _runner(loop: Loop, counts_version: object) -> _Runner:
    """The cached runner for a loop's body.

    A new seed changes `counts_version`, which starts the count again. So a seeded run always turns
    native at the same trip.
    """
    key = loop.digest, loop.parts, counts_version
    if key not in _runners:
        if len(_runners) >= MAX_BODIES:
            del _runners[next(iter(_runners))]
        _runners[key] = _Runner(loop)
    return _runners[key]


_runners: dict[object, _Runner] = {}
