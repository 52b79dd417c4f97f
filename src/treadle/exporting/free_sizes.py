"""One trace for all the sizes of some axes, and the conditions under which it is right.

The trace's guards are those conditions. But most that say "is not" only rule out a short cut: an
axis of one element broadcasts, and a slice that is as long as its axis is dropped. So the function
is also traced where such a guard fails, and if the two traces agree there, the guard is not needed.
"""

from __future__ import annotations

import contextlib
import itertools
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from treadle.core.primitives import TensorType
from treadle.core.sizes import SMALLEST_VARYING, Assumptions, Guard, Polynomial, Symbol
from treadle.core.sizes.assumptions import Relation
from treadle.exporting.agreement import agree
from treadle.exporting.function import Capture, Function
from treadle.exporting.guards import holds, lone_symbol, near_root, normalised, simplified, widened
from treadle.exporting.symbolic import ExportAssumptions, NotFree, with_symbols

MOST_FREE_SIZES = 6  # Each may be 0, 1 or larger, and all of those combinations are traced.
MOST_SPECIAL_CASES = 2000  # Any further ones are ruled out unseen.
# Sizes to trace at, as multiples of the example's plus an offset. The first that is not a
# coincidence, such as a batch as large as a layer's width, is used. The multiples are for
# a model that needs sizes which divide evenly.
SAMPLES = (*((1, offset) for offset in (1, 0, -1, 2, 3, 5)), *((times, 0) for times in range(2, 9)))
MOST_SEARCHED = 64  # A guard that is not linear is tested for failure at sizes below this.

# What a function raises for arguments of a shape that it does not take.
_REFUSALS = (ArithmeticError, AssertionError, LookupError, RuntimeError, TypeError, ValueError)

Sizes: TypeAlias = dict[Symbol, int]
Place: TypeAlias = tuple[int, int]  # An argument's number, and one of its axes.
Condition: TypeAlias = tuple[Guard, ...]  # It is met if any of these holds.


class _Trace(NamedTuple):
    capture: Capture
    assumptions: ExportAssumptions
    sizes: Sizes


class FreeSizes:
    """The function with a symbol for each group of `places`. It raises `NotFree` if it must.

    `capture` is right wherever all `conditions` are met. If `flat`, an output may have another
    shape there, with the same elements. Sizes below `least` are not looked at.
    """

    capture: Capture
    conditions: list[Condition]

    def __init__(
        self,
        function: Function,
        places: Sequence[Sequence[Place]],
        flat: bool = False,
        least: int = 0,
    ) -> None:
        if len(places) > MOST_FREE_SIZES:
            raise NotFree(f"at most {MOST_FREE_SIZES} sizes can be free")
        self._function, self._flat, self._least = function, flat, least
        self.places = {Symbol(0, position): each for position, each in enumerate(places)}
        firsts = {symbol: each[0] for symbol, each in self.places.items()}
        example = {x: function.types[number].shape[axis] for x, (number, axis) in firsts.items()}
        self._special_cases = itertools.count()
        self._generalise(example)

    def accepts(self, sizes: Sizes) -> bool:
        """Whether all the conditions are met."""
        return all(any(holds(x, sizes) for x in condition) for condition in self.conditions)

    def excludes_needlessly(self, condition: Condition) -> bool:
        """Whether the function itself takes a size, other than 0, that this condition rules out."""
        sizes = next(self._failing(condition, self._general, least=1), None)
        with contextlib.suppress(NotFree):
            return sizes is not None and bool(self._captured(sizes))
        return False

    def _types(self, sizes: Mapping[Symbol, Any]) -> list[TensorType]:
        shapes = [list(type_.shape) for type_ in self._function.types]
        for symbol, places in self.places.items():
            for number, axis in places:
                shapes[number][axis] = sizes[symbol]
        return [TensorType(tuple(x), old.dtype) for x, old in zip(shapes, self._function.types)]

    def _captured(self, sizes: Mapping[Symbol, Any]) -> Capture:
        try:
            with warnings.catch_warnings(action="ignore"):  # Nobody asked for these sizes.
                return self._function.capture(self._types(sizes))
        except _REFUSALS as error:
            raise NotFree(f"it fails at another size ({error})") from error

    def _traced(self, sizes: Sizes, symbols: Collection[Symbol]) -> _Trace:
        return _Trace(*with_symbols(self._captured, sizes, symbols), sizes)

    def _generalise(self, example: Sizes) -> None:
        """Finds a trace near the example's sizes that has not fixed any of them."""
        tried = dict.fromkeys(example, 0)  # How far through the samples each size is.
        suspects: Iterable[Symbol] = example
        failures: list[NotFree] = []
        while max(tried.values()) < len(SAMPLES):
            sizes = {
                x: max(example[x], 1) * SAMPLES[i][0] + SAMPLES[i][1] for x, i in tried.items()
            }
            values = list(sizes.values())
            unfit = [
                symbol
                for i, (symbol, value) in enumerate(sizes.items())
                if value < SMALLEST_VARYING or value in values[:i]
            ]
            try:
                if not unfit:
                    trace = self._traced(sizes, sizes)
                    if not (unfit := _fixed_symbols(trace.assumptions)):
                        return self._adopt(trace, example)
                    failures.append(NotFree("it does other operations at each size"))
                    suspects = unfit
            except NotFree as failure:
                failures.append(failure)
            for symbol in unfit or suspects:
                tried[symbol] += 1
        raise failures[0]

    def _adopt(self, trace: _Trace, example: Sizes) -> None:
        """Makes it the general trace, unless it is wrong at its own sizes or at the example's."""
        real = self._captured(trace.sizes)  # Code can tell a symbol from an integer by its class.
        if not agree(self._function, trace.capture, real, trace.sizes):
            raise NotFree("it does other operations when a size is not a Python integer")
        self._general, self.capture = trace, trace.capture
        found = dict.fromkeys(self._conditions_of(trace, (), set()))
        self.conditions = [x for x in found if not any(set(other) < set(x) for other in found)]
        if min(example.values()) >= self._least and not self.accepts(example):
            raise NotFree("it does other operations at the example's size than at the next")

    def _conditions_of(
        self, trace: _Trace, elsewhere: Condition, settled: set[Guard]
    ) -> Iterator[Condition]:
        """Those for the sizes at which no guard in `elsewhere` holds, and all `settled` ones do."""
        defining = {x for guard in elsewhere for x in (guard.polynomial, -guard.polynomial)}
        guards = [
            x
            for x in simplified(trace.assumptions.guards)
            if x.polynomial not in defining or x.relation is not Relation.EQUAL
        ]
        bounds = [x for x in guards if x.relation is not Relation.UNEQUAL]
        small = [
            Guard(Polynomial.of(symbol) - Polynomial.of(size), Relation.UNEQUAL)
            for symbol in trace.assumptions.values
            if symbol not in trace.assumptions.replacements
            for size in range(self._least, SMALLEST_VARYING)
        ]
        settled = set(settled)
        for guard in dict.fromkeys([*small, *guards]):
            if guard in settled:
                continue
            if guard.relation is Relation.UNEQUAL:
                yield from self._conditions_around(trace, (*elsewhere, guard), bounds, settled)
            else:
                yield from self._conditions_up_to(trace, (*elsewhere, guard), settled)
            settled.add(guard)

    def _conditions_around(
        self, trace: _Trace, condition: Condition, bounds: list[Guard], settled: set[Guard]
    ) -> Iterator[Condition]:
        """What is left of a condition that ends with an "is not"."""
        guard = condition[-1]
        symbol = lone_symbol(guard)
        least = self._least if symbol else SMALLEST_VARYING
        failing = list(
            itertools.islice(self._failing(condition, trace, least), 1 if symbol else MOST_SEARCHED)
        )
        own = [x for x in bounds if x.polynomial.symbols == {symbol}]
        if symbol and failing and not all(holds(x, failing[0]) for x in own):
            return  # That size is ruled out already.
        inside = [sizes for sizes in failing if all(holds(x, sizes) for x in bounds)]
        if inside and (special := self._agreeing(trace, inside[0], symbol, by_results=True)):
            yield from self._conditions_of(special, condition, settled)
        else:
            yield condition

    def _conditions_up_to(
        self, trace: _Trace, condition: Condition, settled: set[Guard]
    ) -> Iterator[Condition]:
        """The same for a bound. The size just past it is often as good, as for `min(size, 512)`."""
        *elsewhere, guard = condition
        wider = widened(guard)
        edge = (*elsewhere, normalised(Guard(wider.polynomial, Relation.UNEQUAL)))
        sizes = next(self._failing(edge, trace, SMALLEST_VARYING), None) if wider != guard else None
        # Results would not tell: `x[:100].max()` is nearly always `x.max()` at 101 rows.
        if sizes and (
            special := self._agreeing(trace, sizes, lone_symbol(guard), by_results=False)
        ):
            yield (*elsewhere, wider)
            yield from self._conditions_of(special, edge, settled)
        else:
            yield condition

    def _agreeing(
        self, outer: _Trace, sizes: Sizes, fixed: Symbol | None, by_results: bool
    ) -> _Trace | None:
        """The trace at these sizes, one more of them `fixed`, if the general one is right there."""
        if next(self._special_cases) >= MOST_SPECIAL_CASES:
            return None
        try:
            special = self._traced(sizes, outer.assumptions.values.keys() - {fixed})
        except NotFree:
            return None
        # Where the user's code takes another branch, results on made-up inputs prove nothing.
        by_results &= all(holds(x, sizes) for x in self._general.assumptions.branches)
        pair = self.capture, special.capture
        is_right = agree(self._function, *pair, sizes, flat=self._flat, by_results=by_results)
        return special if is_right else None

    def _failing(self, condition: Condition, trace: _Trace, least: int) -> Iterator[Sizes]:
        """Sizes near the trace's at which the condition is not met."""
        start, (*others, last) = trace.sizes, condition
        for guard in others:
            if holds(guard, start):
                start = next(self._failing((guard,), trace._replace(sizes=start), least), start)
        replaced = start.keys() & trace.assumptions.replacements.keys()
        following = {x: trace.assumptions.resolve(Polynomial.of(x)) for x in replaced}
        symbols = sorted(last.polynomial.symbols, reverse=True)
        lines = ({x: size} for x in symbols for size in near_root(last.polynomial, x, start))
        grid = itertools.product(range(least, MOST_SEARCHED), repeat=min(len(symbols), 2))
        for changes in itertools.chain(lines, (dict(zip(symbols, each)) for each in grid)):
            sizes = start | changes
            sizes |= {x: value.evaluate(sizes) for x, value in following.items()}
            if min(changes.values()) >= least and not any(holds(x, sizes) for x in condition):
                yield sizes


def first_axes(types: Sequence[TensorType]) -> list[Place]:
    """The rows: the first axis of the first argument that has one, and of all with as many."""
    rows = {number: type_.shape[0] for number, type_ in enumerate(types) if type_.shape}
    return [(number, 0) for number, size in rows.items() if size == rows[min(rows)]]


def _fixed_symbols(assumptions: Assumptions) -> list[Symbol]:
    """Those that an equality has replaced. A remainder of zero fixes none."""
    fixed = [Polynomial.of(atom).symbols for atom in assumptions.replacements]
    for polynomial, relation in assumptions.guards:
        if relation is Relation.EQUAL and all(isinstance(x, Symbol) for x in polynomial.atoms):
            fixed.append({max(polynomial.symbols)})
    return sorted(set().union(*fixed))
