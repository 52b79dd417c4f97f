"""Follows axes through a list of nests.

Two loop variables are the same axis if they run over the same dimension of some buffer. No axis is
declared, and equal sizes prove nothing: the batch is simply the axis that the most work shares.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable
from typing import Generic, TypeAlias, TypeVar

from treadle.compiler.loops.nests import Access, Axis, Buffer, Nest, variables_in
from treadle.core.primitives import Combine

Item = TypeVar("Item", bound=Hashable)

# One axis as each nest knows it. A nest may meet it twice, as attention meets positions.
SharedAxis: TypeAlias = dict[Nest, list[Axis]]


class Partition(Generic[Item]):
    """Disjoint sets, by union-find."""

    def __init__(self) -> None:
        self._parent: dict[Item, Item] = {}

    def find(self, item: Item) -> Item:
        """The item that represents the set of `item`."""
        parent = self._parent
        while (above := parent.get(item, item)) != item:
            parent[item] = parent.get(above, above)
            item = parent[item]
        return item

    def join(self, first: Item, second: Item) -> None:
        """Merges the sets of two items."""
        self._parent[self.find(first)] = self.find(second)


def shared_axes(nests: Iterable[Nest]) -> list[SharedAxis]:
    """Groups the nests' loops into axes, by the dimensions of buffers that they run over."""
    partition: Partition[Hashable] = Partition()
    members = [(nest, axis) for nest in nests for axis in splittable_axes(nest)]
    first_users: dict[tuple[Buffer, int], tuple[Nest, Axis]] = {}  # Of each dimension.
    for member in members:
        nest, axis = member
        for access in nest.accesses:
            if axis in access.axes and (dimension := access.dimension_of.get(axis)) is not None:
                first = first_users.setdefault((access.buffer, dimension), member)
                if first is not member:
                    partition.join(member, first)
    groups: dict[Hashable, SharedAxis] = defaultdict(dict)
    for nest, axis in members:
        groups[partition.find((nest, axis))].setdefault(nest, []).append(axis)
    return list(groups.values())


def splittable_axes(nest: Nest) -> list[Axis]:
    """The axes whose range threads can share.

    A scatter's computed row is one too: each thread then owns some rows of the table.
    """
    statement = nest.statements[0]
    target = statement.target
    axes: list[Axis] = [variable for variable in nest.variables if not variable.serial]
    if statement.combine is Combine.SET and target.lookups:
        ordered = set().union(*(variables_in(lookup.value) for lookup in target.lookups))
        axes = [axis for axis in axes if axis in target.axes and axis not in ordered]
    return axes + [lookup for lookup in target.lookups if lookup in target.dimension_of]


def is_sink(nest: Nest, axis: Axis) -> bool:
    """Whether different parts of `axis` may add into the same element."""
    statement = nest.statements[0]
    target = statement.target
    if statement.combine is Combine.SET or axis in target.dimension_of:
        return False
    return not (axis in target.axes and target.covers_buffer)


def is_fixed_column(access: Access, axis: Axis) -> bool:
    """Whether `axis` runs along the rows of a matrix that is stored row by row."""
    last = len(access.indices) - 1
    is_fixed = last > 0 and (access.buffer.row_major or bool(access.lookups))
    return is_fixed and access.dimension_of.get(axis) == last
