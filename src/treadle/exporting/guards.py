"""Reasoning about a trace's guards: where one fails, and what it comes down to."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterable, Mapping

from treadle.core.sizes import SMALLEST_VARYING, Guard, Polynomial, Quotient, Symbol
from treadle.core.sizes.assumptions import Relation

MOST_SOLVED = 1 << 10  # A guard with quotients is solved by trying up to so many sizes.
MAX_KEPT = 1024


def holds(guard: Guard, sizes: Mapping[Symbol, int]) -> bool:
    """One that divides by zero does not."""
    with contextlib.suppress(ZeroDivisionError):
        return guard.holds(sizes)
    return False


def lone_symbol(guard: Guard) -> Symbol | None:
    """The symbol, if the guard only compares one with a constant."""
    match guard.polynomial.terms:
        case [((Symbol() as symbol,), 1 | -1)] | [((Symbol() as symbol,), 1 | -1), ((), _)]:
            return symbol
    return None


def normalised(guard: Guard) -> Guard:
    """An "is not" with a positive first term, so that equal ones are found equal."""
    is_negated = guard.relation is Relation.UNEQUAL and guard.polynomial.terms[0][1] < 0
    return Guard(-guard.polynomial, guard.relation) if is_negated else guard


def widened(guard: Guard) -> Guard:
    """A bound on one symbol, moved to take in one more size. Any other guard stays as it is."""
    is_bound = guard.relation is Relation.AT_LEAST and lone_symbol(guard)
    return Guard(guard.polynomial + Polynomial.of(1), guard.relation) if is_bound else guard


def near_root(polynomial: Polynomial, symbol: Symbol, sizes: Mapping[Symbol, int]) -> list[int]:
    """The sizes around the one at which it would be zero, if it were linear in `symbol`."""
    with contextlib.suppress(ZeroDivisionError):
        here = sizes[symbol]
        value, further = (polynomial.evaluate({**sizes, symbol: x}) for x in (here, here + 1))
        root = here - value // (further - value)
        return [root, root - 1, root + 1]
    return []


def simplified(guards: Iterable[Guard]) -> list[Guard]:
    """Guards that say the same of sizes from 2 up, with only the tightest bounds on each symbol."""
    found = dict.fromkeys(normalised(each) for guard in guards for each in _solved(guard))
    tightest: dict[object, Guard] = {}
    for guard in found:
        is_bound = guard.relation is Relation.AT_LEAST and lone_symbol(guard)
        other = tightest.setdefault(key := guard.polynomial.terms[0] if is_bound else guard, guard)
        if is_bound and ((guard.polynomial - other.polynomial).constant or 0) < 0:
            tightest[key] = guard
    return list(tightest.values())


@functools.lru_cache(MAX_KEPT)
def _solved(guard: Guard) -> list[Guard]:
    """The same as comparisons with constants, for a guard such as `(n - 1) // 2 >= 3`.

    Strided layers leave many of these. Its polynomial grows by the same amount in each period, so
    once a whole period is on the side that it grows toward, all later sizes are.
    """
    polynomial, relation = guard
    (symbol, *others), period = polynomial.symbols, _period(polynomial)
    if (
        others
        or not period
        or period > MOST_SOLVED
        or relation is Relation.EQUAL
        or lone_symbol(guard)
    ):
        return [guard]
    slope = polynomial.evaluate({symbol: period}) - polynomial.evaluate({symbol: 0})
    sizes = range(SMALLEST_VARYING, MOST_SOLVED + period)
    failing = [size for size in sizes if not guard.holds({symbol: size})]
    is_settled = all(polynomial.evaluate({symbol: x}) * slope > 0 for x in sizes[-period:])
    size = Polynomial.of(symbol)
    if not failing and (is_settled or not slope):
        return []
    if is_settled and failing == [*sizes[: len(failing)]] and relation is Relation.AT_LEAST:
        return [Guard(size - Polynomial.of(failing[-1] + 1), relation)]
    if is_settled and failing == [*sizes[-len(failing) :]]:
        return [Guard(Polynomial.of(failing[0] - 1) - size, Relation.AT_LEAST)]
    if is_settled and relation is Relation.UNEQUAL:
        return [Guard(size - Polynomial.of(x), relation) for x in failing]
    return [guard]


def _period(polynomial: Polynomial) -> int:
    """The step in its symbol after which its remainders repeat, or 0 if it is not linear."""
    periods = [1]
    for monomial, _ in polynomial.terms:
        match monomial:
            case () | (Symbol(),):
                pass
            case (Quotient(dividend, divisor),) if divisor.constant:
                periods.append(_period(dividend) * divisor.constant)
            case _:
                return 0
    return math.lcm(*periods)
