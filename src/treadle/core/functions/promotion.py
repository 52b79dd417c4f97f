"""Turns the operands that users pass, tensors and numbers of any type, into a primitive's."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeAlias, TypeGuard

import numpy as np

from treadle.core import dtypes, short
from treadle.core.devices import Device, device_of
from treadle.core.dispatch import apply
from treadle.core.dtypes import DType
from treadle.core.execution import context
from treadle.core.kinds import FLOAT_KINDS
from treadle.core.primitives import Cast, Primitive, SizeOf, Transfer
from treadle.core.recording import is_compiling
from treadle.core.sizes import DerivedFloat, SymbolicInt, broadcast
from treadle.core.state import TensorState, is_tensor, wrap
from treadle.core.symbolic import SymbolicFloat

if TYPE_CHECKING:
    from treadle.core.tensor import Tensor

Number: TypeAlias = "float | SymbolicFloat"
Operand: TypeAlias = "Tensor | Number"

NUMBER_TYPES = (int, float, np.bool_, np.integer, np.floating, SymbolicFloat, SymbolicInt)
_LITERAL_TYPES = (float, int, bool)
# The numbers that leave a tensor's type as it is, by the kind of that type.
_ABSORBED_BY: dict[str, tuple[type, ...]] = {"i": (int, bool), "u": (int, bool), "b": (bool,)}
_ABSORBED_BY |= dict.fromkeys(FLOAT_KINDS, _LITERAL_TYPES)
_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)


def is_literal(value: object) -> TypeGuard[float]:
    """Whether `value` is a plain Python number. `isinstance` would let a `SymbolicFloat` pass."""
    return type(value) in _LITERAL_TYPES


def result_type(*operands: Operand) -> DType:
    """The dtype of an arithmetic operation on these tensors and numbers.

    Floats outrank integers, which outrank booleans. Within one of those kinds, tensors with axes
    decide before tensors without, and those before Python's numbers.

    Examples:
        >>> treadle.result_type(treadle.ones(2), treadle.tensor(1.0, dtype=treadle.float64))
        treadle.float32
    """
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
    if isinstance(number, (int, np.integer, SymbolicInt)):
        return dtypes.int64
    if isinstance(number, NUMBER_TYPES):
        return dtypes.get_default_dtype()
    raise TypeError(f"expected a tensor or a number, got {type(number).__name__}")


def convert(operand: Operand, dtype: DType) -> Tensor:
    """`operand` as a tensor of `dtype`: itself, if it is one already."""
    if is_tensor(operand):
        if operand._data.dtype == dtype.numpy:
            return operand
        cast = None if is_compiling() else short.cast(operand, dtype.numpy)
        return apply(Cast(dtype.numpy), operand) if cast is None else cast
    if not is_literal(operand):
        if isinstance(operand, SymbolicInt):
            return convert(apply(SizeOf(operand)), dtype)
        if isinstance(operand, DerivedFloat):
            parts = [convert(part, dtypes.float64) for part in operand.operands]
            return convert(operand.function(*parts), dtype)
        if isinstance(operand, SymbolicFloat):
            return convert(operand.as_tensor(), dtype)
        _number_type(operand)
    return _constant(operand, dtype.numpy)


def moved(x: Tensor, device: Device) -> Tensor:
    """`x` on `CPU` or `CUDA`: itself, if it is there already."""
    return x if device_of(x._data) is device else apply(Transfer(device=device), x)


def _constant(number: Any, dtype: np.dtype[Any]) -> Tensor:
    is_float = dtype.kind in FLOAT_KINDS
    if is_float and not abs(number) > _LARGEST_FLOAT32:
        array = np.array(number, dtype)
    elif not is_float and isinstance(number, int):
        array = np.array(number).astype(dtype)  # One that does not fit wraps around.
    else:
        with np.errstate(all="ignore"):  # One that does not fit becomes infinite.
            array = np.array(number).astype(dtype)
    return wrap(context.executor.constant(array))


def promote(x: Any, y: Any, floating: bool = False) -> tuple[Tensor, Tensor]:
    """Two operands as tensors of their common type, which is made a float on request."""
    # Nearly always, one is a tensor of that type, and the other is too or is a plain number.
    first, second = (y, x) if type(x) in _LITERAL_TYPES else (x, y)
    if isinstance(first, TensorState):
        own = first._data.dtype
        if not floating or own.kind in FLOAT_KINDS:
            if isinstance(second, TensorState):
                if second._data.dtype is own:
                    return x, y
            elif type(second) in _ABSORBED_BY[own.kind]:
                number = _constant(second, own)
                return (number, y) if second is x else (x, number)
    dtype = result_type(x, y)
    if floating and not dtype.is_floating_point:
        dtype = dtypes.get_default_dtype()
    return convert(x, dtype), convert(y, dtype)


def as_floating(x: Tensor) -> Tensor:
    if is_tensor(x) and x._data.dtype.kind in FLOAT_KINDS:
        return x
    return convert(x, dtypes.get_default_dtype())


def broadcast_shape(name: str, shapes: Sequence[tuple[int, ...]]) -> tuple[int, ...]:
    try:
        return broadcast(*shapes)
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


def map_pair(
    name: str, primitive: Primitive, x: Operand, y: Operand, floating: bool = False
) -> Tensor:
    """Applies an elementwise primitive to two operands, in their common type."""
    return broadcasting(name, primitive, *promote(x, y, floating))
