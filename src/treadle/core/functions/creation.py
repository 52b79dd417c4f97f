"""New tensors. Unless on a caller's array, they come from primitives, and can be traced."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypedDict, Unpack

import numpy as np

from treadle.core import dtypes, short
from treadle.core.devices import Device, DeviceLike, resolve
from treadle.core.dispatch import apply
from treadle.core.dtypes import DType
from treadle.core.execution import context
from treadle.core.exposure import wrap_exposed
from treadle.core.functions.arguments import Integers, MemoryFormat, Size, sizes
from treadle.core.functions.joining import stack
from treadle.core.functions.promotion import (
    Number,
    Operand,
    convert,
    is_literal,
    moved,
    result_type,
)
from treadle.core.primitives import Cast, Expand, Iota
from treadle.core.recording import is_compiling, recorded
from treadle.core.sizes import SymbolicInt
from treadle.core.state import TensorState, is_tensor, wrap
from treadle.core.symbolic import SymbolicFloat

if TYPE_CHECKING:
    from treadle.core.tensor import Tensor


class Options(TypedDict, total=False):
    """The keywords that every constructor takes. Pinning memory changes nothing."""

    dtype: DType | None
    device: DeviceLike | None
    requires_grad: bool
    pin_memory: bool
    memory_format: MemoryFormat


def chosen_dtype(name: str, options: Options, default: DType | None = None) -> DType:
    """Checks a constructor's options, and gives the dtype that they ask for."""
    for keyword in options:
        if keyword not in Options.__optional_keys__:
            raise TypeError(f"{name}: unexpected keyword argument {keyword!r}")
    resolve(name, options.get("device"))
    return dtypes.as_dtype(name, options.get("dtype") or default or dtypes.get_default_dtype())


def chosen_device(options: Options) -> Device:
    """Once `chosen_dtype` has checked them."""
    return resolve("", options.get("device"))


def as_leaf(tensor: Tensor, options: Options) -> Tensor:
    if options.get("device") is not None:
        tensor = moved(tensor, chosen_device(options))
    return tensor.requires_grad_() if options.get("requires_grad") else tensor


def like(tensor: Tensor, options: Options) -> Options:
    """`options`, with the dtype and device of `tensor` unless they name others."""
    if tensor.is_cuda and options.get("device") is None:
        options = {**options, "device": tensor.device}
    return {**options, "dtype": options.get("dtype") or tensor.dtype}


def from_numpy(ndarray: np.ndarray) -> Tensor:
    """A tensor that shares the memory of a NumPy array, so that a write to either changes both."""
    if is_tensor(ndarray) and is_compiling():
        return ndarray  # An array that was passed to a compiled function has become a tensor.
    if not isinstance(ndarray, np.ndarray):
        raise TypeError(f"from_numpy: expected a NumPy array, got {type(ndarray).__name__}")
    dtypes.dtype_of(ndarray.dtype)
    if not ndarray.flags.aligned:
        raise ValueError("from_numpy: the array's elements are not aligned; copy it first")
    return wrap_exposed(ndarray.view(np.ndarray))


def tensor(data: Any, **options: Unpack[Options]) -> Tensor:
    """A new tensor with a copy of `data`: a number, nested list, array, data frame or tensor.

    Python's floats become the default dtype, and its integers `int64`. An array keeps its dtype.
    Like every constructor, it takes `dtype`, `device` and `requires_grad`.

    Examples:
        >>> treadle.tensor([[1, 2], [3, 4]], dtype=treadle.float64)
        tensor([[1., 2.],
                [3., 4.]], dtype=treadle.float64)
    """
    if not is_compiling() and (made := short.from_numbers(data, options)) is not None:
        return made
    source = _read(data, options.get("dtype") and chosen_dtype("tensor", options))
    dtype = chosen_dtype("tensor", options, source.dtype)
    copy = None if is_compiling() else short.cast(source, dtype.numpy)
    return as_leaf(apply(Cast(dtype.numpy), source.detach()) if copy is None else copy, options)


def as_tensor(data: Any, dtype: DType | None = None, device: DeviceLike | None = None) -> Tensor:
    """Like `tensor`, but it shares memory where it can, and keeps a tensor's autograd graph."""
    dtype = dtype and dtypes.as_dtype("as_tensor", dtype)
    source = _read(data, dtype)
    result = convert(source, dtype or source.dtype)
    return result if device is None else moved(result, resolve("as_tensor", device))


def _read(data: Any, wanted: DType | None) -> Tensor:
    """`data` as a tensor, on its memory if possible. No digit that `wanted` can hold is lost."""
    if is_tensor(data):
        return data
    if hasattr(data, "__array__") and not isinstance(data, np.generic):
        array = np.asarray(data)
        if wanted and array.dtype not in dtypes.BY_NUMPY and array.dtype.kind in "Ouf":
            array = array.astype(wanted.numpy)
        is_usable = array.flags.aligned and (array.flags.writeable or array is data)
        return from_numpy(array if is_usable else array.copy())
    leaves = _leaf_types(data)
    if any(issubclass(leaf, (SymbolicFloat, SymbolicInt, TensorState)) for leaf in leaves):
        return _assemble(data, wanted)
    array = np.array(data)
    if array.dtype.kind not in "biuf" and array.dtype.name != "bfloat16":
        raise TypeError(f"tensor: expected numbers that fit in 64 bits, got {array.dtype} data")
    if wanted is None and array.dtype.kind == "f" and np.float64 not in leaves:
        wanted = dtypes.get_default_dtype() if np.float32 not in leaves else dtypes.float32
    dtype = wanted or dtypes.dtype_of(array.dtype)
    if array.dtype is not dtype.numpy:
        _check_range("tensor", array, dtype)
        array = context.numpy.quietly(array.astype, dtype.numpy)
    return wrap(context.executor.constant(array))


def _leaf_types(data: Any) -> set[type]:
    if isinstance(data, np.ndarray):
        return {data.dtype.type}
    if not isinstance(data, (list, tuple)):
        return {type(data)}
    types = set(map(type, data))
    if any(issubclass(item, (list, tuple, np.ndarray)) for item in types):
        return set().union(*map(_leaf_types, data))
    return types


def _assemble(data: Any, wanted: DType | None) -> Tensor:
    """Builds a nested list that holds tensors out of tensor ops, so that it can be traced."""
    if isinstance(data, (list, tuple)):
        return stack([_assemble(item, wanted) for item in data])
    if is_tensor(data):
        if data.numel() != 1:
            raise ValueError("tensor: a list can only hold tensors of one element; use stack")
        value = data.detach()
        return convert(value.reshape(()) if value.ndim else value, wanted or data.dtype)
    return convert(data, wanted or result_type(data))


def _check_range(name: str, values: np.ndarray, dtype: DType) -> None:
    if dtype.category == 1 and values.size:
        limits = np.iinfo(dtype.numpy)
        lowest = limits.min if dtype.is_signed else -limits.max  # PyTorch lets -1 mean 255.
        if not lowest - 1 < values.min().item() <= values.max().item() < limits.max + 1:
            raise RuntimeError(f"{name}: a value cannot be converted to {dtype} without overflow")


def _filled(name: str, shape: Sequence[Any], value: Operand, options: Options) -> Tensor:
    dtype = chosen_dtype(name, options)
    spread = apply(Expand(sizes(name, *shape)), convert(value, dtype).detach())
    if options.get("device") is None or chosen_device(options) is spread.device:
        spread = apply(Cast(dtype.numpy), spread)  # Otherwise moving it gives it memory.
    return as_leaf(spread, options)


def size_argument(name: str, given: Sequence[Integers], size: Integers | None) -> Sequence[Any]:
    """The sizes that were passed by position, or else by keyword."""
    if bool(given) == (size is not None):
        raise TypeError(f"{name}: expected one size")
    return given or (size,)


@recorded(only_moves=True, takes_sizes=True)
def full(size: Sequence[int], fill_value: Operand, **options: Unpack[Options]) -> Tensor:
    """A tensor of shape `size` that is filled with `fill_value`, whose type decides the dtype."""
    options["dtype"] = dtype = chosen_dtype("full", options, result_type(fill_value))
    if is_literal(fill_value):
        _check_range("full", np.array(fill_value), dtype)
    return _filled("full", [size], fill_value, options)


@recorded(only_moves=True, takes_sizes=True, short=short.filled(np.zeros))
def zeros(*sizes: Integers, size: Integers | None = None, **options: Unpack[Options]) -> Tensor:
    """A tensor of zeros, with the sizes given one by one or as a sequence.

    Examples:
        >>> treadle.zeros(2, 3)
        tensor([[0., 0., 0.],
                [0., 0., 0.]])
    """
    return _filled("zeros", size_argument("zeros", sizes, size), 0, options)


@recorded(only_moves=True, takes_sizes=True, short=short.filled(np.ones))
def ones(*sizes: Integers, size: Integers | None = None, **options: Unpack[Options]) -> Tensor:
    """A tensor of ones, with the sizes given one by one or as a sequence."""
    return _filled("ones", size_argument("ones", sizes, size), 1, options)


@recorded(only_moves=True, takes_sizes=True)
def empty(*sizes: Integers, size: Integers | None = None, **options: Unpack[Options]) -> Tensor:
    """A tensor to be filled later. It holds zeros, so that eager and compiled code always agree."""
    return _filled("empty", size_argument("empty", sizes, size), 0, options)


@recorded(only_moves=True)
def full_like(input: Tensor, fill_value: Operand, **options: Unpack[Options]) -> Tensor:
    """A tensor filled with `fill_value`, with the shape, dtype and device of `input`."""
    return full(input.shape, fill_value, **like(input, options))


@recorded(only_moves=True, short=short.filled(np.zeros, is_like=True))
def zeros_like(input: Tensor, **options: Unpack[Options]) -> Tensor:
    """A tensor of zeros with the shape, dtype and device of `input`."""
    return zeros(input.shape, **like(input, options))


@recorded(only_moves=True, short=short.filled(np.ones, is_like=True))
def ones_like(input: Tensor, **options: Unpack[Options]) -> Tensor:
    """A tensor of ones with the shape, dtype and device of `input`."""
    return ones(input.shape, **like(input, options))


@recorded(only_moves=True)
def empty_like(input: Tensor, **options: Unpack[Options]) -> Tensor:
    """`empty`, with the shape, dtype and device of `input`."""
    return empty(input.shape, **like(input, options))


def new_tensor(input: Tensor, data: Any, **options: Unpack[Options]) -> Tensor:
    """`treadle.tensor(data)`, with this tensor's dtype and device by default."""
    return tensor(data, **like(input, options))


@recorded(only_moves=True, takes_sizes=True)
def new_full(
    input: Tensor, size: Sequence[int], fill_value: Operand, **options: Unpack[Options]
) -> Tensor:
    """`treadle.full`, with this tensor's dtype and device by default."""
    return full(size, fill_value, **like(input, options))


@recorded(only_moves=True, takes_sizes=True)
def new_zeros(
    input: Tensor, *sizes: Integers, size: Integers | None = None, **options: Unpack[Options]
) -> Tensor:
    """`treadle.zeros`, with this tensor's dtype and device by default."""
    return zeros(*sizes, size=size, **like(input, options))


@recorded(only_moves=True, takes_sizes=True)
def new_ones(
    input: Tensor, *sizes: Integers, size: Integers | None = None, **options: Unpack[Options]
) -> Tensor:
    """`treadle.ones`, with this tensor's dtype and device by default."""
    return ones(*sizes, size=size, **like(input, options))


def from_data_or_sizes(dtype: DType, *arguments: Any, device: DeviceLike | None = None) -> Tensor:
    """The old constructors, such as `FloatTensor`: integers are sizes, the rest is data."""
    match arguments:
        case ():
            return empty(0, dtype=dtype, device=device)
        case (data,) if not isinstance(data, (int, float, np.number, Size)):
            return as_tensor(data, dtype, device)
    return empty(*arguments, dtype=dtype, device=device)


def new(input: Tensor, *arguments: Any, device: DeviceLike | None = None) -> Tensor:
    """A tensor of this one's dtype and device: from data, or of zeros if it is given sizes."""
    return from_data_or_sizes(input.dtype, *arguments, device=device or input.device)


def iota(size: int, device: Device, trailing_axes: int = 0) -> Tensor:
    """0, 1, ..., size - 1, followed by axes of size one."""
    positions = apply(Iota(size, device=device))
    return positions.view(size, *[1] * trailing_axes) if trailing_axes else positions


@recorded(only_moves=True, takes_sizes=True, short=short.arange)
def arange(start: Any = 0, end: Any = None, step: Any = 1, **options: Unpack[Options]) -> Tensor:
    """The numbers from `start` up to, but not including, `end`, in steps of `step`.

    `arange(end)` starts at 0. The dtype is `int64` unless an argument is a float.

    Examples:
        >>> treadle.arange(2, 10, 3)
        tensor([2, 5, 8])
    """
    if end is None:
        start, end = 0, start
    start, end, step = (x.item() if hasattr(x, "item") else x for x in (start, end, step))
    dtype = chosen_dtype("arange", options, result_type(start, end, step))
    if not dtype.is_floating_point and (start % 1 or end % 1 or step % 1):
        raise NotImplementedError(f"arange: {dtype} values need a whole start, end and step")
    is_finite = type(end - start) is SymbolicInt or math.isfinite(end - start)
    if step == 0 or not is_finite or (end - start) * step < 0:
        raise RuntimeError(f"arange: cannot go from {start} to {end} in steps of {step}")
    device = chosen_device(options)
    if result_type(start, end, step).is_floating_point:
        values = convert(iota(math.ceil((end - start) / step), device), dtypes.float64)
    else:
        values = iota(
            -((start - end) // step) if step < 0 else (end - start + step - 1) // step, device
        )
    if (start, step) != (0, 1):
        values = values * step + start
    return as_leaf(convert(values, dtype), options)


@recorded(only_moves=True)
def linspace(start: Operand, end: Operand, steps: int, **options: Unpack[Options]) -> Tensor:
    """`steps` evenly spaced numbers from `start` to `end`, with both ends included.

    Examples:
        >>> treadle.linspace(0, 1, 5)
        tensor([0.0000, 0.2500, 0.5000, 0.7500, 1.0000])
    """
    dtype = chosen_dtype("linspace", options)
    return as_leaf(convert(_evenly_spaced("linspace", start, end, steps, dtype), dtype), options)


def _evenly_spaced(name: str, start: Operand, end: Operand, steps: int, dtype: DType) -> Tensor:
    """In float64. If the result is to be of an integer `dtype`, its ends are made whole first."""
    (count,) = sizes(name, steps)
    first, last = (convert(x, dtypes.float64).detach().reshape(()) for x in (start, end))
    if not dtype.is_floating_point:
        first, last = first.trunc(), last.trunc()
    step = (last - first) / max(count - 1, 1)
    position = convert(iota(count, first.device), dtypes.float64)
    # Each half counts from its own end, so that both ends are exact.
    from_first, from_last = first + step * position, last - step * (count - 1 - position)
    return from_first.where(position < max(count // 2, 1), from_last)


@recorded(only_moves=True)
def logspace(
    start: Operand, end: Operand, steps: int, base: Number = 10.0, **options: Unpack[Options]
) -> Tensor:
    """`base ** linspace(start, end, steps)`."""
    dtype = chosen_dtype("logspace", options)
    exponents = _evenly_spaced("logspace", start, end, steps, dtype)
    return as_leaf(convert(convert(base, dtypes.float64) ** exponents, dtype), options)


@recorded(only_moves=True, takes_sizes=True)
def eye(n: int, m: int | None = None, **options: Unpack[Options]) -> Tensor:
    """A matrix of `n` rows and `m` columns, `n` by default, with ones on the diagonal only."""
    rows, columns = sizes("eye", n, n if m is None else m)
    dtype, device = chosen_dtype("eye", options), chosen_device(options)
    return as_leaf(convert(iota(rows, device, 1) == iota(columns, device), dtype), options)
