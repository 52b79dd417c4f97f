"""Exponentials, logarithms and their relatives, without branches, tables or a maths library.

Each takes a power of two out of its argument or result, which leaves a short interval where one
polynomial is accurate. The same code serves float32 and float64; only the coefficients differ.
"""

from __future__ import annotations

import math

import numpy as np

from treadle.compiler.codegen import coefficients
from treadle.compiler.codegen.floats import (
    clamp,
    decompose,
    exact_ordered_sum,
    exact_product,
    exponent_bias,
    mantissa_bits,
    nearest_integer,
    polynomial,
    power_of_two,
)
from treadle.compiler.codegen.values import Value, call, exact_fma, fma, select

LN2 = math.log(2)


def _subtract_ln2(x: Value, n: Value) -> Value:
    """`x - n ln 2`, with ln 2 to twice the working precision."""
    for part in coefficients.LN2_PARTS[x.dtype.itemsize]:
        x = exact_fma(n, -part, x)
    return x


def exp(x: Value, tail: Value | None = None) -> Value:
    """e to the `x + tail`, as `2**n * exp(r)`, where `tail` is below the last digit of `x`."""
    # 2**n is applied in two halves, so results overflow and go subnormal as they should. At the
    # lower limit both halves are zero: a masked logit does no slow subnormal arithmetic.
    span = 2 * exponent_bias(x)
    x = clamp(x, -span * LN2, span * LN2)
    n, exponent = nearest_integer(x, 1 / LN2, offset=span)
    r = _subtract_ln2(x, n)
    if tail is not None:
        r = r + tail
    half = exponent >> 1
    exp_r = polynomial(r, (1, *coefficients.EXP[x.dtype.itemsize]))
    return exp_r * power_of_two(half) * power_of_two(exponent - half)


def expm1(x: Value) -> Value:
    # Works with half of the result, since 2**n overflows a little before the result does.
    bias = exponent_bias(x)
    bounded = clamp(x, -40, (bias + 1.25) * LN2)
    n, exponent = nearest_integer(bounded, 1 / LN2, offset=bias - 1)
    r = _subtract_ln2(bounded, n)
    expm1_r = fma(r * r, polynomial(r, coefficients.EXPM1[x.dtype.itemsize]), r)
    scale = power_of_two(exponent)
    return select(abs(x) < 2.0**-60, x, 2 * fma(scale, expm1_r, scale - 0.5))


def _saturating_expm1(x: Value, factor: int) -> Value:
    """`expm1(factor * x)` for functions that level off, and so need no care far from zero.

    The product must be under 80 in size. A factor of ± a power of two folds into the constants.
    """
    n, exponent = nearest_integer(x, factor / LN2, offset=exponent_bias(x))
    r = exact_fma(n, -LN2 / factor, x)
    series = (1, *coefficients.EXPM1[x.dtype.itemsize])
    expm1_r = r * polynomial(r, [c * factor**degree for degree, c in enumerate(series, 1)])
    scale = power_of_two(exponent)
    return fma(scale, expm1_r, -(1 - scale))  # Unlike `scale - 1`, this keeps a zero's sign.


def tanh(x: Value) -> Value:
    grown = _saturating_expm1(clamp(x, -20, 20), 2)
    return grown / (grown + 2)


def erf(x: Value) -> Value:
    """`1 - exp(-|x| P(|x|))`: one formula from zero up to where the result rounds to one."""
    limit = math.sqrt((mantissa_bits(x) + 2) * LN2)
    size = abs(x)
    size = select(size > limit, limit, size)
    decay = size * polynomial(size, coefficients.ERF[x.dtype.itemsize])
    return call("copysign", _saturating_expm1(decay, -1), x)


def _log_edges(x: Value, ordinary: Value) -> Value:
    """`ordinary` where `x` is positive and finite, and the logarithm of `x` elsewhere."""
    not_positive = select(x.equals(0), -math.inf, x.like(math.nan))
    return select(x > 0, select(x < math.inf, ordinary, x), not_positive)


def _ordinary_log(x: Value) -> Value:
    # log m = 2 atanh s = 2s + s³ P(s²), and 2s = f - sf, which makes the leading term exact.
    m, k = decompose(x)
    f = m - 1
    s = f / (m + 1)
    square = s * s
    correction = fma(square, polynomial(square, coefficients.LOG[x.dtype.itemsize]), -f)
    return fma(k, LN2, fma(s, correction, f))


def log(x: Value) -> Value:
    return _log_edges(x, _ordinary_log(x))


def log1p(x: Value) -> Value:
    rounded = 1 + x
    lost = x - (rounded - 1)
    result = _log_edges(rounded, _ordinary_log(rounded) + lost / rounded)
    return select(x.equals(0), x, result)


def _long_log(x: Value) -> tuple[Value, Value]:
    """The logarithm of a float64 as a head and a tail, which together have about 64 good bits."""
    # log m = 2s + 2s³/3 + s⁵ P(s²), with the rounding errors of the first two terms kept.
    m, k = decompose(x)
    f = m - 1
    divisor = m + 1
    divisor_tail = m - (divisor - 1)
    reciprocal = 1 / divisor
    s = f * reciprocal
    s_tail = fma(-s, divisor_tail, exact_fma(-s, divisor, f)) * reciprocal

    square, square_tail = exact_product(s, s)
    cube, cube_tail = exact_product(square, s)
    cube_tail = fma(square_tail, s, cube_tail)
    third = cube * (1 / 3)
    third_tail = (exact_fma(third, -3, cube) + cube_tail) * (1 / 3)

    atanh, tail = exact_ordered_sum(s, third)
    tail = tail + fma(s_tail, 1 + square, third_tail)
    tail = fma(cube * square, polynomial(square, coefficients.LONG_LOG[8]), 2 * tail)

    ln2_head, ln2_tail = coefficients.LN2_PARTS[8]
    whole, whole_tail = exact_product(k, ln2_head)
    head, lost = exact_ordered_sum(whole, 2 * atanh)
    head, tail = exact_ordered_sum(head, tail + (lost + fma(k, ln2_tail, whole_tail)))
    return _log_edges(x, head), tail


def power(x: Value, y: Value) -> Value:
    """`exp(y log |x|)`, with C's rules for signs and special values."""
    size = abs(x)
    is_one = y.equals(0) | size.equals(1)
    # exp magnifies its argument's rounding error, so the product needs extra digits.
    if x.dtype == np.float32:
        product = y.astype(np.float64) * log(size.astype(np.float64))
        magnitude = exp(product).astype(np.float32)
    else:
        log_head, log_tail = _long_log(size)
        product, tail = exact_product(y, log_head)
        magnitude = exp(product, select(abs(product) < 1000, fma(y, log_tail, tail), 0))
    magnitude = select(is_one, 1, magnitude)

    whole = call("floor", y).equals(y)
    odd = whole & (call("floor", y * 0.5) < y * 0.5)
    undefined = (x < 0) & (x > -math.inf) & ~whole
    return select(undefined, math.nan, select(odd, call("copysign", magnitude, x), magnitude))
