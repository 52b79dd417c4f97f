"""Each elementwise primitive as LLVM IR that gives its NumPy result for every input.

No input traps or is undefined, so a back end may leave anything in the lanes that it does not use.
Each result is rounded. A product that was fused into one sum and rounded for another use would be
two different numbers, and `y - y.min()` could then be negative.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir

from treadle.compiler.codegen import bfloat16, elementary, periodic
from treadle.compiler.codegen.pairs import DotPairs, Interleave
from treadle.compiler.codegen.values import FLOAT32, Value, call, select
from treadle.core.kinds import is_bfloat16
from treadle.core.primitives import elementwise as primitives

_EXACT_IN_BFLOAT16 = primitives.Where | primitives.Negate | primitives.Abs | primitives.Extremum


def emit(primitive: primitives.Elementwise, operands: Sequence[Value]) -> Value:
    """Applies `primitive` to operands with equal lanes.

    Sin, Cos and a float Fmod contain a loop, so they leave the builder in a new block.
    """
    if isinstance(primitive, primitives.Cast):
        return cast(operands[0], primitive.dtype)
    if isinstance(primitive, DotPairs | Interleave):
        return primitive.emit(*operands)
    if not is_bfloat16(operands[-1].dtype):
        return _EMITTERS[type(primitive)](*operands)
    result = emit(primitive, [bfloat16.widen(x) if is_bfloat16(x.dtype) else x for x in operands])
    if isinstance(primitive, primitives.Comparison):
        return result
    is_exact = isinstance(primitive, _EXACT_IN_BFLOAT16)
    return bfloat16.narrow_exactly(result) if is_exact else bfloat16.narrow(result)


def cast(x: Value, dtype: np.dtype[Any]) -> Value:
    if is_bfloat16(x.dtype):
        return x if is_bfloat16(dtype) else cast(bfloat16.widen(x), dtype)
    if is_bfloat16(dtype):
        return bfloat16.narrow(x.astype(FLOAT32))
    if x.dtype.kind != "f" or dtype.kind in "fb":
        return x.astype(dtype)
    # C leaves a float out of range undefined. This is what NumPy and PyTorch give on x86.
    wide = np.promote_types(dtype, np.int32)
    lowest = np.iinfo(wide).min
    return select(abs(x) < -lowest, x.astype(wide), lowest).astype(dtype)


def add(x: Value, y: Value) -> Value:
    return x | y if x.dtype.kind == "b" else x + y


def multiply(x: Value, y: Value) -> Value:
    return x & y if x.dtype.kind == "b" else x * y


def _extremum(beats: Callable[[Value, Value], Value], x: Value, y: Value) -> Value:
    # The select is one x86 instruction, and passes on a NaN in `y`. With a constant as `x`, as in
    # ReLU, the test for the other NaN folds away.
    if isinstance(y.llvm, ir.Constant):
        x, y = y, x
    winner = select(beats(x, y), x, y)
    return select(x.is_nan(), x, winner) if x.dtype.kind == "f" else winner


def maximum(x: Value, y: Value) -> Value:
    return _extremum(operator.gt, x, y)


def minimum(x: Value, y: Value) -> Value:
    return _extremum(operator.lt, x, y)


def _safe_divisor(y: Value) -> Value:
    """One in place of the divisors that can trap: zero, and -1 under the lowest integer."""
    traps = y.equals(0) | y.equals(-1) if y.dtype.kind == "i" else y.equals(0)
    return select(traps, 1, y)


def floor_divide(x: Value, y: Value) -> Value:
    divisor = _safe_divisor(y)
    quotient = x / divisor
    if x.dtype.kind == "i":
        rounded_up = ~(x % divisor).equals(0) & ((x ^ y) < 0)
        quotient = select(y.equals(-1), -x, quotient - rounded_up.astype(x.dtype))
    return select(y.equals(0), 0, quotient)


def fmod(x: Value, y: Value) -> Value:
    return periodic.fmod(x, y) if x.dtype.kind == "f" else x % _safe_divisor(y)


def _within_width(count: Value) -> Value:
    size = count.dtype.itemsize
    return count.view(f"u{size}") < 8 * size


def shift_left(x: Value, count: Value) -> Value:
    return select(_within_width(count), x << count, 0)


def shift_right(x: Value, count: Value) -> Value:
    if x.dtype.kind == "i":
        return x >> select(_within_width(count), count, 8 * x.dtype.itemsize - 1)
    return select(_within_width(count), x >> count, 0)


_EMITTERS: dict[type[primitives.Elementwise], Callable[..., Value]] = {
    primitives.Where: select,
    primitives.Negate: operator.neg,
    primitives.Abs: abs,
    primitives.Add: add,
    primitives.Subtract: operator.sub,
    primitives.Multiply: multiply,
    primitives.Divide: operator.truediv,
    primitives.FloorDivide: floor_divide,
    primitives.Fmod: fmod,
    primitives.Maximum: maximum,
    primitives.Minimum: minimum,
    primitives.Floor: lambda x: call("floor", x),
    primitives.Round: lambda x: call("roundeven", x),
    primitives.Sqrt: lambda x: call("sqrt", x),
    primitives.Exp: elementary.exp,
    primitives.Expm1: elementary.expm1,
    primitives.Log: elementary.log,
    primitives.Log1p: elementary.log1p,
    primitives.Power: elementary.power,
    primitives.Tanh: elementary.tanh,
    primitives.Erf: elementary.erf,
    primitives.Sin: periodic.sin,
    primitives.Cos: periodic.cos,
    primitives.Atan2: periodic.atan2,
    primitives.Less: operator.lt,
    primitives.LessEqual: operator.le,
    primitives.Equal: Value.equals,
    primitives.Not: operator.invert,
    primitives.And: operator.and_,
    primitives.Or: operator.or_,
    primitives.Xor: operator.xor,
    primitives.ShiftLeft: shift_left,
    primitives.ShiftRight: shift_right,
}
