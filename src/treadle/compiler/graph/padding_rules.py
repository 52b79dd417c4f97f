"""What each primitive becomes in a padded graph. Along each axis, the real positions come first."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from treadle.compiler.graph.nodes import Graph, Input, Node
from treadle.compiler.graph.padding import (
    SIZE,
    Axes,
    CannotPad,
    Padded,
    Padder,
    Resolve,
    Sizes,
    with_nodes,
)
from treadle.core import primitives as p
from treadle.core.primitives import Combine, Primitive, TensorType
from treadle.core.sizes import Polynomial, length

ZERO, ONE = Polynomial.of(0), Polynomial.of(1)


def padded(graph: Graph, resolve: Resolve, capacities: Sizes) -> Padded:
    """The graph for all sizes up to `capacities`. `resolve` applies the trace's equalities."""
    padder = Padder(graph, resolve, capacities)
    for node in graph.nodes_as_written:
        padder.add(node, rule_for)
    inputs = [TensorType(padder.shape(padder.axes(x.shape)), x.dtype) for x in graph.inputs]
    inputs += [SIZE] * len(padder.size_inputs)
    return Padded(with_nodes(graph, tuple(inputs), padder.new), list(padder.size_inputs))


@functools.singledispatch
def rule_for(primitive: Primitive, padder: Padder, node: Node, *operands: Node) -> Node:
    """Builds the padded value of `node` from its padded `operands`.

    A primitive that registers no rule, such as a factorisation, takes only sizes that are fixed.
    """
    if any(size.constant is None for x in (node, *node.operands) for size in padder.axes(x.shape)):
        raise CannotPad(type(primitive).__name__)
    return padder.node(padder.at_capacity(primitive), *operands)


def require_same(*shapes: Sequence[Polynomial]) -> None:
    """Raises `CannotPad` unless these shapes are the same polynomials.

    Sizes that a guard makes equal can still differ in form, and then in their padding.
    """
    if any(tuple(shape) != tuple(shapes[0]) for shape in shapes):
        raise CannotPad("sizes that are equal by a guard alone")


# Operations that keep positions apart, or that only carry earlier ones into later ones.


@rule_for.register(Input)
@rule_for.register(p.Iota)
@rule_for.register(p.Permute)
@rule_for.register(p.Scan)
@rule_for.register(p.Transfer)
def _unchanged(primitive: Primitive, padder: Padder, node: Node, *operands: Node) -> Node:
    return padder.node(padder.at_capacity(primitive), *operands)


@rule_for.register(p.Elementwise)
@rule_for.register(p.Expand)
def _broadcasting(primitive: Primitive, padder: Padder, node: Node, *operands: Node) -> Node:
    whole = padder.axes(node.shape)[::-1]
    for x in node.operands:
        for own, size in zip(padder.axes(x.shape)[::-1], whole):
            require_same([size if own == ONE else own], [size])
    return _unchanged(primitive, padder, node, *operands)


@rule_for.register(p.Diagonal)
def _diagonal(primitive: p.Diagonal, padder: Padder, node: Node, x: Node) -> Node:
    *_, rows, columns = padder.axes(node.operands[0].shape)
    require_same([rows], [columns])
    return padder.node(primitive, x)


@rule_for.register(p.SizeOf)
def _size(primitive: p.SizeOf, padder: Padder, node: Node) -> Node:
    return padder.value(padder.polynomial(primitive.size))


# Operations that combine positions. A sum's operands have been zeroed where they were made.


@rule_for.register(p.Reduce)
def _reduce(primitive: p.Reduce, padder: Padder, node: Node, x: Node) -> Node:
    if primitive.combine is not Combine.ADD:
        axes = padder.axes(node.operands[0].shape)
        x = padder.masked(x, axes, primitive.axes, primitive.combine.identity(x.dtype))
    return padder.node(primitive, x)


@rule_for.register(p.Contract)
def _contract(primitive: p.Contract, padder: Padder, node: Node, x: Node, y: Node) -> Node:
    left, right = (
        dict(zip(labels, padder.axes(operand.shape)))
        for labels, operand in zip((primitive.left, primitive.right), node.operands)
    )
    for label in left.keys() & right.keys():
        require_same([left[label]], [right[label]])
    return padder.node(primitive, x, y)


@rule_for.register(p.ArgSort)
def _sort(primitive: p.ArgSort, padder: Padder, node: Node, x: Node) -> Node:
    """Fills the padding with the value that sorts last.

    The sort is stable, so the padding also comes after real elements with that value.
    """
    last = (Combine.MAX if primitive.descending else Combine.MIN).identity(x.dtype)
    last = math.nan if last == math.inf else last
    x = padder.masked(x, padder.axes(node.operands[0].shape), [primitive.axis], last)
    if padder.shape(padder.axes(node.shape))[primitive.axis] > x.shape[primitive.axis]:
        raise CannotPad("a count that may exceed the sorted axis")
    return _unchanged(primitive, padder, node, x)


@rule_for.register(p.Require)
def _check(primitive: p.Require, padder: Padder, node: Node, holds: Node, witness: Node) -> Node:
    axes = padder.axes(node.operands[0].shape)
    require_same(axes, padder.axes(node.operands[1].shape))
    holds = padder.masked(holds, axes, range(len(axes)), True)
    return _unchanged(primitive, padder, node, holds, witness)


@rule_for.register(p.Gather)
def _gather(primitive: p.Gather, padder: Padder, node: Node, table: Node, index: Node) -> Node:
    shared = primitive.batch_axes
    of_table, of_index = (padder.axes(x.shape) for x in node.operands)
    require_same(of_table[:shared], of_index[:shared])
    if (rows := of_table[shared]).constant is None:  # A row of padding must read as zero.
        is_real = padder.node(p.Less(), index, _size_like(padder, rows, index))
        index = padder.node(p.Where(), is_real, index, padder.constant(-1, index.dtype))
    return padder.node(primitive, table, index)


@rule_for.register(p.Scatter)
def _scatter(
    primitive: p.Scatter, padder: Padder, node: Node, table: Node, index: Node, values: Node
) -> Node:
    shared = primitive.batch_axes
    of_table, of_index, of_values = (padder.axes(x.shape) for x in node.operands)
    require_same(of_values, of_index + of_table[shared + 1 :])
    require_same(of_table[:shared], of_index[:shared])
    index = padder.masked(index, of_index, range(shared, len(of_index)), -1)
    return padder.node(primitive, table, index, values)


def _size_like(padder: Padder, size: Polynomial, like: Node) -> Node:
    return padder.node(p.Cast(like.dtype), padder.value(size))


# Views, and writes through them.


class _Run(NamedTuple):
    """The positions that a slice keeps along one axis."""

    start: Polynomial
    length: Polynomial
    step: int

    @property
    def is_anchored(self) -> bool:
        """Whether its positions are the same at every size, as far as they go."""
        return self.start.constant is not None and (
            self.step > 0 or self.length.constant is not None
        )

    def at_capacity(self, padder: Padder) -> range:
        """The positions of an anchored run, at the largest length that it can have."""
        start = self.start.constant or 0
        return range(start, start + padder.capacity(self.length) * self.step, self.step)


def _runs(padder: Padder, view: p.Slice) -> list[_Run]:
    return [
        _Run(padder.polynomial(kept.start), padder.polynomial(length(kept)), kept.step)
        for kept in view.ranges
    ]


def _reach(shape: Sequence[int], ranges: Iterable[range]) -> list[int]:
    """A shape that holds both `shape` and these ranges."""
    return [
        max(size, *(i + 1 for i in (*kept[:1], *kept[-1:], -1)))
        for size, kept in zip(shape, ranges)
    ]


@rule_for.register(p.Slice)
def _slice(primitive: p.Slice, padder: Padder, node: Node, x: Node) -> Node:
    runs = _runs(padder, primitive)
    ranges = [
        run.at_capacity(padder) if run.is_anchored else range(size)
        for run, size in zip(runs, x.shape)
    ]
    x = padder.node(p.Slice(tuple(ranges)), padder.resized(x, _reach(x.shape, ranges)))
    for axis, run in enumerate(runs):
        if not run.is_anchored:
            x = padder.taken(x, axis, axis, _positions_of(padder, run))
    return x


def _positions_of(padder: Padder, run: _Run) -> Node:
    steps = padder.positions(padder.capacity(run.length))
    if run.step != 1:
        steps = padder.node(p.Multiply(), steps, padder.constant(run.step, steps.dtype))
    return padder.node(p.Add(), steps, padder.value(run.start))


@rule_for.register(p.Window)
def _window(primitive: p.Window, padder: Padder, node: Node, x: Node) -> Node:
    window, shape = _fixed_window(padder, primitive, x, padder.axes(node.shape))
    return padder.node(window, padder.resized(x, shape))


def _fixed_window(
    padder: Padder, window: p.Window, x: Node, windows: Axes
) -> tuple[p.Window, list[int]]:
    """The window, and the shape that `x` needs for it to give as many as the capacity."""
    size = windows[-1].constant
    step, dilation = (x.constant for x in padder.axes((window.step, window.dilation)))
    if size is None or step is None or dilation is None:
        raise CannotPad("a window whose width, step or dilation varies")
    shape, count = list(x.shape), windows[window.axis]
    shape[window.axis] = (padder.capacity(count) - 1) * step + (size - 1) * dilation + 1
    return p.Window(window.axis, size, step, dilation), shape


@rule_for.register(p.Update)
def _update(primitive: p.Update, padder: Padder, node: Node, x: Node, value: Node) -> Node:
    view, combine = primitive.view, primitive.combine
    whole, part = (padder.axes(operand.shape) for operand in node.operands)
    if isinstance(view, p.Slice):
        return _update_slice(padder, _runs(padder, view), combine, whole, part, x, value)
    if isinstance(view, p.Diagonal):
        require_same(whole, (*part, part[-1]))
        return padder.node(primitive, x, value)
    if not isinstance(view, p.Window) or combine is not Combine.ADD:
        raise CannotPad(f"a write through {type(view).__name__}")
    axis = view.axis
    require_same(whole[:axis] + whole[axis + 1 :], part[:axis] + part[axis + 1 : -1])
    window, shape = _fixed_window(padder, view, x, part)
    spread = padder.node(
        p.Update(window, combine),
        padder.zeros(tuple(shape), x.dtype),
        padder.masked(value, part, [axis], 0),
    )
    return padder.node(p.Add(), x, padder.resized(spread, x.shape))


def _update_slice(
    padder: Padder,
    runs: list[_Run],
    combine: Combine,
    whole: Axes,
    part: Axes,
    x: Node,
    value: Node,
) -> Node:
    require_same(part, [run.length for run in runs])
    ranges, masks = [], []
    for axis, run in enumerate(runs):
        if run.is_anchored:
            ranges.append(run.at_capacity(padder))
            reaches_the_end = run.step == 1 and run.start + run.length == whole[axis]
            if not reaches_the_end and (mask := padder.mask(part, [axis])) is not None:
                masks.append(mask)
        else:  # Each position of the whole axis looks up its own value, if it has one.
            ranges.append(range(x.shape[axis]))
            index, is_hit = _place_in(padder, run, x.shape[axis])
            value = padder.taken(value, axis, axis, index)
            masks.append(
                padder.node(p.Reshape((x.shape[axis], *[1] * (len(runs) - axis - 1))), is_hit)
            )
    view, base = p.Slice(tuple(ranges)), padder.resized(x, _reach(x.shape, ranges))
    if masks:
        kept = padder.node(view, base) if combine is Combine.SET else padder.constant(0, x.dtype)
        mask = functools.reduce(functools.partial(padder.node, p.And()), masks)
        value = padder.node(p.Where(), mask, value, kept)
    return padder.resized(padder.node(p.Update(view, combine), base, value), x.shape)


def _place_in(padder: Padder, run: _Run, size: int) -> tuple[Node, Node]:
    """For each position of an axis, its number within the run, and whether it is in the run."""
    node = padder.node
    offset = node(p.Subtract(), padder.positions(size), padder.value(run.start))
    step = padder.constant(run.step, offset.dtype)
    place = offset if run.step == 1 else node(p.FloorDivide(), offset, step)
    is_hit = node(
        p.And(),
        node(p.Less(), padder.constant(-1, place.dtype), place),
        node(p.Less(), place, padder.value(run.length)),
    )
    if abs(run.step) != 1:
        is_hit = node(p.And(), is_hit, node(p.Equal(), node(p.Multiply(), place, step), offset))
    return place, is_hit


@rule_for.register(p.Concatenate)
def _concatenate(primitive: p.Concatenate, padder: Padder, node: Node, *parts: Node) -> Node:
    axis, shapes = primitive.axis, [padder.axes(x.shape) for x in node.operands]
    require_same(*[shape[:axis] + shape[axis + 1 :] for shape in shapes])
    joined, shape = padder.node(primitive, *parts), padder.shape(padder.axes(node.shape))
    lengths = [each[axis] for each in shapes]
    if all(size.constant is not None for size in lengths[:-1]):
        return padder.resized(joined, shape)
    index = positions = padder.positions(shape[axis])
    for size, end in zip(lengths[:-1], itertools.accumulate(lengths)):
        if size.constant is None:  # Later positions step over this part's padding.
            gap = padder.value(Polynomial.of(padder.capacity(size)) - size)
            is_before = padder.node(p.Less(), positions, padder.value(end))
            index = padder.node(p.Where(), is_before, index, padder.node(p.Add(), index, gap))
    return padder.taken(joined, axis, axis, index)


@rule_for.register(p.Reshape)
def _reshape(primitive: p.Reshape, padder: Padder, node: Node, x: Node) -> Node:
    """Reshapes each group of axes, by a gather if padding lies between its real positions."""
    old, new = padder.axes(node.operands[0].shape), padder.axes(node.shape)
    if isinstance(x.primitive, p.Iota):  # Random draws count their elements like this.
        return _flat_positions(padder, new)
    old = tuple(size for size in old if size != ONE)
    x = padder.node(p.Reshape(padder.shape(old)), x)
    done = 0
    for before, after in _groups(old, tuple(size for size in new if size != ONE)):
        is_plain = all(size.constant is not None for size in (*before[1:], *after[1:]))
        if is_plain and math.prod(padder.shape(before)) == math.prod(padder.shape(after)):
            shape = (*x.shape[:done], *padder.shape(after), *x.shape[done + len(before) :])
            x = padder.node(p.Reshape(shape), x)
        else:
            index = _padded_positions(padder, before, _flat_positions(padder, after))
            x = padder.taken(x, done, done + len(before) - 1, index)
        done += len(after)
    return padder.node(p.Reshape(padder.shape(new)), x)


def _groups(old: Axes, new: Axes) -> Iterator[tuple[Axes, Axes]]:
    """The shortest runs of axes in the two shapes that hold the same elements."""
    while old or new:
        products = {size: i for i, size in enumerate(itertools.accumulate(new, Polynomial.__mul__))}
        ends = enumerate(itertools.accumulate(old, Polynomial.__mul__))
        i, j = next(((i, products[x]) for i, x in ends if x in products), (len(old), len(new)))
        if not (old and new):
            raise CannotPad("a size that is one by a guard alone")
        yield old[: i + 1], new[: j + 1]
        old, new = old[i + 1 :], new[j + 1 :]


def _flat_positions(padder: Padder, axes: Axes) -> Node:
    """Each real element's position in row-major order."""
    total, stride = padder.constant(0, np.dtype(np.int64)), ONE
    for trailing, size in enumerate(reversed(axes)):
        along = padder.positions(padder.capacity(size), trailing)
        total = (
            padder.node(p.Add(), total, padder.node(p.Multiply(), along, padder.value(stride)))
            if trailing
            else along
        )
        stride *= size
    return total


def _padded_positions(padder: Padder, axes: Axes, flat: Node) -> Node:
    """Where the real elements with these row-major positions lie, counting the padding too."""
    index, stride, padded_stride = flat, ONE, 1
    for size in reversed(axes[1:]):
        # Each time that this axis comes round, its padding is stepped over.
        gap = (Polynomial.of(padder.capacity(size)) - size) * Polynomial.of(padded_stride)
        stride, padded_stride = stride * size, padded_stride * padder.capacity(size)
        if gap != ZERO:
            rounds = padder.node(p.FloorDivide(), flat, padder.value(stride))
            index = padder.node(
                p.Add(), index, padder.node(p.Multiply(), rounds, padder.value(gap))
            )
    return index
