"""Comparisons, logic and bits, and the functions that choose between values."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, overload

from treadle.core import dtypes
from treadle.core import primitives as p
from treadle.core.dispatch import apply, custom_gradient
from treadle.core.functions.arguments import check_same_dtype, describe
from treadle.core.functions.promotion import (
    Number,
    Operand,
    broadcast_shape,
    broadcasting,
    convert,
    map_pair,
    promote,
)
from treadle.core.kinds import is_float
from treadle.core.primitives import Saving
from treadle.core.recording import recorded
from treadle.core.state import is_tensor

if TYPE_CHECKING:
    from treadle.core.tensor import Tensor

_EQUAL, _LESS, _LESS_EQUAL, _NOT, _WHERE = p.Equal(), p.Less(), p.LessEqual(), p.Not(), p.Where()


@recorded()
def eq(input: Operand, other: Operand) -> Tensor:
    """`input == other`, element by element, as booleans. NaN equals nothing."""
    return map_pair("eq", _EQUAL, input, other)


@recorded()
def ne(input: Operand, other: Operand) -> Tensor:
    """`input != other`, element by element, as booleans."""
    return apply(_NOT, map_pair("ne", _EQUAL, input, other))


@recorded()
def lt(input: Operand, other: Operand) -> Tensor:
    """`input < other`, element by element, as booleans."""
    return map_pair("lt", _LESS, input, other)


@recorded()
def le(input: Operand, other: Operand) -> Tensor:
    """`input <= other`, element by element, as booleans."""
    return map_pair("le", _LESS_EQUAL, input, other)


@recorded()
def gt(input: Operand, other: Operand) -> Tensor:
    """`input > other`, element by element, as booleans."""
    return map_pair("gt", _LESS, other, input)


@recorded()
def ge(input: Operand, other: Operand) -> Tensor:
    """`input >= other`, element by element, as booleans."""
    return map_pair("ge", _LESS_EQUAL, other, input)


@recorded()
def isnan(input: Tensor) -> Tensor:
    """Whether each element is NaN."""
    return ne(input, input)


@recorded()
def isinf(input: Tensor) -> Tensor:
    """Whether each element is infinite, of either sign."""
    return eq(input, math.inf) | eq(input, -math.inf)


@recorded()
def isfinite(input: Tensor) -> Tensor:
    """Whether each element is neither infinite nor NaN."""
    return lt(input, math.inf) & gt(input, -math.inf)


@recorded()
def isclose(
    input: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Tensor:
    """Whether `abs(input - other) <= atol + rtol * abs(other)`, element by element.

    An infinity is close only to itself. Two NaNs are close only with `equal_nan`.
    """
    check_same_dtype("isclose", input, other)
    if rtol < 0 or atol < 0:
        raise RuntimeError(f"isclose: tolerances cannot be negative, got {rtol} and {atol}")
    broadcast_shape("isclose", [input.shape, other.shape])
    x, y = promote(input.detach(), other.detach(), floating=True)
    error = (x - y).abs()
    close = eq(input, other) | (isfinite(error) & (error <= (y * rtol).abs() + atol))
    return close | (isnan(x) & isnan(y)) if equal_nan else close


def allclose(
    input: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> bool:
    """Whether `isclose` holds for every element, as a Python bool."""
    return bool(isclose(input, other, rtol, atol, equal_nan).all())


def equal(input: Tensor, other: Tensor) -> bool:
    """Whether two tensors have the same shape and the same elements, as a Python bool."""
    return input.shape == other.shape and bool(eq(input, other).all())


def _logical(name: str, primitive: p.Primitive, x: Tensor, y: Tensor) -> Tensor:
    return broadcasting(name, primitive, convert(x, dtypes.bool_), convert(y, dtypes.bool_))


@recorded()
def logical_not(input: Tensor) -> Tensor:
    """Whether each element is zero or false."""
    return apply(_NOT, convert(input, dtypes.bool_))


@recorded()
def logical_and(input: Tensor, other: Tensor) -> Tensor:
    """Whether both operands are true or not zero, element by element."""
    return _logical("logical_and", p.And(), input, other)


@recorded()
def logical_or(input: Tensor, other: Tensor) -> Tensor:
    """Whether either operand is true or not zero, element by element."""
    return _logical("logical_or", p.Or(), input, other)


@recorded()
def logical_xor(input: Tensor, other: Tensor) -> Tensor:
    """Whether exactly one operand is true or not zero, element by element."""
    return _logical("logical_xor", p.Xor(), input, other)


def _bitwise(
    name: str, primitive: p.Primitive, x: Operand, y: Operand, kinds: str = "biu"
) -> Tensor:
    x, y = promote(x, y)
    _check_kind(name, x, kinds)
    return broadcasting(name, primitive, x, y)


def _check_kind(name: str, x: Tensor, kinds: str) -> None:
    if ("f" if is_float(x._data.dtype) else x._data.dtype.kind) not in kinds:
        raise NotImplementedError(f"{name}: not defined for {x.dtype}")


@recorded()
def bitwise_not(input: Tensor) -> Tensor:
    """`~input`: inverts the bits of integers, and negates booleans."""
    _check_kind("bitwise_not", input, "biu")
    return apply(_NOT, input)


@recorded()
def bitwise_and(input: Operand, other: Operand) -> Tensor:
    """`input & other`, element by element, for integers and booleans."""
    return _bitwise("bitwise_and", p.And(), input, other)


@recorded()
def bitwise_or(input: Operand, other: Operand) -> Tensor:
    """`input | other`, element by element, for integers and booleans."""
    return _bitwise("bitwise_or", p.Or(), input, other)


@recorded()
def bitwise_xor(input: Operand, other: Operand) -> Tensor:
    """`input ^ other`, element by element, for integers and booleans."""
    return _bitwise("bitwise_xor", p.Xor(), input, other)


@recorded()
def bitwise_left_shift(input: Operand, other: Operand) -> Tensor:
    """`input << other`, element by element, for integers."""
    return _bitwise("bitwise_left_shift", p.ShiftLeft(), input, other, kinds="iu")


@recorded()
def bitwise_right_shift(input: Operand, other: Operand) -> Tensor:
    """`input >> other`, element by element. A signed integer keeps its sign."""
    return _bitwise("bitwise_right_shift", p.ShiftRight(), input, other, kinds="iu")


@overload
def where(condition: Tensor) -> tuple[Tensor, ...]: ...
@overload
def where(condition: Tensor, input: Operand, other: Operand) -> Tensor: ...
@recorded()
def where(
    condition: Tensor, input: Operand | None = None, other: Operand | None = None
) -> Tensor | tuple[Tensor, ...]:
    """Takes `input` where `condition` is true, and `other` elsewhere. All three broadcast.

    Given only `condition`, it is `nonzero(condition, as_tuple=True)`.

    Examples:
        >>> x = treadle.tensor([-1.0, 2.0])
        >>> treadle.where(x > 0, x, 0.0)
        tensor([0., 2.])
    """
    if input is None and other is None:
        return condition.nonzero(as_tuple=True)
    if input is None or other is None:
        raise TypeError("where: pass both input and other, or neither")
    return choose(input, condition, other)


@recorded()
def choose(input: Operand, condition: Tensor, other: Operand) -> Tensor:
    """Keeps `input` where `condition` is true, and takes `other` elsewhere; see `treadle.where`."""
    if not is_tensor(condition) or condition._data.dtype.kind != "b":
        got = describe(condition) if is_tensor(condition) else type(condition).__name__
        raise RuntimeError(f"where: expected a boolean tensor as the condition, got {got}")
    return broadcasting("where", _WHERE, condition, *promote(input, other))


@recorded()
def masked_fill(input: Tensor, mask: Tensor, value: Operand) -> Tensor:
    """A copy of `input` with `value` wherever the boolean `mask` is true. The mask broadcasts.

    Examples:
        >>> treadle.ones(2, 2).masked_fill(treadle.tensor([True, False]), 0)
        tensor([[0., 1.],
                [0., 1.]])
    """
    if mask.dtype is not dtypes.bool_:
        raise RuntimeError(f"masked_fill: expected a boolean mask, got {describe(mask)}")
    if is_tensor(value) and value.ndim:
        raise RuntimeError(f"masked_fill: the value must have no axes, got {describe(value)}")
    return broadcasting("masked_fill", _WHERE, mask, convert(value, input.dtype), input)


@recorded()
def maximum(input: Operand, other: Operand) -> Tensor:
    """The larger of each pair of elements, or NaN if either is. A tie shares the gradient."""
    return map_pair("maximum", p.Maximum(), input, other)


@recorded()
def minimum(input: Operand, other: Operand) -> Tensor:
    """The smaller of each pair of elements, or NaN if either is. A tie shares the gradient."""
    return map_pair("minimum", p.Minimum(), input, other)


# At a bound, all of the gradient goes to the clamped value, where `maximum` would share it.


@custom_gradient(
    lambda result, x, low: [
        Saving([x, low], lambda grad: choose(grad, x >= low, 0)),
        Saving([x, low], lambda grad: choose(grad, x < low, 0)),
    ]
)
def _at_least(x: Tensor, low: Tensor) -> Tensor:
    return broadcasting("clamp", p.Maximum(), x, low)


@custom_gradient(
    lambda result, x, high: [
        Saving([x, high], lambda grad: choose(grad, x <= high, 0)),
        Saving([x, high], lambda grad: choose(grad, x > high, 0)),
    ]
)
def _at_most(x: Tensor, high: Tensor) -> Tensor:
    return broadcasting("clamp", p.Minimum(), x, high)


@recorded()
def clamp_min(input: Tensor, min: Operand) -> Tensor:
    """Raises each element that is below `min` to `min`."""
    return _at_least(*promote(input, min))


@recorded()
def clamp_max(input: Tensor, max: Operand) -> Tensor:
    """Lowers each element that is above `max` to `max`."""
    return _at_most(*promote(input, max))


@recorded()
def clamp(input: Tensor, min: Operand | None = None, max: Operand | None = None) -> Tensor:
    """Limits each element to the range from `min` to `max`. Either may be left out.

    The gradient passes within the range, and at both bounds.

    Examples:
        >>> treadle.tensor([-2.0, 0.5, 3.0]).clamp(0, 1)
        tensor([0.0000, 0.5000, 1.0000])
    """
    if min is None and max is None:
        raise RuntimeError("clamp: at least one of 'min' or 'max' must not be None")
    raised = input if min is None else clamp_min(input, min)
    return raised if max is None else clamp_max(raised, max)


@custom_gradient(lambda result, x: [Saving([result], lambda grad: choose(0, result <= 0, grad))])
def _relu(x: Tensor) -> Tensor:
    return maximum(x, 0)


@recorded()
def relu(input: Tensor) -> Tensor:
    """`max(input, 0)`, element by element. Its gradient at zero is zero."""
    if input._data.dtype.kind == "b":
        raise RuntimeError("relu: not defined for booleans")
    return _relu(input)


@recorded()
def nan_to_num(
    input: Tensor,
    nan: Number | None = 0.0,
    posinf: Number | None = None,
    neginf: Number | None = None,
) -> Tensor:
    """Replaces NaN with `nan`, and infinities with `posinf` and `neginf`.

    By default those are zero, and the largest and smallest finite numbers of the dtype.
    """
    if not input.dtype.is_floating_point:
        return input.clone()
    largest = dtypes.FloatInfo(input.dtype).max
    result = masked_fill(input, isnan(input), 0.0 if nan is None else nan)
    result = masked_fill(result, input == math.inf, largest if posinf is None else posinf)
    return masked_fill(result, input == -math.inf, -largest if neginf is None else neginf)
