"""Floats that are inputs of a program: hyperparameters, and any other that was seen to vary.

Users' code always sees real floats. These stand-ins go only to the library's recorded functions,
while one is traced. Arithmetic on them joins the graph, in float64 like Python's. Whatever else
looks at one leaves a condition, which later calls must meet to share the trace.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from treadle.core.symbolic import SymbolicFloat

if TYPE_CHECKING:
    from treadle.core.tensor import Tensor

Formula = Callable[[Sequence[float]], Any]  # A function of one call's floats.


class Condition(NamedTuple):
    """What a trace assumed: `test(floats)` gives `outcome`. It reads the floats in `positions`."""

    test: Formula
    outcome: object
    positions: frozenset[int]
    asks_only_if_zero: bool

    def holds(self, floats: Sequence[float]) -> bool:
        """Whether another call's floats give the same outcome."""
        try:
            return bool(self.test(floats) == self.outcome)
        except ArithmeticError:
            return False


class Call(NamedTuple):
    """The floats of the call that is being traced, which start at `first` among its stretch's."""

    floats: Sequence[float]
    first: int
    conditions: list[Condition]


def _arithmetic(function: Callable[..., Any], is_reflected: bool = False) -> Callable[..., Any]:
    def method(self: RuntimeFloat, *others: Any) -> Any:
        if not all(isinstance(other, int | float | RuntimeFloat) for other in others):
            return NotImplemented
        operands = (*others, self) if is_reflected else (self, *others)
        tensor = function(*(x.tensor if isinstance(x, RuntimeFloat) else x for x in operands))
        formula, positions = _combined(function, operands)
        return RuntimeFloat(tensor, formula, positions, self.call)

    return method


def _comparison(function: Callable[..., Any]) -> Callable[..., Any]:
    def method(self: RuntimeFloat, other: Any) -> Any:
        if not isinstance(other, int | float | RuntimeFloat):
            return NotImplemented
        is_zero_test = function in (operator.eq, operator.ne) and type(other) is int and not other
        return self.decide(*_combined(function, (self, other)), is_zero_test and self.is_given)

    return method


def _by_value(function: Callable[..., Any]) -> Callable[..., Any]:
    """Makes a method that first converts to a real float, tying the trace to that value."""
    return lambda self, *others: function(float(self), *others)


def _combined(function: Callable[..., Any], operands: Sequence[Any]) -> tuple[Formula, Any]:
    varying = [x for x in operands if isinstance(x, RuntimeFloat)]
    parts = [x.formula if isinstance(x, RuntimeFloat) else (lambda _, x=x: x) for x in operands]
    positions = frozenset().union(*(x.positions for x in varying))
    return (lambda floats: function(*[part(floats) for part in parts])), positions


class RuntimeFloat(SymbolicFloat):
    """Stands in for a float that is an input of the program, or is computed from such floats.

    `tensor` computes it in the graph, and `formula` computes it in Python from the call's floats.
    """

    __slots__ = ("call", "formula", "positions", "tensor")

    def __init__(
        self,
        tensor: Tensor,
        formula: Formula,
        positions: frozenset[int],
        call: Call,
    ) -> None:
        self.tensor, self.formula, self.positions = tensor, formula, positions
        self.call = call

    @property
    def is_given(self) -> bool:
        """Whether it is one of the call's floats, and not computed from them."""
        return isinstance(self.formula, operator.itemgetter)

    def as_tensor(self) -> Tensor:
        """Its value in the graph, as a float64 without axes."""
        return self.tensor

    def over_stretch(self) -> Formula:
        """Its formula, as a function of the floats of the whole stretch."""
        formula, first = self.formula, self.call.first
        return lambda floats: formula(floats[first:])

    def decide(self, test: Formula, positions: frozenset[int], is_zero_test: bool = False) -> Any:
        """Returns `test` of this call's floats, and notes that as a condition on later calls."""
        outcome = test(self.call.floats)
        self.call.conditions.append(Condition(test, outcome, positions, is_zero_test))
        return outcome

    def __float__(self) -> float:
        formula = self.formula
        return float.fromhex(self.decide(lambda floats: formula(floats).hex(), self.positions))

    def __bool__(self) -> bool:
        return self != 0

    __add__, __radd__ = _arithmetic(operator.add), _arithmetic(operator.add, True)
    __sub__, __rsub__ = _arithmetic(operator.sub), _arithmetic(operator.sub, True)
    __mul__, __rmul__ = _arithmetic(operator.mul), _arithmetic(operator.mul, True)
    __truediv__, __rtruediv__ = _arithmetic(operator.truediv), _arithmetic(operator.truediv, True)
    __neg__, __abs__ = _arithmetic(operator.neg), _arithmetic(abs)
    __lt__, __gt__ = _comparison(operator.lt), _comparison(operator.gt)
    __le__, __ge__ = _comparison(operator.le), _comparison(operator.ge)
    __eq__, __ne__ = _comparison(operator.eq), _comparison(operator.ne)

    __int__, __round__, __trunc__ = _by_value(int), _by_value(round), _by_value(math.trunc)
    __mod__, __floordiv__ = _by_value(operator.mod), _by_value(operator.floordiv)
    __hash__, __format__, __repr__ = _by_value(hash), _by_value(format), _by_value(repr)

    def __pow__(self, exponent: Any) -> Any:
        return float(self) ** exponent if isinstance(exponent, int | float) else NotImplemented

    def __rpow__(self, base: Any) -> Any:
        return base ** float(self)
