"""Exponentials, logarithms and trigonometry. Integers are converted to the default float type."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from treadle.core import primitives as p
from treadle.core.dispatch import apply, custom_gradient
from treadle.core.functions.promotion import (
    Operand,
    as_floating,
    broadcast_shape,
    map_pair,
    promote,
)
from treadle.core.primitives import Saving
from treadle.core.recording import recorded

if TYPE_CHECKING:
    from treadle.core.tensor import Tensor


@recorded()
def exp(input: Tensor) -> Tensor:
    """`e ** input`, element by element."""
    return apply(p.Exp(), as_floating(input))


@recorded()
def exp2(input: Tensor) -> Tensor:
    """`2 ** input`, element by element."""
    return 2 ** as_floating(input)


@recorded()
def expm1(input: Tensor) -> Tensor:
    """`exp(input) - 1`, without the loss of digits near zero."""
    return apply(p.Expm1(), as_floating(input))


@recorded()
def log(input: Tensor) -> Tensor:
    """The natural logarithm of each element: `-inf` for zero, and NaN for a negative one."""
    return apply(p.Log(), as_floating(input))


@recorded()
def log1p(input: Tensor) -> Tensor:
    """`log(1 + input)`, without the loss of digits near zero."""
    return apply(p.Log1p(), as_floating(input))


@custom_gradient(lambda result, x, *, base: [Saving([x], lambda grad: grad / (x * math.log(base)))])
def _logarithm(x: Tensor, *, base: int) -> Tensor:
    # A power of the base must give a whole number exactly, or flooring it would be off by one.
    estimate = log(x) / math.log(base)
    whole = estimate.round()
    return whole.where(base**whole == x, estimate)


@recorded()
def log2(input: Tensor) -> Tensor:
    """The logarithm of each element to base 2."""
    return _logarithm(as_floating(input), base=2)


@recorded()
def log10(input: Tensor) -> Tensor:
    """The logarithm of each element to base 10."""
    return _logarithm(as_floating(input), base=10)


def _logaddexp_vjp(result: Tensor, x: Tensor, y: Tensor) -> p.Pullbacks:
    return [
        Saving([x, y], lambda grad: grad * sigmoid(x - y)),
        Saving([x, y], lambda grad: grad * sigmoid(y - x)),
    ]


@custom_gradient(_logaddexp_vjp)
def _logaddexp(x: Tensor, y: Tensor) -> Tensor:
    gap = (x - y).abs().where(x != y, 0)  # Equal infinities have no gap.
    return x.maximum(y) + log1p(exp(-gap))


@recorded()
def logaddexp(input: Tensor, other: Tensor) -> Tensor:
    """`log(exp(input) + exp(other))`, computed without overflow."""
    broadcast_shape("logaddexp", [input.shape, other.shape])
    return _logaddexp(*promote(input, other, floating=True))


@custom_gradient(
    lambda result, x, y: [
        Saving([x, y], lambda grad: (grad * log(y)).masked_fill((x == 0) & (y <= 0), 0)),
        Saving([x, y], lambda grad: grad * x / y),
    ]
)
def _xlogy(x: Tensor, y: Tensor) -> Tensor:
    return (x * log(y)).where((x != 0) | y.isnan(), 0)


@recorded()
def xlogy(input: Operand, other: Operand) -> Tensor:
    """`input * log(other)`, but zero wherever `input` is."""
    x, y = promote(input, other, floating=True)
    broadcast_shape("xlogy", [x.shape, y.shape])
    return _xlogy(x, y)


@custom_gradient(lambda result, x: [Saving([result], lambda grad: grad * ((1 - result) * result))])
def _sigmoid(x: Tensor) -> Tensor:
    return 1 / (exp(-x) + 1)


@recorded()
def sigmoid(input: Tensor) -> Tensor:
    """`1 / (1 + exp(-input))`, element by element."""
    return _sigmoid(as_floating(input))


@custom_gradient(
    lambda result, x: [
        Saving([x], lambda grad: (grad / (x * (1 - x))).where((x >= 0) & (x <= 1), math.nan))
    ]
)
def _logit(x: Tensor) -> Tensor:
    return log(x / (1 - x))


@recorded()
def logit(input: Tensor, eps: float | None = None) -> Tensor:
    """`log(input / (1 - input))`, the inverse of `sigmoid`.

    With `eps`, the input is first clamped to the range from `eps` to `1 - eps`.
    """
    x = as_floating(input)
    return _logit(x if eps is None or eps < 0 else x.clamp(eps, 1 - eps))


@recorded()
def erf(input: Tensor) -> Tensor:
    """The error function: `2 / sqrt(pi)` times the integral of `exp(-t**2)` from 0 to `input`."""
    return apply(p.Erf(), as_floating(input))


@recorded()
def sin(input: Tensor) -> Tensor:
    """The sine of each element, which is in radians."""
    return apply(p.Sin(), as_floating(input))


@recorded()
def cos(input: Tensor) -> Tensor:
    """The cosine of each element, which is in radians."""
    return apply(p.Cos(), as_floating(input))


@recorded()
def tan(input: Tensor) -> Tensor:
    """The tangent of each element, which is in radians."""
    return sin(input) / cos(input)


@recorded()
def atan2(input: Operand, other: Operand) -> Tensor:
    """The angle of the point with `y = input` and `x = other`, from `-pi` to `pi`."""
    return map_pair("atan2", p.Atan2(), input, other, floating=True)


@recorded()
def atan(input: Tensor) -> Tensor:
    """The inverse tangent of each element, from `-pi / 2` to `pi / 2`."""
    return atan2(input, 1)


def _other_leg(x: Tensor) -> Tensor:
    """The other leg of a right triangle whose hypotenuse is one."""
    return ((1 - x) * (1 + x)).sqrt()


@custom_gradient(lambda result, x: [Saving([x], lambda grad: grad / _other_leg(x))])
def _asin(x: Tensor) -> Tensor:
    return atan2(x, _other_leg(x))


@recorded()
def asin(input: Tensor) -> Tensor:
    """The inverse sine of each element, from `-pi / 2` to `pi / 2`."""
    return _asin(as_floating(input))


@custom_gradient(lambda result, x: [Saving([x], lambda grad: -grad / _other_leg(x))])
def _acos(x: Tensor) -> Tensor:
    return atan2(_other_leg(x), x)


@recorded()
def acos(input: Tensor) -> Tensor:
    """The inverse cosine of each element, from 0 to `pi`."""
    return _acos(as_floating(input))


@recorded()
def tanh(input: Tensor) -> Tensor:
    """The hyperbolic tangent of each element."""
    return apply(p.Tanh(), as_floating(input))


@recorded()
def cosh(input: Tensor) -> Tensor:
    """The hyperbolic cosine of each element."""
    return _cosh(as_floating(input))


@custom_gradient(lambda result, x: [Saving([x], lambda grad: grad * x.sinh())])
def _cosh(x: Tensor) -> Tensor:
    root = exp(x.abs() / 2)  # exp(x) itself overflows a little before cosh(x) does.
    return root / 2 * root + 0.5 / root / root


@recorded()
def sinh(input: Tensor) -> Tensor:
    """The hyperbolic sine of each element."""
    return _sinh(as_floating(input))


@custom_gradient(lambda result, x: [Saving([x], lambda grad: grad * cosh(x))])
def _sinh(x: Tensor) -> Tensor:
    return tanh(x) * cosh(x)


@recorded()
def atanh(input: Tensor) -> Tensor:
    """The inverse hyperbolic tangent of each element."""
    x = as_floating(input)
    return (log1p(x) - log1p(-x)) / 2


@recorded()
def deg2rad(input: Tensor) -> Tensor:
    """Converts each element from degrees to radians."""
    return input * (math.pi / 180)


@recorded()
def rad2deg(input: Tensor) -> Tensor:
    """Converts each element from radians to degrees."""
    return input * (180 / math.pi)
