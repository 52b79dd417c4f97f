"""Turns a graph whose sizes vary into one of fixed shapes, which serves all sizes up to a capacity.

Each axis that varies is padded at its end. The padding may hold anything, NaN included, so each
operation that combines positions along such an axis masks it first. The true sizes are further
inputs. Back ends therefore see static shapes only, and their bounds checks hold for every size.

An axis's *capacity* is its length with the padding. Its *real* positions are those before that.
"""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from treadle.compiler.graph.nodes import Graph, Input, Node
from treadle.core import primitives as p
from treadle.core.primitives import Combine, Primitive, Shape, TensorType
from treadle.core.sizes import (
    Polynomial,
    Symbol,
    SymbolicInt,
    is_symbolic,
    mapped,
    polynomial_of,
    substitute,
)
from treadle.core.sizes.polynomials import Atom

SIZE = TensorType((), np.dtype(np.int64))

LARGEST_SIZE = 2**62  # The bound on a symbol that has no capacity, since no axis depends on it.

Sizes = Mapping[Symbol, int]
Resolve = Callable[[Polynomial], Polynomial]  # Simplifies a size by the trace's equalities.
Axes = tuple[Polynomial, ...]  # A shape, in the simplest form that the trace's guards allow.


class CannotPad(Exception):
    """Padding could change what some operation gives, so each size needs a graph of its own."""


class Padded(NamedTuple):
    """A graph whose last inputs are the values of `sizes`."""

    graph: Graph
    sizes: list[Polynomial]


def specialized(graph: Graph, sizes: Sizes) -> Graph:
    """A copy of the graph with these values for its symbols, and no padding."""
    new: dict[Node, Node] = {}
    for node in graph.nodes_as_written:
        primitive = substitute(node.primitive, sizes)
        if isinstance(primitive, p.SizeOf):
            primitive = p.Constant(primitive.evaluate())
        new[node] = Node(primitive, tuple([new[x] for x in node.operands]), node.source)
    return with_nodes(graph, substitute(graph.inputs, sizes), new)


def with_lengths(
    resolve: Resolve, axes: Iterable[Polynomial]
) -> tuple[Resolve, dict[Symbol, Polynomial]]:
    """Gives a symbol of its own to each axis that is a difference, such as `stop - start`.

    Its capacity would otherwise be that of `stop`. Returns how to resolve a size from now on, and
    what each new symbol stands for.
    """
    replacements: dict[Atom, Polynomial] = {}
    lengths: dict[Symbol, Polynomial] = {}
    for axis in axes:
        axis = resolve(axis).replace(replacements)
        subtracted = [atoms for atoms, factor in axis.terms if atoms and factor < 0]
        added = [atoms[0] for atoms, factor in axis.terms if len(atoms) == factor == 1]
        for atom in added if subtracted else ():
            rest = axis - Polynomial.of(atom)
            if isinstance(atom, Symbol) and atom not in rest.symbols:
                # No call has the number -1, so this symbol is a new one.
                lengths[symbol := Symbol(-1, len(lengths))] = axis
                replacements[atom] = Polynomial.of(symbol) - rest
                break
    return lambda size: resolve(size).replace(replacements), lengths


def with_nodes(graph: Graph, inputs: tuple[TensorType, ...], new: Mapping[Node, Node]) -> Graph:
    """A copy of the graph with these input types, and with `new[node]` for each node."""
    return Graph(
        inputs,
        tuple(new[node] for node in graph.outputs),
        {position: new[node] for position, node in graph.stores.items()},
        tuple(new[node] for node in graph.checks),
    )


class Padder:
    """Builds the padded graph, node by node. `padding_rules` has what each primitive becomes."""

    def __init__(self, graph: Graph, resolve: Resolve, capacities: Sizes) -> None:
        self.new: dict[Node, Node] = {}
        self.size_inputs: dict[Polynomial, Node] = {}
        self._first_size = len(graph.inputs)
        self._resolve = functools.cache(resolve)
        self._capacities = capacities
        self._source = ""
        self._zeroed = self._summed_axes(graph)

    def add(self, node: Node, rule: Callable[..., Node]) -> None:
        """Adds the padded value of `node`. `rule` gives it, unless no size in it varies."""
        self._source = node.source
        operands = [self.new[x] for x in node.operands]
        if is_symbolic([node.primitive, *(x.shape for x in node.operands)]):
            value = rule(node.primitive, self, node, *operands)
        else:
            value = self.node(node.primitive, *operands)
        axes = self.axes(node.shape)
        if value.shape != self.shape(axes):
            raise CannotPad(f"the sizes of {type(node.primitive).__name__}")
        self.new[node] = self.masked(value, axes, self._zeroed.get(node, ()), 0)

    def _summed_axes(self, graph: Graph) -> dict[Node, set[int]]:
        """The axes along which some sum reads each node.

        Those are zeroed where the node is made, so that all its readers share one buffer.
        """
        found: dict[Node, set[int]] = defaultdict(set)
        for node in graph.nodes:
            match node.primitive:
                case p.Reduce(Combine.ADD, axes):
                    reads = [(node.operands[0], list(axes))]
                case p.Contract(left, right, result):
                    reads = [
                        (x, [axis for axis, label in enumerate(labels) if label not in result])
                        for x, labels in zip(node.operands, (left, right))
                    ]
                case _:
                    continue
            for x, summed in reads:
                while isinstance(x.primitive, p.Permute):
                    summed, (x,) = [x.primitive.order[axis] for axis in summed], x.operands
                found[x].update(summed)
        return found

    # Sizes.

    def polynomial(self, size: int | SymbolicInt) -> Polynomial:
        """A size in its simplest form."""
        return self._resolve(polynomial_of(size))

    def axes(self, shape: Iterable[int]) -> Axes:
        """A shape with each size in its simplest form."""
        return tuple(map(self.polynomial, shape))

    def capacity(self, size: Polynomial) -> int:
        """A number that `size` never exceeds."""
        return int(size.bounds(lambda x: (0, self._capacities.get(x, LARGEST_SIZE)))[1])

    def shape(self, axes: Axes) -> Shape:
        """The padded shape: the capacity of each axis."""
        return tuple(map(self.capacity, axes))

    def at_capacity(self, primitive: Primitive) -> Primitive:
        """The primitive with each symbolic size replaced by its capacity."""
        return mapped(primitive, lambda size: self.capacity(self.polynomial(size)))

    def value(self, size: Polynomial) -> Node:
        """The true size, as an int64 without axes."""
        if size.constant is not None:
            return self.constant(size.constant, SIZE.dtype)
        if size not in self.size_inputs:
            position = self._first_size + len(self.size_inputs)
            self.size_inputs[size] = self.node(Input(position, SIZE))
        return self.size_inputs[size]

    # Nodes.

    def node(self, primitive: Primitive, *operands: Node) -> Node:
        """A new node, which has the source line of the node that is being padded."""
        return Node(primitive, operands, self._source)

    def constant(self, value: float, dtype: np.dtype[Any]) -> Node:
        """A constant without axes."""
        return self.node(p.Constant(np.array(value, dtype)))

    def zeros(self, shape: Shape, dtype: np.dtype[Any]) -> Node:
        """A node of this shape that is all zeros."""
        return self.node(p.Expand(shape), self.constant(0, dtype))

    def positions(self, count: int, trailing_axes: int = 0) -> Node:
        """0, 1, ..., count - 1, followed by axes of size one."""
        return self.node(p.Reshape((count, *[1] * trailing_axes)), self.node(p.Iota(count)))

    def mask(self, axes: Axes, along: Iterable[int]) -> Node | None:
        """A boolean node that is true at the real positions of the axes in `along`.

        It is None if none of those axes is padded.
        """
        masks = [
            self.node(
                p.Less(),
                self.positions(self.capacity(axes[axis]), len(axes) - axis - 1),
                self.value(axes[axis]),
            )
            for axis in sorted(along)
            if axes[axis].constant is None
        ]
        return functools.reduce(functools.partial(self.node, p.And()), masks) if masks else None

    def masked(self, x: Node, axes: Axes, along: Iterable[int], fill: float) -> Node:
        """`x` with `fill` in the padding of these axes."""
        mask = self.mask(axes, along)
        return x if mask is None else self.node(p.Where(), mask, x, self.constant(fill, x.dtype))

    def resized(self, x: Node, shape: Sequence[int]) -> Node:
        """Brings `x` to this shape, by cutting each axis at its end or extending it with zeros."""
        common = p.Slice(tuple(map(range, map(min, x.shape, shape))))
        if any(new < old for old, new in zip(x.shape, shape)):
            x = self.node(common, x)
        if x.shape != tuple(shape):
            x = self.node(p.Update(common, Combine.SET), self.zeros(tuple(shape), x.dtype), x)
        return x

    def taken(self, x: Node, first: int, last: int, index: Node) -> Node:
        """Gathers from `x` at `index`, with the axes `first` to `last` merged into one.

        In the result, the axes of `index` take the place of the merged ones.
        """
        others = [*range(first), *range(last + 1, len(x.shape))]
        table = self.node(p.Permute((*range(first, last + 1), *others)), x)
        rows = math.prod(x.shape[first : last + 1])
        table = self.node(p.Reshape((rows, *[x.shape[axis] for axis in others])), table)
        picks = len(index.shape)
        order = (*range(picks, picks + first), *range(picks))
        order += tuple(range(picks + first, picks + len(others)))
        return self.node(p.Permute(order), self.node(p.Gather(), table, index))
