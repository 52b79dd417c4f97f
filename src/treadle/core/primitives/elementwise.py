"""Primitives that compute each element from the same element of their operands.

Operands share one dtype and broadcast against each other. The backward loop sums a gradient down
to its operand's shape and casts it to its dtype, so no rule here does either.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from treadle.core.kinds import widened
from treadle.core.memory import ALIGNED_FROM, aligned_empty
from treadle.core.primitives.base import Primitive, Pullbacks, TensorType
from treadle.core.primitives.erf import erf
from treadle.core.primitives.saving import Saving
from treadle.core.sizes import broadcast

if TYPE_CHECKING:
    from treadle.core.tensor import Tensor


class Elementwise(Primitive):
    """The family of primitives whose operands broadcast, and are combined element by element."""

    ufunc: ClassVar[np.ufunc]
    excluded_kinds: ClassVar[str] = ""  # The `dtype.kind`s of operands that it is not defined for.

    @property
    def operand_count(self) -> int:
        """How many operands it takes."""
        return self.ufunc.nin

    def infer(self, *operands: Any, **_: Any) -> TensorType:
        shape = broadcast(*[operand.shape for operand in operands])
        return TensorType(shape, self.result_dtype(operands[-1].dtype))

    def result_dtype(self, operand: np.dtype[Any]) -> np.dtype[Any]:
        return operand

    def evaluate(self, *operands: Any, **_: Any) -> np.ndarray:
        last = operands[-1]
        large = last if last.size > operands[0].size else operands[0]
        if large.size < ALIGNED_FROM or any(x.ndim and x.shape != large.shape for x in operands):
            return np.asarray(self.ufunc(*operands, order="C"))
        # It may become a parameter, as `0.1 * randn(...)` does, which compiled code reads in place.
        result = aligned_empty(large.shape, self.result_dtype(last.dtype))
        return self.ufunc(*operands, out=result)

    def evaluator(self, result: np.ndarray, *operands: np.ndarray) -> Callable[..., np.ndarray]:
        # A ufunc's result follows its operands' order in memory. Without axes it is no array.
        is_plain = result.ndim and all(x.flags.c_contiguous for x in operands)
        has_ufunc = type(self).evaluate is Elementwise.evaluate
        return (
            self.ufunc if has_ufunc and is_plain and result.size < ALIGNED_FROM else self.evaluate
        )


@dataclass(frozen=True)
class Cast(Elementwise):
    """A copy in `dtype`, which may be the operand's own."""

    dtype: np.dtype[Any]
    operand_count = 1

    def result_dtype(self, operand: np.dtype[Any]) -> np.dtype[Any]:
        return self.dtype

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        if x.size < 256:
            return x.astype(self.dtype, order="C")
        # Parameters and optimizer state are born as copies, and compiled code reads them in place.
        result = aligned_empty(x.shape, self.dtype)
        np.copyto(result, x, casting="unsafe")
        return result

    def vjp(self, result: Tensor, x: Tensor) -> Pullbacks:
        return [lambda grad: grad]


class Where(Elementwise):
    """`x` where `condition` holds, and `y` elsewhere."""

    operand_count = 3

    def evaluate(self, condition: np.ndarray, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        if condition.size < 1024:
            return np.asarray(np.where(condition, x, y), order="C")
        # `np.where` branches on each element, and a ReLU's mask defeats the branch predictor.
        chosen, other = x.view(f"u{x.itemsize}"), y.view(f"u{x.itemsize}")
        bits = np.multiply(chosen ^ other, condition, order="C")
        bits ^= other
        return bits.view(x.dtype)

    def vjp(self, result: Tensor, condition: Tensor, x: Tensor, y: Tensor) -> Pullbacks:
        return [
            None,
            Saving([condition], lambda grad: grad.where(condition, 0)),
            Saving([condition], lambda grad: grad.where(~condition, 0)),
        ]


class FloatFunction(Elementwise):
    """The family that is defined for floats alone."""

    excluded_kinds = "biu"


class IntegerFunction(Elementwise):
    """The family that is defined for integers alone."""

    excluded_kinds = "bf"


class Bitwise(Elementwise):
    """The family that is defined for integers and booleans."""

    excluded_kinds = "f"


# Arithmetic. Integers wrap around; on booleans, Add is "or" and Multiply is "and".


class Negate(Elementwise):
    """`-x`."""

    ufunc = np.negative
    excluded_kinds = "b"

    def vjp(self, result: Tensor, x: Tensor) -> Pullbacks:
        return [lambda grad: -grad]


class Abs(Elementwise):
    """`abs(x)`."""

    ufunc = np.absolute

    def vjp(self, result: Tensor, x: Tensor) -> Pullbacks:
        return [Saving([x], lambda grad: grad * x.sign())]


class Add(Elementwise):
    """`x + y`."""

    ufunc = np.add

    def vjp(self, result: Tensor, x: Tensor, y: Tensor) -> Pullbacks:
        return [lambda grad: grad, lambda grad: grad]


class Subtract(Elementwise):
    """`x - y`."""

    ufunc = np.subtract
    excluded_kinds = "b"

    def vjp(self, result: Tensor, x: Tensor, y: Tensor) -> Pullbacks:
        return [lambda grad: grad, lambda grad: -grad]


class Multiply(Elementwise):
    """`x * y`."""

    ufunc = np.multiply

    def vjp(self, result: Tensor, x: Tensor, y: Tensor) -> Pullbacks:
        return [Saving([y], lambda grad: grad * y), Saving([x], lambda grad: grad * x)]


class Divide(FloatFunction):
    """`x / y`."""

    ufunc = np.divide

    def vjp(self, result: Tensor, x: Tensor, y: Tensor) -> Pullbacks:
        return [
            Saving([y], lambda grad: grad / y),
            Saving([x, y], lambda grad: -grad * (x / y / y)),
        ]


class FloorDivide(IntegerFunction):
    """`x // y`. Dividing by zero gives zero, so the caller checks for it."""

    ufunc = np.floor_divide


class Fmod(Elementwise):
    """The remainder with the dividend's sign. An integer modulo zero is zero."""

    ufunc = np.fmod
    excluded_kinds = "b"

    def vjp(self, result: Tensor, x: Tensor, y: Tensor) -> Pullbacks:
        return [lambda grad: grad, Saving([x, y], lambda grad: -grad * (x / y).trunc())]


class Extremum(Elementwise):
    """The family of `Maximum` and `Minimum`. NaN wins, and a tie shares the gradient."""

    def share(self, grad: Tensor, loses: Tensor, tied: Tensor) -> Tensor:
        return (grad / 2).where(tied, grad).where(~loses, 0)


class Maximum(Extremum):
    """The larger of `x` and `y`."""

    ufunc = np.maximum

    def vjp(self, result: Tensor, x: Tensor, y: Tensor) -> Pullbacks:
        return [
            Saving([x, y], lambda grad: self.share(grad, x < y, x == y)),
            Saving([x, y], lambda grad: self.share(grad, y < x, x == y)),
        ]


class Minimum(Extremum):
    """The smaller of `x` and `y`."""

    ufunc = np.minimum

    def vjp(self, result: Tensor, x: Tensor, y: Tensor) -> Pullbacks:
        return [
            Saving([x, y], lambda grad: self.share(grad, x > y, x == y)),
            Saving([x, y], lambda grad: self.share(grad, y > x, x == y)),
        ]


# Functions of floats.


class Rounding(FloatFunction):
    """The family that rounds a float to a whole number. Its gradient is zero."""

    def vjp(self, result: Tensor, x: Tensor) -> Pullbacks:
        return [lambda grad: grad.new_zeros(grad.shape)]


class Floor(Rounding):
    """The largest whole number that is not above `x`."""

    ufunc = np.floor


class Round(Rounding):
    """The nearest whole number. Ties go to the even neighbour."""

    ufunc = np.rint


class Sqrt(FloatFunction):
    """The square root of `x`."""

    ufunc = np.sqrt

    def vjp(self, result: Tensor, x: Tensor) -> Pullbacks:
        return [Saving([result], lambda grad: grad / (2 * result))]


class Exp(FloatFunction):
    """`e ** x`."""

    ufunc = np.exp

    def vjp(self, result: Tensor, x: Tensor) -> Pullbacks:
        return [Saving([result], lambda grad: grad * result)]


class Expm1(FloatFunction):
    """`e ** x - 1`, accurate for small `x`."""

    ufunc = np.expm1

    def vjp(self, result: Tensor, x: Tensor) -> Pullbacks:
        return [Saving([result], lambda grad: grad * (result + 1))]


class Log(FloatFunction):
    """The natural logarithm of `x`."""

    ufunc = np.log

    def vjp(self, result: Tensor, x: Tensor) -> Pullbacks:
        return [Saving([x], lambda grad: grad / x)]


class Log1p(FloatFunction):
    """`log(1 + x)`, accurate for small `x`."""

    ufunc = np.log1p

    def vjp(self, result: Tensor, x: Tensor) -> Pullbacks:
        return [Saving([x], lambda grad: grad / (x + 1))]


class Power(FloatFunction):
    """`x ** y`."""

    ufunc = np.power

    def vjp(self, result: Tensor, x: Tensor, y: Tensor) -> Pullbacks:
        # The masks give the limits at zero, where the plain formulas give NaN.
        return [
            Saving(
                [x, y], lambda grad: (grad * (y * x ** (y - 1).where(y != 0, 1))).where(y != 0, 0)
            ),
            Saving(
                [result, x, y], lambda grad: grad * (result * x.where((x != 0) | (y < 0), 1).log())
            ),
        ]


class Tanh(FloatFunction):
    """The hyperbolic tangent of `x`."""

    ufunc = np.tanh

    def vjp(self, result: Tensor, x: Tensor) -> Pullbacks:
        return [Saving([result], lambda grad: grad * (1 - result * result))]


class Erf(FloatFunction):
    """The error function of `x`."""

    operand_count = 1

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        return np.asarray(erf(widened(x)), x.dtype)

    def vjp(self, result: Tensor, x: Tensor) -> Pullbacks:
        return [Saving([x], lambda grad: grad * (2 / math.sqrt(math.pi) * (-x * x).exp()))]


class Sin(FloatFunction):
    """The sine of `x`, in radians."""

    ufunc = np.sin

    def vjp(self, result: Tensor, x: Tensor) -> Pullbacks:
        return [Saving([x], lambda grad: grad * x.cos())]


class Cos(FloatFunction):
    """The cosine of `x`, in radians."""

    ufunc = np.cos

    def vjp(self, result: Tensor, x: Tensor) -> Pullbacks:
        return [Saving([x], lambda grad: grad * -x.sin())]


class Atan2(FloatFunction):
    """The angle of the point `(x, y)`. The operands are `y` and then `x`."""

    ufunc = np.arctan2

    def vjp(self, result: Tensor, y: Tensor, x: Tensor) -> Pullbacks:
        return [
            Saving([y, x], lambda grad: grad * self.slope(x, y)),
            Saving([y, x], lambda grad: grad * -self.slope(y, x)),
        ]

    def slope(self, along: Tensor, across: Tensor) -> Tensor:
        squared_radius = along * along + across * across
        return along / squared_radius.where(squared_radius != 0, 1)


# Comparisons.


class Comparison(Elementwise):
    """The family that gives booleans. Each is false if an operand is NaN."""

    def result_dtype(self, operand: np.dtype[Any]) -> np.dtype[Any]:
        return np.dtype(np.bool_)


class Less(Comparison):
    """`x < y`."""

    ufunc = np.less


class LessEqual(Comparison):
    """`x <= y`."""

    ufunc = np.less_equal


class Equal(Comparison):
    """`x == y`."""

    ufunc = np.equal


# Bits of integers and booleans. A shift by a negative count, or by the width or more, shifts
# every bit out.


class Not(Bitwise):
    """`~x`."""

    ufunc = np.invert


class And(Bitwise):
    """`x & y`."""

    ufunc = np.bitwise_and


class Or(Bitwise):
    """`x | y`."""

    ufunc = np.bitwise_or


class Xor(Bitwise):
    """`x ^ y`."""

    ufunc = np.bitwise_xor


class ShiftLeft(IntegerFunction):
    """`x << y`."""

    ufunc = np.left_shift


class ShiftRight(IntegerFunction):
    """`x >> y`, which keeps the sign."""

    ufunc = np.right_shift
