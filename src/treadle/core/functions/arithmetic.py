"""Sums, products, quotients, powers and rounding, element by element."""

from __future__ import annotations

import builtins
from typing import TYPE_CHECKING

import numpy as np

from treadle.core import dtypes, short
from treadle.core import primitives as p
from treadle.core.dispatch import apply, custom_gradient
from treadle.core.functions.arguments import check_floating
from treadle.core.functions.checks import require
from treadle.core.functions.promotion import (
    Number,
    Operand,
    as_floating,
    broadcast_shape,
    broadcasting,
    convert,
    is_literal,
    map_pair,
    promote,
    result_type,
)
from treadle.core.kinds import is_float
from treadle.core.primitives import Saving
from treadle.core.recording import recorded
from treadle.core.state import is_tensor

if TYPE_CHECKING:
    from treadle.core.tensor import Tensor

_ADD, _SUBTRACT, _MULTIPLY, _DIVIDE = p.Add(), p.Subtract(), p.Multiply(), p.Divide()


@recorded(short=short.method(np.add))
def add(input: Operand, other: Operand, *, alpha: Number | None = None) -> Tensor:
    """`input + alpha * other`, element by element. It is the operator `+`.

    As in every function of two operands, shapes broadcast, either operand may be a number, and the
    dtype is their `result_type`.

    Examples:
        >>> treadle.add(treadle.tensor([[1], [2]]), treadle.tensor([10, 20]))
        tensor([[11, 21],
                [12, 22]])
    """
    x, y = promote(input, other)
    return broadcasting("add", _ADD, x, y if alpha is None else _scaled("add", y, alpha))


@recorded(short=short.method(np.subtract))
def sub(input: Operand, other: Operand, *, alpha: Number | None = None) -> Tensor:
    """`input - alpha * other`, element by element. It is the operator `-`."""
    _refuse_booleans("sub", input, other)
    x, y = promote(input, other)
    return broadcasting("sub", _SUBTRACT, x, y if alpha is None else _scaled("sub", y, alpha))


def _scaled(name: str, x: Tensor, factor: Number) -> Tensor:
    if not is_float(x._data.dtype) and result_type(factor).is_floating_point:
        raise RuntimeError(f"{name}: {x.dtype} operands cannot be scaled by a float")
    return apply(_MULTIPLY, x, convert(factor, x.dtype))


def _refuse_booleans(name: str, *operands: Operand) -> None:
    for operand in operands:
        if is_tensor(operand) and operand._data.dtype.kind == "b":
            raise RuntimeError(f"{name}: not defined for booleans; use ~, ^ or a cast")


@recorded(short=short.method(np.multiply))
def mul(input: Operand, other: Operand) -> Tensor:
    """`input * other`, element by element."""
    return map_pair("mul", _MULTIPLY, input, other)


@recorded(short=short.method(np.divide))
def div(input: Operand, other: Operand, *, rounding_mode: str | None = None) -> Tensor:
    """`input / other`, element by element. Integers give a float result.

    `rounding_mode="floor"` rounds the quotient down and `"trunc"` toward zero, and both keep an
    integer dtype.
    """
    if rounding_mode is None:
        return map_pair("div", _DIVIDE, input, other, floating=True)
    if rounding_mode == "floor":
        return floor_divide(input, other)
    if rounding_mode != "trunc":
        raise RuntimeError(f"div: rounding_mode is None, 'trunc' or 'floor', not {rounding_mode!r}")
    x, y = _dividend_and_divisor("div", input, other)
    if x.dtype.is_floating_point:
        return trunc(x / y)
    return apply(p.FloorDivide(), x - apply(p.Fmod(), x, y), y)


def _dividend_and_divisor(name: str, input: Operand, other: Operand) -> tuple[Tensor, Tensor]:
    x, y = promote(input, other)
    _refuse_booleans(name, x)
    broadcast_shape(name, [x.shape, y.shape])
    if not x.dtype.is_floating_point and x.numel():
        require(y != 0, RuntimeError, f"{name}: ZeroDivisionError")
    return x, y


@recorded()
def floor_divide(input: Operand, other: Operand) -> Tensor:
    """`input // other`: the quotient rounded down, as in Python."""
    x, y = _dividend_and_divisor("floor_divide", input, other)
    return _floor_quotient(x, y) if x.dtype.is_floating_point else apply(p.FloorDivide(), x, y)


@custom_gradient(lambda result, x, y: [lambda grad: grad.new_zeros(grad.shape)] * 2)
def _floor_quotient(x: Tensor, y: Tensor) -> Tensor:
    # Flooring x / y would be wrong where that quotient rounds up to a whole number.
    rest = apply(p.Fmod(), x, y)
    whole = round((x - rest) / y)
    return (whole - 1).where(_signs_differ(rest, y), whole).where(y != 0, x / y)


def _signs_differ(rest: Tensor, divisor: Tensor) -> Tensor:
    return (rest != 0) & ((rest < 0) != (divisor < 0))


@recorded()
def fmod(input: Operand, other: Operand) -> Tensor:
    """The remainder of `input / other`, with the sign of `input`, as in C."""
    return apply(p.Fmod(), *_dividend_and_divisor("fmod", input, other))


@recorded()
def remainder(input: Operand, other: Operand) -> Tensor:
    """`input % other`: the remainder with the sign of `other`, as in Python."""
    x, y = _dividend_and_divisor("remainder", input, other)
    rest = apply(p.Fmod(), x, y)
    return (rest + y).where(_signs_differ(rest, y), rest)


@recorded()
def neg(input: Tensor) -> Tensor:
    """`-input`, element by element."""
    _refuse_booleans("neg", input)
    return apply(p.Negate(), input)


@recorded()
def positive(input: Tensor) -> Tensor:
    """`+input`, which is `input` itself."""
    _refuse_booleans("positive", input)
    return input


@recorded()
def abs(input: Tensor) -> Tensor:
    """The absolute value of each element. Its gradient at zero is zero."""
    _refuse_booleans("abs", input)
    return apply(p.Abs(), input)


@custom_gradient(lambda result, x: [lambda grad: grad.new_zeros(grad.shape)])
def _sign(x: Tensor) -> Tensor:
    return convert(x > 0, x.dtype) - convert(x < 0, x.dtype)


@recorded()
def sign(input: Tensor) -> Tensor:
    """-1, 0 or 1 for each element that is negative, zero or positive."""
    return input.clone() if input.dtype is dtypes.bool_ else _sign(input)


@custom_gradient(lambda result, x: [Saving([result], lambda grad: -grad * (result * result))])
def _reciprocal(x: Tensor) -> Tensor:
    return div(1, x)


@recorded()
def reciprocal(input: Tensor) -> Tensor:
    """`1 / input`, element by element."""
    return _reciprocal(as_floating(input))


@recorded()
def square(input: Tensor) -> Tensor:
    """`input ** 2`, element by element."""
    return pow(input, 2)


@recorded()
def sqrt(input: Tensor) -> Tensor:
    """The square root of each element, which is NaN for a negative one."""
    return apply(p.Sqrt(), as_floating(input))


@recorded()
def rsqrt(input: Tensor) -> Tensor:
    """`1 / sqrt(input)`, element by element."""
    return _constant_power(as_floating(input), exponent=-0.5)


@recorded()
def pow(input: Operand, exponent: Operand) -> Tensor:
    """`input ** exponent`, element by element."""
    if isinstance(exponent, np.generic):
        exponent = exponent.item()
    dtype = result_type(input, exponent)
    x = convert(input, dtype)
    if is_literal(exponent):
        if exponent < 0 and not dtype.is_floating_point:
            raise RuntimeError("pow: integers to negative integer powers are not allowed")
        return _constant_power(x, exponent=exponent)
    y = convert(exponent, dtype)
    if dtype.is_floating_point:
        return broadcasting("pow", p.Power(), x, y)
    _refuse_booleans("pow", x)
    broadcast_shape("pow", [x.shape, y.shape])
    return _integer_power(x, y)


def _constant_power_vjp(result: Tensor, x: Tensor, *, exponent: float) -> p.Pullbacks:
    if exponent == 0:
        return [lambda grad: grad.new_zeros(grad.shape)]
    return [Saving([x], lambda grad: grad * (_constant_power(x, exponent=exponent - 1) * exponent))]


@custom_gradient(_constant_power_vjp)
def _constant_power(x: Tensor, *, exponent: float) -> Tensor:
    if exponent == 0:
        return x.new_ones(x.shape)
    if exponent == 1:
        return x.clone()
    if exponent == 0.5:
        return sqrt(x)
    if exponent in (-0.5, -1, -2):
        return div(1, _constant_power(x, exponent=-exponent))
    if exponent in (2, 3, 4) or not x.dtype.is_floating_point:
        half = x if exponent < 4 else _constant_power(x, exponent=exponent // 2)
        return half * half * x if exponent % 2 else half * half
    return map_pair("pow", p.Power(), x, exponent)


def _integer_power(x: Tensor, y: Tensor) -> Tensor:
    """Squares and multiplies, once for each bit of the exponent."""
    result, factor = convert(1, x.dtype), x
    for bit in range(8 * y.dtype.itemsize):
        result = (result * factor).where(((y >> bit) & 1) != 0, result)
        factor = factor * factor
    return result.where((y >= 0) | (abs(x) == 1), 0)


@recorded()
def floor(input: Tensor) -> Tensor:
    """Rounds each element down to a whole number, and keeps the dtype."""
    return apply(p.Floor(), input) if input.dtype.is_floating_point else input.clone()


@recorded()
def ceil(input: Tensor) -> Tensor:
    """Rounds each element up to a whole number, and keeps the dtype."""
    return -floor(-input)


@recorded()
def trunc(input: Tensor) -> Tensor:
    """Rounds each element toward zero to a whole number, and keeps the dtype."""
    return ceil(input).where(input < 0, floor(input))


@recorded()
def frac(input: Tensor) -> Tensor:
    """`input - trunc(input)`: the fractional part of each element, with its sign."""
    return input - trunc(input)


@recorded()
def round(input: Tensor, *, decimals: int = 0) -> Tensor:
    """Rounds each element to `decimals` places. A tie goes to the even neighbour.

    Examples:
        >>> treadle.tensor([0.5, 1.5, 2.5]).round()
        tensor([0., 2., 2.])
    """
    if decimals:
        if not input.dtype.is_floating_point:
            raise NotImplementedError(f"round: decimals are not supported for {input.dtype}")
        scale = 10.0 ** builtins.abs(decimals)
        return round(input * scale) / scale if decimals > 0 else round(input / scale) * scale
    return apply(p.Round(), input) if input.dtype.is_floating_point else input.clone()


@recorded()
def addcmul(input: Tensor, tensor1: Tensor, tensor2: Operand, *, value: Number = 1) -> Tensor:
    """`input + value * tensor1 * tensor2`, element by element."""
    scaled = _scaled("addcmul", promote(tensor1, input)[0], value)
    return map_pair("addcmul", _ADD, input, map_pair("addcmul", _MULTIPLY, scaled, tensor2))


@recorded()
def addcdiv(input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: Number = 1) -> Tensor:
    """`input + value * tensor1 / tensor2`, element by element."""
    dividend, divisor = promote(tensor1, tensor2)
    check_floating("addcdiv", divisor)
    return map_pair("addcdiv", _ADD, input, map_pair("addcdiv", _DIVIDE, dividend * value, divisor))


@recorded()
def lerp(input: Tensor, end: Tensor, weight: Operand) -> Tensor:
    """`input + weight * (end - input)`, element by element.

    It is computed from the nearer end, so that weights of 0 and 1 give the ends exactly.
    """
    span = map_pair("lerp", _SUBTRACT, end, input)
    if is_literal(weight):
        return input + span * weight if builtins.abs(weight) < 0.5 else end - span * (1 - weight)
    share = convert(weight, span.dtype)
    broadcast_shape("lerp", [span.shape, share.shape])
    return (input + span * share).where(abs(share) < 0.5, end - span * (1 - share))
