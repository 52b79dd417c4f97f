"""Tensors that are not in memory: a formula gives the expression for the element at a position.

Elementwise operations and views compose formulas, which is all that fusing them takes. A reshape
that merges axes would need division to undo, so a merged axis keeps its *factors*, and a position
along it is given as one digit for each factor. Every index then stays affine, and the batch axis
is still there to be found after `view(batch * time, -1)`.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from treadle.compiler.graph import Strided
from treadle.compiler.graph.widening import WIDEN
from treadle.compiler.lazy import lazy
from treadle.compiler.loops.nests import (
    Access,
    Apply,
    Buffer,
    Expr,
    Index,
    Literal,
    Var,
    operands_of,
    unwidened,
)
from treadle.core import primitives as p
from treadle.core.kinds import LOADED
from treadle.core.primitives import Diagonal, Expand, Permute, Reshape, Shape, Slice, View, Window

SINGLE_INSTRUCTIONS = (
    p.Add,
    p.Subtract,
    p.Multiply,
    p.Negate,
    p.Abs,
    p.Maximum,
    p.Minimum,
    p.Comparison,
    p.Not,
    p.And,
    p.Or,
    p.Where,
    p.Cast,
)
LARGEST_TABLE_READ_AGAIN = 2 << 20  # One that stays in cache.
GATHER_OPERATIONS = 2  # What a gathered element costs beyond its index and its load.
MOST_TRIVIAL_OPERATIONS = 3


class Digit(NamedTuple):
    """The position along one factor of an axis. `radix` is that factor's size."""

    value: Index
    radix: int


# Along one axis, most significant first. An axis of size one has no factors, and no digits.
Factors: TypeAlias = tuple[int, ...]
Coordinate: TypeAlias = tuple[Digit, ...]
Point: TypeAlias = tuple[Coordinate, ...]


@dataclass(eq=False)
class Formula:
    """A tensor as the function `at`, from a position to the expression for that element.

    `at` accepts any point whose digits split the axes at least where `factors` does.
    """

    factors: tuple[Factors, ...]
    dtype: np.dtype[Any]
    at: Callable[[Point], Expr]
    operations: int = 0  # What an element costs beyond a load.
    depth: int = 0  # How deeply `at` nests its calls.
    owned: Buffer | None = None  # The buffer that it rearranges, if nothing else refers to that.

    @lazy
    def shape(self) -> Shape:
        return tuple(map(math.prod, self.factors))

    @property
    def dimensions(self) -> Shape:
        """The factors of all axes, in one tuple."""
        return tuple(itertools.chain(*self.factors))

    @property
    def element(self) -> Expr:
        """The expression for an element, at variables of its own."""
        return self.at(loops_over(self.factors)[1])

    @property
    def is_trivial(self) -> bool:
        """Whether computing an element again costs no more than storing and loading it."""
        if self.operations > MOST_TRIVIAL_OPERATIONS:
            return False
        pending, streams = [self.element], set()
        while pending:
            match pending.pop():
                case Apply(primitive, operands) if isinstance(primitive, SINGLE_INSTRUCTIONS):
                    pending += operands
                case Apply():
                    return False
                case Access() as load if load.lookups:
                    is_cached = load.buffer.nbytes <= LARGEST_TABLE_READ_AGAIN
                    return is_cached and self.operations <= GATHER_OPERATIONS
                case Access() as load if len(load.axes) >= len(self.dimensions):
                    streams.add(load)
        return len(streams) <= 1

    @property
    def narrow(self) -> Formula | None:
        """The bfloat16 that it only makes a float32 of, if that is all it does."""
        if not LOADED or (element := unwidened(self.element)) is None:
            return None

        def at(point: Point) -> Expr:
            return operands_of(self.at(point))[0]

        return Formula(self.factors, element.dtype, at, self.operations - 1, self.depth + 1)

    def owning(self, buffer: Buffer | None) -> Formula:
        """The same formula, with `owned` set to this."""
        if buffer is self.owned:
            return self
        return Formula(self.factors, self.dtype, self.at, self.operations, self.depth, buffer)

    def widened(self) -> Formula:
        """It as a float32."""

        def at(point: Point) -> Expr:
            return Apply(WIDEN, (self.at(point),), WIDEN.dtype)

        return Formula(self.factors, WIDEN.dtype, at, self.operations + 1, self.depth + 1)

    def access(self, point: Point) -> Access:
        """The element at `point`, of a formula that is known to be a view of a buffer."""
        element = self.at(point)
        assert isinstance(element, Access)
        return element


def unfactored(shape: Shape) -> tuple[Factors, ...]:
    """The factors of a shape in which no axis is split."""
    return tuple((size,) if size != 1 else () for size in shape)


def literal(value: Literal, shape: Shape = ()) -> Formula:
    """A tensor that has one value everywhere."""
    return Formula(unfactored(shape), value.dtype, lambda _: value)


def stored(buffer: Buffer, shape: Shape) -> Formula:
    """The contents of `buffer`, seen in row-major order as a tensor of `shape`."""
    if not buffer.shape:
        element = Access(buffer, ())
        return Formula(unfactored(shape), buffer.dtype, lambda _: element)
    factors = _reshaped_factors(buffer.shape, shape)
    assert factors is not None

    def at(point: Point) -> Expr:
        return Access(buffer, tuple(map(flat_index, _regroup(point, buffer.shape))))

    return Formula(factors, buffer.dtype, at)


def loops_over(factors: Iterable[Factors]) -> tuple[tuple[Var, ...], Point]:
    """A new variable for each factor, and the point that they spell."""
    variables = [list(map(Var, axis)) for axis in factors]
    point = [tuple([Digit(Index.of(v), v.extent) for v in axis]) for axis in variables]
    return tuple(itertools.chain(*variables)), tuple(point)


def flat_index(coordinate: Coordinate) -> Index:
    """The index that a coordinate's digits spell."""
    if len(coordinate) == 1:
        return coordinate[0].value
    total = Index()
    for index, radix in coordinate:
        total = total.times(radix).plus(index)
    return total


def coordinate_of(index: Index, size: int) -> Coordinate:
    """An index as a coordinate along an axis that is not split."""
    return (Digit(index, size),) if size != 1 else ()


def common_factors(*splits: Factors) -> Factors | None:
    """The coarsest split of an axis that refines all of `splits`: None for 2 x 3 with 3 x 2."""
    if len(set(splits)) == 1:
        return splits[0]
    cuts = sorted(set().union(*map(_cuts, splits)))
    if any(later % earlier for earlier, later in itertools.pairwise(cuts)):
        return None
    return _between(cuts)


def shared_dimensions(old: Shape, new: Shape) -> Shape:
    """The finest shape that both shapes are splits of."""
    return _between(sorted(_cuts(old) & _cuts(new)))


def broadcast_point(point: Point, operand: Formula) -> Point:
    """The point of `operand` that is broadcast to `point`."""
    if not operand.factors:
        return ()
    own = point[len(point) - len(operand.factors) :]
    return tuple([digits if factors else () for digits, factors in zip(own, operand.factors)])


def viewed(view: View, x: Formula) -> Formula | None:
    """The formula of a view of `x`, or None if `x`'s factors stand in the way."""
    shape = x.shape
    source: Callable[[Point], Point]
    match view:
        case Permute(order):
            factors = tuple(x.factors[axis] for axis in order)
            undo = tuple(map(order.index, range(len(order))))
            source = lambda point: tuple(point[axis] for axis in undo)  # noqa: E731
        case Reshape(new_shape):
            if (reshaped := _reshaped_factors(x.dimensions, new_shape)) is None:
                return None
            factors = reshaped
            source = lambda point: _regroup(point, shape)  # noqa: E731
        case Expand(new_shape):
            padded = ((),) * (len(new_shape) - len(shape)) + x.factors
            factors = tuple(old or new for old, new in zip(padded, unfactored(new_shape)))
            source = lambda point: broadcast_point(point, x)  # noqa: E731
        case Diagonal():
            if (shared := common_factors(*x.factors[-2:])) is None:
                return None
            factors = (*x.factors[:-2], shared)
            source = lambda point: (*point, point[-1])  # noqa: E731
        case Strided(new_shape, steps):
            if len(x.dimensions) > 1:
                return None
            factors = unfactored(new_shape)

            def source(point: Point) -> Point:
                moves = (flat_index(at).times(step) for at, step in zip(point, steps) if step)
                index = functools.reduce(Index.plus, moves, Index((), view.first))
                return (coordinate_of(index, *shape),)

        case Slice(ranges):
            return _sliced(x, ranges)
        case Window():
            return _windowed(x, view)
        case _:
            raise NotImplementedError(view)
    owned = x.owned if isinstance(view, Permute | Reshape) else None
    return _through(x, factors, source, owned)


def _sliced(x: Formula, ranges: Sequence[range]) -> Formula | None:
    shape = x.shape
    cut = [axis for axis, kept in enumerate(ranges) if kept != range(shape[axis])]
    if any(len(x.factors[axis]) > 1 for axis in cut):
        return None
    lengths = unfactored(tuple(map(len, ranges)))
    factors = tuple(lengths[axis] if axis in cut else old for axis, old in enumerate(x.factors))

    def source(point: Point) -> Point:
        moved = list(point)
        for axis in cut:
            index = flat_index(point[axis]).times(ranges[axis].step)
            moved[axis] = coordinate_of(index.plus(Index((), ranges[axis].start)), shape[axis])
        return tuple(moved)

    return _through(x, factors, source)


def _windowed(x: Formula, window: Window) -> Formula | None:
    axis, shape = window.axis, x.shape
    if len(x.factors[axis]) > 1:
        return None
    new = unfactored(window.shape_from(shape))
    factors = (*x.factors[:axis], new[axis], *x.factors[axis + 1 :], new[-1])

    def source(point: Point) -> Point:
        start = flat_index(point[axis]).times(window.step)
        index = start.plus(flat_index(point[-1]).times(window.dilation))
        return (*point[:axis], coordinate_of(index, shape[axis]), *point[axis + 1 : -1])

    return _through(x, factors, source)


def _through(
    x: Formula,
    factors: tuple[Factors, ...],
    source: Callable[[Point], Point],
    owned: Buffer | None = None,
) -> Formula:
    """A view of `x` whose element at a point is that of `x` at `source(point)`."""
    return Formula(factors, x.dtype, lambda at: x.at(source(at)), x.operations, x.depth + 1, owned)


def _cuts(sizes: Iterable[int]) -> set[int]:
    """The running products of `sizes`: the places where they split one flat axis."""
    return set(itertools.accumulate(sizes, operator.mul, initial=1))


def _between(cuts: list[int]) -> Factors:
    """The inverse of `_cuts`."""
    return tuple(later // earlier for earlier, later in itertools.pairwise(cuts))


@functools.lru_cache(maxsize=1024)
def _reshaped_factors(old: Shape, new: Shape) -> tuple[Factors, ...] | None:
    """The factors of each new axis after a reshape, or None if it would need division."""
    pieces = common_factors((), old, new)
    if pieces is None:
        return None
    digits = tuple(Digit(Index(), piece) for piece in pieces)
    return tuple(tuple(digit.radix for digit in axis) for axis in _regroup((digits,), new))


def _regroup(point: Point, shape: Shape) -> Point:
    """The same digits, in order, dealt out to the axes of `shape`."""
    digits = itertools.chain(*point)
    regrouped = []
    for size in shape:
        taken = []
        while size > 1:
            taken.append(next(digits))
            size //= taken[-1].radix
        regrouped.append(tuple(taken))
    return tuple(regrouped)
