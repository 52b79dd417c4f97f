"""The numbers that stand in for a varying size, and for a float that is computed from one."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from treadle.core.sizes.assumptions import Assumptions
from treadle.core.sizes.polynomials import Polynomial
from treadle.core.symbolic import SymbolicFloat

_ONE = Polynomial.of(1)


def polynomial_of(value: Any) -> Polynomial:
    """An integer, symbolic or not, as a polynomial."""
    return value.polynomial if type(value) is SymbolicInt else Polynomial.of(int(value))


def as_integer(value: Any) -> int:
    """`operator.index`, except that a symbolic size stays one."""
    return value if type(value) is SymbolicInt else operator.index(value)  # type: ignore[return-value]


def _is_integer(value: object) -> bool:
    return isinstance(value, int | SymbolicInt | np.integer)


def _derived(function: Callable[..., Any], is_reflected: bool = False) -> Callable[..., Any]:
    """Makes an operator method whose result is a `DerivedFloat`."""

    def method(self: Any, *others: Any) -> Any:
        if not all(_is_integer(x) or isinstance(x, float | SymbolicFloat) for x in others):
            return NotImplemented
        return DerivedFloat(function, (*others, self) if is_reflected else (self, *others))

    return method


def _arithmetic(function: Callable[..., Any], is_reflected: bool = False) -> Callable[..., Any]:
    """Makes an operator method that combines two integers as polynomials."""
    with_float = _derived(function, is_reflected)

    def method(self: SymbolicInt, other: Any) -> Any:
        if not _is_integer(other):
            return with_float(self, other)
        pair = self.polynomial, polynomial_of(other)
        return self.like(function(*(pair[::-1] if is_reflected else pair)))

    return method


def _comparison(function: Callable[[Any, Any], bool]) -> Callable[..., Any]:
    """Makes a comparison method, which gives a real boolean and may leave a guard."""

    def method(self: SymbolicInt, other: Any) -> Any:
        if isinstance(other, float | SymbolicFloat):
            return function(int(self), other)
        if not _is_integer(other):
            return NotImplemented
        excess, assumptions = self.polynomial - polynomial_of(other), self.assumptions
        if function in (operator.eq, operator.ne):
            return assumptions.is_zero(excess) == (function is operator.eq)
        if function in (operator.le, operator.gt):
            excess -= _ONE
        return assumptions.is_negative(excess) == (function in (operator.lt, operator.le))

    return method


def _by_value(kind: type, function: Callable[..., Any]) -> Callable[..., Any]:
    """Makes a method that first converts to a real number, tying the trace to that value."""
    return lambda self, *others: function(kind(self), *others)


class SymbolicInt:
    """Stands in for an integer that varies, while a recorded call is traced.

    Arithmetic gives another. A comparison gives a real boolean, and leaves a guard. It is no
    subclass of `int`, or C code could read its value without leaving one.
    """

    __slots__ = ("assumptions", "polynomial")
    __array_ufunc__ = None  # NumPy's integers then leave their operators to this class.

    def __init__(self, polynomial: Polynomial, assumptions: Assumptions) -> None:
        self.polynomial, self.assumptions = polynomial, assumptions

    def like(self, polynomial: Polynomial) -> Any:
        """Wraps a polynomial as an integer of the same trace, or as an `int` if it is constant."""
        constant = polynomial.constant
        return SymbolicInt(polynomial, self.assumptions) if constant is None else constant

    def __index__(self) -> int:
        return self.assumptions.pin(self.polynomial)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return self.assumptions.as_array(self, dtype)

    def __bool__(self) -> bool:
        return not self.assumptions.is_zero(self.polynomial)

    def __hash__(self) -> int:
        return self.assumptions.hash_of(self.polynomial)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`int` if it should pass for one. `isinstance` asks this after trying the real class."""
        return int if self.assumptions.passes_for_int() else SymbolicInt

    def __repr__(self) -> str:
        return self.assumptions.spell(self.polynomial)

    def __neg__(self) -> Any:
        return self.like(-self.polynomial)

    def __abs__(self) -> Any:
        return -self if self < 0 else self

    def __floordiv__(self, other: Any) -> Any:
        return self._divided(self, other)

    def __rfloordiv__(self, other: Any) -> Any:
        return self._divided(other, self)

    def __mod__(self, other: Any) -> Any:
        return self - self // other * other if _is_integer(other) else NotImplemented

    def __rmod__(self, other: Any) -> Any:
        return other - other // self * self if _is_integer(other) else NotImplemented

    def __pow__(self, exponent: Any) -> Any:
        return int(self) ** exponent if isinstance(exponent, int | float) else NotImplemented

    def bit_length(self) -> int:
        """Like `int.bit_length`. Its guards only keep the size between two powers of two."""
        return next(bits for bits in itertools.count() if abs(self) < 1 << bits)

    def _divided(self, dividend: Any, divisor: Any) -> Any:
        if not (_is_integer(dividend) and _is_integer(divisor)):
            return NotImplemented
        if divisor <= 0:
            return int(dividend) // int(divisor)
        return self.like(self.assumptions.divide(polynomial_of(dividend), polynomial_of(divisor)))

    __add__, __radd__ = _arithmetic(operator.add), _arithmetic(operator.add, True)
    __sub__, __rsub__ = _arithmetic(operator.sub), _arithmetic(operator.sub, True)
    __mul__, __rmul__ = _arithmetic(operator.mul), _arithmetic(operator.mul, True)
    __truediv__, __rtruediv__ = _derived(operator.truediv), _derived(operator.truediv, True)
    __lt__, __gt__ = _comparison(operator.lt), _comparison(operator.gt)
    __le__, __ge__ = _comparison(operator.le), _comparison(operator.ge)
    __eq__, __ne__ = _comparison(operator.eq), _comparison(operator.ne)


class DerivedFloat(SymbolicFloat):
    """`function(*operands)`, where some operand is a varying size or is derived from one."""

    __slots__ = ("function", "operands")

    def __init__(self, function: Callable[..., Any], operands: tuple[Any, ...]) -> None:
        self.function, self.operands = function, operands

    def __float__(self) -> float:
        return float(self.function(*map(float, self.operands)))

    __add__, __radd__ = _derived(operator.add), _derived(operator.add, True)
    __sub__, __rsub__ = _derived(operator.sub), _derived(operator.sub, True)
    __mul__, __rmul__ = _derived(operator.mul), _derived(operator.mul, True)
    __truediv__, __rtruediv__ = _derived(operator.truediv), _derived(operator.truediv, True)
    __neg__, __abs__ = _derived(operator.neg), _derived(abs)

    __lt__, __gt__ = _by_value(float, operator.lt), _by_value(float, operator.gt)
    __le__, __ge__ = _by_value(float, operator.le), _by_value(float, operator.ge)
    __eq__, __ne__ = _by_value(float, operator.eq), _by_value(float, operator.ne)
    __bool__, __int__ = _by_value(float, bool), _by_value(float, int)
    __pow__, __hash__ = _by_value(float, operator.pow), _by_value(float, hash)
