"""What a trace has taken for granted about the sizes that vary in it."""

from __future__ import annotations

import enum
import functools
import itertools
import math
import operator
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple, SupportsIndex

import numpy as np

from treadle.core.sizes.polynomials import Atom, Polynomial, Symbol

# Smaller sizes broadcast, or are empty, so each has a trace of its own.
SMALLEST_VARYING = 2


class Relation(enum.Enum):
    """How a polynomial compares with zero."""

    EQUAL = "=="
    UNEQUAL = "!="
    AT_LEAST = ">="


class Guard(NamedTuple):
    """A condition that other sizes must meet to share a trace."""

    polynomial: Polynomial
    relation: Relation

    def holds(self, sizes: Mapping[Symbol, int]) -> bool:
        """Whether these sizes meet the condition."""
        value: int = self.polynomial.evaluate(sizes)
        if self.relation is Relation.AT_LEAST:
            return value >= 0
        return (value == 0) == (self.relation is Relation.EQUAL)

    def __str__(self) -> str:
        return f"{self.polynomial} {self.relation.value} 0"


class Assumptions:
    """Answers questions about sizes from their values in the traced call, and guards each answer.

    An equality also replaces one of its symbols from then on. So `x.view(b, -1)` ends up with the
    very size of `x`, although `b` arrived as an integer of its own.
    """

    def __init__(self) -> None:
        self.values: dict[Symbol, int] = {}
        self.guards: dict[Guard, None] = {}  # In the order that they must be checked.
        self.replacements: dict[Atom, Polynomial] = {}
        # The guards of an earlier trace of the same call. This one then makes no other guesses.
        self.followed: Collection[Guard] | None = None

    def declare(self, symbol: Symbol, value: int) -> Polynomial:
        """Adds a symbol. If an earlier one has its value, they are taken to be one size."""
        twins = [other for other, known in self.values.items() if known == value]
        self.values[symbol] = value
        any(self._guess(Polynomial.of(symbol), Polynomial.of(twin)) for twin in twins)
        return Polynomial.of(symbol)

    def _guess(self, first: Polynomial, second: Polynomial) -> bool:
        """Whether two sizes are equal in the traced call, in which case they become one size.

        While it follows an earlier trace, it joins only the sizes that that trace joined.
        """
        difference = self.resolve(first - second)
        if self.followed is None or difference.constant is not None:
            return self.is_zero(difference)
        guard = Guard(difference.without_common_factor(), Relation.EQUAL)
        return guard in self.followed and self.is_zero(difference)

    def resolve(self, polynomial: Polynomial) -> Polynomial:
        """The simplest form of a polynomial under the equalities so far."""
        return polynomial.replace(self.replacements)

    def resolver(self) -> Callable[[Polynomial], Polynomial]:
        """A copy of `resolve` that knows only the equalities so far.

        A graph needs this, since it must not rely on the guards of later calls.
        """
        return functools.partial(Polynomial.replace, replacements=dict(self.replacements))

    def bounds(self, polynomial: Polynomial) -> tuple[float, float]:
        """A lower and an upper bound on a polynomial, whatever the varying sizes are."""
        return polynomial.bounds(lambda symbol: (SMALLEST_VARYING, math.inf))

    def is_zero(self, polynomial: Polynomial) -> bool:
        """Whether it is zero in the traced call. Adds a guard, unless its bounds decide."""
        if (polynomial := self.resolve(polynomial)).constant is None:
            polynomial = polynomial.without_common_factor()
        low, high = self.bounds(polynomial)
        if low > 0 or high < 0 or low == high:
            return low == high == 0
        if polynomial.evaluate(self.values):
            self.guards[Guard(polynomial, Relation.UNEQUAL)] = None
            return False
        self.guards[Guard(polynomial, Relation.EQUAL)] = None
        self._solve(polynomial)
        return True

    def is_negative(self, polynomial: Polynomial) -> bool:
        """Whether it is negative in the traced call. Adds a guard, unless its bounds decide."""
        low, high = self.bounds(polynomial := self.resolve(polynomial))
        if low >= 0 or high < 0:
            return high < 0
        answer: bool = polynomial.evaluate(self.values) < 0
        known = Polynomial.of(-1) - polynomial if answer else polynomial
        self.guards[Guard(known, Relation.AT_LEAST)] = None
        return answer

    def pin(self, polynomial: Polynomial) -> int:
        """Returns a polynomial's value in the traced call, and guards that it keeps that value."""
        value: int = polynomial.evaluate(self.values)
        self.is_zero(polynomial - Polynomial.of(value))
        return value

    def spell(self, polynomial: Polynomial) -> str:
        """A polynomial's value as text. It is pinned, since later calls may share a message."""
        return str(self.pin(polynomial))

    def hash_of(self, polynomial: Polynomial) -> int:
        """A size's hash. It differs between traces, since a cache hit would leave no guards."""
        return hash((polynomial, id(self)))

    def passes_for_int(self) -> bool:
        """Whether the code that is asking should take a symbolic size for an `int`."""
        return False

    def as_array(self, size: SupportsIndex, dtype: Any) -> np.ndarray:
        """Converts a size to a NumPy array, which pins it."""
        return np.array(operator.index(size), dtype)

    def divide(self, dividend: Polynomial, divisor: Polynomial) -> Polynomial:
        """Floor division, by a divisor that is positive."""
        dividend, divisor = self.resolve(dividend), self.resolve(divisor)
        is_exact = (dividend // divisor) * divisor == dividend
        if not is_exact and len(dividend.terms) == 1 and divisor.constant is None:
            # In `x.view(b * t, -1)` the divisor is a product of some of the dividend's sizes.
            (atoms, _), wanted = dividend.terms[0], divisor.evaluate(self.values)
            for count in range(len(atoms), 0, -1):  # Fewer would fit too, wherever one divides.
                for chosen in itertools.combinations(atoms, count):
                    product = math.prod(map(Polynomial.of, chosen), start=Polynomial.of(1))
                    factor, rest = divmod(wanted, product.evaluate(self.values) or wanted + 1)
                    product *= Polynomial.of(factor)
                    divides = not rest and (dividend // product) * product == dividend
                    if divides and self._guess(divisor, product):
                        return dividend // product
        return dividend // divisor

    def _solve(self, zero: Polynomial) -> None:
        """Solves `zero == 0` for its newest possible atom, and notes that as a replacement."""
        alone = [(x[0], factor) for x, factor in zero.terms if len(x) == 1 and abs(factor) == 1]
        for atom, factor in sorted(alone, key=lambda pair: _age(pair[0]), reverse=True):
            rest = Polynomial.of(atom) - zero * Polynomial.of(factor)
            if rest.replace({atom: Polynomial.of(1)}) == rest:
                self.replacements[atom] = rest
                return


def _age(atom: Atom) -> tuple[bool, Symbol]:
    """A sort key that is greater for newer atoms. A quotient is newer than any symbol."""
    return not isinstance(atom, Symbol), max(Polynomial.of(atom).symbols)
