"""What the elementary functions are made of: polynomials, exponent bits and exact arithmetic.

The exact products rely on a fused multiply-add, which AVX2 machines, 64-bit Arm and GPUs all have.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from treadle.compiler.codegen.values import Operand, Value, exact_fma, fma, select


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Evaluates a polynomial by Horner's rule. The constant term comes first."""
    result = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = fma(result, x, coefficient)
    return result


def clamp(x: Value, low: float, high: float) -> Value:
    """Limits `x` to the range from `low` to `high`. NaN passes through."""
    x = select(x < low, low, x)
    return select(x > high, high, x)


def mantissa_bits(x: Value) -> int:
    """The number of fraction bits in the float type of `x`."""
    return int(np.finfo(x.dtype).nmant)


def exponent_bias(x: Value) -> int:
    """What the float type of `x` adds to an exponent to store it."""
    return int(np.finfo(x.dtype).maxexp) - 1


def nearest_integer(x: Value, factor: float, offset: int = 0) -> tuple[Value, Value]:
    """`x * factor` rounded, as a float, and an integer whose low bits are that plus `offset`.

    Floats near the shifter are one apart, so adding it rounds, with no conversion instruction.
    """
    shifter = 1.5 * 2 ** mantissa_bits(x) + offset
    shifted = fma(x, factor, shifter)
    return shifted - shifter, shifted.bits()


def power_of_two(biased_exponent: Value) -> Value:
    """The float with these low bits as its exponent field."""
    dtype = np.dtype(f"f{biased_exponent.dtype.itemsize}")
    return (biased_exponent << int(np.finfo(dtype).nmant)).view(dtype)


def decompose(x: Value) -> tuple[Value, Value]:
    """Floats `m` between √½ and √2 and whole `k`, so that a positive, finite `x` is `m * 2**k`."""
    width = mantissa_bits(x)
    subnormal = x < float(np.finfo(x.dtype).smallest_normal)
    bits = select(subnormal, x * 2.0**width, x).bits()
    lowest = int(x.dtype.type(math.sqrt(0.5)).view(bits.dtype))
    exponent = (bits - lowest) >> width
    m = (bits - (exponent << width)).view(x.dtype)
    k = exponent.astype(np.int32).astype(x.dtype)  # AVX2 cannot convert 64-bit lanes.
    return m, select(subnormal, k - width, k)


def exact_sum(a: Value, b: Value) -> tuple[Value, Value]:
    """The rounded sum, and what rounding lost."""
    total = a + b
    b_kept = total - a
    return total, (a - (total - b_kept)) + (b - b_kept)


def exact_ordered_sum(larger: Value, smaller: Value) -> tuple[Value, Value]:
    """`exact_sum` in half the instructions, where the first term is the larger in size, or zero."""
    total = larger + smaller
    return total, smaller - (total - larger)


def exact_product(a: Value, b: Operand) -> tuple[Value, Value]:
    """The rounded product, and what rounding lost."""
    product = a * b
    return product, exact_fma(a, b, -product)
