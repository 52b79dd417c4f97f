"""A tensor as another dtype, as Python values, or as another library's array."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from treadle.core import dtypes
from treadle.core.capsules import array_from, capsule_of
from treadle.core.devices import (
    CUDA,
    DLPACK_CPU,
    DLPACK_CUDA,
    Device,
    DeviceLike,
    gpu,
    layout_of,
    resolve,
)
from treadle.core.dispatch import apply, custom_gradient, needs_grad
from treadle.core.dtypes import DType
from treadle.core.execution import context
from treadle.core.exposure import (
    BY_REFERENCE_COUNT,
    expose_for_good,
    is_at_hand,
    outside_view,
    wrap_exposed,
)
from treadle.core.functions.arguments import MemoryFormat, describe
from treadle.core.functions.creation import from_data_or_sizes, from_numpy
from treadle.core.functions.promotion import convert, moved
from treadle.core.primitives import Cast
from treadle.core.recording import recorded
from treadle.core.state import is_tensor
from treadle.core.stretch import NO_STRETCH

if TYPE_CHECKING:
    from treadle.core.tensor import Tensor


@recorded(only_moves=True)
def clone(input: Tensor, *, memory_format: MemoryFormat | None = None) -> Tensor:
    """A contiguous copy with its own memory. Gradients flow back through it."""
    return apply(Cast(input._data.dtype), input)


def to(
    input: Tensor,
    *targets: Any,
    dtype: DType | None = None,
    device: DeviceLike | None = None,
    non_blocking: bool = False,
    copy: bool = False,
    memory_format: MemoryFormat | None = None,
) -> Tensor:
    """Converts a tensor to a dtype, moves it to a device, or both.

    It takes a dtype, a device, both, or another tensor to match. If nothing has to change it
    returns the tensor itself, unless `copy` is set.

    Examples:
        >>> treadle.tensor([1.7, -1.7]).to(treadle.int64)
        tensor([ 1, -1])
    """
    flags = []
    for target in targets:
        if isinstance(target, bool):
            flags.append(target)  # `non_blocking`, then `copy`.
        elif isinstance(target, (Device, str, int)):
            device = target
        elif is_tensor(target):
            dtype, device = target.dtype, target.device
        elif target is not None:
            dtype = target
    result = input if dtype is None else convert(input, dtypes.as_dtype("to", dtype))
    if device is not None:
        result = moved(result, resolve("to", device))
    if memory_format is MemoryFormat.CONTIGUOUS:
        result = result.contiguous()
    return clone(input) if result is input and (copy or any(flags[1:])) else result


def caster(dtype: DType) -> Callable[[Tensor], Tensor]:
    """The method that converts a tensor to `dtype`, such as `Tensor.float`."""

    def cast(input: Tensor) -> Tensor:
        return convert(input, dtype)

    cast.__doc__ = f"The tensor as `{dtype.name}`: itself if it has that dtype, or else a copy."
    return cast


@custom_gradient(lambda result, x: [lambda grad: grad])
def round_to_bfloat16(x: Tensor) -> Tensor:
    """Each value as the nearest bfloat16, still in its own type. The gradient passes through."""
    return convert(convert(x, dtypes.bfloat16), x.dtype)


def type_as(input: Tensor, other: Tensor) -> Tensor:
    """Converts a tensor to the dtype and the device of `other`."""
    return moved(convert(input, other.dtype), other.device)


class TensorKind(type):
    """`FloatTensor` and its kin: constructors that also answer `isinstance` by dtype."""

    dtype: DType

    def __call__(cls, *arguments: Any, device: DeviceLike | None = None) -> Tensor:
        return from_data_or_sizes(cls.dtype, *arguments, device=device)

    def __instancecheck__(cls, instance: object) -> bool:
        return is_tensor(instance) and instance.dtype is cls.dtype


def _kind(name: str, dtype: DType) -> TensorKind:
    docstring = (
        f"The older way to make a tensor of `{dtype.name}`: from data, or of zeros from sizes.\n\n"
        "`isinstance` takes it to test a tensor's dtype."
    )
    members = {"dtype": dtype, "__module__": "treadle", "__doc__": docstring}
    return TensorKind(f"{name}Tensor", (), members)


KINDS = {
    dtype: _kind(name, dtype)
    for name, dtype in {
        "Bool": dtypes.bool_,
        "Byte": dtypes.uint8,
        "Char": dtypes.int8,
        "Short": dtypes.int16,
        "Int": dtypes.int32,
        "Long": dtypes.int64,
        "BFloat16": dtypes.bfloat16,
        "Float": dtypes.float32,
        "Double": dtypes.float64,
    }.items()
}


def dtype_of_kind(name: str, kind: DType | TensorKind | str) -> DType:
    """The dtype behind `float32`, `FloatTensor` or `"torch.FloatTensor"`."""
    for dtype, known in KINDS.items():
        if kind in (known, f"torch.{known.__name__}", f"treadle.{known.__name__}"):
            return dtype
    return dtypes.as_dtype(name, kind)


def type_(
    input: Tensor, dtype: DType | TensorKind | str | None = None, non_blocking: bool = False
) -> Any:
    """Converts a tensor to `dtype`.

    Without one, it gives a name such as `"treadle.FloatTensor"`.
    """
    if dtype is None:
        return f"treadle.{KINDS[input.dtype].__name__}"
    return convert(input, dtype_of_kind("type", dtype))


def set_default_tensor_type(t: TensorKind | str) -> None:
    """The older form of `set_default_dtype`, which takes `FloatTensor` or `DoubleTensor`."""
    dtypes.set_default_dtype(dtype_of_kind("set_default_tensor_type", t))


def only_element(x: Tensor, purpose: str) -> Any:
    if type(data := x._data) is np.ndarray and data.size == 1 and is_at_hand(x):
        return data.item()
    if x._data.shape and x.numel() != 1:
        raise RuntimeError(f"{purpose} needs a tensor of one element, got {describe(x)}")
    return context.executor.read(x, purpose).item()


def item(input: Tensor) -> Any:
    """The value of a tensor of one element, as a Python number."""
    return only_element(input, "item()")


def tolist(input: Tensor) -> Any:
    """The values as nested lists of Python numbers, or one number for a tensor without axes."""
    return context.executor.read(input, "tolist()").tolist()


def numpy(input: Tensor, *, force: bool = False) -> np.ndarray:
    """A NumPy array that shares the tensor's memory, so that a write to either changes both.

    A tensor that requires grad, or is on the GPU, raises. `force` detaches it and copies it to the
    CPU as needed.
    """
    storage, recorder = input._storage, context.recorder
    if storage.stretch is NO_STRETCH and not (input._requires_grad or storage.is_exposed):
        # A new result is unlikely to have aliases, and the usual way shows in a small model's time.
        is_plain = type(data := input._data) is np.ndarray and input._base is None
        if is_plain and recorder is not None and not recorder.records_all:
            storage.is_exposed = BY_REFERENCE_COUNT
            return data.view()
    if needs_grad(input) and context.grad_enabled and not force:
        raise RuntimeError(
            "numpy() cannot be called on a tensor that requires grad; use tensor.detach().numpy()"
        )
    if input.is_cuda and not force:
        raise TypeError(f"numpy() cannot share memory on {CUDA}; copy it with tensor.cpu() first")
    return outside_view(input, "numpy()")


def address(input: Tensor) -> int:
    """Where the first element is. Its memory is taken to be exposed for as long as it lives."""
    expose_for_good(input, "data_ptr()")
    return layout_of(input._data).ctypes.data


def to_dlpack(input: Tensor, **options: Any) -> Any:
    if not input.is_cuda:
        return capsule_of(numpy(input), lambda array: array.__dlpack__(**options))
    if needs_grad(input):
        raise BufferError("a tensor that requires grad cannot be shared; use tensor.detach()")
    expose_for_good(input, "DLPack")
    return gpu().to_dlpack(input._data, **options)


def dlpack_device(input: Tensor) -> tuple[int, int]:
    return (DLPACK_CUDA, gpu().index) if input.is_cuda else (DLPACK_CPU, 0)


def from_dlpack(ext_tensor: Any) -> Tensor:
    """A tensor that shares the memory of another library's array, through the DLPack protocol."""
    kind, index = getattr(ext_tensor, "__dlpack_device__", lambda: (DLPACK_CPU, 0))()
    if kind != DLPACK_CUDA:
        return from_numpy(array_from(ext_tensor.__dlpack__))
    resolve("from_dlpack", index)
    array = gpu().from_dlpack(ext_tensor)
    dtypes.dtype_of(array.dtype)
    return wrap_exposed(array)
