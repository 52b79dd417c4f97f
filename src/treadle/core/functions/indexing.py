"""Functions that read or write elements at positions held in other tensors."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Literal, overload

import numpy as np

from treadle.core import dtypes
from treadle.core.dispatch import apply
from treadle.core.execution import context
from treadle.core.functions.arguments import (
    check_same_dtype,
    check_tensors,
    describe,
    numpy_keywords,
    wrap_axis,
)
from treadle.core.functions.checks import checked_index
from treadle.core.functions.promotion import Number, Operand, broadcast_shape, convert
from treadle.core.functions.views import broadcast_tensors, movedim, with_axes
from treadle.core.mutation import scatter_into
from treadle.core.primitives import Combine, Constant, Gather, Scatter, Slice
from treadle.core.recording import note_size, recorded
from treadle.core.sizes import whole
from treadle.core.state import is_tensor

if TYPE_CHECKING:
    from treadle.core.tensor import Tensor


def pick_along(x: Tensor, axis: int, index: Tensor) -> Tensor:
    """`gather` without its checks. The shapes are equal but for `axis`."""
    picked = apply(Gather(x.ndim - 1), movedim(x, axis, -1), movedim(index, axis, -1))
    return movedim(picked, -1, axis).contiguous()


def _corner(name: str, x: Tensor, index: Tensor, whole_axis: int | None = None) -> Tensor:
    """The part of `x` that lines up with `index`."""
    shape = [
        x.shape[axis] if axis == whole_axis else n for axis, n in enumerate(index.shape[: x.ndim])
    ]
    if x.ndim != index.ndim or any(wanted > size for wanted, size in zip(shape, x.shape)):
        raise RuntimeError(f"{name}: the index {describe(index)} does not fit in {describe(x)}")
    return x if tuple(shape) == x.shape else apply(Slice(tuple(whole(shape))), x)


@recorded(only_moves=True)
@numpy_keywords
def gather(input: Tensor, dim: int, index: Tensor) -> Tensor:
    """Picks one element along `dim` for each entry of `index`, whose shape the result has.

    For matrices and `dim=1`, `result[i, j] = input[i, index[i, j]]`.

    Examples:
        >>> scores = treadle.tensor([[1, 2], [3, 4]])
        >>> scores.gather(1, treadle.tensor([[1], [0]]))
        tensor([[2],
                [3]])
    """
    check_tensors("gather", input, index)
    axis = wrap_axis("gather", dim, input.ndim)
    if not index.numel():
        return input.flatten()[:0].reshape(index.shape).clone()
    table = _corner("gather", with_axes(input), with_axes(index), axis)
    positions = checked_index("gather", with_axes(index), table.shape[axis], RuntimeError)
    picked = pick_along(table, axis, positions)
    return picked if index.ndim else picked.view(())


@recorded(only_moves=True)
@numpy_keywords
def take_along_dim(input: Tensor, indices: Tensor, dim: int | None = None) -> Tensor:
    """`gather`, with `input` and `indices` broadcast along the other axes.

    Without `dim`, both are flattened.
    """
    if dim is None:
        return gather(input.flatten(), 0, indices.flatten())
    axis = wrap_axis("take_along_dim", dim, input.ndim)
    pairs = list(zip(input.shape, indices.shape))
    clashes = {i for i, (first, second) in enumerate(pairs) if 1 != first != second != 1}
    if input.ndim != indices.ndim or clashes - {axis}:
        raise RuntimeError(f"take_along_dim: {describe(indices)} does not fit {describe(input)}")
    shape = [second if first == 1 else first for first, second in pairs]
    shape[axis] = -1
    positions = checked_index(
        "take_along_dim", indices, input.shape[axis], RuntimeError, wraps=True
    )
    return pick_along(input.expand(shape), axis, positions.expand(shape))


@recorded(only_moves=True)
def take(input: Tensor, index: Tensor) -> Tensor:
    """The elements at `index` in the flattened input, in the shape of `index`."""
    positions = checked_index("take", index, input.numel(), IndexError, wraps=True)
    return apply(Gather(), input.flatten(), positions)


def _scatter_along(
    name: str, combine: Combine, target: Tensor, dim: int, index: Tensor, source: Operand
) -> Tensor:
    axis = wrap_axis(name, dim, target.ndim)
    if not index.numel():
        return target
    index = with_axes(index)
    table = _corner(name, with_axes(target), index, axis)
    if is_tensor(source):
        check_same_dtype(name, target, source)
        values = _corner(name, with_axes(source), index)
    else:
        values = convert(source, target.dtype).expand(index.shape)
    positions = checked_index(name, index, table.shape[axis], RuntimeError)
    moved = (movedim(x, axis, -1) for x in (table, positions, values))
    scatter_into(Scatter(combine, index.ndim - 1), *moved)
    return target


@recorded(writes=True, only_moves=True)
def scatter_(
    input: Tensor,
    dim: int,
    index: Tensor,
    src: Operand | None = None,
    *,
    value: Number | None = None,
    reduce: str | None = None,
) -> Tensor:
    """Writes `src`, or one number, to the positions that `index` gives along `dim`.

    For matrices and `dim=1`, `input[i, index[i, j]] = src[i, j]`: the reverse of `gather`.
    `reduce="add"` or `"multiply"` combines the values with what is there.
    """
    source = value if src is None else src
    if source is None:
        raise TypeError("scatter: pass either src or value")
    combines = {None: Combine.SET, "add": Combine.ADD, "multiply": Combine.MULTIPLY}
    if reduce not in combines:
        raise RuntimeError(f"scatter: reduce is None, 'add' or 'multiply', not {reduce!r}")
    return _scatter_along("scatter", combines[reduce], input, dim, index, source)


@recorded(writes=True, only_moves=True)
def scatter_add_(input: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
    """Adds `src` at the positions that `index` gives along `dim`. Repeated positions add up.

    For matrices and `dim=1`, `input[i, index[i, j]] += src[i, j]`.
    """
    return _scatter_along("scatter_add", Combine.ADD, input, dim, index, src)


def _rows(
    name: str, x: Tensor, dim: int, index: Tensor, wraps: bool = False
) -> tuple[Tensor, Tensor]:
    """`x` with axis `dim` first, and the positions on it that the vector `index` names."""
    check_tensors(name, x, index)
    if index.ndim > 1:
        raise IndexError(f"{name}: expected a vector as the index, got {describe(index)}")
    table = movedim(with_axes(x), wrap_axis(name, dim, x.ndim), 0)
    return table, checked_index(name, with_axes(index), table.shape[0], IndexError, wraps=wraps)


@recorded(only_moves=True)
@numpy_keywords
def index_select(input: Tensor, dim: int, index: Tensor) -> Tensor:
    """The slices along `dim` at the positions in the vector `index`, as a copy."""
    picked = apply(Gather(), *_rows("index_select", input, dim, index))
    return movedim(picked, 0, dim).contiguous() if input.ndim else picked.view(())


def _scatter_rows(
    name: str, combine: Combine, target: Tensor, dim: int, index: Tensor, source: Tensor
) -> Tensor:
    check_same_dtype(name, target, source)
    table, positions = _rows(name, target, dim, index)
    values = with_axes(source)
    values = movedim(values, dim, 0) if values.ndim == table.ndim else values
    if values.shape != positions.shape + table.shape[1:]:
        raise RuntimeError(
            f"{name}: {describe(source)} is not {len(positions)} slices of {describe(target)} "
            f"along dimension {dim}"
        )
    scatter_into(Scatter(combine), table, positions, values)
    return target


@recorded(writes=True, only_moves=True)
def index_add_(
    input: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: Number | None = None
) -> Tensor:
    """Adds `alpha` times slice `i` of `source` to slice `index[i]`, along `dim`.

    A position that is named twice gets both.
    """
    scaled = source if alpha is None else source * convert(alpha, source.dtype)
    return _scatter_rows("index_add", Combine.ADD, input, dim, index, scaled)


@recorded(writes=True, only_moves=True)
def index_copy_(input: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    """Overwrites slice `index[i]` with slice `i` of `source`, along `dim`."""
    return _scatter_rows("index_copy", Combine.SET, input, dim, index, source)


@recorded(writes=True, only_moves=True)
def index_fill_(input: Tensor, dim: int, index: Tensor, value: Operand) -> Tensor:
    """Fills the slices along `dim` that the vector `index` names with `value`."""
    table, positions = _rows("index_fill", input, dim, index, wraps=True)
    # A mask, so that a position which is named twice counts once in the gradient of `value`.
    is_named = positions.new_zeros(table.shape[0]).scatter_(0, positions, 1).bool()
    table.masked_fill_(is_named.view(table.shape[0], *[1] * (table.ndim - 1)), value)
    return input


def on_a_copy(update: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """The out-of-place form of an update: `scatter` from `scatter_`."""

    @functools.wraps(update, updated=())
    def copying(input: Tensor, *args: object, **kwargs: object) -> Tensor:
        return update(input.clone(), *args, **kwargs)

    copying.__name__ = copying.__qualname__ = update.__name__.removesuffix("_")
    copying.__doc__ = f"`Tensor.{update.__name__}` on a copy of `input`, which it returns."
    return recorded()(copying)


scatter = on_a_copy(scatter_)
scatter_add = on_a_copy(scatter_add_)
index_add = on_a_copy(index_add_)
index_copy = on_a_copy(index_copy_)
index_fill = on_a_copy(index_fill_)


def true_positions(mask: Tensor, purpose: str) -> Tensor:
    """One row for each element that is not zero. To count those, it must read the values."""
    positions = np.argwhere(context.executor.read(mask, purpose))
    note_size(len(positions))
    return apply(Constant(np.ascontiguousarray(positions, dtypes.int64.numpy))).to(mask.device)


@overload
def nonzero(input: Tensor, *, as_tuple: Literal[False] = False) -> Tensor: ...
@overload
def nonzero(input: Tensor, *, as_tuple: Literal[True]) -> tuple[Tensor, ...]: ...
def nonzero(input: Tensor, *, as_tuple: bool = False) -> Tensor | tuple[Tensor, ...]:
    """The positions of the elements that are not zero, as rows of `(count, ndim)`.

    `as_tuple` gives a vector for each axis instead, which can index the tensor.
    """
    if as_tuple:
        return true_positions(with_axes(input), "nonzero()").unbind(1)
    return true_positions(input, "nonzero()")


def argwhere(input: Tensor) -> Tensor:
    """The positions of the elements that are not zero, as rows of `(count, ndim)`."""
    return true_positions(input, "argwhere()")


def masked_select(input: Tensor, mask: Tensor) -> Tensor:
    """The elements where the boolean `mask` is true, as a new vector. The two broadcast."""
    if mask.dtype is not dtypes.bool_:
        raise RuntimeError(f"masked_select: expected a boolean mask, got {describe(mask)}")
    broadcast_shape("masked_select", [input.shape, mask.shape])
    values, chosen = (x.flatten() for x in broadcast_tensors(input, mask))
    return apply(Gather(), values, true_positions(chosen, "masked_select()").flatten())
