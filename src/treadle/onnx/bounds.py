"""Finds the sizes of the free axis at which an export is right, so that it can refuse the others.

A slice that is clipped, such as `x[:, :128]`, follows one line up to some size and another after
it. So if the prediction holds at two sizes it holds between them, and bisection finds its ends.
The smallest sizes are each tested, since an axis of length 0 or 1 is special to some functions.
"""

from __future__ import annotations

import itertools
import math
import tracemalloc
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from treadle.onnx.batching import NotFree
from treadle.onnx.capture import Capture
from treadle.onnx.extrapolation import Line, Unpredictable, gives_same_results, is_same_graph

ALWAYS_TESTED = 3  # So many of the smallest sizes that work.
MOST_TESTED, NODES_TO_TEST = 40, 300  # A small graph is quick to trace, so more sizes are tested.
FIRST_FAR, GROWTH = 1 << 10, 16  # The far sizes that are tested.
MOST_GROWTH_BYTES = 1 << 20  # If tracing takes so much more memory at a far size, it is the last.
MOST_EVALUATED = 1 << 27  # Elements, over all of a graph's nodes.
NEIGHBOURS = 3


class Bounds(NamedTuple):
    least: int
    most: int | None  # None if there is no limit.


class Search:
    """`near` are sizes at which the model has its usual graph. It is predicted from the first two.

    `capture_at` raises `NotFree` for a size that the model does not take. At an `ambiguous` size,
    tracing merges nodes that happen to be equal, so there the graphs are compared by their results
    on `arguments_at` that size.
    """

    def __init__(
        self,
        capture_at: Callable[[int], Capture],
        arguments_at: Callable[[int], list[np.ndarray]],
        input_bytes: Callable[[int], int],
        near: list[int],
        ambiguous: set[float],
    ) -> None:
        self._capture_at, self._arguments_at = capture_at, arguments_at
        self._input_bytes, self._near, self._ambiguous = input_bytes, near, ambiguous
        self.usual = set(near)  # The sizes found to have exactly the predicted graph.

    def bounds(self, example: int, largest: int) -> Bounds:
        start = self._near[0]
        count = NODES_TO_TEST // len(self._capture_at(start).graph.nodes)
        small = range(min(max(count, ALWAYS_TESTED + 1), MOST_TESTED))
        least = self._end(sorted((n for n in {*small, example} if n < start), reverse=True))
        for size in range(least + 1, min(least + ALWAYS_TESTED, start)):
            least = least if self._holds(size) else size + 1
        most = self._end(itertools.chain(small[start + 1 :], self._far_sizes(largest)))
        return Bounds(least, None if most >= largest else most)

    def _far_sizes(self, largest: int) -> Iterator[int]:
        """Tracing computes nothing, but Python's work may grow, as for `x.split(4)`."""
        size, earlier = max(FIRST_FAR, 2 * self._near[-1]), math.inf
        while True:
            size = min(size, largest)
            used = self._bytes_to_trace(size)
            yield size
            if size == largest or used > earlier + MOST_GROWTH_BYTES:
                return
            size, earlier = size * GROWTH, used

    def _bytes_to_trace(self, size: int) -> int:
        """The peak, without the blank inputs, which are never touched."""
        was_tracing = tracemalloc.is_tracing()
        tracemalloc.start()
        try:
            tracemalloc.reset_peak()
            before = tracemalloc.get_traced_memory()[0]
            self._capture_at(size)
            return max(tracemalloc.get_traced_memory()[1] - before - self._input_bytes(size), 0)
        except NotFree:
            return 0
        finally:
            if not was_tracing:
                tracemalloc.stop()

    def _end(self, sizes: Iterable[int]) -> int:
        """The last size that holds, going from the near ones through `sizes`."""
        good = self._near[0]
        for size in sizes:
            if self._holds(size):
                good = size
                continue
            while abs(size - good) > 1:
                middle = (size + good) // 2
                good, size = (middle, size) if self._holds(middle) else (good, middle)
            break
        return good

    def _holds(self, size: int) -> bool:
        if not (pair := self._predicted_and_real(size)):
            return False
        if self._is_usual(size):
            return True
        # Results alone would not do: `x[:100].max()` is nearly always `x.max()` at 101 rows.
        is_below = size < self._near[0]
        is_isolated = is_below or any(self._is_usual(size + 1 + i) for i in range(NEIGHBOURS))
        if not (is_isolated or size in self._ambiguous):
            return False
        if size > ALWAYS_TESTED and sum(x.type.size for x in pair[1].graph.nodes) > MOST_EVALUATED:
            return not is_below or self._holds(ALWAYS_TESTED)
        try:
            return gives_same_results(*pair, self._arguments_at(size))
        except (IndexError, ValueError):  # NumPy refuses the predicted shapes.
            return False

    def _is_usual(self, size: int) -> bool:
        if size not in self.usual:
            pair = self._predicted_and_real(size)
            self.usual.update([size] if pair and is_same_graph(*pair) else [])
        return size in self.usual

    def _predicted_and_real(self, size: int) -> tuple[Capture, Capture] | None:
        first, second = self._near[:2]
        try:
            line = Line(size - first, second - first)
            return line.capture(*map(self._capture_at, (first, second))), self._capture_at(size)
        except (NotFree, Unpredictable, ValueError):
            return None
