"""Rolls a long Python loop, which tracing has unrolled, back up into a `Loop`.

Its forward pass becomes one loop and its backward pass another, so the time to compile them no
longer grows with their length. This works on the graph alone, and checks every trip against the
body that it finds. Whatever does not fit stays as it was.

A repetition is laid out as a table, with a row for each *trip*. The nodes of one *column* do the
same operation, each in its own trip.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any, TypeAlias

import numpy as np

from treadle.compiler.graph import Graph, Input, Node
from treadle.compiler.looping.loop import Loop
from treadle.compiler.looping.periods import Repetition, repetitions
from treadle.compiler.looping.rows import Rebuilder
from treadle.core import primitives as p
from treadle.core.devices import CPU

# Unrolled code is quicker to run, and this much of it compiles in about half a second.
FEWEST_TRIPS, FEWEST_NODES = 100, 4000
MOST_LAYERS = 4  # Stacked cells of one shape repeat within a trip too.
MOST_CARRIED_BYTES = 256 << 20  # A loop keeps each carried value of every trip.

_NATIVE = p.Elementwise, p.View, p.Reduce, p.Contract, p.Gather, p.Scatter, p.Concatenate, p.Update
_FLOATS = np.dtype(np.float32), np.dtype(np.float64)

# Where an operand comes from: a column of the same trip, that column minus the period for the trip
# before, or None for a node from before the loop.
Origin: TypeAlias = int | None


class _CannotRoll(Exception):
    pass


def rolled(graph: Graph) -> Graph:
    """The graph with a `Loop` for each long repetition that carries a value from trip to trip."""
    if len(graph.nodes) < FEWEST_NODES or graph.device is not CPU:
        return graph
    if any(node.primitive.has_effect for node in graph.nodes):  # Those must keep their order.
        return graph
    nodes = [node for node in graph.nodes_as_written if node.operands]
    places = {node: place for place, node in enumerate(nodes)}
    ends = [*graph.outputs, *graph.stores.values(), *graph.checks]
    new, done = Rebuilder(), 0
    for repetition in repetitions(nodes):
        for node in nodes[done : (done := repetition.start)]:
            new.copy(node)
        for layers in range(1, MOST_LAYERS + 1):
            try:
                longer = repetition._replace(period=repetition.period * layers)
                done = _Table(nodes, places, longer, new).roll(ends)
                break
            except _CannotRoll:
                continue
    for node in nodes[done:]:
        new.copy(node)
    result = Graph(
        graph.inputs,
        tuple(new[node] for node in graph.outputs),
        {position: new[node] for position, node in graph.stores.items()},
        tuple(new[node] for node in graph.checks),
    )
    return result if len(result.nodes) < len(graph.nodes) else graph


class _Table:
    """The trips of a repetition that all do just what its middle one does."""

    def __init__(
        self, nodes: Sequence[Node], places: dict[Node, int], found: Repetition, new: Rebuilder
    ) -> None:
        self._nodes, self._places, self._new, self._found = nodes, places, new, found
        self.period = period = found.period
        # The first trip stays unrolled, and gives the carried values their types.
        starts = range(found.start + period, found.stop - period + 1, period)
        if len(starts) < FEWEST_TRIPS:
            raise _CannotRoll
        middle = len(starts) // 2
        self.origins = self._origins_in(starts[middle])
        self._keep([self._origins_in(at) == self.origins for at in starts], starts, middle)
        self._find_fed_and_left()
        self._keep_regular_trips()

    def _origins_in(self, start: int) -> list[list[Origin]]:
        places, earliest = self._places, start - self.period
        return [
            [
                at - start if (at := places.get(x, -1)) >= max(earliest, 0) else None
                for x in node.operands
            ]
            for node in self._nodes[start : start + self.period]
        ]

    def _keep(self, fits: Sequence[bool], starts: range, middle: int) -> None:
        """Keeps the trips around the middle one, as far as they all fit."""
        first = next((i + 1 for i in range(middle, -1, -1) if not fits[i]), 0)
        stop = next((i for i in range(middle, len(fits)) if not fits[i]), len(fits))
        self.starts = starts[first:stop]
        if len(self.starts) < FEWEST_TRIPS // 2:
            raise _CannotRoll

    def column(self, number: int) -> Sequence[Node]:
        return self._nodes[self.starts[0] + number : self.starts[-1] + number + 1 : self.period]

    def _reads(self, number: int) -> list[int]:
        return [x % self.period for x in self.origins[number] if x is not None]

    def _find_fed_and_left(self) -> None:
        """Some columns stay unrolled: the `fed` ones before the loop, and the `left` ones after.

        A column is fed if it only views or counts what comes from outside, like `x[t]`. It is left
        if a body cannot do it, like a check or a write at a moving place, or reads such a one.
        """
        columns = range(self.period)
        firsts = [self.column(number)[0] for number in columns]
        moving = {
            number
            for number, first in enumerate(firsts)
            if any(node.primitive != first.primitive for node in self.column(number))
        }
        self.fed = {x for x in moving if isinstance(firsts[x].primitive, p.View)}
        self.fed |= {x for x in columns if firsts[x].dtype.kind in "iu"}
        while unfed := {x for x in self.fed if not self.fed.issuperset(self._reads(x))}:
            self.fed -= unfed
        unfit = {x for x in columns if not isinstance(firsts[x].primitive, _NATIVE)}
        empty = {x for x in columns if not firsts[x].type.size}
        self.left = (moving | unfit | empty) - self.fed
        while more := {x for x in columns if not self.left.isdisjoint(self._reads(x))} - self.left:
            self.left |= more
        self.body = [x for x in columns if x not in self.fed and x not in self.left]

    def given(self, number: int, position: int) -> list[Node] | None:
        """An operand of a column in each trip, if that is not computed by the body."""
        origin = self.origins[number][position]
        if origin is not None and origin % self.period not in self.fed:
            return None
        return [node.operands[position] for node in self.column(number)]

    def _keep_regular_trips(self) -> None:
        """Leaves out the trips at either end that read other nodes than their neighbours do."""
        fits, middle = [True] * len(self.starts), len(self.starts) // 2
        self.descents = 0  # How many more sequences run backward through their source than forward.
        for number in self.body:
            for position, origin in enumerate(self.origins[number]):
                if origin is not None or (given := self.given(number, position)) is None:
                    continue
                if given[middle] is given[middle - 1]:
                    fits = [ok and x is given[middle] for ok, x in zip(fits, given)]
                elif len(set(given)) < len(given) * 3 // 4:  # Such as two layers' weights in turn.
                    raise _CannotRoll
                elif self._places.get(given[-1], -1) >= self._found.start:
                    raise _CannotRoll  # It reaches back by more than one trip.
                elif (row := (rows := self._new.rows_of(given))[middle]) is not None:
                    step = row.at - rows[middle - 1].at  # type: ignore[union-attr]
                    self.descents -= step
                    expected = (
                        row._replace(at=row.at + (i - middle) * step) for i in range(len(rows))
                    )
                    fits = [ok and x == y for ok, x, y in zip(fits, rows, expected)]
        self._keep(fits, self.starts, middle)

    def roll(self, ends: Collection[Node]) -> int:
        """Maps the nodes as far as the last trip's end, and returns where that is."""
        first, stop, nodes = self.starts[0], self.starts[-1] + self.period, self._nodes
        left = sorted((x for n in self.left for x in self.column(n)), key=self._places.__getitem__)
        wanted = {x for node in (*left, *nodes[stop:]) for x in node.operands}.union(ends)
        body = _Body(self, wanted)
        if any(self._places.get(x, -1) >= first for x in body.from_before):
            raise _CannotRoll
        for place in range(self._found.start, stop):
            if place < first or (place - first) % self.period in self.fed:
                self._new.copy(nodes[place])
        body.replace_nodes(self._new, is_reversed=self.descents > 0)
        for node in left:
            self._new.copy(node)
        return stop

    def before_first(self, number: int) -> Node:
        """What a carried column starts from."""
        return self._nodes[self.starts[0] - self.period + number]


class _Body:
    """What a table's trips have in common, as the body of a loop."""

    def __init__(self, table: _Table, wanted: set[Node]) -> None:
        self._table = table
        reads = [x for number in table.body for x in table.origins[number] if x is not None]
        carried = {x + table.period for x in reads if x < 0} - table.fed
        self.totals = [x for x in sorted(carried) if self._is_total(x, reads, wanted)]
        self.states = sorted(carried.difference(self.totals))
        others = [x for x in table.body if x not in carried]
        self.outputs = self.states + [x for x in others if not wanted.isdisjoint(table.column(x))]
        dtypes = {table.column(x)[0].dtype for x in self.outputs + self.totals} - {np.dtype(bool)}
        held = sum(table.column(x)[0].type.size for x in self.states) * len(table.starts)
        if not self.states or len(dtypes) != 1 or (dtype := dtypes.pop()) not in _FLOATS:
            raise _CannotRoll
        if held * dtype.itemsize > MOST_CARRIED_BYTES:
            raise _CannotRoll
        self.dtype: np.dtype[Any] = dtype
        self.sequences: dict[tuple[Node, ...], None] = {}
        self.invariants: dict[Node, None] = {}
        self.from_before: list[Node] = []
        self._given: dict[tuple[int, int], Node | tuple[Node, ...]] = {}
        for number in table.body:
            for position, origin in enumerate(table.origins[number]):
                if (given := table.given(number, position)) is None:
                    continue
                self.from_before += given if origin is None else ()
                if len(set(given)) == 1:
                    self.invariants[self._given.setdefault((number, position), given[0])] = None  # type: ignore[index]
                else:
                    self.sequences[self._given.setdefault((number, position), (*given,))] = None  # type: ignore[index]

    def _is_total(self, number: int, reads: list[int], wanted: set[Node]) -> bool:
        """Whether a column only adds to itself until the last trip, like a weight's gradient."""
        table, (*earlier, last) = self._table, self._table.column(number)
        before = number - table.period
        is_sum = isinstance(last.primitive, p.Add) and table.origins[number].count(before) == 1
        is_private = reads.count(before) == 1 and number not in reads and wanted.isdisjoint(earlier)
        return is_sum and is_private and last.dtype in _FLOATS

    def _graph(self, sequences: Sequence[tuple[Node, ...]]) -> Graph:
        table, columns = self._table, self._table.column
        types = [columns(x)[0].type._replace(dtype=self.dtype) for x in self.states]
        types += [x[0].type for x in sequences] + [x.type for x in self.invariants]
        types += [columns(x)[0].type for x in self.totals]
        inputs = iter([Node(Input(position, type)) for position, type in enumerate(types)])
        values: dict[object, Node] = {
            x - table.period: _cast(next(inputs), columns(x)[0].dtype) for x in self.states
        }
        values.update(zip([*sequences, *self.invariants], inputs))
        values.update(zip([x - table.period for x in self.totals], inputs))
        values.update({x: x for x in self.invariants if isinstance(x.primitive, p.Constant)})
        for number in table.body:
            origins, like = enumerate(table.origins[number]), columns(number)[0]
            operands = [values[self._given.get((number, i), origin)] for i, origin in origins]
            values[number] = Node(like.primitive, operands, like.source)
        outputs = tuple(_cast(values[x], self.dtype) for x in self.outputs)
        stores = dict(enumerate([values[x] for x in self.totals], len(types) - len(self.totals)))
        return Graph(tuple(types), outputs, stores, ())

    def replace_nodes(self, new: Rebuilder, is_reversed: bool) -> None:
        """Makes the loop. If it `is_reversed`, the first trip has the last row of each array."""
        table, trips, order = self._table, len(self._table.starts), -1 if is_reversed else 1
        # A loop counts its trips by its first sequence, so it must have one.
        sequences = list(self.sequences) or [(Node(p.Constant(np.zeros((), self.dtype))),) * trips]
        loop = Loop(self._graph(sequences), len(self.states), len(sequences), is_reversed)
        operands = [_cast(new[table.before_first(x)], self.dtype) for x in self.states]
        operands += [new.stacked(x[::order]) for x in sequences] + [new[x] for x in self.invariants]
        flat = Node(loop, operands, table.column(self.states[0])[0].source)
        blocks = (
            Node(p.Reshape(shape), [Node(p.Slice((elements,)), [flat])])
            for elements, shape in loop.blocks(trips)
        )
        for position, (number, block) in enumerate(zip(self.outputs, blocks)):
            column = table.column(number)
            rows = loop.rows_of_states(trips)[1] if position < loop.carried else range(trips)
            block = _cast(block, column[0].dtype)
            for node, row in zip(column, rows[::order]):
                new.replace_by_row(node, block, row)
        for number, block in zip(self.totals, blocks):
            last = table.column(number)[-1]
            terms = new[table.before_first(number)], Node(p.Reshape(last.shape), [block])
            new.replace(last, Node(p.Add(), terms, last.source))


def _cast(node: Node, dtype: np.dtype[Any]) -> Node:
    return node if node.dtype == dtype else Node(p.Cast(dtype), [node])
