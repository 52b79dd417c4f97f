"""Frees the batch axis. Graphs have fixed shapes, so a model is drafted at several batch sizes.

The drafts must have the same operators. A constant that differs among them, such as the shape for
a Reshape, must be `offset + slope * batch`, and becomes the operators that compute that.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from treadle.compiler.graph import Graph
from treadle.core.primitives import Constant
from treadle.onnx.draft import Draft, Operator, Value

NEAR_SIZES = 3  # Two fix a line, and the third tests it.
FAR = 1009  # So that a limit such as `x[:100]` shows.


class NotFree(Exception):
    """The model depends on the batch size in a way that the export cannot follow."""


def ambiguous_sizes(graphs: Sequence[Graph]) -> set[float]:
    """Those that will not do for drafts, since tracing merges nodes that happen to be equal.

    They are 0, 1 and the numbers that `graphs`, the model at two sizes, have in common.
    """
    return {0, 1} | set.intersection(*(set(_numbers(graph)) for graph in graphs))


def sizes_to_try(example: int, ambiguous: set[float]) -> list[int]:
    """The example's size and the next ones, and last a far one."""

    def first(count: int, start: int) -> Iterator[int]:
        return itertools.islice((n for n in itertools.count(start) if n not in ambiguous), count)

    near = list(first(NEAR_SIZES, example))
    return [*near, *first(1, near[-1] + FAR)]


def _numbers(graph: Graph) -> Iterator[float]:
    for node in graph.nodes:
        yield from node.shape
        if isinstance(node.primitive, Constant) and node.type.size == 1:
            yield node.primitive.array.item()


def generalise(drafts: Iterable[tuple[int, Draft]], input: Value, axis: int) -> tuple[Draft, Value]:
    """One draft for every size of `axis` in `input`, from drafts by batch size; and that size."""
    (size, draft), *others = _alike(drafts)
    draft = draft.copy()
    body, draft.operators = draft.operators, []
    batch = draft("Gather", draft("Shape", input), draft.constant(axis))
    shapes = {operator.inputs[1] for operator in body if operator.kind == "Reshape"}
    for name in others[0][1].constants:
        base, seen = draft.constants[name], [(n - size, x.constants[name]) for n, x in others]
        if all(_same(base, values) for _, values in seen):
            continue
        slope = _slope(base, seen)
        if name in shapes and np.count_nonzero(slope) == 1 and (base > 0).all():
            draft.constants[name] = np.where(slope, -1, base)  # Runtimes optimise around this.
            continue
        del draft.constants[name]
        growth = draft("Mul", draft.constant(slope), batch)
        total = draft("Add", growth, draft.constant(base.astype(np.int64) - slope * size))
        cast = draft.cast(total, base.dtype)
        draft.operators.append(Operator("Identity", (cast,), (name,), {}))
    draft.operators += body
    return draft, batch


def _alike(drafts: Iterable[tuple[int, Draft]]) -> list[tuple[int, Draft]]:
    """Stops at the first that differs: a loop over the rows would be slow at the far size."""
    alike: list[tuple[int, Draft]] = []
    for size, draft in drafts:
        alike.append((size, draft))
        if draft.operators != alike[0][1].operators:
            raise NotFree(f"it does other operations for {size} rows than for {alike[0][0]}")
    return alike


def _same(first: np.ndarray, second: np.ndarray) -> bool:
    return first is second or np.array_equal(first, second, equal_nan=True)


def _slope(base: np.ndarray, seen: list[tuple[int, np.ndarray]]) -> np.ndarray:
    """How much each entry grows with a row, given its values with so many more rows."""
    if all(values.shape == base.shape for _, values in seen):
        with np.errstate(invalid="ignore"):
            start, (rows, later) = base.astype(np.int64), seen[0]
            slope = (later.astype(np.int64) - start) // rows
        if all(_same(start + slope * rows, values) for rows, values in [(0, base), *seen]):
            return slope
    raise NotFree("it uses a size or a number that does not grow in step with the batch")
