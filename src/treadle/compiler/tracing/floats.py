"""Floats that may differ from call to call: learning rates, float arguments, blend weights.

Each is a variable of the call function. Arithmetic between them becomes a line of that function,
so Python does it, to the same bits as without compiling, and the graph sees only the result.
Whatever else looks at one adds a guard: a comparison on its outcome, the rest on its value.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from treadle.compiler.tracing.tracer import Tracer
from treadle.core.execution import context
from treadle.core.state import is_tensor, wrap
from treadle.core.symbolic import SymbolicFloat

if TYPE_CHECKING:
    from treadle.core.tensor import Tensor

FLOAT_TYPES = (float, np.float64, np.float32)

Method = Callable[..., Any]


def _operator(function: Method, template: str) -> Method:
    def method(self: TracedFloat, *others: Any) -> Any:
        return self._derive(function, template, self, *others)

    return method


def _both_ways(function: Method, symbol: str) -> tuple[Method, Method]:
    template = f"{{}} {symbol} {{}}"

    def reflected(self: TracedFloat, other: Any) -> Any:
        return self._derive(function, template, other, self)

    return _operator(function, template), reflected


def _by_value(function: Method) -> Method:
    return lambda self, *others: function(_fixed(self), *map(_fixed, others))


def _fixed(value: Any) -> Any:
    """The plain value, to which the trace is tied from now on."""
    if type(value) is not TracedFloat:
        return value
    value._tracer.script.guard_equal(value.variable, value._value, value._label)
    return value._value


class TracedFloat(SymbolicFloat):
    def __init__(self, tracer: Tracer, variable: str, value: Any, label: str) -> None:
        self.variable = variable
        self._tracer = tracer
        self._value = value
        self._label = label

    def as_tensor(self) -> Tensor:
        if context.executor is self._tracer:
            return self._tracer.scalar(self.variable, self._value)
        return wrap(np.array(_fixed(self), np.float64))

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """A user's `isinstance(x, float)` must take the branch that it takes without compiling."""
        return type(self._value)

    def _derive(self, function: Method, template: str, *operands: Any) -> Any:
        if any(map(is_tensor, operands)):
            return NotImplemented
        if not all(isinstance(operand, int | float | np.number) for operand in operands):
            return function(*map(_fixed, operands))
        script = self._tracer.script
        result = function(*(x._value if type(x) is TracedFloat else x for x in operands))
        expression = template.format(*map(self._spelling, operands))
        if isinstance(result, bool | np.bool_):
            script.guard(expression if result else f"not ({expression})", self._label)
            return result
        if type(result) not in FLOAT_TYPES:
            return function(*map(_fixed, operands))
        variable = script.variable(expression)
        if function is operator.pow:  # A negative base can make it complex.
            script.guard(f"type({variable}) is {script.constant(type(result))}", self._label)
        return TracedFloat(self._tracer, variable, result, self._label)

    def _spelling(self, number: Any) -> str:
        if type(number) is TracedFloat:
            if number._tracer is self._tracer:
                return number.variable
            number = _fixed(number)
        # Literals let equal expressions share one variable.
        is_literal = type(number) in (int, float) and abs(number) < math.inf
        return f"({number!r})" if is_literal else self._tracer.script.constant(number)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if method != "__call__" or options:
            return getattr(ufunc, method)(*map(_fixed, inputs), **options)
        places = ", ".join("{}" for _ in inputs)
        return self._derive(ufunc, f"{self._tracer.script.constant(ufunc)}({places})", *inputs)

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(self._value, name):
            raise AttributeError(f"'float' object has no attribute {name!r}")
        return getattr(_fixed(self), name)

    def __deepcopy__(self, memo: object = None) -> TracedFloat:
        return self

    __copy__ = __deepcopy__

    __add__, __radd__ = _both_ways(operator.add, "+")
    __sub__, __rsub__ = _both_ways(operator.sub, "-")
    __mul__, __rmul__ = _both_ways(operator.mul, "*")
    __truediv__, __rtruediv__ = _both_ways(operator.truediv, "/")
    __floordiv__, __rfloordiv__ = _both_ways(operator.floordiv, "//")
    __mod__, __rmod__ = _both_ways(operator.mod, "%")
    __pow__, __rpow__ = _both_ways(operator.pow, "**")
    __neg__ = _operator(operator.neg, "-{}")
    __pos__ = _operator(operator.pos, "+{}")
    __abs__ = _operator(abs, "abs({})")
    __lt__, __gt__ = _both_ways(operator.lt, "<")
    __le__, __ge__ = _both_ways(operator.le, "<=")
    __eq__ = _operator(operator.eq, "{} == {}")
    __ne__ = _operator(operator.ne, "{} != {}")

    __float__ = _by_value(float)
    __int__ = _by_value(int)
    __round__ = _by_value(round)
    __trunc__ = _by_value(math.trunc)
    __divmod__ = _by_value(divmod)
    __hash__ = _by_value(hash)
    __format__ = _by_value(format)
    __repr__ = _by_value(repr)
    __str__ = _by_value(str)
