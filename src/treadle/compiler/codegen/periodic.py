"""Angles and remainders: sine, cosine, atan2 and fmod, without a maths library.

The remainder of a huge number depends on all of its digits and on many of the period's, which
takes a loop. Ordinary arguments skip it in sine and cosine, and pass through it once in fmod.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np
from llvmlite import ir

from treadle.compiler.codegen import coefficients
from treadle.compiler.codegen.floats import (
    decompose,
    exact_product,
    exact_sum,
    mantissa_bits,
    nearest_integer,
    polynomial,
)
from treadle.compiler.codegen.values import Value, call, constant, exact_fma, fma, llvm_type, select

FLOAT64 = np.dtype(np.float64)


def sin(x: Value) -> Value:
    return select(x.equals(0), x, _sine(x, quarter_turns=0))


def cos(x: Value) -> Value:
    return _sine(x, quarter_turns=1)


def _sine(x: Value, quarter_turns: int) -> Value:
    """The sine of `x` plus some quarter turns."""
    r, quadrant = _reduce_angle(x)
    quadrant = quadrant + quarter_turns
    square = r * r
    sine = fma(r * square, polynomial(square, coefficients.SIN[x.dtype.itemsize]), r)
    cosine = polynomial(square, (1, *coefficients.COS[x.dtype.itemsize]))
    result = select((quadrant & 1).equals(0), sine, cosine)
    return select((quadrant & 2).equals(0), result, -result)


def _reduce_angle(x: Value) -> Sequence[Value]:
    """`r` within about π/4 of zero, and the low bits of `n`, such that `x` is `r + nπ/2`."""
    n, quadrant = nearest_integer(x, 2 / math.pi)
    r = x
    for part in coefficients.HALF_PI_PARTS[x.dtype.itemsize]:
        r = exact_fma(n, -part, r)

    builder = x.builder
    huge = (abs(x) > 2.0 ** (mantissa_bits(x) * 3 // 4)) & (abs(x) < math.inf)
    before = builder.block
    with builder.if_then(huge.any().llvm, likely=False):
        long_r, long_quadrant = _reduce_huge_angle(x.astype(FLOAT64))
        slow_r = select(huge, long_r.astype(x.dtype), r)
        slow_quadrant = select(huge, long_quadrant.astype(quadrant.dtype), quadrant)
        after = builder.block
    merged = [_phi(fast, before) for fast in (r, quadrant)]
    for phi, slow in zip(merged, (slow_r, slow_quadrant)):
        phi.llvm.add_incoming(slow.llvm, after)
    return merged


def _reduce_huge_angle(x: Value) -> tuple[Value, Value]:
    """Long multiplication of a float64 by the digits of 2/π, dropping whole turns as they come."""
    builder = x.builder
    digits = _digit_table(builder.module)

    def add_digit(
        index: Value, scaled: Value, quadrant: Value, head: Value, tail: Value
    ) -> tuple[Value, Sequence[Value]]:
        address = builder.gep(digits, [index.like(0).llvm, index.llvm])
        digit = Value(builder, builder.load(address), FLOAT64, 1).splat(x.lanes)
        for term in exact_product(scaled, digit):
            head, lost = exact_sum(head, fma(call("roundeven", term * 0.25), -4, term))
            whole = call("roundeven", head)
            quadrant = quadrant + whole
            head, tail = exact_sum(head - whole, tail + lost)
        index = index + 1
        more = index < len(coefficients.TWO_OVER_PI_DIGITS)
        return more, (index, scaled * 2.0**-52, quadrant, head, tail)

    zero = x.like(0)
    start = constant(builder, 0, np.dtype(np.int32))
    _, _, quadrant, fraction, _ = _repeat(add_digit, start, x, zero, zero, zero)
    return fraction * (math.pi / 2), nearest_integer(quadrant, 1)[1]


def _digit_table(module: ir.Module) -> ir.GlobalVariable:
    name = "two_over_pi"
    if name not in module.globals:
        digits = coefficients.TWO_OVER_PI_DIGITS
        array = ir.ArrayType(llvm_type(FLOAT64), len(digits))
        table = ir.GlobalVariable(module, array, name)
        table.initializer = array(digits)
        table.global_constant = True
        table.linkage = "private"
    return module.globals[name]


def atan2(y: Value, x: Value) -> Value:
    """The arctangent of a slope up to one, reflected into the octant of the point."""
    rise, run = abs(y), abs(x)
    steep = rise > run
    slope = select(steep, run, rise) / select(steep, rise, run)
    slope = select(rise.equals(run), (run > 0).astype(x.dtype), slope)  # 0/0 and ∞/∞
    square = slope * slope
    angle = fma(slope * square, polynomial(square, coefficients.ATAN[x.dtype.itemsize]), slope)
    angle = select(steep, math.pi / 2 - angle, angle)
    angle = select(x.bits() < 0, math.pi - angle, angle)
    return call("copysign", angle, y)


def fmod(x: Value, y: Value) -> Value:
    """Exact, by long division that takes nearly a whole mantissa of the quotient at a time."""
    defined = (abs(x) < math.inf) & (abs(y) > 0)
    divisor = select(defined, abs(y), math.inf)
    small_divisor = decompose(divisor)[0] * 2.0 ** (3 - mantissa_bits(x))

    def subtract_multiple(rest: Value) -> tuple[Value, Sequence[Value]]:
        # The divisor times a power of two, large enough that the quotient is a whole float.
        leading_bit = (rest.bits() & x.like(math.inf).bits()).view(x.dtype)
        step = leading_bit * small_divisor
        step = select(step > divisor, step, divisor)
        reduced = exact_fma(-call("floor", rest / step), step, rest)
        reduced = select(reduced < 0, reduced + step, reduced)  # The quotient was rounded up.
        rest = select(rest < divisor, rest, reduced)
        return (rest >= divisor).any(), [rest]

    [remainder] = _repeat(subtract_multiple, select(defined, abs(x), 0))
    return select(defined, call("copysign", remainder, x), math.nan)


def _phi(value: Value, source: ir.Block) -> Value:
    """A variable that is `value` on arrival from `source`. The caller adds the other way in."""
    phi = value.builder.phi(value.llvm.type)
    phi.add_incoming(value.llvm, source)
    return value.holding(phi)


def _repeat(body: Callable[..., tuple[Value, Sequence[Value]]], *initial: Value) -> Sequence[Value]:
    """A do-while loop. `body` takes the state, and gives whether to go on and the next state."""
    builder = initial[0].builder
    before = builder.block
    loop, done = builder.append_basic_block("repeat"), builder.append_basic_block("done")
    builder.branch(loop)
    builder.position_at_end(loop)
    state = [_phi(value, before) for value in initial]
    again, following = body(*state)
    for phi, value in zip(state, following):
        phi.llvm.add_incoming(value.llvm, builder.block)
    builder.cbranch(again.llvm, loop, done)
    builder.position_at_end(done)
    return following
