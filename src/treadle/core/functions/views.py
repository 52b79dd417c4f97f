"""Functions whose result shares its operand's memory, where the strides allow."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from treadle.core import short
from treadle.core.cutting import cut
from treadle.core.dispatch import apply
from treadle.core.execution import context
from treadle.core.functions.arguments import (
    Dims,
    Integers,
    MemoryFormat,
    Size,
    describe,
    integers,
    numpy_keywords,
    wrap_axes,
    wrap_axis,
)
from treadle.core.functions.promotion import broadcast_shape
from treadle.core.primitives import Cast, Diagonal, Expand, Permute, Reshape, Shape, Slice, Window
from treadle.core.recording import recorded
from treadle.core.sizes import as_integer, broadcasts_to, span, whole
from treadle.core.state import is_tensor

if TYPE_CHECKING:
    from treadle.core.tensor import Tensor


def _completed(name: str, shape: Shape, count: int, input: Tensor) -> Shape:
    """`shape` with its -1, if it has one, replaced so that it holds `count` elements."""
    filled = shape
    if shape.count(-1) == 1 and (known := -math.prod(shape)) > 0:
        filled = tuple([count // known if size == -1 else size for size in shape])
    if math.prod(filled) != count or [size for size in filled if size < 0]:
        raise RuntimeError(f"{name}: shape {list(shape)} is invalid for {describe(input)}")
    return filled


def can_view(x: Tensor, shape: Shape) -> bool:
    try:
        context.executor.layout(x).reshape(shape, copy=False)
    except ValueError:
        return False
    return True


@recorded(only_moves=True, takes_sizes=True)
def view(input: Tensor, *sizes: Integers, size: Sequence[int] | None = None) -> Tensor:
    """A view of the same elements in another shape. One size may be -1, and is then inferred.

    A view shares the tensor's memory. If the strides do not allow one this raises, where `reshape`
    would copy.
    """
    wanted = integers("view", *sizes) if size is None else integers("view", size)
    shape = _completed("view", wanted, input.numel(), input)
    if not can_view(input, shape):
        raise RuntimeError(
            f"view: shape {list(shape)} is not compatible with the strides {input.stride()} "
            f"of {describe(input)}; use reshape instead"
        )
    return apply(Reshape(shape), input)


@recorded(only_moves=True, takes_sizes=True)
def reshape(input: Tensor, *sizes: Integers, shape: Sequence[int] | None = None) -> Tensor:
    """The same elements in another shape: a view if the strides allow it, and otherwise a copy.

    One size may be -1, and is then inferred.

    Examples:
        >>> treadle.arange(6).reshape(2, -1)
        tensor([[0, 1, 2],
                [3, 4, 5]])
    """
    wanted = integers("reshape", *sizes) if shape is None else integers("reshape", shape)
    shape = _completed("reshape", wanted, input.numel(), input)
    return apply(Reshape(shape), input if can_view(input, shape) else contiguous(input))


@recorded(only_moves=True)
def view_as(input: Tensor, other: Tensor) -> Tensor:
    """`view`, to the shape of `other`."""
    return view(input, other.shape)


@recorded(only_moves=True)
def reshape_as(input: Tensor, other: Tensor) -> Tensor:
    """`reshape`, to the shape of `other`."""
    return reshape(input, other.shape)


def is_contiguous(input: Tensor) -> bool:
    """Whether the elements lie in memory in row-major order, without gaps."""
    return context.executor.layout(input).flags.c_contiguous


@recorded(only_moves=True, short=short.contiguous)
def contiguous(input: Tensor, *, memory_format: MemoryFormat | None = None) -> Tensor:
    """The tensor itself if it `is_contiguous`, and otherwise a copy that is."""
    return input if is_contiguous(input) else apply(Cast(input._data.dtype), input)


@recorded(only_moves=True, takes_sizes=True)
def flatten(input: Tensor, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    """Merges the axes from `start_dim` to `end_dim` into one. It is a view where it can be.

    Examples:
        >>> treadle.zeros(8, 3, 4).flatten(1).shape
        treadle.Size([8, 12])
    """
    shape = input._data.shape
    first, last = (wrap_axis("flatten", dim, len(shape)) for dim in (start_dim, end_dim))
    if first > last:
        raise RuntimeError(f"flatten: start_dim {start_dim} comes after end_dim {end_dim}")
    if first == last and shape:
        return input
    return reshape(input, (*shape[:first], math.prod(shape[first : last + 1]), *shape[last + 1 :]))


@recorded(only_moves=True)
def ravel(input: Tensor) -> Tensor:
    """The elements as one contiguous vector. It is a view if the tensor is contiguous."""
    return flatten(contiguous(input))


@recorded(only_moves=True, takes_sizes=True)
def unflatten(input: Tensor, dim: int, sizes: Sequence[int]) -> Tensor:
    """A view with axis `dim` split into axes of the given sizes, of which one may be -1."""
    shape = input._data.shape
    if not shape or not len(sizes):
        raise RuntimeError(f"unflatten: cannot split an axis of {describe(input)} into {sizes}")
    axis = wrap_axis("unflatten", dim, len(shape))
    factors = _completed("unflatten", integers("unflatten", sizes), shape[axis], input)
    return apply(Reshape((*shape[:axis], *factors, *shape[axis + 1 :])), input)


@recorded(only_moves=True, takes_sizes=True)
@numpy_keywords
def squeeze(input: Tensor, dim: Dims = None, *more: int) -> Tensor:
    """A view without the axes of size 1: all of them, or those among `dim`."""
    shape = input._data.shape
    if dim is None:
        axes: Sequence[int] = range(len(shape))
    else:
        axes = wrap_axes("squeeze", integers("squeeze", dim, *more), len(shape))
    kept = [size for axis, size in enumerate(shape) if size != 1 or axis not in axes]
    return apply(Reshape(tuple(kept)), input)


@recorded(only_moves=True, takes_sizes=True)
@numpy_keywords
def unsqueeze(input: Tensor, dim: int) -> Tensor:
    """A view with a new axis of size 1 at position `dim`.

    Examples:
        >>> treadle.zeros(3).unsqueeze(1).shape
        treadle.Size([3, 1])
    """
    shape = input._data.shape
    axis = wrap_axis("unsqueeze", dim, len(shape) + 1)
    return apply(Reshape((*shape[:axis], 1, *shape[axis:])), input)


def with_axes(x: Tensor, count: int = 1) -> Tensor:
    """`x` with leading axes of size one, so that it has at least `count`."""
    shape = x._data.shape
    return x if len(shape) >= count else apply(Reshape((1,) * (count - len(shape)) + shape), x)


def _unpacked(tensors: Sequence[Tensor | Sequence[Tensor]]) -> list[Tensor]:
    """Tensors that were passed one by one, or as one sequence."""
    return [x for item in tensors for x in (item if isinstance(item, Sequence) else [item])]


@recorded(only_moves=True)
def atleast_1d(*tensors: Tensor | Sequence[Tensor]) -> Any:
    """Each tensor with at least one axis. Several tensors give a tuple."""
    results = tuple(with_axes(x, 1) for x in _unpacked(tensors))
    return results[0] if len(tensors) == 1 and is_tensor(tensors[0]) else results


@recorded(only_moves=True)
def atleast_2d(*tensors: Tensor | Sequence[Tensor]) -> Any:
    """Each tensor with at least two axes, where a vector becomes a row. Several give a tuple."""
    results = tuple(with_axes(x, 2) for x in _unpacked(tensors))
    return results[0] if len(tensors) == 1 and is_tensor(tensors[0]) else results


@recorded(only_moves=True, takes_sizes=True)
def permute(input: Tensor, *order: Integers, dims: Sequence[int] | None = None) -> Tensor:
    """A view with the axes reordered: axis `i` of the result is axis `dims[i]` of the input.

    Examples:
        >>> treadle.zeros(2, 3, 4).permute(2, 0, 1).shape
        treadle.Size([4, 2, 3])
    """
    given = integers("permute", *order) if dims is None else integers("permute", dims)
    if len(given) != input.ndim:
        raise RuntimeError(f"permute: dims {given} must name each axis of {describe(input)} once")
    return apply(Permute(wrap_axes("permute", given, input.ndim)), input)


@recorded(only_moves=True, takes_sizes=True)
def transpose(input: Tensor, dim0: int, dim1: int) -> Tensor:
    """A view with the axes `dim0` and `dim1` exchanged."""
    ndim = input.ndim
    first, second = wrap_axis("transpose", dim0, ndim), wrap_axis("transpose", dim1, ndim)
    order = list(range(ndim))
    if order:
        order[first], order[second] = second, first
    return apply(Permute(tuple(order)), input)


@recorded(only_moves=True, takes_sizes=True)
def t(input: Tensor) -> Tensor:
    """The transpose of a matrix, as a view. A vector or a number stays as it is."""
    if input.ndim > 2:
        raise RuntimeError(f"t: expected at most two axes, got {describe(input)}")
    return reverse_axes(input)


@recorded(only_moves=True, takes_sizes=True)
def reverse_axes(input: Tensor) -> Tensor:
    return apply(Permute(tuple(range(input.ndim))[::-1]), input)


@recorded(only_moves=True)
def transpose_matrices(input: Tensor) -> Tensor:
    if input.ndim == 1:
        raise RuntimeError(f"mT: expected a matrix or a batch of them, got {describe(input)}")
    return transpose(input, -2, -1) if input.ndim else input


@recorded(only_moves=True)
def movedim(input: Tensor, source: Integers, destination: Integers) -> Tensor:
    """A view with the axes `source` moved to the positions `destination`.

    The other axes keep their order.
    """
    origins = wrap_axes("movedim", source, input.ndim)
    places = wrap_axes("movedim", destination, input.ndim)
    if len(origins) != len(places):
        raise RuntimeError(f"movedim: cannot move the axes {source} to the places {destination}")
    if origins == places:
        return input
    order = [axis for axis in range(input.ndim) if axis not in origins]
    for place, origin in sorted(zip(places, origins)):
        order.insert(place, origin)
    return apply(Permute(tuple(order)), input)


@recorded(only_moves=True, takes_sizes=True)
def expand(input: Tensor, *sizes: Integers, size: Sequence[int] | None = None) -> Tensor:
    """A view that repeats axes of size 1 to the given sizes, without copying.

    -1 keeps an axis as it is, and extra sizes add leading axes.

    Examples:
        >>> treadle.tensor([[1], [2]]).expand(-1, 3)
        tensor([[1, 1, 1],
                [2, 2, 2]])
    """
    wanted = integers("expand", *sizes) if size is None else integers("expand", size)
    old = input._data.shape
    added = len(wanted) - len(old)
    kept = [had if new == -1 else new for had, new in zip(old, wanted[added:])]
    shape = (*wanted[:added], *kept)
    if added < 0 or [n for n in shape if n < 0] or not broadcasts_to(old, shape):
        raise RuntimeError(f"expand: cannot broadcast {describe(input)} to {list(wanted)}")
    return apply(Expand(shape), input)


@recorded(only_moves=True)
def expand_as(input: Tensor, other: Tensor) -> Tensor:
    """`expand`, to the shape of `other`."""
    return expand(input, other.shape)


@recorded(only_moves=True, takes_sizes=True)
def broadcast_to(input: Tensor, size: Sequence[int]) -> Tensor:
    """A view of the tensor broadcast to the shape `size`; see `Tensor.expand`."""
    return expand(input, size)


def broadcast_shapes(*shapes: Integers) -> Size:
    """The shape that tensors of these shapes broadcast to.

    Shapes are aligned at their last axes, and a size that is 1 or missing takes the others' size.
    """
    listed = [integers("broadcast_shapes", shape) for shape in shapes]
    return Size(broadcast_shape("broadcast_shapes", listed))


@recorded(only_moves=True)
def broadcast_tensors(*tensors: Tensor) -> tuple[Tensor, ...]:
    """Views of the tensors, all broadcast to one shape."""
    shape = broadcast_shape("broadcast_tensors", [tensor.shape for tensor in tensors])
    return tuple(x if x.shape == shape else apply(Expand(shape), x) for x in tensors)


@recorded(only_moves=True)
def meshgrid(
    *tensors: Tensor | Sequence[Tensor], indexing: str | None = None
) -> tuple[Tensor, ...]:
    """Spreads each vector along its own axis of a grid, and returns a view for each.

    With `indexing="ij"`, the default, vector `i` varies along axis `i`. `"xy"` exchanges the first
    two axes.
    """
    lines = _unpacked(tensors)
    if not lines or any(x.ndim > 1 or x.dtype is not lines[0].dtype for x in lines):
        raise RuntimeError(
            f"meshgrid: expected vectors of one dtype, got {[*map(describe, lines)]}"
        )
    if indexing not in (None, "ij", "xy"):
        raise RuntimeError(f"meshgrid: indexing is 'ij' or 'xy', not {indexing!r}")
    axes = list(range(len(lines)))
    if indexing == "xy":
        axes[:2] = axes[1::-1]
    return broadcast_tensors(
        *(view(x, x.numel(), *[1] * (len(axes) - axis - 1)) for x, axis in zip(lines, axes))
    )


def slice_axis(x: Tensor, axis: int, kept: range) -> Tensor:
    ranges = whole(x._data.shape)
    ranges[axis] = kept
    return apply(Slice(tuple(ranges)), x)


def _existing_axis(name: str, x: Tensor, dim: int, error: type[Exception] = RuntimeError) -> int:
    if not (ndim := x.ndim):
        raise error(f"{name}: cannot be applied to a tensor without axes")
    return wrap_axis(name, dim, ndim)


@recorded(only_moves=True, takes_sizes=True)
def narrow(input: Tensor, dim: int, start: int, length: int) -> Tensor:
    """A view of `length` positions along `dim`, from `start`."""
    axis = _existing_axis("narrow", input, dim)
    size = input.shape[axis]
    first = as_integer(start) + (size if start < 0 else 0)
    if not 0 <= first <= size:
        raise IndexError(f"narrow: start {start} is out of range for a dimension of size {size}")
    if not 0 <= length <= size - first:
        raise RuntimeError(f"narrow: {length} items from {start} do not fit in a size of {size}")
    return slice_axis(input, axis, span(first, as_integer(length)))


def position_in(name: str, index: int, axis: int, size: int) -> range:
    """The range that keeps just `index`."""
    if not -size <= index < size:
        raise IndexError(
            f"{name}: index {index} is out of bounds for dimension {axis} with size {size}"
        )
    return span(index + size if index < 0 else index, 1)


@recorded(only_moves=True, takes_sizes=True)
def select(input: Tensor, dim: int, index: int) -> Tensor:
    """A view of the slice at `index` along `dim`, without that axis."""
    axis = _existing_axis("select", input, dim, IndexError)
    shape = input._data.shape
    kept = slice_axis(input, axis, position_in("select", as_integer(index), axis, shape[axis]))
    return apply(Reshape(shape[:axis] + shape[axis + 1 :]), kept)


@recorded(only_moves=True)
@numpy_keywords
def unbind(input: Tensor, dim: int = 0) -> tuple[Tensor, ...]:
    """A tuple of views of all the slices along `dim`, without that axis: the reverse of `stack`."""
    axis = _existing_axis("unbind", input, dim, IndexError)
    return tuple(cut(input, axis, [1] * input._data.shape[axis], drops_axis=True))


@recorded(only_moves=True, takes_sizes=True)
@numpy_keywords
def split(tensor: Tensor, split_size_or_sections: Integers, dim: int = 0) -> tuple[Tensor, ...]:
    """Cuts a tensor along `dim` into views: of one length, or of each length in a list.

    With one length, the last part may be shorter.

    Examples:
        >>> treadle.arange(5).split(2)
        (tensor([0, 1]), tensor([2, 3]), tensor([4]))
    """
    axis = _existing_axis("split", tensor, dim)
    size = tensor._data.shape[axis]
    if isinstance(split_size_or_sections, Sequence):
        lengths = list(integers("split", split_size_or_sections))
    else:
        step = as_integer(split_size_or_sections)
        lengths, rest = [], size
        while 0 < step < rest:  # A symbolic size is only compared, so its trace stays general.
            lengths.append(step)
            rest -= step
        lengths.append(rest if step > 0 else step)
    if sum(lengths) != size or any(n < 0 for n in lengths):
        raise RuntimeError(
            f"split: cannot cut dimension {dim} of {describe(tensor)} by {split_size_or_sections}"
        )
    return tuple(cut(tensor, axis, lengths))


@recorded(only_moves=True, takes_sizes=True)
def split_method(input: Tensor, split_size: Integers, dim: int = 0) -> tuple[Tensor, ...]:
    """Cuts the tensor along `dim` into views of the given lengths; see `treadle.split`."""
    return split(input, split_size, dim)


@recorded(only_moves=True)
@numpy_keywords
def chunk(input: Tensor, chunks: int, dim: int = 0) -> tuple[Tensor, ...]:
    """Cuts a tensor along `dim` into at most `chunks` views, of one length but for the last."""
    if chunks <= 0:
        raise RuntimeError(f"chunk: expected a positive number of chunks, got {chunks}")
    size = input._data.shape[_existing_axis("chunk", input, dim)]
    return split(input, -(-size // chunks) if size else [0] * chunks, dim)


@recorded(only_moves=True)
def unfold(input: Tensor, dimension: int, size: int, step: int) -> Tensor:
    """A view of sliding windows of `size` elements along an axis, `step` apart.

    That axis then counts the windows, and a new last axis runs through each.
    """
    axis = wrap_axis("unfold", dimension, input.ndim)
    x = with_axes(input)
    if not 0 <= size <= x.shape[axis] or step <= 0:
        raise RuntimeError(
            f"unfold: cannot take windows of {size}, {step} apart, "
            f"along dimension {dimension} of {describe(input)}"
        )
    if not input.ndim:
        return narrow(x, 0, 0, size)
    return apply(Window(axis, operator.index(size), operator.index(step)), x)


@recorded(only_moves=True)
def diagonal(input: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    """A view of a diagonal of the matrices on axes `dim1` and `dim2`, as a new last axis.

    A positive `offset` is above the main diagonal.
    """
    matrices = movedim(input, (dim1, dim2), (-2, -1))
    *batch, rows, columns = matrices.shape
    count = max(min(rows + min(offset, 0), columns - max(offset, 0)), 0)
    starts = (max(-offset, 0), max(offset, 0)) if count else (0, 0)
    square = Slice((*whole(batch), *(span(start, count) for start in starts)))
    return apply(Diagonal(), apply(square, matrices))
