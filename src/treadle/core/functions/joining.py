"""Functions that copy tensors into a new arrangement: joined, repeated, reversed or rotated."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING

from treadle.core import dtypes, short
from treadle.core.dispatch import apply
from treadle.core.functions.arguments import (
    Integers,
    check_tensors,
    describe,
    integers,
    numpy_keywords,
    sizes,
    wrap_axes,
    wrap_axis,
)
from treadle.core.functions.promotion import convert
from treadle.core.functions.views import meshgrid, slice_axis, with_axes
from treadle.core.primitives import Concatenate, Reshape, Slice
from treadle.core.recording import recorded
from treadle.core.sizes import span
from treadle.core.state import is_tensor

if TYPE_CHECKING:
    from treadle.core.tensor import Tensor


def _listed(name: str, tensors: Sequence[Tensor]) -> list[Tensor]:
    if is_tensor(tensors):
        raise TypeError(f"{name}: expected a sequence of tensors, got one tensor")
    parts = list(tensors)
    if not parts:
        raise (ValueError if name == "cat" else RuntimeError)(f"{name}: expected a non-empty list")
    check_tensors(name, *parts)
    return parts


@recorded(only_moves=True, short=short.cat)
@numpy_keywords
def cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Joins tensors along the existing axis `dim`. Their other sizes must be equal.

    Examples:
        >>> treadle.cat([treadle.zeros(2, 3), treadle.zeros(4, 3)]).shape
        treadle.Size([6, 3])
    """
    parts = _listed("cat", tensors)
    dtype = functools.reduce(dtypes.promote_types, [part.dtype for part in parts])
    # Programs grow a result from `tensor([])`, which PyTorch lets stand beside any shape.
    joined = [part for part in parts if part._data.shape != (0,)]
    if not joined:
        joined, dim = parts, 0
    expected = joined[0]._data.shape
    axis = wrap_axis("cat", dim, len(expected))
    for part in joined:
        shape = part._data.shape
        if not shape:
            raise RuntimeError("cat: a tensor without axes cannot be concatenated; use stack")
        if (
            len(shape) != len(expected)
            or shape[:axis] != expected[:axis]
            or shape[axis + 1 :] != expected[axis + 1 :]
        ):
            raise RuntimeError(
                f"cat: sizes must match except in dimension {dim}, "
                f"got {describe(joined[0])} and {describe(part)}"
            )
    return apply(Concatenate(axis), *[convert(part, dtype) for part in joined])


@recorded(only_moves=True, short=short.stack)
@numpy_keywords
def stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Joins tensors of one shape along a new axis, at position `dim`.

    Examples:
        >>> treadle.stack([treadle.zeros(3), treadle.ones(3)])
        tensor([[0., 0., 0.],
                [1., 1., 1.]])
    """
    parts = _listed("stack", tensors)
    shape = parts[0]._data.shape
    for part in parts:
        if part._data.shape != shape:
            raise RuntimeError(
                f"stack: expected equal shapes, got {describe(parts[0])} and {describe(part)}"
            )
    axis = wrap_axis("stack", dim, len(shape) + 1)
    with_axis = Reshape((*shape[:axis], 1, *shape[axis:]))
    return cat([apply(with_axis, part) for part in parts], axis)


@recorded(only_moves=True)
def hstack(tensors: Sequence[Tensor]) -> Tensor:
    """Joins vectors end to end, and other tensors along axis 1."""
    parts = [with_axes(part) for part in _listed("hstack", tensors)]
    return cat(parts, 0 if parts[0].ndim == 1 else 1)


@recorded(only_moves=True)
def vstack(tensors: Sequence[Tensor]) -> Tensor:
    """Joins tensors along axis 0, with each vector as one row."""
    return cat([with_axes(part, 2) for part in _listed("vstack", tensors)])


@recorded(only_moves=True)
def column_stack(tensors: Sequence[Tensor]) -> Tensor:
    """Joins tensors along axis 1, with each vector as one column."""
    parts = _listed("column_stack", tensors)
    return cat([x if x.ndim > 1 else x.reshape(x.numel(), 1) for x in parts], 1)


@recorded(only_moves=True)
def cartesian_prod(*tensors: Tensor) -> Tensor:
    """A row for each way to take one element from every vector."""
    for part in _listed("cartesian_prod", tensors):
        if part.ndim != 1:
            raise RuntimeError(f"cartesian_prod: expected vectors, got {describe(part)}")
    if len(tensors) == 1:
        return tensors[0]
    return stack(meshgrid(*tensors, indexing="ij"), -1).flatten(0, -2)


@recorded(only_moves=True, takes_sizes=True)
def repeat(input: Tensor, *counts: Integers, repeats: Sequence[int] | None = None) -> Tensor:
    """Copies the whole tensor along each axis, so that `[1, 2]` by 2 gives `[1, 2, 1, 2]`.

    It takes a count for every axis, and more counts add leading axes. `expand` avoids the copy.
    """
    copies = sizes("repeat", *counts) if repeats is None else sizes("repeat", repeats)
    if len(copies) < input.ndim:
        raise RuntimeError(f"repeat: {list(copies)} has fewer entries than {describe(input)} axes")
    shape = (1,) * (len(copies) - input.ndim) + input.shape
    pairs = list(zip(copies, shape))
    spaced = input.view([n for _, size in pairs for n in (1, size)])
    spread = spaced.expand([n for pair in pairs for n in pair])
    return spread.clone().view([count * size for count, size in pairs])


@recorded(only_moves=True, takes_sizes=True)
def tile(input: Tensor, *counts: Integers, dims: Sequence[int] | None = None) -> Tensor:
    """Like `Tensor.repeat`, but leading axes that have no count are left as they are."""
    copies = sizes("tile", *counts) if dims is None else sizes("tile", dims)
    return repeat(input, (1,) * (input.ndim - len(copies)) + copies)


@recorded(only_moves=True)
def flip(input: Tensor, *axes: Integers, dims: Integers | None = None) -> Tensor:
    """A copy with the order of the elements reversed along the given axes."""
    flipped = wrap_axes("flip", integers("flip", *axes) if dims is None else dims, input.ndim)
    ranges = [
        span(n - 1, n, -1) if axis in flipped else span(0, n) for axis, n in enumerate(input.shape)
    ]
    return apply(Slice(tuple(ranges)), input).clone()


@recorded(only_moves=True)
def roll(input: Tensor, shifts: Integers, dims: Integers | None = None) -> Tensor:
    """Shifts the elements along `dims`, and brings those that leave one end in at the other.

    Without `dims`, it shifts them as if the tensor were flat.
    """
    amounts = integers("roll", shifts)
    axes = () if dims is None else integers("roll", dims)
    if len(amounts) != (len(axes) or 1):
        raise RuntimeError(f"roll: expected one shift for each of dims {dims}, got {shifts}")
    if not axes:
        return roll(input.flatten(), shifts, 0).view(input.shape)
    for amount, dim in zip(amounts, axes):
        axis = wrap_axis("roll", dim, input.ndim)
        size = input.shape[axis]
        cut = size - amount if 0 < amount <= size else -amount % (size or 1)
        parts = (
            slice_axis(input, axis, span(cut, size - cut)),
            slice_axis(input, axis, span(0, cut)),
        )
        input = cat(parts, axis)
    return input
