"""Descriptions of tensors without their values."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

import numpy as np

from treadle.compiler.capture.layouts import hollow
from treadle.core.devices import CPU, Device, device_of, layout_of
from treadle.core.primitives import Shape, TensorType
from treadle.core.sizes import SymbolicInt, mapped
from treadle.core.state import TensorState
from treadle.core.versions import has_own_version

if TYPE_CHECKING:
    from treadle.core.tensor import Tensor

MAX_SIGNATURES = 16_384


class Placeholder:
    """What a deferred result holds until its stretch has run."""

    __slots__ = ("device", "dtype", "layout", "shape", "size")

    def __init__(self, layout: np.ndarray, device: Device) -> None:
        self.layout, self.device = layout, device
        self.shape, self.dtype, self.size = layout.shape, layout.dtype, layout.size

    def with_sizes(self, function: Callable[[SymbolicInt], Any]) -> Placeholder:
        """Replaces each symbolic size by `function(size)`, for `core.sizes.mapped`."""
        if type(self.layout) is np.ndarray:
            return self
        shape, strides = mapped((self.shape, self.layout.given_strides), function)  # type: ignore[attr-defined]
        return Placeholder(hollow(TensorType(shape, self.dtype), strides), self.device)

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
    """The one `Signature` with these traits. `device` is True for the CPU, to hash quickly."""
    return Signature(Traits(shape, dtype, strides, CPU if device is True else device, *flags))
