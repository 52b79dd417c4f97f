"""Short paths for the small calls that data sets and rollouts are made of.

Each gives its function's result straight from NumPy, for plain tensors and the usual arguments.
For anything else, errors and arithmetic in bfloat16 included, it declines, and the function itself
is called.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from treadle.core.devices import CUDA
from treadle.core.dtypes import float32, float64, get_default_dtype, int64
from treadle.core.execution import context
from treadle.core.kinds import is_bfloat16
from treadle.core.memory import ALIGNED_FROM, aligned_empty
from treadle.core.primitives import Reshape, Slice
from treadle.core.state import TensorState, note_edit, wrap

if TYPE_CHECKING:
    from treadle.core.state import Path
    from treadle.core.tensor import Tensor

LARGE = 16_384  # From this many elements, arithmetic is worth recording and fusing.
EXACT_IN_FLOAT = 2**53
# As operands, these count as Python's numbers.
NUMPY_NUMBERS = frozenset({np.float64, np.float32, np.int64})

_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)
_INT64 = np.dtype(np.int64)
_BOUNDS = int, type(None)
_NUMBERS = {"f": float, "i": int}  # The type of number that leaves each kind of dtype as it is.
_DTYPES = {int: int64, np.int64: int64, np.float32: float32, np.float64: float64}
_ARITHMETIC = {np.add: "fi", np.subtract: "fi", np.multiply: "fi", np.divide: "f"}
_COMPARISONS = np.equal, np.not_equal, np.less, np.less_equal, np.greater, np.greater_equal
# The kinds of dtype for which each NumPy function gives just what ours does.
_KINDS: dict[Any, str] = {
    **_ARITHMETIC,
    **dict.fromkeys(_COMPARISONS, "fi"),
    **dict.fromkeys((np.bitwise_and, np.bitwise_or, np.bitwise_xor), "bi"),
    np.right_shift: "i",
}


def plain(x: Any) -> Any:
    """The array of a tensor on the CPU that involves neither gradients nor a stretch, or None."""
    if type(x) is not TensorState._concrete or x._requires_grad or x._storage.stretch.is_open:
        return None
    if x._base is not None and x._base._requires_grad:
        return None
    data = x._data
    return data if type(data) is np.ndarray else None


def arithmetic(ufunc: Any, x: Tensor, other: Any, is_reflected: bool) -> Tensor | None:
    """A binary operator, on operands that need no promotion."""
    first = plain(x)
    if first is None or (second := _second_operand(ufunc, first, other)) is None:
        return None
    is_large = first.size >= ALIGNED_FROM and ufunc in _ARITHMETIC
    is_aligned = is_large and np.shape(second) in ((), first.shape)
    out = aligned_empty(first.shape, first.dtype) if is_aligned else None
    left, right = (second, first) if is_reflected else (first, second)
    try:
        result = context.numpy.quietly(ufunc, left, right, out)
    except (OverflowError, ValueError):  # An integer does not fit, or the shapes do not.
        return None
    if type(result) is not np.ndarray or not result.flags.c_contiguous:
        result = np.array(result, order="C")
    return wrap(result)


def _second_operand(ufunc: Any, first: np.ndarray, other: Any) -> Any:
    """`other` as NumPy takes it, or None if NumPy's result could differ from the function's."""
    kind = first.dtype.kind
    if kind not in _KINDS[ufunc] or first.size >= LARGE:
        return None
    if type(other) is _NUMBERS.get(kind):
        return other if kind == "f" or first.dtype is _INT64 else None
    second = plain(other)
    if second is None or second.dtype is not first.dtype or second.size >= LARGE:
        return None
    return second


def update(ufunc: Any) -> Callable[..., Any]:
    """The short path of `add_` or one of its kin, with a number."""

    def call(x: Any = None, number: Any = None, *rest: Any) -> Any:
        if rest or type(number) not in (int, float) or (data := plain(x)) is None:
            return NotImplemented
        if not data.flags.carray or abs(number) >= EXACT_IN_FLOAT:
            return NotImplemented
        number = float(number) if data.dtype.kind == "f" else number
        if _second_operand(ufunc, data, number) is None:
            return NotImplemented
        context.numpy.quietly(ufunc, data, number, data)
        note_edit(x)
        return x

    return call


def method(ufunc: np.ufunc) -> Callable[..., Any]:
    """The short path of `add` or one of its kin."""

    def call(*operands: Any) -> Any:
        if len(operands) != 2:
            return NotImplemented
        x, other = operands
        if type(other) is int and abs(other) < EXACT_IN_FLOAT and _is_float(x):
            other = float(other)
        result = arithmetic(ufunc, x, other, is_reflected=False)
        return NotImplemented if result is None else result

    return call


def _is_float(x: Any) -> bool:
    return type(x) is TensorState._concrete and x._data.dtype.kind == "f"


def view_of(x: Tensor, data: np.ndarray, views: Path) -> Tensor:
    """The tensor for `data`, which these views make of the plain tensor `x`."""
    result = wrap(data, x._storage, x._path + views)
    if context.grad_enabled:
        result._base = x if x._base is None else x._base
        result._viewed_at = x._storage.written_at
    return result


def contiguous(x: Any = None, *rest: Any) -> Any:
    if rest or (data := plain(x)) is None or data.size >= LARGE:
        return NotImplemented
    return x if data.flags.c_contiguous else wrap(data.copy())


def cast(x: Any, dtype: np.dtype[Any]) -> Tensor | None:
    """A copy in another dtype."""
    if (data := plain(x)) is None or data.size >= ALIGNED_FROM:
        return None
    return wrap(context.numpy.quietly(data.astype, dtype, "C"))


def row(x: Any, index: int) -> Tensor | None:
    """`x[index]`."""
    data = plain(x)
    if data is None or not data.ndim or not -len(data) <= index < len(data):
        return None
    return view_of(x, data[index, ...], (index % len(data),))


def rows(x: Any, key: Any) -> Tensor | None:
    """`x[key]`, for integers and slices, a list of rows, or one index or mask."""
    if (data := plain(x)) is None or not data.ndim or not data.size:
        return None
    if type(key) is tuple:
        return _part(x, data, key)
    if type(key) is slice:
        kept = range(len(data))[key]
        view = Slice((kept, *map(range, data.shape[1:])))
        return (
            view_of(x, data[kept.start : kept.stop : kept.step], (view,)) if kept.step > 0 else None
        )
    if isinstance(key, np.integer):
        return row(x, int(key))
    if type(key) is list and set(map(type, key)) == {int}:
        key = np.array(key)
    index = key if type(key) is np.ndarray else plain(key)
    if index is None or not data.flags.c_contiguous:
        return None
    if not index.ndim:
        return row(x, int(index)) if index.dtype.kind == "i" else None
    try:
        if index.dtype.kind == "b":
            return wrap(data[index]) if index.shape == data.shape[: index.ndim] else None
        return wrap(data.take(index, 0)) if index.dtype.kind == "i" else None
    except IndexError:
        return None


def _part(x: Tensor, data: np.ndarray, key: Any) -> Tensor | None:
    if (key := _basic(key)) is None or (part := _view(data, key)) is None:
        return None
    if part.ndim + len(key) == data.ndim:  # There are only integers.
        return view_of(x, part, tuple(map(operator.mod, key, data.shape)))
    ranges = [*map(range, data.shape)]
    for axis, entry in enumerate(key):
        kept = ranges[axis][entry]
        ranges[axis] = range(kept, kept + 1) if type(entry) is int else kept
    view = Slice(tuple(ranges))
    return view_of(x, part, (view,) if part.ndim == data.ndim else (view, Reshape(part.shape)))


def _basic(key: tuple[Any, ...]) -> tuple[Any, ...] | None:
    """The key with Python's integers, if it has only integers, and slices without a step."""
    for entry in key:
        if type(entry) is slice:
            if entry.step is not None or not (
                type(entry.start) in _BOUNDS and type(entry.stop) in _BOUNDS
            ):
                return None
        elif type(entry) is not int:
            if not (isinstance(entry, np.integer) or _is_one_index(entry)):
                return None
            return _basic(tuple([operator.index(x) if x is entry else x for x in key]))
    return key


def _is_one_index(x: Any) -> bool:
    return (data := plain(x)) is not None and not data.ndim and data.dtype.kind == "i"


def _view(data: np.ndarray, key: tuple[Any, ...]) -> np.ndarray | None:
    """`data[key]` for a basic key, or None if an integer is out of range."""
    try:
        return data[(*key, ...)] if key else None
    except (IndexError, OverflowError):
        return None


def copy(target: Any = None, source: Any = None, *rest: Any) -> Any:
    """`target.copy_(source)`."""
    data, values = plain(target), plain(source)
    if rest or data is None or values is None or not data.flags.carray:
        return NotImplemented
    if values.shape != data.shape or values.dtype is not data.dtype:
        return NotImplemented
    data[...] = values
    note_edit(target)
    return target


def filled(make: Callable[..., np.ndarray], is_like: bool = False) -> Callable[..., Any]:
    """The short path of `zeros` or `ones`, or of their forms that are like another tensor."""

    def call(*sizes: Any) -> Any:
        if is_like:
            data = getattr(sizes[0], "_data", None) if len(sizes) == 1 else None
            if data is None or data.device is CUDA:
                return NotImplemented
            shape, dtype = data.shape, data.dtype
        else:
            shape = sizes[0] if len(sizes) == 1 and isinstance(sizes[0], tuple) else sizes
            dtype = get_default_dtype().numpy
            if not sizes or not all(type(size) is int and size >= 0 for size in shape):
                return NotImplemented
        if context.executor is not context.numpy or math.prod(shape) >= ALIGNED_FROM:
            return NotImplemented
        return wrap(make(shape, dtype))

    return call


def assign(x: Any, key: Any, value: Any) -> bool:
    """`x[key] = value`, for a key of integers and slices. Returns whether it was done."""
    data = plain(x)
    if data is None or not data.ndim or not data.flags.carray:
        return False
    key = _basic(key if type(key) is tuple else (key,))
    if key is None or (target := _view(data, key)) is None:
        return False
    if type(value) in NUMPY_NUMBERS:
        value = value.item()
    if type(value) is float or (type(value) is int and abs(value) < EXACT_IN_FLOAT):
        fits = data.dtype.kind == "f" and not abs(value) > _LARGEST_FLOAT32
        if not (fits or (type(value) is int and data.dtype is _INT64)):
            return False
    elif (
        (value := plain(value)) is None
        or value.dtype is not data.dtype
        or value.shape != target.shape
    ):
        return False
    target[...] = value
    note_edit(x)
    return True


def stack(tensors: Any = None, dim: Any = 0, *rest: Any) -> Any:
    if rest or type(dim) is not int or dim or type(tensors) not in (list, tuple) or not tensors:
        return NotImplemented
    arrays = [plain(tensor) for tensor in tensors]
    try:
        if len({array.dtype for array in arrays}) == 1:
            return wrap(np.array(arrays, arrays[0].dtype, order="C"))
    except (AttributeError, ValueError):  # One is not plain, or their shapes differ.
        pass
    return NotImplemented


def cat(tensors: Any = None, dim: Any = 0, *rest: Any) -> Any:
    if rest or type(dim) is not int or type(tensors) not in (list, tuple) or not tensors:
        return NotImplemented
    arrays = [plain(tensor) for tensor in tensors]
    try:
        return wrap(np.ascontiguousarray(np.concatenate(arrays, dim, casting="no")))
    except (TypeError, ValueError):  # One is not plain, or their dtypes or shapes do not fit.
        return NotImplemented


def arange(end: Any = None, *rest: Any) -> Any:
    if (
        rest
        or type(end) is not int
        or not 0 <= end < LARGE
        or context.executor is not context.numpy
    ):
        return NotImplemented
    return wrap(np.arange(end, dtype=np.int64))


def argmax(x: Any = None, dim: Any = None, *rest: Any) -> Any:
    data = None if rest else plain(x)
    if data is None or data.dtype.kind not in "fi" or not (data.ndim and 0 < data.size < LARGE):
        return NotImplemented
    if dim is not None and not (type(dim) is int and -data.ndim <= dim < data.ndim):
        return NotImplemented
    return wrap(np.asarray(data.argmax(dim), _INT64, "C"))


def repeat_interleave(x: Any, axis: int, repeats: Any) -> Tensor | None:
    """For `repeats` that have been checked, but for their signs."""
    data, counts = plain(x), repeats if type(repeats) is int else plain(repeats)
    if data is None or counts is None:
        return None
    try:
        return wrap(data.repeat(counts, axis))
    except ValueError:  # A count is negative.
        return None


def total(x: Any = None, *rest: Any) -> Any:
    """`x.sum()` of floats, added up in float64 as `Reduce` does."""
    data = None if rest else plain(x)
    if data is None or data.dtype.kind != "f" or not 0 < data.size < LARGE:
        return NotImplemented
    return wrap(context.numpy.quietly(_total, data))


def mean(x: Any = None, *rest: Any) -> Any:
    result = total(x, *rest)
    if result is not NotImplemented:
        result._data[()] = result._data[()] / x._data.size
    return result


def _total(data: np.ndarray) -> np.ndarray:
    return np.array(np.add.reduce(data, None, np.float64), data.dtype)


def from_numbers(data: Any, options: Any) -> Tensor | None:
    """`tensor` of a number, or of a flat list of numbers of one type."""
    kind = type(data)
    if kind is list and len(kinds := set(map(type, data))) == 1:
        (kind,) = kinds
    dtype = get_default_dtype() if kind is float else _DTYPES.get(kind)
    if dtype is None or is_bfloat16(dtype.numpy) or context.executor is not context.numpy:
        return None
    if options:
        wanted = options.get("dtype")
        if len(options) > 1 or not (wanted is dtype or wanted is float32 or wanted is float64):
            return None
        dtype = wanted
    try:
        return wrap(context.numpy.quietly(np.array, data, dtype.numpy))
    except OverflowError:
        return None
