"""Finding the k least values of each column without sorting the column.

Cut a column into groups. Its k least values lie in the k groups with the least minima, and finding
those is the same problem on a shorter column. Only their members need to be put in order.
Of equal values, the earlier always comes first.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import treadle
from treadle import Tensor

LARGEST_GROUP = 16
FEW_MEMBERS = 128
LARGE_K = 192  # Beyond this, NumPy selects far faster than members are measured again.


def group_size(length: int, k: int) -> int:
    """A power of two: large, to shorten a column, but leaving few members to put in order."""
    if k > LARGE_K:
        largest = math.sqrt(length / k / LARGEST_GROUP)
    else:
        largest = min(math.sqrt(length / k), max(FEW_MEMBERS / k, 2))
    return min(1 << int(max(math.log2(largest), 0)), LARGEST_GROUP)


def group_minima(table: Tensor, size: int, values_of: Callable[[Tensor], Tensor]) -> Tensor:
    """`values_of` turns rows of `table` into rows of values. The last group may be short."""
    whole = len(table) // size
    minima = values_of(table[: whole * size].unflatten(0, (whole, size))).amin(1)
    if not len(rest := table[whole * size :]):
        return minima
    return treadle.cat([minima, values_of(rest).amin(0, keepdim=True)])


def least(
    minima: Tensor, length: int, k: int, values_at: Callable[[Tensor], Tensor]
) -> tuple[Tensor, Tensor]:
    """The k least values of each column in order, and their rows.

    The columns, of this `length`, need not be in memory: `minima` are those of their groups, and
    `values_at` takes row numbers for each column to the values there.
    """
    size = group_size(length, k)
    if size == 1:
        rows = _order(minima, k)
        return minima.gather(0, rows), rows
    coarser = group_minima(minima, group_size(len(minima), k), lambda values: values)
    _, groups = least(coarser, len(minima), k, lambda rows: minima.gather(0, rows))
    groups = groups.gather(0, _order(groups, k))  # So that ties go to the earlier row.
    members = (
        groups[:, None] * size + treadle.arange(size, device=groups.device)[:, None]
    ).flatten(0, 1)
    values = values_at(members.clamp(max=length - 1)).where(members < length, math.inf)
    best = _order(values, k)
    return values.gather(0, best), members.gather(0, best)


def _order(values: Tensor, k: int) -> Tensor:
    """The rows of the k least values of each column, in order."""
    return values.T.topk(k, largest=False).indices.T
