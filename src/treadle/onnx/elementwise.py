"""Elementwise primitives as operators. Those that ONNX lacks are formulas in those that it has."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from treadle.compiler.graph import Node
from treadle.core import primitives as p
from treadle.onnx.draft import Draft, Value, working_dtype

_OPERATORS: dict[type[p.Primitive], str] = {
    p.Abs: "Abs",
    p.Add: "Add",
    p.And: "BitwiseAnd",
    p.Cos: "Cos",
    p.Divide: "Div",
    p.Equal: "Equal",
    p.Erf: "Erf",
    p.Exp: "Exp",
    p.Floor: "Floor",
    p.Less: "Less",
    p.LessEqual: "LessOrEqual",
    p.Log: "Log",
    p.Maximum: "Max",
    p.Minimum: "Min",
    p.Multiply: "Mul",
    p.Negate: "Neg",
    p.Not: "BitwiseNot",
    p.Or: "BitwiseOr",
    p.Power: "Pow",
    p.Round: "Round",
    p.Sin: "Sin",
    p.Sqrt: "Sqrt",
    p.Subtract: "Sub",
    p.Tanh: "Tanh",
    p.Where: "Where",
    p.Xor: "BitwiseXor",
}
_LOGICAL = (p.And, p.Not, p.Or, p.Xor)
_INT64 = np.dtype(np.int64)


def lower_elementwise(draft: Draft, node: Node, operands: Sequence[Value]) -> Value:
    kind, given = type(node.primitive), node.operands[-1].dtype
    match node:
        case Node(p.Cast()):
            return draft.cast(operands[0], node.dtype)
        case Node(p.Maximum(), [_, Node(p.Constant(floor))]) if (
            given.kind == "f" and not floor.shape and floor == 0
        ):
            return draft("Relu", operands[0])
    if kind in _LOGICAL and given.kind == "b":
        return draft(kind.__name__, *operands)

    dtype = _INT64 if kind in (p.ShiftLeft, p.ShiftRight) else working_dtype(given)
    if dtype != given:
        kept = int(kind is p.Where)  # Its condition.
        operands = [*operands[:kept], *(draft.cast(x, dtype) for x in operands[kept:])]
    if kind in _FORMULAS:
        result = _FORMULAS[kind](draft, dtype, *operands)
    else:
        result = draft(_OPERATORS[kind], *operands)
    is_ready = dtype == given or isinstance(node.primitive, p.Comparison)
    return result if is_ready else draft.cast(result, node.dtype)


def _expm1(draft: Draft, dtype: np.dtype[Any], x: Value) -> Value:
    """tanh(x / 2) (exp(x) + 1), which does not cancel near zero."""
    half = draft("Tanh", draft("Mul", x, draft.constant(0.5, dtype)))
    return draft("Mul", half, draft("Add", draft("Exp", x), draft.constant(1, dtype)))


def _log1p(draft: Draft, dtype: np.dtype[Any], x: Value) -> Value:
    """log(1 + x), corrected for the rounding of that sum."""
    one = draft.constant(1, dtype)
    total = draft("Add", x, one)
    rounded, plain = draft("Sub", total, one), draft("Log", total)
    corrected = draft("Mul", plain, draft("Div", x, rounded))
    corrected = draft("Where", draft("Equal", rounded, x), plain, corrected)
    return draft("Where", draft("Equal", total, one), x, corrected)


def _atan2(draft: Draft, dtype: np.dtype[Any], y: Value, x: Value) -> Value:
    zero, one = draft.constant(0, dtype), draft.constant(1, dtype)

    def is_negative(value: Value) -> Value:  # True of -0.0 too.
        return draft("Less", draft("Add", value, draft("Div", one, value)), zero)

    rise, run = draft("Abs", y), draft("Abs", x)
    # Both 0 / 0 and inf / inf are NaN, where the slopes are 0 and 1.
    slope = draft("Where", draft("Equal", rise, run), draft("Sign", rise), draft("Div", rise, run))
    angle = draft("Atan", slope)
    mirrored = draft("Sub", draft.constant(math.pi, dtype), angle)
    angle = draft("Where", is_negative(x), mirrored, angle)
    return draft("Where", is_negative(y), draft("Neg", angle), angle)


def _divide(draft: Draft, dtype: np.dtype[Any], x: Value, y: Value) -> tuple[Value, Value]:
    """The quotient of integers, toward zero, and the remainder. Both are zero if `y` is."""
    zero, one = draft.constant(0, dtype), draft.constant(1, dtype)
    # Division by 0 ends some runtimes, and so does that of the least integer by -1.
    is_unsafe = draft("Or", draft("Equal", y, zero), draft("Equal", y, draft("Neg", one)))
    divisor = draft("Where", is_unsafe, one, y)
    quotient = draft("Div", x, divisor)
    remainder = draft("Sub", x, draft("Mul", quotient, divisor))
    return draft("Where", is_unsafe, draft("Mul", x, y), quotient), remainder


def _floor_divide(draft: Draft, dtype: np.dtype[Any], x: Value, y: Value) -> Value:
    quotient, remainder = _divide(draft, dtype, x, y)
    signs = draft("Mul", draft("Sign", remainder), draft("Sign", y))
    is_too_high = draft("Less", signs, draft.constant(0, dtype))
    return draft("Sub", quotient, draft.cast(is_too_high, dtype))


def _fmod(draft: Draft, dtype: np.dtype[Any], x: Value, y: Value) -> Value:
    return draft("Mod", x, y, fmod=1) if dtype.kind == "f" else _divide(draft, dtype, x, y)[1]


def is_within(draft: Draft, index: Value, size: int) -> Value:
    is_natural = draft("GreaterOrEqual", index, draft.constant(0))
    return draft("And", is_natural, draft("Less", index, draft.constant(size)))


def _power_of_two(draft: Draft, exponent: Value, limit: int) -> Value:
    """Zero unless the exponent is from 0 up to `limit`. ONNX shifts only unsigned integers."""
    powers = draft.constant([*np.left_shift(1, np.arange(limit)), 0])
    position = draft("Where", is_within(draft, exponent, limit), exponent, draft.constant(limit))
    return draft("Gather", powers, position)


def _shift_left(draft: Draft, dtype: np.dtype[Any], x: Value, count: Value) -> Value:
    return draft("Mul", x, _power_of_two(draft, count, 64))


def _shift_right(draft: Draft, dtype: np.dtype[Any], x: Value, count: Value) -> Value:
    shifted = _floor_divide(draft, dtype, x, _power_of_two(draft, count, 63))
    sign_bits = draft("Neg", draft.cast(draft("Less", x, draft.constant(0)), dtype))
    return draft("Where", is_within(draft, count, 63), shifted, sign_bits)


_FORMULAS: dict[type[p.Primitive], Callable[..., Value]] = {
    p.Atan2: _atan2,
    p.Expm1: _expm1,
    p.FloorDivide: _floor_divide,
    p.Fmod: _fmod,
    p.Log1p: _log1p,
    p.ShiftLeft: _shift_left,
    p.ShiftRight: _shift_right,
}
