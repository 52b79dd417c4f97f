"""Turns the operands that users pass, tensors and numbers of any type, into a primitive's."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from treadle.core import dtypes
from treadle.core.dispatch import apply
from treadle.core.dtypes import DType
from treadle.core.primitives import Cast, Constant, Primitive
from treadle.core.state import is_tensor
from treadle.core.symbolic import SymbolicFloat

if TYPE_CHECKING:
    from treadle.core.tensor import Tensor

Number: TypeAlias = "float | SymbolicFloat"
Operand: TypeAlias = "Tensor | Number"


def result_type(*operands: Operand) -> DType:
    """Tensors with axes outrank those without, which outrank numbers, unless of a higher kind."""
    ranked: list[DType | None] = [None, None, None]
    for operand in operands:
        if is_tensor(operand):
            rank, dtype = (0 if operand.shape else 1), operand.dtype
        else:
            rank, dtype = 2, _number_type(operand)
        other = ranked[rank]
        ranked[rank] = dtype if other in (None, dtype) else dtypes.promote_types(other, dtype)
    return max(filter(None, ranked), key=lambda dtype: dtype.category)


def _number_type(number: object) -> DType:
    if isinstance(number, bool | np.bool_):
        return dtypes.bool_
    if isinstance(number, int | np.integer):
        return dtypes.int64
    if isinstance(number, float | np.floating | SymbolicFloat):
        return dtypes.get_default_dtype()
    raise TypeError(f"expected a tensor or a number, got {type(number).__name__}")


def convert(operand: Operand, dtype: DType) -> Tensor:
    """`operand` as a tensor of `dtype`: itself, if it is one already."""
    if isinstance(operand, SymbolicFloat):
        operand = operand.as_tensor()
    if not is_tensor(operand):
        with np.errstate(all="ignore"):
            return apply(Constant(np.array(operand).astype(dtype.numpy)))
    return operand if operand.dtype is dtype else apply(Cast(dtype.numpy), operand)


def broadcast_shape(name: str, shapes: Sequence[tuple[int, ...]]) -> tuple[int, ...]:
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        listed = " and ".join(str(list(shape)) for shape in shapes)
        raise RuntimeError(f"{name}: shapes {listed} do not broadcast") from None


def map_elements(
    name: str, primitive: Primitive, *operands: Operand, floating: bool = False
) -> Tensor:
    """Applies an elementwise primitive in the operands' common type, made a float on request."""
    dtype = result_type(*operands)
    if floating and not dtype.is_floating_point:
        dtype = dtypes.get_default_dtype()
    tensors = [convert(operand, dtype) for operand in operands]
    try:
        return apply(primitive, *tensors)
    except ValueError:
        broadcast_shape(name, [tensor.shape for tensor in tensors])
        raise
