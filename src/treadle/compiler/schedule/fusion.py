"""Merges a region's elementwise nests that walk the same elements, so values stay in registers.

Lowering has already fused each value that has one consumer. This catches the rest: an optimizer's
moments, weight and gradient become one loop with several results.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import replace

from treadle.compiler.loops.nests import Access, Axis, Buffer, Nest, rewrite
from treadle.compiler.schedule import tuning
from treadle.compiler.schedule.regions import Region, Schedule


def fuse(schedule: Schedule) -> Schedule:
    """The schedule with each region's nests merged, and the stores left unread removed."""
    phases = [[replace(region) for region in phase] for phase in schedule.phases]
    regions = [region for phase in phases for region in phase]
    readers = _readers(regions)
    for region in regions:
        region.nests = _fused(region, readers)
    readers = _readers(regions)
    for region in regions:
        region.nests = {_pruned(nest, readers): axis for nest, axis in region.nests.items()}
    return replace(schedule, phases=phases)


def _readers(regions: list[Region]) -> Counter[Buffer]:
    """How many loads there are of each buffer."""
    return Counter(
        read.buffer for region in regions for nest in region.nests for read in nest.reads
    )


def _fused(region: Region, readers: Counter[Buffer]) -> dict[Nest, Axis | None]:
    """Merges each nest into the first earlier one that it can join without passing a dependency."""
    groups: list[tuple[Nest, Axis | None]] = []
    written_in: dict[Buffer, int] = {}
    used_in: dict[Buffer, list[int]] = defaultdict(list)
    for nest, axis in region.nests.items():
        (target,) = nest.writes
        after = [written_in.get(access.buffer, 0) for access in nest.accesses]
        earliest = max(after + used_in[target.buffer])
        partners = {
            group
            for access in nest.accesses
            # Scalars that many nests share would chain all their kernels into one of a kind.
            if nest.variables or readers[access.buffer] <= tuning.MOST_FUSION_PARTNERS
            for group in used_in[access.buffer][-tuning.MOST_FUSION_PARTNERS :]
            if group >= earliest
        }
        for group in sorted(partners):
            if merged := _merged(*groups[group], nest, axis):
                groups[group] = merged, groups[group][1]
                break
        else:
            group = len(groups)
            groups.append((nest, axis))
        written_in[target.buffer] = group
        for access in nest.accesses:
            used_in[access.buffer].append(group)
    return dict(groups)


def _merged(first: Nest, rows: Axis | None, second: Nest, second_rows: Axis | None) -> Nest | None:
    """One nest that does the work of both, or None if they cannot share their loops."""
    if not (first.is_elementwise and second.is_elementwise):
        return None
    if first.points != second.points:
        return None
    if len(first.expressions) + len(second.expressions) > tuning.MOST_FUSED_EXPRESSIONS:
        return None
    renamed = _matching_variables(first, second)
    if renamed is None or (second_rows is not None and renamed[second_rows] is not rows):
        return None
    values = {statement.target: statement.value for statement in first.statements}
    second = rewrite(second, renamed, lambda read: values.get(read, read))
    (target,) = second.writes
    written = {access.buffer for access in values}
    merged = first.followed_by(second.statements)
    if any(read.buffer in written for read in merged.reads[len(first.reads) :]):
        return None
    if any(other.buffer is target.buffer and other != target for other in first.accesses):
        return None
    return merged


def _matching_variables(first: Nest, second: Nest) -> dict[Axis, Axis] | None:
    """Which of `first`'s variables each of `second`'s is, going by a buffer that both walk."""
    for ours in second.accesses:
        for theirs in first.accesses:
            if ours.buffer is theirs.buffer and _pattern(ours) == _pattern(theirs):
                renamed = dict(zip(ours.axes, theirs.axes))
                if renamed.keys() == {*second.variables} and {*theirs.axes} == {*first.variables}:
                    return renamed if len(renamed) == len(first.variables) else None
    return None


def _pattern(access: Access) -> list[tuple[list[tuple[int, int]], int]]:
    return [([(axis.extent, c) for axis, c in terms], offset) for terms, offset in access.indices]


def _pruned(nest: Nest, readers: Counter[Buffer]) -> Nest:
    """The nest without the stores that nothing loads any more."""
    kept = tuple(
        statement
        for statement in nest.statements
        if statement.target.buffer.slot is not None or readers[statement.target.buffer]
    )
    return nest.with_statements(kept) if 0 < len(kept) < len(nest.statements) else nest
