"""Chooses the row counts to compile a function for."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from treadle.compiler.graph import Graph
from treadle.compiler.graph.padding import specialized
from treadle.deploy.rows import check_rowwise
from treadle.exporting.free_sizes import FreeSizes, first_axes
from treadle.exporting.function import Capture, Function
from treadle.exporting.symbolic import NotFree


class Blocks(NamedTuple):
    """A graph for each number of rows that is taken at once, largest first."""

    example: Capture  # It has the example's rows, and the graphs' weights.
    graphs: dict[int, Graph]
    row_inputs: set[int]  # The arguments that advance from block to block, as all outputs do.
    why_fixed: str  # Empty if the function takes any number of rows.


def choose_blocks(function: Function, example: Capture, sizes: tuple[int, ...]) -> Blocks:
    """Blocks of these `sizes` if the function treats each row alone, and else just the example."""
    places = first_axes(function.types)
    count = function.types[places[0][0]].shape[0] if places else 1
    try:
        if not places:
            raise NotFree("no argument has rows")
        if example.has_state:
            raise NotFree("it updates its state")
        free = FreeSizes(function, [places], flat=True, least=1)  # To C, every result is flat.
        if free.conditions or free.capture.has_state:
            raise NotFree("it does other work for another number of rows")
        (rows,) = free.places
        check_rowwise(free.capture.graph, rows)
    except NotFree as cause:
        return Blocks(example, {count: example.graph}, set(), str(cause))
    graphs = {size: specialized(free.capture.graph, {rows: size}) for size in sizes}
    example = replace(free.capture, graph=specialized(free.capture.graph, {rows: count}))
    return Blocks(example, graphs, {number for number, _ in places}, "")
