"""Primitives that run along axes: reductions, scans, sorting and the contraction."""

from __future__ import annotations

import functools
import itertools
import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from treadle.core.kinds import is_float, widened
from treadle.core.primitives.base import Combine, Primitive, Pullbacks, Shape, TensorType
from treadle.core.primitives.saving import Saving

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

    from treadle.core.tensor import Tensor

SMALLEST_SORTED_BY_KEYS = 1000  # Fewer elements are sorted sooner than their keys are made.
_POSITION_BITS = 32

# NumPy's reduction starts an inner loop for each result. Where that has so few terms, and there
# are so many results for each of them, it is quicker to combine all results term by term.
MOST_TERMS_COMBINED_IN_TURN, FEWEST_RESULTS_PER_TERM = 16, 64
SMALLEST_COMBINED_IN_TURN = 2048  # Elements.

# To find the first few of a long line, it is cut into this many groups for each that is wanted.
GROUPS_PER_WANTED, FEWEST_GROUPS, SMALLEST_GROUP = 8, 128, 4
SMALLEST_SIFTED = 1 << 15  # Elements in all lines.


@dataclass(frozen=True)
class Reduce(Primitive):
    """Combines along `axes`, which stay, with size one. A product's gradient is its caller's."""

    combine: Combine
    axes: tuple[int, ...]

    def infer(self, x: TensorType) -> TensorType:
        shape = tuple(1 if axis in self.axes else size for axis, size in enumerate(x.shape))
        return TensorType(shape, x.dtype)

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        ufunc = self.combine.ufunc
        if not x.size:
            shape = self.infer(TensorType(x.shape, x.dtype)).shape
            return np.full(shape, self.combine.identity(x.dtype), x.dtype)
        # NumPy keeps one running total along all but the last axis, and in float32 that drifts.
        is_float_sum = ufunc is np.add and is_float(x.dtype)
        wide = widened(x)
        running = np.float64 if is_float_sum else wide.dtype
        if x.size >= SMALLEST_COMBINED_IN_TURN and self._is_better_in_turn(wide):
            total = self._in_turn(wide, running)
        else:
            total = ufunc.reduce(wide, self.axes, running, keepdims=True)
        return np.asarray(total, x.dtype, order="C")

    def _is_better_in_turn(self, x: np.ndarray) -> bool:
        if self.combine is Combine.MULTIPLY or (self.combine is Combine.ADD and x.dtype == "f8"):
            return False  # Another order would round differently.
        terms = math.prod([x.shape[axis] for axis in self.axes])
        has_many_results = x.size // terms >= terms * FEWEST_RESULTS_PER_TERM
        return x.ndim - 1 in self.axes and terms <= MOST_TERMS_COMBINED_IN_TURN and has_many_results

    def _in_turn(self, x: np.ndarray, dtype: DTypeLike) -> np.ndarray:
        parts = [
            [slice(i, i + 1) for i in range(size)] if axis in self.axes else [slice(None)]
            for axis, size in enumerate(x.shape)
        ]
        terms = [x[key] for key in itertools.product(*parts)]
        total = np.full(terms[0].shape, self.combine.identity(x.dtype), dtype)
        for term in terms:
            self.combine.ufunc(total, term, out=total)
        return total

    def vjp(self, result: Tensor, x: Tensor) -> Pullbacks:
        shape = x._data.shape

        def share_among_ties(grad: Tensor) -> Tensor:
            chosen = (x == result).to(grad.dtype)
            return grad / chosen._apply(Reduce(Combine.ADD, self.axes)) * chosen

        if self.combine is Combine.MULTIPLY:
            raise NotImplementedError("a product has no gradient of its own; use treadle.prod")
        if self.combine is Combine.ADD:
            return [lambda grad: grad.expand(shape)]
        return [Saving([result, x], share_among_ties)]


@dataclass(frozen=True)
class Scan(Primitive):
    """Running totals along `axis`. Any gradient but a sum's is its caller's."""

    combine: Combine
    axis: int

    def infer(self, x: TensorType) -> TensorType:
        return x

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        wide = widened(x)
        totals = self.combine.ufunc.accumulate(wide, self.axis, wide.dtype)
        return np.ascontiguousarray(totals, x.dtype)

    def vjp(self, result: Tensor, x: Tensor) -> Pullbacks:
        if self.combine is not Combine.ADD:
            raise NotImplementedError(f"{self} has no gradient of its own")
        return [lambda grad: grad.flip(self.axis)._apply(self).flip(self.axis)]


@dataclass(frozen=True)
class ArgSort(Primitive):
    """The stable order along `axis`, or its first `count` positions. NaN is the largest value."""

    axis: int
    descending: bool = False
    count: int | None = None

    def infer(self, x: TensorType) -> TensorType:
        shape = list(x.shape)
        shape[self.axis] = shape[self.axis] if self.count is None else self.count
        return TensorType(tuple(shape), np.dtype(np.int64))

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        lines = widened(x).swapaxes(self.axis, -1)
        order = self._by_sifting(lines) if lines.size >= SMALLEST_SIFTED else None
        if order is None:
            order = self._order(lines)
        return np.ascontiguousarray(order.swapaxes(self.axis, -1), np.int64)

    def _order(self, lines: np.ndarray) -> np.ndarray:
        """The result, along the last axis."""
        is_large, length = lines.size >= SMALLEST_SORTED_BY_KEYS, lines.shape[-1]
        if is_large and lines.dtype == np.float32 and length <= 1 << _POSITION_BITS:
            order = self._by_packed_keys(lines)
        elif is_large and self._wants_few(length):
            order = self._by_partition(lines)
        elif is_large and lines.itemsize == np.dtype(np.int64).itemsize:
            order = _stable_order(self._keys(lines))
        elif self.descending:  # Reversing before as well as after keeps ties in their order.
            order = length - 1 - lines[..., ::-1].argsort(kind="stable")[..., ::-1]
        else:
            order = lines.argsort(kind="stable")
        return order[..., : self.count]

    def _by_sifting(self, lines: np.ndarray) -> np.ndarray | None:
        """Sorts only what reaches a bound, if that leaves little. Otherwise it returns None.

        The bound is the best of the group that ranks `count`, so that at least so many reach it.
        """
        count, length = self.count or 0, lines.shape[-1]
        groups = max(count * GROUPS_PER_WANTED, FEWEST_GROUPS)
        if not count or length < groups * SMALLEST_GROUP:
            return None
        rows = lines.reshape(-1, length)
        grouped = rows[:, : length - length % groups].reshape(len(rows), -1, groups)
        # A NaN is the largest, as in `partition`. Comparisons with it fail, so it is always kept.
        if self.descending:
            bound = np.partition(grouped.max(1), -count)[:, -count, None]
            places = np.flatnonzero(~(rows < bound))
        else:
            bound = np.partition(np.fmin.reduce(grouped, 1), count - 1)[:, count - 1, None]
            places = np.flatnonzero(~(rows > bound))
        starts = places.searchsorted(np.arange(len(rows) + 1) * length)
        counts = np.diff(starts)
        if counts.max() > groups:
            return None
        # The rows are filled up with the worst value, which as the last of its equals never wins.
        worst = (Combine.MAX if self.descending else Combine.MIN).identity(rows.dtype)
        if is_float(rows.dtype) and not self.descending:
            worst = math.nan
        kept = np.full((len(rows), counts.max()), worst, rows.dtype)
        kept[np.arange(kept.shape[1]) < counts[:, None]] = rows.take(places)
        order = places[starts[:-1, None] + self._order(kept)] % length
        return order.reshape(*lines.shape[:-1], count)

    def _wants_few(self, length: int) -> bool:
        return self.count is not None and 0 < self.count < length // 2

    def _keys(self, lines: np.ndarray) -> np.ndarray:
        """Integers whose ascending order is the wanted one. NaNs are equal, as are the zeros."""
        if is_float(lines.dtype):
            integer = np.iinfo(f"i{lines.itemsize}")
            lines = np.add(lines, 0, order="C")
            lines[np.isnan(lines)] = np.nan
            lines = lines.view(integer.dtype)
            if lines.min() < 0:  # The bits of negative floats are in reverse order.
                lines ^= (lines >> integer.bits - 1) & integer.max
        return ~lines if self.descending else lines

    def _by_packed_keys(self, lines: np.ndarray) -> np.ndarray:
        """Sorts keys with positions in their low bits, which leaves no ties.

        So it can use NumPy's unstable sort, which unlike the stable one is vectorised.
        """
        keys = self._keys(lines).astype(np.int64, order="C")
        keys <<= _POSITION_BITS
        keys |= np.arange(lines.shape[-1])
        if self.count and self._wants_few(lines.shape[-1]):
            keys.partition(self.count - 1)
            keys = keys[..., : self.count]
        keys.sort()
        return keys & (1 << _POSITION_BITS) - 1

    def _by_partition(self, lines: np.ndarray) -> np.ndarray:
        """Finds the key that ranks `count`, and sorts only those that are not beyond it."""
        assert self.count is not None
        keys, count = np.ascontiguousarray(self._keys(lines)), self.count
        last = np.partition(keys, count - 1)[..., count - 1 : count]
        taken = keys <= last
        if np.count_nonzero(taken) > count * last.size:  # Of those equal to it, the first few stay.
            before, tied = keys < last, keys == last
            taken = before | (tied & (tied.cumsum(-1) <= count - before.sum(-1, keepdims=True)))
        places = np.flatnonzero(taken).reshape(*keys.shape[:-1], count)
        return np.take_along_axis(places, _stable_order(keys.take(places)), -1) % keys.shape[-1]


def _stable_order(keys: np.ndarray) -> np.ndarray:
    """Without ties, NumPy's unstable sort gives the same, and is several times as quick."""
    return keys.argsort(kind=None if np.diff(np.sort(keys)).all() else "stable")


Labels = tuple[int, ...]


@dataclass(frozen=True)
class Contract(Primitive):
    """A two-operand einsum: each tuple labels the axes of one tensor.

    A label stands at most once in a tuple, in at least two of the three, and has one size.
    """

    left: Labels
    right: Labels
    result: Labels

    def infer(self, x: TensorType, y: TensorType) -> TensorType:
        sizes = dict(zip(self.left + self.right, x.shape + y.shape))
        return TensorType(tuple(sizes[label] for label in self.result), x.dtype)

    def evaluate(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        moves = _as_matmul(self.left, self.right, self.result, x.shape, y.shape)
        x_order, x_shape, y_order, y_shape, shape, order = moves
        x, y = x.transpose(x_order).reshape(x_shape), y.transpose(y_order).reshape(y_shape)
        # `dot` starts sooner, and has BLAS for outer products too. But it would not widen bfloat16,
        # and takes a single element for a factor, whose zero would erase a NaN.
        suits_dot = x.ndim == 2 and x.dtype.kind == "f" and x.size > 1 and y.size > 1
        product = x.dot(y) if suits_dot else x @ y
        return np.asarray(product.reshape(shape).transpose(order), x.dtype, order="C")

    def vjp(self, result: Tensor, x: Tensor, y: Tensor) -> Pullbacks:
        return [
            Saving([y], lambda grad: grad._apply(Contract(self.result, self.right, self.left), y)),
            Saving([x], lambda grad: grad._apply(Contract(self.result, self.left, self.right), x)),
        ]


@functools.lru_cache(maxsize=1024)
def _as_matmul(
    left: Labels, right: Labels, result: Labels, x_shape: Shape, y_shape: Shape
) -> tuple[list[int], ...]:
    """The transposes and reshapes that turn a contraction into one batched matrix product."""
    sizes = dict(zip(left + right, x_shape + y_shape))
    batch = [label for label in result if label in left and label in right]
    rows = [label for label in result if label not in right]
    columns = [label for label in result if label not in left]
    summed = [label for label in left if label not in result]

    def merged(*groups: list[int]) -> list[int]:
        shape = [math.prod(sizes[label] for label in group) for group in groups]
        return shape if batch else shape[1:]

    produced = batch + rows + columns
    return (
        [left.index(label) for label in batch + rows + summed],
        merged(batch, rows, summed),
        [right.index(label) for label in batch + summed + columns],
        merged(batch, summed, columns),
        [sizes[label] for label in produced],
        [produced.index(label) for label in result],
    )
