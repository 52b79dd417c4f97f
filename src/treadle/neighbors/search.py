"""`knn`, a block of queries at a time, so that memory does not grow with their number.

A scan of all the points keeps only the least distance to each small group of them. The nearest
groups are then measured again, point by point.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import treadle
from treadle import Tensor
from treadle.neighbors.metrics import Metric
from treadle.neighbors.selection import group_minima, group_size, least

# Up to this many differences, eager code is done before compiled code has been set up.
SMALLEST_COMPILED = 1 << 16
MOST_MINIMA = 1 << 23  # For a block of queries, whose width is a multiple of the narrowest.
NARROWEST_BLOCK, WIDEST_BLOCK = 64, 1024
POINTS_AT_ONCE = 4096


class Neighbors(NamedTuple):
    """The `distances` to each query's nearest points, and those points' row `indices`."""

    distances: Tensor
    indices: Tensor


def knn(points: Any, queries: Any, k: int, metric: str = "minkowski", p: float = 2) -> Neighbors:
    """The `k` rows of `points` nearest to each row of `queries`: nearest first, earlier if tied.

    Both results are `(queries, k)`, and have no gradient. `p` is the order of "minkowski".

    Examples:
        >>> points = treadle.tensor([[0.0, 0.0], [3.0, 4.0], [1.0, 0.0]])
        >>> treadle.neighbors.knn(points, treadle.zeros(1, 2), k=2).indices
        tensor([[0, 2]])
    """
    measure, k = Metric.named("knn", metric, p), operator.index(k)
    points, queries = as_matrix("knn", "points", points), as_matrix("knn", "queries", queries)
    count, features = queries.shape
    if points.shape[1] != features:
        raise ValueError(f"knn: points have {points.shape[1]} features, and queries {features}")
    if not 1 <= k <= len(points):
        raise ValueError(f"knn: k must be from 1 to the number of points, {len(points)}; got {k}")

    given = treadle.promote_types(points.dtype, queries.dtype)
    largest = max(_largest("points", points), _largest("queries", queries))
    points = points.to(measure.working_dtype(given, largest)).contiguous()
    search = _in_blocks if points.numel() * max(count, 1) > SMALLEST_COMPILED else _at_once
    distances, indices = search(measure, k, points, queries)
    distances = distances.to(given if given.is_floating_point else treadle.get_default_dtype())
    if count and distances[:, -1].amax().item() == math.inf:
        raise OverflowError("knn: a distance, or its power p, overflows; scale the data down")
    return Neighbors(distances, indices)


def _at_once(metric: Metric, k: int, points: Tensor, queries: Tensor) -> Neighbors:
    keys, rows = metric.keys(points, queries.to(points)[:, None], -1).topk(k, largest=False)
    return Neighbors(metric.distances(keys, points.shape[1]), rows)


def _in_blocks(metric: Metric, k: int, points: Tensor, queries: Tensor) -> Neighbors:
    count, features = queries.shape
    group = group_size(len(points), k)
    groups = math.ceil(len(points) / group)
    width = _block_width(count, groups)
    block = points.new_zeros(features, width)
    minima = points.new_empty(groups, width, dtype=metric.keys(block[:1], block[:1], 0).dtype)
    pieces = list(zip(points.split(POINTS_AT_ONCE), minima.split(POINTS_AT_ONCE // group)))
    variant = k, points.shape, points.dtype, width
    scan, choose = _compiled(_scan, metric, variant), _compiled(_choose, metric, variant)
    found = []
    for rows in queries.split(width):
        block[:, : len(rows)] = rows.T
        for piece, its_minima in pieces:
            scan(group, piece, block, its_minima)
        found.append(choose(k, points, block, minima))
    return Neighbors(*(treadle.cat(parts)[:count] for parts in zip(*found)))


def as_matrix(caller: str, name: str, data: Any) -> Tensor:
    matrix = treadle.as_tensor(data).detach()
    if matrix.ndim != 2 or not matrix.shape[1]:
        raise ValueError(f"{caller}: {name} must be (rows, features), got {list(matrix.shape)}")
    return matrix


def _block_width(count: int, groups: int) -> int:
    """Equal blocks, so that the last wastes little, and of few widths, since each is compiled."""
    if count <= NARROWEST_BLOCK:
        return 1 << max(count - 1, 0).bit_length()
    blocks = math.ceil(count / min(max(MOST_MINIMA // groups, NARROWEST_BLOCK), WIDEST_BLOCK))
    return math.ceil(count / blocks / NARROWEST_BLOCK) * NARROWEST_BLOCK


def _largest(name: str, matrix: Tensor) -> float:
    if not len(matrix):
        return 0
    largest = max(float(matrix.amax()), -float(matrix.amin()))
    if not math.isfinite(largest):
        raise ValueError(f"knn: {name} hold NaN or infinity")
    return largest


@functools.lru_cache(maxsize=16)
def _compiled(function: Callable[..., Any], metric: Metric, variant: object) -> Callable[..., Any]:
    """A compiled function for each variant, so that the code and arenas of old ones are let go."""
    return treadle.compile(functools.partial(function, metric))


# In these two the queries are columns, so that a vector holds one coordinate of many of them.


def _scan(metric: Metric, group: int, points: Tensor, queries: Tensor, minima: Tensor) -> None:
    minima.copy_(group_minima(points, group, lambda x: metric.keys(x[..., None], queries, -2)))


def _choose(metric: Metric, k: int, points: Tensor, queries: Tensor, minima: Tensor) -> Neighbors:
    keys, rows = least(minima, len(points), k, lambda at: metric.keys(points[at], queries.T, -1))
    return Neighbors(metric.distances(keys, len(queries)).T, rows.T)
