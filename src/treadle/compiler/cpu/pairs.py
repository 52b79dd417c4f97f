"""Takes a sum of bfloat16 products two terms at a time, where the processor can.

Its instruction multiplies pairs: 32-bit words that hold two neighbours along the summed axis. So
one variable of the contraction is `Paired`, and its kernel is that of a float32 product of half the
length. An operand that is contiguous along that variable is already in pairs. Any other gets a copy
whose layout interleaves them, as it would get a transposed one. Along an odd length, each operand
is first copied into a buffer that is one zero longer.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from treadle.compiler.codegen.pairs import PAIR, DotPairs, Interleave
from treadle.compiler.codegen.values import FLOAT32
from treadle.compiler.cpu.layouts import Layouts
from treadle.compiler.loops import kernels
from treadle.compiler.loops.kernels import Argument, Kernel, Strides
from treadle.compiler.loops.nests import (
    Access,
    Apply,
    Axis,
    Buffer,
    Expr,
    Index,
    Nest,
    Var,
    rewrite,
    variables_in,
)
from treadle.compiler.schedule.regions import Region, Schedule


@dataclass(eq=False)
class Paired(Var):
    """A variable whose loop takes two iterations at once. A copy's has no instruction."""

    instruction: str = ""
    is_ragged: bool = False  # Its last pair may lack a value, so its operands end with a zero.


def pair_up(schedule: Schedule, instruction: str) -> Schedule:
    """Gives each contraction of bfloat16 a `Paired` variable, if one of its variables can be."""

    def paired(region: Region) -> Region:
        nests = (_with_pairs(*each, region, instruction) for each in region.nests.items())
        return replace(region, nests=dict(nests))

    return replace(schedule, phases=[list(map(paired, phase)) for phase in schedule.phases])


def _with_pairs(
    nest: Nest, axis: Axis | None, region: Region, instruction: str
) -> tuple[Nest, Axis | None]:
    statement = nest.statements[0]
    if not (factors := statement.bfloat16_factors) or statement.target.lookups:
        return nest, axis

    def length(variable: Var) -> int:
        return region.tiling.tile if variable is axis else variable.extent

    def is_ragged(variable: Var) -> bool:
        return bool(variable.extent % 2 or length(variable) % 2)

    candidates = [
        variable
        for variable in reversed(nest.variables)
        if variable not in statement.target.axes
        if all(_is_worth_pairing(nest, x, variable, is_ragged(variable)) for x in factors)
    ]
    if not candidates:
        return nest, axis
    old = max(candidates, key=lambda variable: (not is_ragged(variable), length(variable)))
    new = Paired(old.extent, instruction=instruction, is_ragged=is_ragged(old))
    variables = tuple(new if variable is old else variable for variable in nest.variables)
    renamed = rewrite(nest, {old: new}, lambda read: read)
    return replace(renamed, variables=variables), new if axis is old else axis


def _is_worth_pairing(nest: Nest, factor: Access, variable: Var, is_ragged: bool) -> bool:
    """A copy does not pay if each element is read only once, as in a product with a vector."""
    dimension = paired_dimension(factor, variable)
    is_reused = nest.points * factor.dtype.itemsize > factor.nbytes
    if dimension is None or is_ragged:
        return dimension is not None and is_reused and variable in factor.dimension_of
    return is_reused or dimension == len(factor.indices) - 1


def paired_variable(nest: Nest) -> Paired | None:
    return next((variable for variable in nest.variables if type(variable) is Paired), None)


def paired_dimension(access: Access, variable: Var | None) -> int | None:
    """The dimension in which each even value of `variable` starts a pair, if there is one."""
    if variable is None or access.axes.count(variable) != 1:
        return None
    if any(variable in variables_in(lookup.value) for lookup in access.lookups):
        return None
    for dimension, (terms, offset) in enumerate(access.indices):
        if (variable, 1) in terms:
            steps = [step for axis, step in terms if axis is not variable]
            is_even = not any(x % 2 for x in (*steps, offset, access.buffer.shape[dimension]))
            return dimension if is_even or variable in access.dimension_of else None
    return None


def specialise(
    nest: Nest,
    row_axis: Axis | None,
    rows: int,
    lane: Var | None,
    layouts: Layouts,
    wanted: dict[Access, int | None] | None = None,
) -> tuple[Kernel, list[Argument]]:
    """`kernels.specialise`, of a nest that may have a `Paired` variable.

    With `wanted`, it is as if each access had that dimension innermost, and its pairs interleaved.
    """

    def strides(access: Access, paired: int | None = None) -> Strides:
        return layouts.strides(access.buffer, wanted[access] if wanted else None, paired)

    if (old := paired_variable(nest)) is None:
        return kernels.specialise(nest, row_axis, rows, lane, strides)
    halving = _Halving(old, layouts, strides, is_packed=wanted is not None)
    halved, new = halving.nest(nest), halving.new
    kernel, arguments = kernels.specialise(
        halved,
        new if row_axis is old else row_axis,
        (rows + 1) // 2 if row_axis is old else rows,
        new if lane is old else lane,
        lambda access: halving.strides.get(access) or strides(access),
    )
    return kernel, [
        Argument(halving.buffers.get(buffer, buffer), offset, per_row // (1 + (row_axis is old)), n)
        for buffer, offset, per_row, n in arguments
    ]


class _Halving:
    """Rewrites a contraction or a copy as one that loads pairs, with half as many iterations."""

    def __init__(
        self, old: Paired, layouts: Layouts, strides_of: Callable[..., Strides], is_packed: bool
    ) -> None:
        self.old, self.new = old, Var((old.extent + 1) // 2)
        self.layouts, self.strides_of, self.is_packed = layouts, strides_of, is_packed
        self.strides: dict[Access, Strides] = {}  # Of the new accesses.
        self.buffers: dict[Buffer, Buffer] = {}  # What each buffer of pairs stands for.

    def nest(self, nest: Nest) -> Nest:
        (statement,) = nest.statements
        if factors := statement.bfloat16_factors:
            value = Apply(DotPairs(self.old.instruction), tuple(map(self.pair, factors)), FLOAT32)
            halved = nest.with_statement(value=value)
        else:
            assert isinstance(statement.value, Access)
            target, source = self.pair(statement.target), self.pair(statement.value)
            halved = nest.with_statement(target=target, value=source)
        variables = [self.new if variable is self.old else variable for variable in nest.variables]
        return replace(halved, variables=tuple(variables))

    def pair(self, access: Access) -> Expr:
        buffer, dimension = access.buffer, paired_dimension(access, self.old)
        assert dimension is not None
        strides = self.strides_of(access, dimension if self.is_packed else None)

        def at(buffer: Buffer, shift: int) -> Access:
            terms, offset = access.indices[dimension]
            terms = tuple((self.new, 2) if term[0] is self.old else term for term in terms)
            indices = list(access.indices)
            indices[dimension] = Index(terms, offset + shift)
            self.strides[moved := Access(buffer, tuple(indices), access.guards)] = strides
            return moved

        is_interleaved = self.is_packed or self.layouts.paired.get(buffer) == dimension
        if not is_interleaved and strides[dimension] != buffer.dtype.itemsize:
            return Apply(Interleave(), (at(buffer, 0), at(buffer, 1)), PAIR)
        pairs = replace(buffer, dtype=PAIR)
        self.buffers[pairs] = buffer
        return at(pairs, 0)
