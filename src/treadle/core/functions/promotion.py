"""Turns the operands that users pass, tensors and numbers of any type, into a primitive's."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from treadle.core import dtypes
from treadle.core.dispatch import apply
from treadle.core.dtypes import DType
from treadle.core.execution import context
from treadle.core.primitives import Cast, Constant, Primitive
from treadle.core.state import TensorState, is_tensor, wrap
from treadle.core.symbolic import SymbolicFloat

if TYPE_CHECKING:
    from treadle.core.tensor import Tensor

Number: TypeAlias = "float | SymbolicFloat"
Operand: TypeAlias = "Tensor | Number"

NUMBER_TYPES = (int, float, np.bool_, np.integer, np.floating, SymbolicFloat)
_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)


def result_type(*operands: Operand) -> DType:
    """Tensors with axes outrank those without, which outrank numbers, unless of a higher kind."""
    ranked: list[DType | None] = [None, None, None]
    for operand in operands:
        if is_tensor(operand):
            rank, dtype = (0 if operand._data.shape else 1), operand.dtype
        else:
            rank, dtype = 2, _number_type(operand)
        other = ranked[rank]
        ranked[rank] = dtype if other is None else dtypes.promote_types(other, dtype)
    best = None
    for candidate in ranked:
        if candidate and (best is None or candidate.category > best.category):
            best = candidate
    assert best is not None
    return best


def _number_type(number: object) -> DType:
    if isinstance(number, (bool, np.bool_)):
        return dtypes.bool_
    if isinstance(number, (int, np.integer)):
        return dtypes.int64
    if isinstance(number, NUMBER_TYPES):
        return dtypes.get_default_dtype()
    raise TypeError(f"expected a tensor or a number, got {type(number).__name__}")


def convert(operand: Operand, dtype: DType) -> Tensor:
    """`operand` as a tensor of `dtype`: itself, if it is one already."""
    if is_tensor(operand):
        return operand if operand._data.dtype == dtype.numpy else apply(Cast(dtype.numpy), operand)
    if isinstance(operand, (int, float)) or not isinstance(operand, SymbolicFloat):
        return _constant(operand, dtype.numpy)
    return convert(operand.as_tensor(), dtype)


def _constant(number: Any, dtype: np.dtype[Any]) -> Tensor:
    if dtype.kind == "f" and not abs(number) > _LARGEST_FLOAT32:
        array = np.array(number, dtype)
    else:
        with np.errstate(all="ignore"):  # Too large a number becomes infinite, or wraps around.
            array = np.array(number).astype(dtype)
    return wrap(array) if context.executor is context.numpy else apply(Constant(array))


def promote(*operands: Operand, floating: bool = False) -> list[Tensor]:
    """The operands as tensors of their common type, which is made a float on request."""
    dtype = result_type(*operands)
    if floating and not dtype.is_floating_point:
        dtype = dtypes.get_default_dtype()
    return [convert(operand, dtype) for operand in operands]


def as_floating(x: Tensor) -> Tensor:
    if is_tensor(x) and x._data.dtype.kind == "f":
        return x
    return convert(x, dtypes.get_default_dtype())


def broadcast_shape(name: str, shapes: Sequence[tuple[int, ...]]) -> tuple[int, ...]:
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        listed = " and ".join(str(list(shape)) for shape in shapes)
        raise RuntimeError(f"{name}: shapes {listed} do not broadcast") from None


def broadcasting(name: str, primitive: Primitive, *operands: Tensor) -> Tensor:
    """Applies an elementwise primitive, and names the user's call if the shapes do not fit."""
    try:
        return apply(primitive, *operands)
    except ValueError:
        broadcast_shape(name, [operand.shape for operand in operands])
        raise


def map_pair(name: str, primitive: Primitive, x: Any, y: Any, floating: bool = False) -> Tensor:
    """Applies an elementwise primitive to two operands, in their common type."""
    # Most of a training step is a float tensor with another of its type, or with a number.
    if isinstance(x, TensorState) and (dtype := x._data.dtype).kind == "f":
        if isinstance(y, TensorState):
            if y._data.dtype is dtype:
                return broadcasting(name, primitive, x, y)  # type: ignore[arg-type]
        elif isinstance(y, (float, int)):
            return apply(primitive, x, _constant(y, dtype))  # type: ignore[arg-type]
    return broadcasting(name, primitive, *promote(x, y, floating=floating))
