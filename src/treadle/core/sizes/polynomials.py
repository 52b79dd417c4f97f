"""Integer polynomials in sizes, in a normal form: two that are equal term by term compare equal."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias


class Symbol(NamedTuple):
    """A size that varies, named by where it first appears.

    `call` is the number of a recorded call in its stretch, and `position` counts the sizes among
    that call's arguments.
    """

    call: int
    position: int

    def __str__(self) -> str:
        return f"s{self.call}_{self.position}"


class Quotient(NamedTuple):
    """A floor division that is not known to be exact. Its divisor is positive."""

    dividend: Polynomial
    divisor: Polynomial

    def __str__(self) -> str:
        return f"(({self.dividend}) // ({self.divisor}))"


Atom: TypeAlias = Symbol | Quotient  # A factor that cannot be multiplied out.
Monomial: TypeAlias = tuple[Atom, ...]  # A product. A power repeats its atom.


@dataclass(frozen=True, slots=True)
class Polynomial:
    """A sum of monomials, each with a coefficient that is not zero."""

    terms: tuple[tuple[Monomial, int], ...]

    @staticmethod
    def of(value: int | Atom) -> Polynomial:
        """The polynomial that is just this integer or atom."""
        return _sum([((), value) if isinstance(value, int) else ((value,), 1)])

    @property
    def constant(self) -> int | None:
        """Its value, if that depends on no size."""
        if not self.terms:
            return 0
        (monomial, coefficient), *others = self.terms
        return None if monomial or others else coefficient

    @property
    def symbols(self) -> set[Symbol]:
        """All its symbols, including those inside quotients."""
        found: set[Symbol] = set()
        for atom in self.atoms:
            is_symbol = isinstance(atom, Symbol)
            found |= {atom} if is_symbol else atom.dividend.symbols | atom.divisor.symbols  # type: ignore[arg-type, union-attr]
        return found

    @property
    def atoms(self) -> list[Atom]:
        """The atoms of all its terms, with repeats."""
        return [atom for monomial, _ in self.terms for atom in monomial]

    def __add__(self, other: Polynomial) -> Polynomial:
        return _sum(self.terms + other.terms)

    def __neg__(self) -> Polynomial:
        return Polynomial(tuple([(monomial, -factor) for monomial, factor in self.terms]))

    def __sub__(self, other: Polynomial) -> Polynomial:
        return self + -other

    def __mul__(self, other: Polynomial) -> Polynomial:
        return _sum((_product(x + y), a * b) for x, a in self.terms for y, b in other.terms)

    def __floordiv__(self, divisor: Polynomial) -> Polynomial:
        """The terms that `divisor` divides come out whole, and the rest make a `Quotient`."""
        if self == divisor:
            return Polynomial.of(1)
        if (exact := self._times_constant(divisor)) is not None:
            return Polynomial.of(exact)
        if len(divisor.terms) != 1:
            return self._by_sum(divisor)
        ((atoms, factor),) = divisor.terms
        whole, rest = [], []
        for monomial, coefficient in self.terms:
            if not atoms and not monomial:
                whole.append((monomial, coefficient // factor))
                rest.append((monomial, coefficient % factor))
            elif coefficient % factor == 0 and (left := _without(monomial, atoms)) is not None:
                whole.append((left, coefficient // factor))
            else:
                rest.append((monomial, coefficient))
        remainder = _sum(rest)
        if remainder.constant == 0 or (remainder.constant is not None and not atoms):
            return _sum(whole)
        return _sum(whole) + Polynomial.of(Quotient(remainder, divisor))

    def _times_constant(self, other: Polynomial) -> int | None:
        """The integer by which `other` is multiplied to give this, if there is one."""
        if not self.terms or not other.terms:
            return None
        factor = self.terms[0][1] // other.terms[0][1]
        return factor if other * Polynomial.of(factor) == self else None

    def _by_sum(self, divisor: Polynomial) -> Polynomial:
        """Divides by a polynomial of several terms.

        It looks for an exact result of one term, as in `(b * t - b) // (t - 1)`.
        """
        atoms, factor = max(divisor.terms, key=lambda term: len(term[0]))
        for monomial, coefficient in self.terms:
            if (left := _without(monomial, atoms)) is not None:
                guess = _sum([(left, coefficient // factor)])
                if guess * divisor == self:
                    return guess
        return Polynomial.of(Quotient(self, divisor))

    def evaluate(self, sizes: Mapping[Symbol, Any]) -> Any:
        """Its value for these sizes, which may be anything that has an integer's arithmetic."""
        total = 0
        for monomial, product in self.terms:
            for atom in monomial:
                if isinstance(atom, Symbol):
                    product = product * sizes[atom]
                else:
                    dividend, divisor = (x.evaluate(sizes) for x in atom)
                    product = product * (dividend // divisor)
            total = total + product
        return total

    def replace(self, replacements: Mapping[Atom, Polynomial]) -> Polynomial:
        """Replaces each of these atoms, also where another replacement brings one in."""
        if not replacements:
            return self
        total = Polynomial(())
        for monomial, coefficient in self.terms:
            product = Polynomial.of(coefficient)
            for atom in monomial:
                if atom in replacements:
                    product *= replacements[atom].replace(replacements)
                elif isinstance(atom, Symbol):
                    product *= Polynomial.of(atom)
                else:
                    parts = [x.replace(replacements) for x in atom]
                    is_same = parts == [*atom]
                    divided = Polynomial.of(atom) if is_same else parts[0] // parts[1]
                    product *= divided if is_same else divided.replace(replacements)
            total += product
        return total

    def bounds(self, of_symbol: Callable[[Symbol], tuple[float, float]]) -> tuple[float, float]:
        """A lower and an upper bound on its value, given bounds on each symbol.

        The bounds need not be tight.
        """
        low: float = 0
        high: float = 0
        for monomial, coefficient in self.terms:
            ends: list[float] = [coefficient]
            for atom in monomial:
                own = of_symbol(atom) if isinstance(atom, Symbol) else _bounds(atom, of_symbol)
                # The `and`s make zero times infinity zero, and not NaN.
                ends = [x and y and x * y for x in (min(ends), max(ends)) for y in own]
            low, high = low + min(ends), high + max(ends)
        return low, high

    def without_common_factor(self) -> Polynomial:
        """Divides it by the symbols and the number that all of its terms share."""
        shared = Counter(x for x in self.terms[0][0] if isinstance(x, Symbol))
        for monomial, _ in self.terms:
            shared &= Counter(monomial)  # type: ignore[arg-type]
        factor = math.gcd(*[coefficient for _, coefficient in self.terms])
        return self // _sum([(_product(shared.elements()), factor)])

    def __str__(self) -> str:
        parts = [
            "*".join(map(str, monomial if factor == 1 and monomial else (factor, *monomial)))
            for monomial, factor in self.terms
        ]
        return " + ".join(parts).replace("+ -", "- ") or "0"


def _product(atoms: Iterable[Atom]) -> Monomial:
    # Any fixed order will do, and the hash of integers is the same in every process.
    return tuple(sorted(atoms, key=hash))


def _sum(terms: Iterable[tuple[Monomial, int]]) -> Polynomial:
    totals: dict[Monomial, int] = {}
    for monomial, coefficient in terms:
        totals[monomial] = totals.get(monomial, 0) + coefficient
    kept = [term for term in totals.items() if term[1]]
    return Polynomial(tuple(sorted(kept, key=lambda term: (-len(term[0]), hash(term[0])))))


def _without(monomial: Monomial, atoms: Monomial) -> Monomial | None:
    """The monomial divided by these atoms, or None if it lacks one."""
    left = list(monomial)
    for atom in atoms:
        if atom not in left:
            return None
        left.remove(atom)
    return tuple(left)


def _bounds(
    quotient: Quotient, of_symbol: Callable[[Symbol], tuple[float, float]]
) -> tuple[float, float]:
    (low, high), (least, most) = (x.bounds(of_symbol) for x in quotient)
    least = max(least, 1)

    def divided(x: float, y: float) -> float:
        return x if math.isinf(x) else 0 if math.isinf(y) else x // y

    return divided(low, least if low < 0 else most), divided(high, least) if high >= 0 else 0
