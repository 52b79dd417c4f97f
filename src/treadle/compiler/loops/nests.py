"""Loop nests in index notation: `out[i, j] += left[i, k] * right[k, j]`.

A nest says what to compute at each point of a box of loop variables. It leaves open the order of
the loops, their tiling and the layout of the buffers. A program is a list of nests.

Nests and their expressions never change. They are not frozen, which would make them slow to build.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from treadle.compiler.graph.widening import WIDEN
from treadle.compiler.lazy import lazy
from treadle.core.kinds import is_bfloat16
from treadle.core.primitives import (
    Add,
    Combine,
    Elementwise,
    Maximum,
    Minimum,
    Multiply,
    Primitive,
    Shape,
)

COMBINERS: dict[Combine, Elementwise] = {
    Combine.ADD: Add(),
    Combine.MULTIPLY: Multiply(),
    Combine.MAX: Maximum(),
    Combine.MIN: Minimum(),
}


@dataclass(eq=False)
class Buffer:
    """A block of memory that nests read and write. Its layout is chosen later, by a back end."""

    shape: Shape
    dtype: np.dtype[Any]
    slot: int | None = None  # Where the caller puts its address; None if the program owns it.
    row_major: bool = False  # Someone else reads it, so its layout is not ours to choose.
    per_chunk: bool = False  # The first axis counts chunks of work, each with its own copy.

    @lazy
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(eq=False)
class Axis:
    """Something that an index is made of. Its values lie in `range(extent)`."""

    extent: int


@dataclass(eq=False)
class Var(Axis):
    """A loop variable. The iterations of a serial one must run in order, one at a time."""

    serial: bool = False


@dataclass(eq=False)
class Lookup(Axis):
    """A computed position. Outside its range, a load gives zero and a store does nothing."""

    value: Expr


# The number of the running chunk, as the first index of a `per_chunk` buffer.
CHUNK = Axis(0)


class Index(NamedTuple):
    """`offset` plus the sum of each axis times its coefficient."""

    terms: tuple[tuple[Axis, int], ...] = ()
    offset: int = 0

    @staticmethod
    def of(axis: Axis) -> Index:
        return Index(((axis, 1),))

    def times(self, factor: int) -> Index:
        return Index(tuple((axis, c * factor) for axis, c in self.terms), self.offset * factor)

    def plus(self, other: Index) -> Index:
        return Index(self.terms + other.terms, self.offset + other.offset)


@dataclass
class Access:
    """An element of a buffer: a load in an expression, or the target of a statement.

    Every pass looks accesses up, so each keeps its hash.
    """

    buffer: Buffer
    indices: tuple[Index, ...]
    guards: tuple[Lookup, ...] = ()  # Must be in range too, though they are in no index.

    def __post_init__(self) -> None:
        self.dtype = self.buffer.dtype
        self.axes = [axis for terms, _ in self.indices for axis, _ in terms]
        self.lookups = [axis for axis in (*self.axes, *self.guards) if type(axis) is Lookup]
        self._hash = hash((self.buffer, self.indices))

    def __hash__(self) -> int:
        return self._hash

    @lazy
    def dimension_of(self) -> dict[Axis, int]:
        """The axes that each run over one whole dimension of the buffer, and nothing else."""
        return {
            axis: dimension
            for dimension, (terms, offset) in enumerate(self.indices)
            if len(terms) == 1 and not offset
            for axis, coefficient in terms
            if coefficient == 1 and self.axes.count(axis) == 1
            if axis.extent == self.buffer.shape[dimension]
        }

    @lazy
    def digit_of(self) -> dict[Axis, tuple[int, int]]:
        """Like `dimension_of`, with each axis's step, so also for a dimension that is split."""
        return {
            axis: (dimension, step)
            for dimension, index in enumerate(self.indices)
            for axis, step in index.terms
            if axis in self.dimension_of or self.covers_buffer
        }

    @lazy
    def covers_buffer(self) -> bool:
        """Whether its variables reach every element, each exactly once."""
        for index, size in zip(self.indices, self.buffer.shape):
            if index == Index.of(CHUNK):
                continue
            reach = 1
            for axis, coefficient in sorted(index.terms, key=lambda term: term[1]):
                if coefficient != reach or not isinstance(axis, Var):
                    return False
                reach *= axis.extent
            if reach != size:
                return False
        return not self.guards and len(set(self.axes)) == len(self.axes)

    @lazy
    def nbytes(self) -> int:
        """Roughly how much memory it touches."""
        axes = variables_in(self) - set(self.lookups) if self.lookups else self.axes
        elements = math.prod([axis.extent for axis in axes if axis is not CHUNK])
        return min(elements * self.dtype.itemsize, self.buffer.nbytes)


class Literal(NamedTuple):
    bits: bytes  # Not a number, which would make -0.0 equal 0.0 and NaN differ from itself.
    dtype: np.dtype[Any]

    @staticmethod
    def of(value: float, dtype: np.dtype[Any]) -> Literal:
        return Literal(np.array(value, dtype).tobytes(), dtype)

    @property
    def value(self) -> float:
        return np.frombuffer(self.bits, self.dtype).item()


@dataclass(frozen=True)
class Position:
    """The value of an index."""

    index: Index
    dtype: np.dtype[Any] = field(default=np.dtype(np.int64), init=False)


@dataclass(eq=False, slots=True)
class Apply:
    """An elementwise primitive applied to expressions, or the whole of a host call."""

    primitive: Primitive
    operands: tuple[Expr, ...]
    dtype: np.dtype[Any]


Expr: TypeAlias = Access | Literal | Position | Apply


class Statement(NamedTuple):
    """Combines `value` into `target`. If `fresh`, the whole buffer starts from the identity."""

    target: Access
    value: Expr
    combine: Combine = Combine.SET
    fresh: bool = False
    atomic: bool = False  # Tiles that run at the same time combine into the one buffer.
    is_contraction: bool = False  # It adds a product that nothing else sees, so need not round it.

    @property
    def bfloat16_factors(self) -> list[Access]:
        """The two loads, if it is a contraction of values that are stored as bfloat16."""
        found = map(unwidened, operands_of(self.value)) if self.is_contraction else ()
        loads = [x for x in found if type(x) is Access]
        return loads if len(loads) == 2 else []


@dataclass(eq=False)
class Nest:
    """At each point, every value is computed and then every target written.

    Only elementwise nests have several statements. A nest `on_host` applies one primitive to whole
    buffers, or to runs of flat ones, by calling its NumPy evaluation.
    """

    variables: tuple[Var, ...]
    statements: tuple[Statement, ...]
    source: str = ""
    on_host: bool = False

    @lazy
    def expressions(self) -> list[Expr]:
        """Everything that it evaluates, once each, after its operands."""
        return _evaluated(self.statements, {})

    @lazy
    def reads(self) -> list[Access]:
        return [expr for expr in self.expressions if type(expr) is Access]

    @lazy
    def writes(self) -> list[Access]:
        return [statement.target for statement in self.statements]

    @lazy
    def accesses(self) -> list[Access]:
        return self.reads + self.writes

    @lazy
    def matrices(self) -> list[Buffer]:
        """The buffers that have several dimensions, and so a choice of layouts."""
        return list({x.buffer: None for x in self.accesses if len(x.indices) > 1})

    @lazy
    def points(self) -> int:
        """The number of iterations."""
        return math.prod(variable.extent for variable in self.variables)

    @lazy
    def is_elementwise(self) -> bool:
        """Whether each point sets elements of its own, so that points can run in any order."""
        statement = self.statements[0]
        if self.on_host or statement.combine is not Combine.SET or statement.target.lookups:
            return False
        return all(v in statement.target.axes and not v.serial for v in self.variables)

    def with_statement(self, **changes: Any) -> Nest:
        """A copy in which these fields of its one statement are changed."""
        (statement,) = self.statements
        return self.with_statements((statement._replace(**changes),))

    def with_statements(self, statements: tuple[Statement, ...]) -> Nest:
        """The same loops around other statements."""
        return Nest(self.variables, statements, self.source, self.on_host)

    def followed_by(self, statements: tuple[Statement, ...]) -> Nest:
        """With more statements. Only their own expressions are searched."""
        longer = self.with_statements(self.statements + statements)
        vars(longer)["expressions"] = _evaluated(statements, dict.fromkeys(self.expressions))
        return longer


def unwidened(expr: Expr) -> Expr | None:
    """The bfloat16 that `expr` only makes a float32 of, if that is all it does."""
    if type(expr) is Apply and expr.primitive == WIDEN and is_bfloat16(expr.operands[0].dtype):
        return expr.operands[0]
    return None


def operands_of(expr: Expr) -> Sequence[Expr]:
    """The expressions that this one reads: an operation's operands, or a load's computed rows."""
    if type(expr) is Apply:
        return expr.operands
    return [lookup.value for lookup in expr.lookups] if type(expr) is Access else ()


def _evaluated(statements: Sequence[Statement], found: dict[Expr, None]) -> list[Expr]:
    for statement in statements:
        for lookup in statement.target.lookups:
            _add_after_operands(lookup.value, found)
        _add_after_operands(statement.value, found)
    return list(found)


def _add_after_operands(expr: Expr, found: dict[Expr, None]) -> None:
    if type(expr) is Apply and expr not in found:
        for operand in expr.operands:
            _add_after_operands(operand, found)
    elif type(expr) is Access and expr.lookups and expr not in found:
        for lookup in expr.lookups:
            _add_after_operands(lookup.value, found)
    found[expr] = None


def variables_in(expr: Expr) -> set[Axis]:
    """The axes that an expression's value depends on."""
    found: set[Axis] = set()
    pending, seen = [expr], set()
    while pending:
        expr = pending.pop()
        if isinstance(expr, Access):
            found.update(expr.axes)
        elif isinstance(expr, Position):
            found.update(axis for axis, _ in expr.index.terms)
        seen.add(expr)
        pending += [operand for operand in operands_of(expr) if operand not in seen]
    return found


def structure_of(nest: Nest, axis: Axis | None, traits: Callable[[Buffer], Hashable]) -> Hashable:
    """Equal for nests that differ only in which buffers with equal `traits` they use, and where.

    `axis` is one that the caller singles out. Variables, buffers and expressions are numbered.
    """
    numbers: dict[object, int] = {CHUNK: 0}

    def number(item: object) -> int:
        return numbers.setdefault(item, len(numbers))

    def terms_of(index: Index) -> Hashable:
        return bool(index.offset), *[(number(axis), step) for axis, step in index.terms]

    parts: list[Hashable] = [(number(v), v.extent, v.serial) for v in nest.variables]
    for expr in (*nest.expressions, *nest.writes):
        if isinstance(expr, Apply):
            parts.append((expr.primitive, *map(number, expr.operands)))
        elif isinstance(expr, Access):
            parts += [(number(at), at.extent, number(at.value)) for at in expr.lookups]
            parts.append((number(expr.buffer), traits(expr.buffer), *map(terms_of, expr.indices)))
        else:
            parts.append(terms_of(expr.index) if isinstance(expr, Position) else expr)
        parts.append(number(expr))
    parts += [(number(s.value), s.combine, s.fresh) for s in nest.statements]
    return number(axis), *parts


def rewrite(nest: Nest, renamed: Mapping[Axis, Axis], load: Callable[[Access], Expr]) -> Nest:
    """A copy with variables `renamed`, and then each load replaced by `load` of it."""
    done: dict[Expr, Expr] = {}
    lookups: dict[Lookup, Lookup] = {}

    def new_lookup(lookup: Lookup) -> Lookup:
        return lookups.setdefault(lookup, Lookup(lookup.extent, done[lookup.value]))

    def new_axis(axis: Axis) -> Axis:
        return new_lookup(axis) if isinstance(axis, Lookup) else renamed.get(axis, axis)

    def new_index(index: Index) -> Index:
        return Index(tuple([(new_axis(axis), c) for axis, c in index.terms]), index.offset)

    def new_access(access: Access) -> Access:
        if not access.axes and not access.guards:
            return access
        indices = tuple(map(new_index, access.indices))
        return Access(access.buffer, indices, tuple(map(new_lookup, access.guards)))

    for expr in nest.expressions:
        if isinstance(expr, Access):
            done[expr] = load(new_access(expr))
        elif isinstance(expr, Apply):
            done[expr] = Apply(expr.primitive, tuple([done[x] for x in expr.operands]), expr.dtype)
        else:
            done[expr] = Position(new_index(expr.index)) if isinstance(expr, Position) else expr
    statements = tuple(
        statement._replace(target=new_access(statement.target), value=done[statement.value])
        for statement in nest.statements
    )
    return nest.with_statements(statements)


def reading(nest: Nest, axis: Axis | None, buffers: list[Buffer]) -> tuple[Nest, Axis | None]:
    """The nest with each of its reads taken from another buffer, and what `axis` has become."""
    if buffers == [read.buffer for read in nest.reads]:
        return nest, axis
    remaining = iter(buffers)
    changed = rewrite(nest, {}, lambda read: replace(read, buffer=next(remaining)))
    if isinstance(axis, Lookup):  # It was rebuilt with its operand.
        axis = changed.writes[0].lookups[nest.writes[0].lookups.index(axis)]
    return changed, axis


def on_twins(
    nest: Nest, axis: Axis | None, twins: Mapping[Buffer, Buffer]
) -> tuple[Nest, Axis | None]:
    """Like `reading`, with some buffers replaced where they are written too."""
    if not any(access.buffer in twins for access in nest.accesses):
        return nest, axis
    nest, axis = reading(nest, axis, [twins.get(x.buffer, x.buffer) for x in nest.reads])
    statements = tuple(
        each._replace(target=replace(target, buffer=twins.get(target.buffer, target.buffer)))
        for each, target in zip(nest.statements, nest.writes)
    )
    return nest.with_statements(statements), axis


def whole(buffer: Buffer, variables: tuple[Var, ...]) -> Access:
    """The element of `buffer` that has one variable for each dimension."""
    return Access(buffer, tuple(map(Index.of, variables)))


def identity_fill(nest: Nest) -> Nest:
    """A nest that fills the buffer of a sum, or the running chunk's copy, with the identity."""
    statement = nest.statements[0]
    buffer = statement.target.buffer
    chunk = (Index.of(CHUNK),) * buffer.per_chunk
    variables = tuple(map(Var, buffer.shape[len(chunk) :]))
    identity = Literal.of(statement.combine.identity(buffer.dtype), buffer.dtype)
    target = Access(buffer, chunk + tuple(map(Index.of, variables)))
    return Nest(variables, (Statement(target, identity),), nest.source)
