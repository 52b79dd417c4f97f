"""Element types, and PyTorch's rules for combining them."""

from __future__ import annotations

from enum import Enum
from typing import Any

import numpy as np

from treadle.core import settings
from treadle.core.kinds import float_limits, numpy_bfloat16
from treadle.core.opaque import Opaque


class DType(Opaque):
    """An element type. There is one instance of each, so compare them with `is` or `==`."""

    __slots__ = ("category", "is_floating_point", "is_signed", "itemsize", "name", "numpy")

    is_complex = False

    def __init__(self, name: str, like: str | None = None) -> None:
        """`like` names a type of NumPy's with the same size and kind, if NumPy lacks this one."""
        model = np.dtype(like or name)
        self.name, self.itemsize = name, model.itemsize
        self.is_floating_point = model.kind == "f"
        self.is_signed = model.kind in "if"
        self.category = {"b": 0, "u": 1, "i": 1, "f": 2}[model.kind]
        if like is None:
            self.numpy: np.dtype[Any] = model

    def __repr__(self) -> str:
        return f"treadle.{self.name}"

    def __reduce__(self) -> tuple[Any, ...]:
        return dtype_of, (self.numpy,)


class _BFloat16(DType):
    """The upper half of a float32. Its `numpy` is loaded when that is first asked for."""

    __slots__ = ()

    def __getattr__(self, name: str) -> Any:
        if name != "numpy":
            raise AttributeError(f"a dtype has no attribute {name!r}")
        self.numpy = numpy_bfloat16()
        BY_NUMPY[self.numpy] = self
        return self.numpy


bool_ = DType("bool")
uint8 = DType("uint8")
int8 = DType("int8")
int16 = DType("int16")
int32 = DType("int32")
int64 = DType("int64")
bfloat16: DType = _BFloat16("bfloat16", like="float16")
float32 = DType("float32")
float64 = DType("float64")

ALL = bool_, uint8, int8, int16, int32, int64, bfloat16, float32, float64
BY_NUMPY = {dtype.numpy: dtype for dtype in ALL if dtype is not bfloat16}

_default = float32


class HalfType(Enum):
    """Programs name float16 in tables and in branches for other hardware. Using it raises."""

    float16 = "float16"


def dtype_of(numpy: np.dtype[Any]) -> DType:
    if numpy not in BY_NUMPY and not (numpy.name == "bfloat16" and numpy == bfloat16.numpy):
        supported = ", ".join(dtype.name for dtype in ALL)
        raise TypeError(f"cannot make a tensor of {numpy}; the supported types are {supported}")
    return BY_NUMPY[numpy]


def as_dtype(name: str, given: object) -> DType:
    """`given`, or the type that Python's `bool`, `int` or `float` stands for."""
    if isinstance(given, DType):
        return given
    if isinstance(given, type) and given in (bool, int, float):
        return {bool: bool_, int: int64, float: float64}[given]
    if isinstance(given, HalfType):
        raise NotImplementedError(
            f"{name}: treadle has no float16 tensors; use bfloat16 or float32"
        )
    raise TypeError(f"{name}: expected a treadle dtype, got {given!r}")


def get_default_dtype() -> DType:
    """The dtype of Python's floats and of new floating-point tensors: at first, `float32`."""
    return _default


def set_default_dtype(d: DType) -> None:
    """Sets the dtype of Python's floats and of new floating-point tensors, for all threads."""
    global _default
    dtype = as_dtype("set_default_dtype", d)
    if dtype is bfloat16:
        raise NotImplementedError("set_default_dtype: use autocast, or to(bfloat16) on a module")
    if not dtype.is_floating_point:
        raise TypeError(f"set_default_dtype: expected a floating-point type, got {d}")
    if dtype is not _default:
        settings.before_change("set_default_dtype()")
        _default = dtype


def promote_types(type1: DType, type2: DType) -> DType:
    """The smallest type that holds both, except that any float outranks any integer."""
    if type1 is type2:
        return type1
    if type1.category != type2.category:
        return type1 if type1.category > type2.category else type2
    return BY_NUMPY[np.promote_types(type1.numpy, type2.numpy)]


class FloatInfo:
    """The limits of a floating-point type: `bits`, `eps`, `min`, `max`, `tiny` and `resolution`."""

    def __init__(self, type: DType | None = None) -> None:
        dtype = as_dtype("finfo", type or _default)
        if not dtype.is_floating_point:
            raise TypeError(f"finfo: expected a floating-point type, got {dtype}; use iinfo")
        limits = float_limits(dtype.numpy)
        self.dtype = dtype.name
        self.bits = limits.bits
        self.eps = float(limits.eps)
        self.min, self.max = float(limits.min), float(limits.max)
        self.tiny = self.smallest_normal = float(limits.smallest_normal)
        self.resolution = 10.0**-limits.precision


class IntegerInfo:
    """The limits of an integer type: `bits`, `min` and `max`."""

    def __init__(self, type: DType) -> None:
        dtype = as_dtype("iinfo", type)
        if dtype.category != 1:
            raise TypeError(f"iinfo: expected an integer type, got {dtype}")
        limits = np.iinfo(dtype.numpy)
        self.dtype = dtype.name
        self.bits, self.min, self.max = limits.bits, limits.min, limits.max
