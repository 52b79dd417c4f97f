"""Checks the axes and sizes that users pass, and puts them in the one form that primitives take."""

from __future__ import annotations

import enum
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ParamSpec, SupportsIndex, TypeAlias, TypeVar, overload

from treadle.core.kinds import is_float
from treadle.core.sizes import SymbolicInt, as_integer
from treadle.core.state import TensorState

if TYPE_CHECKING:
    from treadle.core.tensor import Tensor

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

Integers: TypeAlias = int | Sequence[int]
Dims: TypeAlias = Integers | None


class Size(tuple[int, ...]):
    """A tensor's shape: a tuple with the size of each axis."""

    __slots__ = ()

    def numel(self) -> int:
        """The number of elements in a tensor of this shape."""
        return math.prod(self)

    @overload
    def __getitem__(self, key: SupportsIndex, /) -> int: ...
    @overload
    def __getitem__(self, key: slice, /) -> Size: ...
    def __getitem__(self, key: SupportsIndex | slice, /) -> int | Size:
        if isinstance(key, slice):
            return Size(tuple.__getitem__(self, key))
        return tuple.__getitem__(self, key)

    def __add__(self, other: tuple[int, ...], /) -> Size:  # type: ignore[override]
        return Size((*self, *other))

    def __repr__(self) -> str:
        return f"treadle.Size({list(self)})"


class MemoryFormat(enum.Enum):
    """Both mean the same here: a copy is always contiguous."""

    CONTIGUOUS = enum.auto()
    PRESERVE = enum.auto()


def describe(tensor: Tensor) -> str:
    return f"{tensor._data.dtype}{list(tensor._data.shape)}"


def integers(name: str, *values: Any) -> tuple[int, ...]:
    """Integers that were passed one by one, or as one sequence."""
    given = values
    if (
        len(values) == 1
        and type(values[0]) not in (int, SymbolicInt)
        and getattr(values[0], "ndim", None) != 0
    ):
        (given,) = values
    try:
        return tuple(map(as_integer, given))
    except TypeError:
        raise TypeError(f"{name}: expected integers, got {given!r}") from None


def sizes(name: str, *values: Any) -> tuple[int, ...]:
    shape = integers(name, *values)
    if any(size < 0 for size in shape):
        raise RuntimeError(f"{name}: the shape {list(shape)} has a negative dimension")
    return shape


def wrap_axis(name: str, dim: int, ndim: int) -> int:
    """The axis counted from the front. As in PyTorch, a tensor without axes accepts 0 and -1."""
    count = ndim or 1
    axis = operator.index(dim)
    if not -count <= axis < count:
        raise IndexError(
            f"{name}: dimension out of range (expected to be in [{-count}, {count - 1}], got {dim})"
        )
    return axis % count


def wrap_axes(name: str, dims: Integers, ndim: int) -> tuple[int, ...]:
    if type(dims) is int and ndim:
        return (wrap_axis(name, dims, ndim),)
    axes = tuple([wrap_axis(name, dim, ndim) for dim in integers(name, dims)])
    if len(set(axes)) != len(axes):
        raise RuntimeError(f"{name}: dims {dims} name an axis more than once")
    return axes if ndim else ()


def check_tensors(name: str, *values: object) -> None:
    for value in values:
        if not isinstance(value, TensorState):
            raise TypeError(f"{name}: expected a tensor, got {type(value).__name__}")


def check_floating(name: str, tensor: Tensor) -> None:
    check_tensors(name, tensor)
    if not is_float(tensor._data.dtype):
        raise RuntimeError(f"{name}: expected a floating-point tensor, got {describe(tensor)}")


def check_same_dtype(name: str, first: Tensor, second: Tensor) -> None:
    if first._data.dtype != second._data.dtype:
        raise RuntimeError(
            f"{name}: expected the same dtype, got {describe(first)} and {describe(second)}"
        )


def numpy_keywords(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Lets `axis` and `keepdims` stand for `dim` and `keepdim`, as PyTorch does."""

    @functools.wraps(function)
    def renamed(*args: Any, **kwargs: Any) -> Result:
        if kwargs:
            for alias, keyword in (("axis", "dim"), ("keepdims", "keepdim")):
                if alias in kwargs and keyword not in kwargs:
                    kwargs[keyword] = kwargs.pop(alias)
        return function(*args, **kwargs)

    return renamed
