"""Descriptions of tensors without their values."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

import numpy as np
from numpy.lib.stride_tricks import as_strided

from treadle.core.devices import CPU, Device, device_of, layout_of
from treadle.core.primitives import Shape, TensorType
from treadle.core.state import TensorState
from treadle.core.versions import has_own_version

if TYPE_CHECKING:
    from treadle.core.tensor import Tensor

MAX_SIGNATURES = 16_384

_NO_MEMORY = np.zeros(1, np.int64)


class Placeholder:
    """What a deferred result holds until its stretch has run."""

    __slots__ = ("device", "dtype", "layout", "shape", "size")

    def __init__(self, layout: np.ndarray, device: Device) -> None:
        self.layout, self.device = layout, device
        self.shape, self.dtype, self.size = layout.shape, layout.dtype, layout.size

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        raise RuntimeError("treadle used a tensor before computing it; please report this fault")


class Traits(NamedTuple):
    """All that a recorded call can tell of an operand, apart from its values."""

    shape: Shape
    dtype: np.dtype[Any]
    strides: tuple[int, ...] | None  # None if it is C-contiguous.
    device: Device
    is_writable: bool
    requires_grad: bool
    has_grad_fn: bool
    is_view: bool
    is_parameter: bool
    has_own_version: bool


class Signature:
    """`Traits` as part of a key. Equal ones are the same object, which is quicker to hash."""

    __slots__ = ("traits",)

    def __init__(self, traits: Traits) -> None:
        self.traits = traits


def signature_of(tensor: Tensor) -> Signature:
    """Works out a tensor's signature. The tensor keeps it until something alters it."""
    data = tensor._data
    layout = data if type(data) is np.ndarray else layout_of(data)
    flags = layout.flags
    signature = tensor._signature = _interned(
        layout.shape,
        layout.dtype,
        None if flags.c_contiguous else layout.strides,
        layout is data or device_of(data),
        flags.writeable,
        tensor._requires_grad,
        tensor._grad_fn is not None,
        tensor._base is not None,
        type(tensor) is not TensorState._concrete,
        has_own_version(tensor) if tensor._path else False,
    )
    return signature


@functools.lru_cache(MAX_SIGNATURES)
def _interned(shape: Shape, dtype: Any, strides: Any, device: Any, *flags: bool) -> Signature:
    """`device` is True for the CPU, since a `Device` is slow to hash."""
    return Signature(Traits(shape, dtype, strides, CPU if device is True else device, *flags))


@functools.lru_cache(4096)
def hollow(type: TensorType, strides: tuple[int, ...] | None = None) -> np.ndarray:
    """An array with no memory behind it, which is C-contiguous unless it is given `strides`."""
    if strides is None:
        steps = [type.dtype.itemsize]
        for size in reversed(type.shape):
            steps.append(steps[-1] * max(size, 1))
        strides = tuple(steps[-2::-1])
    return as_strided(_NO_MEMORY.view(type.dtype)[:1], type.shape, strides)
