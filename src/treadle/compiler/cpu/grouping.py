"""Sorts the rows of a product whose matrix each row picks from a few, as in a mixture of experts.

Row by row, every multiply-add needs a load of its own, and the gradient's a store too. The rows
that pick one matrix make an ordinary product, which keeps a block of results in registers. So the
kernel lists the rows of each matrix in turn, and its loop over rows goes through that list.
"""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import NamedTuple

from treadle.compiler.cpu.blocking import Blocking, block
from treadle.compiler.cpu.target import Target
from treadle.compiler.loops.kernels import Address, Compute, Indirection, Kernel, inputs_of
from treadle.compiler.loops.nests import Literal
from treadle.compiler.schedule import tuning
from treadle.core.primitives import Combine, Multiply


class Grouping(NamedTuple):
    loop: int  # Over the rows.
    choice: Indirection  # Which matrix a row picks.
    pointer: int  # To the matrices.
    kernel: Kernel  # For one matrix.
    blocking: Blocking
    cycles: float


def cycles_of(kernel: Kernel, target: Target) -> float:
    """What a kernel takes, with its rows grouped if that is quicker."""
    return (grouped(kernel, target) or block(kernel, target)).cycles


def grouped(kernel: Kernel, target: Target) -> Grouping | None:
    """How to run the kernel a matrix at a time, if that is possible and quicker."""
    value = kernel.operations[kernel.writes[0].value]
    is_product = isinstance(value, Compute) and isinstance(value.primitive, Multiply)
    is_sum = kernel.writes[0].combine is Combine.ADD and kernel.serial is None
    return _grouped(kernel, target) if is_product and is_sum else None


@functools.lru_cache(maxsize=1024)
def _grouped(kernel: Kernel, target: Target) -> Grouping | None:
    (write,) = kernel.writes
    addresses = [x for x in (*kernel.operations, write.address) if isinstance(x, Address)]
    match [address for address in addresses if address.indirections]:
        case [Address(pointer, strides, [Indirection(from_first_row=False) as choice])]:
            loops = kernel.loops_of[choice.value]
        case _:
            return None
    if len(loops) != 1 or kernel.lane in (None, *loops) or strides[loops[0]]:
        return None
    (loop,) = loops
    rows, is_shared = kernel.extents[loop], [x.pointer for x in addresses].count(pointer) > 1
    if is_shared or not tuning.FEWEST_ROWS_IN_GROUP * choice.extent <= rows <= tuning.MOST_GROUPED:
        return None
    # A last block of rows repeats a row, which is harmless only where results replace old values.
    if not (write.address.indirections or (write.fresh and write.address.strides[loop])):
        return None

    usual_rows = rows // choice.extent
    planned_rows = usual_rows if write.address.indirections else tuning.LONGEST_GROUP_BLOCK
    single = _for_one_matrix(kernel, loop, planned_rows)
    blocking = block(single, target)
    if loop in single.reduced:
        if len(single.reduced) > 1:
            return None
        blocking = blocking._replace(counts=_with(blocking.counts, loop, 1), reduction_block=None)
    repeated_rows = (blocking.counts[loop] - 1) / 2
    each = blocking.cycles * (usual_rows + repeated_rows) / planned_rows
    cycles = choice.extent * (each + rows * tuning.LISTING_CYCLES)
    if cycles < block(kernel, target).cycles:
        return Grouping(loop, choice, pointer, single, blocking, cycles)
    return None


def _for_one_matrix(kernel: Kernel, loop: int, rows: int) -> Kernel:
    """The kernel without its computed position, or any operation that only served for that."""
    (write,) = kernel.writes
    operations = [
        x._replace(indirections=()) if isinstance(x, Address) else x for x in kernel.operations
    ]
    needed = {write.value}
    for number in reversed(range(len(operations))):
        if number in needed:
            needed.update(inputs_of(operations[number]))
        else:
            operations[number] = Literal.of(0, write.address.dtype)
    if write.address.indirections:
        write = write._replace(address=write.address._replace(indirections=()), fresh=False)
    extents = _with(kernel.extents, loop, rows)
    return replace(kernel, extents=extents, operations=tuple(operations), writes=(write,))


def _with(numbers: tuple[int, ...], position: int, number: int) -> tuple[int, ...]:
    return (*numbers[:position], number, *numbers[position + 1 :])
