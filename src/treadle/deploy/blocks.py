"""Chooses the row counts to compile a function for."""

from __future__ import annotations

import warnings
from typing import NamedTuple

from treadle.compiler.graph import Graph
from treadle.deploy.capture import Capture, Function
from treadle.deploy.rows import USES_THE_COUNT, MixesRows, RowwiseGraph, with_rows

# Row counts to trace at. As primes, they are no other size of a model; the far one shows a limit
# such as `x[:1000]`. It is the first whose blank arguments fit in so much address space.
NEAR_ROWS, FAR_ROWS = 251, (1_000_003, 65_521, 4_099, 1_009, 257)
MOST_BLANK_BYTES = 1 << 30

# What a function raises for arguments of a shape that it does not take.
_REFUSALS = (AssertionError, IndexError, MemoryError, RuntimeError, ValueError, ZeroDivisionError)


class Blocks(NamedTuple):
    """A graph for each number of rows that is taken at once, largest first."""

    graphs: dict[int, Graph]
    row_inputs: set[int]  # The arguments that advance from block to block, as all outputs do.
    why_fixed: str  # Empty if the function takes any number of rows.


def choose_blocks(function: Function, example: Capture, sizes: tuple[int, ...]) -> Blocks:
    """Blocks of these `sizes` if the function treats each row alone, and else just the example."""
    counts = [type_.shape[0] for type_ in function.types if type_.shape]
    rows = counts[0] if counts else 1
    try:
        if not counts:
            raise MixesRows("no argument has rows")
        if any(position >= example.arguments for position in example.graph.stores):
            raise MixesRows("it updates its state")
        rowwise = _prove(function, example, rows, sizes)
    except MixesRows as cause:
        return Blocks({rows: example.graph}, set(), str(cause))
    return Blocks({size: rowwise.at(size) for size in sizes}, rowwise.row_inputs, "")


def _prove(function: Function, example: Capture, rows: int, sizes: tuple[int, ...]) -> RowwiseGraph:
    free = [type_.shape[:1] == (rows,) for type_ in function.types]

    def graph_at(count: int) -> Graph:
        if count == rows:
            return example.graph
        types = [with_rows(x, count) if is_free else x for x, is_free in zip(function.types, free)]
        try:
            with warnings.catch_warnings(action="ignore"):  # Nobody asked for this count.
                captured = function.capture(types)
        except _REFUSALS as error:
            raise MixesRows(f"it fails on {count} rows ({error})") from error
        if not _same_weights(captured, example):
            raise MixesRows(USES_THE_COUNT)
        return captured.graph

    one_row = [with_rows(x, 1) for x, is_free in zip(function.types, free) if is_free]
    row_bytes = sum(type_.size * type_.dtype.itemsize for type_ in one_row)
    far = next((n for n in FAR_ROWS if n * row_bytes <= MOST_BLANK_BYTES), FAR_ROWS[-1])
    near_graph = graph_at(NEAR_ROWS)
    # A Python loop over the rows must show before the far count, where it would take long.
    rowwise = RowwiseGraph(near_graph, NEAR_ROWS, graph_at(FAR_ROWS[-1]))
    for count in dict.fromkeys((rows, *sizes, far)):
        if not rowwise.matches(graph_at(count), count):
            raise MixesRows(f"it does other work for {count} rows than for {NEAR_ROWS}")
    return rowwise


def _same_weights(first: Capture, second: Capture) -> bool:
    return len(first.arrays) == len(second.arrays) and all(
        x is y or (x.shape, x.dtype, x.tobytes()) == (y.shape, y.dtype, y.tobytes())
        for x, y in zip(first.arrays, second.arrays)
    )
