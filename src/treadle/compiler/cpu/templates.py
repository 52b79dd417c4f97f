"""Takes the lengths of loops out of kernels, so that kernels of different sizes share their code.

The optimizer's update of each parameter, a short last tile, and the same layer at another batch
size then cost no more compiling. The lengths reach the code as *sizes*, in the table of calls.
Strides stay constants, since instructions have them as offsets.
"""

from __future__ import annotations

import hashlib
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from treadle.compiler.cpu import transpose
from treadle.compiler.cpu.blocking import Blocking, block
from treadle.compiler.cpu.grouping import Grouping, cycles_of, grouped
from treadle.compiler.cpu.target import Target
from treadle.compiler.lazy import lazy
from treadle.compiler.loops.kernels import Address, Indirection, Kernel, Write
from treadle.compiler.schedule import tuning
from treadle.core.primitives import Combine


class Loop(NamedTuple):
    """Whole blocks, and then perhaps a last one. Each field that is None takes a size, in order."""

    end: int | None  # Of the whole blocks.
    may_be_empty: bool  # Whether `end` can be zero.
    last: int  # The iterations, or vectors, in the last block.
    tail: int | None  # The lanes in use in the last vector, or 0 for all. Its size is a bit mask.


@dataclass(frozen=True, eq=False)
class Loops:
    """A kernel's arithmetic, with its extents left to `loops`."""

    kernel: Kernel
    blocking: Blocking
    loops: tuple[Loop, ...]


@dataclass(frozen=True, eq=False)
class Clearing:
    """Zeroes a run of memory. Its one size is the number of bytes."""


@dataclass(frozen=True, eq=False)
class Groups:
    """Runs `single` for each matrix, with the number of its rows as that one's only size."""

    grouping: Grouping
    single: Loops
    plain: Loops  # The kernel as it was.


@dataclass(frozen=True, eq=False)
class Sifted:
    """A scatter that first lists the indices which name its own rows."""

    loops: tuple[int, ...]  # Over the indices, fastest first.
    plain: Loops


@dataclass(frozen=True, eq=False)
class Sorted:
    """A scatter that first sorts its indices."""

    loops: tuple[int, ...]  # Over the indices, fastest first.
    plain: Loops

    @property
    def lengths(self) -> tuple[int, int, int]:
        """Of its arrays of int32: one for the indices, and two for the rows and one more."""
        kernel = self.plain.kernel
        rows = kernel.bounds_checks[0].extent + 1
        return math.prod(kernel.extents[loop] for loop in self.loops), rows, rows


Form = Loops | Groups | Sifted | Sorted | Clearing | transpose.Transposition


@dataclass(frozen=True, eq=False)
class Template:
    """All that the code of one function depends on, apart from the target."""

    form: Form

    @property
    def workspace(self) -> int:
        """How many int32 it needs for itself. If any, their address is its last pointer."""
        return sum(self.form.lengths) if isinstance(self.form, Sorted) else 0

    @lazy
    def digest(self) -> bytes:
        return hashlib.sha256(repr(self.form).encode()).digest()[:16]


class Instance(NamedTuple):
    template: Template
    sizes: list[int]


def instantiate(calls: Mapping[Kernel, int], target: Target) -> dict[Kernel, Instance]:
    """A template and its sizes for each kernel. Equal templates are one object.

    `calls` says how often a thread calls each kernel in a step.
    """
    forms: dict[Kernel, tuple[Form, list[int]]] = {}
    plain: dict[Kernel, Blocking] = {}
    for kernel in calls:
        blocking = block(kernel, target)
        if kernel.zeroed_bytes >= tuning.SHORTEST_MEMSET_BYTES:
            forms[kernel] = Clearing(), [kernel.zeroed_bytes]
        elif kernel.transposed_loop is not None:
            forms[kernel] = transpose.form_of(kernel, blocking.width)
        elif grouping := grouped(kernel, target):
            forms[kernel] = _groups(grouping, kernel, blocking), []
        elif loops := _loops_to_sift(kernel, blocking):
            forms[kernel] = (
                Sifted(loops, _fixed_form(kernel, blocking._replace(look_aheads=()))),
                [],
            )
        elif loops := _loops_to_sort(kernel, blocking):
            forms[kernel] = Sorted(loops, _fixed_form(kernel, _in_strips(kernel, blocking))), []
        else:
            plain[kernel] = blocking
    families = _families(plain, target)
    if compact := _compact_blockings(families, calls, target):
        plain |= compact
        families = [x for x in families if x[0] not in compact] + _families(compact, target)
    for family in families:
        forms |= zip(family, _shared_form(family, plain[family[0]], target))
    templates: dict[int, Template] = {}
    distinct: dict[bytes, Template] = {}
    for form, _ in forms.values():
        if id(form) not in templates:
            template = Template(form)
            templates[id(form)] = distinct.setdefault(template.digest, template)
    return {k: Instance(templates[id(form)], sizes) for k, (form, sizes) in forms.items()}


def _compact_blockings(
    families: list[list[Kernel]], calls: Mapping[Kernel, int], target: Target
) -> dict[Kernel, Blocking]:
    """Smaller blocks for the families that lose least by them, as far as the step can afford."""
    cycles = {kernel: count * cycles_of(kernel, target) for kernel, count in calls.items()}
    total = sum(cycles.values())
    choices = []
    for family in families:
        before = sum([cycles[kernel] for kernel in family])
        is_unrolled = math.prod(block(family[0], target).counts) > 1
        # The cost model does not know how long a looked-up row takes to arrive.
        if (
            is_unrolled
            and before <= tuning.LARGEST_COMPACT_SHARE * total
            and not family[0].bounds_checks
        ):
            blockings = {kernel: block(kernel, target, is_compact=True) for kernel in family}
            after = sum([calls[kernel] * each.cycles for kernel, each in blockings.items()])
            if len(_families(blockings, target)) == 1:
                choices.append((after - before, blockings))
    chosen: dict[Kernel, Blocking] = {}
    allowance = tuning.COMPACT_LOSS * total
    for loss, blockings in sorted(choices, key=lambda choice: choice[0]):
        if (allowance := allowance - loss) >= 0:
            chosen |= blockings
    return chosen


def _groups(grouping: Grouping, kernel: Kernel, blocking: Blocking) -> Groups:
    single = _fixed_form(grouping.kernel, grouping.blocking)
    listed = Loop(end=None, may_be_empty=False, last=0, tail=0)
    loops = tuple(listed if i == grouping.loop else x for i, x in enumerate(single.loops))
    return Groups(grouping, replace(single, loops=loops), _fixed_form(kernel, blocking))


def _loops_to_sift(kernel: Kernel, blocking: Blocking) -> tuple[int, ...]:
    """If a tile adds short rows into its part of a table, the loops over contiguous indices."""
    is_one_of_many = kernel.owners >= tuning.FEWEST_SIFTING_OWNERS
    match kernel.writes[0]:
        case Write(Address(_, _, [Indirection(value)]), _, Combine.ADD) if is_one_of_many:
            index = kernel.operations[value]
        case _:
            return ()
    if not isinstance(index, Address) or index.indirections or kernel.serial is not None:
        return ()
    loops = sorted(kernel.loops_of[value], key=lambda loop: index.strides[loop])
    reach = index.dtype.itemsize
    for loop in loops:
        if index.strides[loop] != reach or loop == kernel.lane:
            return ()
        reach *= kernel.extents[loop]
    row = math.prod(extent for loop, extent in enumerate(kernel.extents) if loop not in loops)
    return tuple(loops) if row <= tuning.LONGEST_SIFTED_ROW * blocking.width else ()


def _loops_to_sort(kernel: Kernel, blocking: Blocking) -> tuple[int, ...]:
    """If a tile adds more long rows to a table than that has, the loops over the indices."""
    match kernel.writes[0]:
        case Write(Address(_, strides, [choice], dtype), _, Combine.ADD) if kernel.serial is None:
            loops = [loop for loop in blocking.order if loop in kernel.loops_of[choice.value]]
        case _:
            return ()
    lane, indices = kernel.lane, math.prod(kernel.extents[loop] for loop in loops)
    if lane is None or {*loops} != {*blocking.order} - {lane} or any(strides[x] for x in loops):
        return ()
    is_long = kernel.extents[lane] >= tuning.SHORTEST_SORTED_ROW * blocking.width
    fewest = tuning.FEWEST_SORTED_PER_ROW * choice.extent * kernel.owners
    is_plain = dtype.kind == "f" and strides[lane] == dtype.itemsize
    is_sorted = is_plain and is_long and fewest <= indices <= tuning.MOST_SORTED_INDICES
    return tuple(reversed(loops)) if is_sorted else ()


def _in_strips(kernel: Kernel, blocking: Blocking) -> Blocking:
    counts = [tuning.SORTED_STRIP if loop == kernel.lane else 1 for loop in sorted(blocking.order)]
    return blocking._replace(counts=tuple(counts), look_aheads=(), reduction_block=None)


def _fixed_form(kernel: Kernel, blocking: Blocking) -> Loops:
    loops = []
    for number, (extent, count) in enumerate(zip(kernel.extents, blocking.counts)):
        unit = _unit(kernel, blocking, number)
        left = extent % (count * unit)
        loops.append(Loop(extent - left, extent == left, -(-left // unit), left % unit))
    return Loops(kernel, blocking, tuple(loops))


def _unit(kernel: Kernel, blocking: Blocking, loop: int) -> int:
    return blocking.width if loop == kernel.lane else 1


def _is_fixed(blocking: Blocking, kernel: Kernel, loop: int) -> bool:
    """Pieces and prefetches are laid out for one extent."""
    is_in_blocks = blocking.reduction_block is not None and loop in kernel.reduced
    return is_in_blocks or bool(blocking.look_aheads)


def _families(blockings: Mapping[Kernel, Blocking], target: Target) -> list[list[Kernel]]:
    families: dict[object, list[Kernel]] = defaultdict(list)
    for kernel, blocking in blockings.items():
        families[_family(kernel, blocking, target)].append(kernel)
    return list(families.values())


def _family(kernel: Kernel, blocking: Blocking, target: Target) -> object:
    """Equal for kernels whose blocks are the same code, the last blocks included."""
    ends: list[object] = []
    for loop, (extent, count) in enumerate(zip(kernel.extents, blocking.counts)):
        unit = _unit(kernel, blocking, loop)
        last_block = -(-extent // unit) % count, 0 if target.has_mask_registers else extent % unit
        ends.append(extent if _is_fixed(blocking, kernel, loop) else last_block)
    code = kernel.lane, kernel.operations, kernel.writes, kernel.serial, kernel.factors
    return code, kernel.owners, blocking._replace(cycles=0), *ends


def _shared_form(
    family: Sequence[Kernel], blocking: Blocking, target: Target
) -> list[tuple[Form, list[int]]]:
    kernel = family[0]
    loops: list[Loop] = []
    sizes: list[list[int]] = [[] for _ in family]
    for number, count in enumerate(blocking.counts):
        extents, unit = [x.extents[number] for x in family], _unit(kernel, blocking, number)
        steps, tails = [-(-x // unit) for x in extents], [x % unit for x in extents]
        last = steps[0] % count or (count if any(tails) else 0)
        ends = [(each - last) * unit for each in steps]
        is_fixed = _is_fixed(blocking, kernel, number)
        is_straight = len(set(ends)) == 1 and ends[0] <= count * unit
        end = ends[0] if is_fixed or is_straight else None
        tail = None if any(tails) and target.has_mask_registers and not is_fixed else tails[0]
        loops.append(Loop(end, 0 in ends, last, tail))
        for own, own_end, own_tail in zip(sizes, ends, tails):
            own += [own_end] * (end is None) + [(1 << (own_tail or unit)) - 1] * (tail is None)
    blank = replace(kernel, extents=(0,) * len(loops))
    form = Loops(blank, blocking._replace(cycles=0), tuple(loops))
    return [(form, own) for own in sizes]
