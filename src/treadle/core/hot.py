"""Eager speed: a composite that keeps being called on one set of shapes is compiled for them.

NumPy runs it until the time spent there would have paid for compiling it. That time is estimated
from counts and not measured, so a seeded run changes over at the same call, and repeats exactly.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from treadle.core.execution import context
from treadle.core.state import TensorState

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

ELEMENTS_PER_CALL = 50_000  # A call on this many elements more counts as one call more.
LARGE = 16_384  # From this many, native code repays its call even for a primitive or two.
MAX_SIGNATURES = 4096
MAX_COMPILED = 256
MAX_TRACES = 7  # A signature that needs more depends on something that keeps changing.

# The layer above puts `treadle.compile` here.
compiler: Callable[[Callable[..., Any]], Any] | None = None

_threshold: float = 100
_heat: dict[object, float] = {}
_compiled: dict[object, Any] = {}


def set_hot_threshold(calls: float) -> None:
    """Eager composites are compiled after this many calls, or fewer large ones; never, if `inf`."""
    global _threshold
    if not calls >= 0:
        raise ValueError(f"set_hot_threshold: expected at least 0 calls, got {calls}")
    _threshold = calls


def get_hot_threshold() -> float:
    return _threshold


def cool_down() -> None:
    """Counts from zero again. What has been compiled is kept for when it is hot once more."""
    _heat.clear()


def _all_elements(*args: object, **kwargs: object) -> int:
    return sum(x._data.size for x in (*args, *kwargs.values()) if isinstance(x, TensorState))


def hot(
    *, at_least: int = 0, elements: Callable[..., int] = _all_elements
) -> Callable[[Callable[Parameters, Result]], Callable[Parameters, Result]]:
    """Marks a composite that only reads its arguments and the default generator.

    One that is only a few primitives gains nothing on a first argument of less than `at_least`
    elements. `elements` takes the call's arguments, and says how many NumPy would go through.
    """

    def decorate(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
        @functools.wraps(function)
        def composite(*args: Any, **kwargs: Any) -> Any:
            if (
                context.executor is not context.numpy
                or (at_least and not (args and _is_large(args[0], at_least)))
                or context.detects_anomalies
                or _threshold == math.inf
            ):
                return function(*args, **kwargs)
            values = (*args, *kwargs.values()) if kwargs else args
            signature = _signature(function, values)
            heat = _heat.get(signature, 0)
            if 0 <= heat < _threshold:
                heat = _warm(signature, heat, _estimate(elements, args, kwargs))
            if heat < _threshold:
                return function(*args, **kwargs)
            return _run_compiled(signature, function, args, kwargs)

        return composite

    return decorate


def _is_large(value: object, at_least: int) -> bool:
    return isinstance(value, TensorState) and value._data.size >= at_least


def _signature(function: object, values: tuple[Any, ...]) -> object:
    """What usually tells one trace from another. The compiled function guards the rest."""
    parts: list[object] = [function, context.grad_enabled]
    for value in values:
        if isinstance(value, TensorState):
            parts += value._data.shape, value._data.strides, value._requires_grad
        elif type(value) is tuple:
            parts += [size for size in value if type(size) is int]
        elif type(value) in (int, str, bool):
            parts.append(value)
    return tuple(parts)


def _estimate(elements: Callable[..., int], args: Any, kwargs: Any) -> int:
    try:
        return elements(*args, **kwargs)
    except (TypeError, AttributeError, IndexError):  # The composite itself says what is wrong.
        return 0


def _warm(signature: object, heat: float, elements: int) -> float:
    if len(_heat) >= MAX_SIGNATURES:
        cool_down()
    heat = _heat[signature] = heat + 1 + elements / ELEMENTS_PER_CALL
    return heat


def _run_compiled(signature: object, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    compiled = _compiled.get(signature)
    if compiled is None:
        assert compiler is not None
        if len(_compiled) >= MAX_COMPILED:
            oldest = next(iter(_compiled))
            _compiled.pop(oldest, None)
            _heat.pop(oldest, None)
        compiled = _compiled[signature] = compiler(function)
    if compiled.trace_count < MAX_TRACES:
        try:
            return compiled(*args, **kwargs)
        except Exception:
            pass  # Nothing has changed. NumPy raises the error too, or does what cannot be traced.
    result = function(*args, **kwargs)
    _heat[signature] = -1
    return result
