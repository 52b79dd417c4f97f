"""The batching rule of each family of primitives.

A rule takes a primitive, a level and the operands, of which at least one is batched at that level
and none at a later one. It gives the results for all examples, along a first axis.
"""

from __future__ import annotations

import dataclasses
import functools

from treadle.core.dispatch import apply
from treadle.core.functions.joining import stack
from treadle.core.primitives import (
    ArgSort,
    Concatenate,
    Contract,
    Diagonal,
    Elementwise,
    Expand,
    Factorize,
    Gather,
    Permute,
    Primitive,
    Reduce,
    Require,
    Reshape,
    Scan,
    Scatter,
    Slice,
    Solve,
    Transfer,
    Update,
    View,
    Window,
)
from treadle.core.tensor import Tensor
from treadle.func.batched import Level, is_batched, show_axis


def refuse_effect(name: str, primitive: Primitive) -> None:
    if primitive.has_effect:
        raise RuntimeError(
            f"{name}: {type(primitive).__name__} acts outside this process, so it cannot be "
            f"transformed; call it outside {name}"
        )


@functools.singledispatch
def batch(primitive: Primitive, level: Level, *operands: Tensor) -> Tensor:
    """Applies a primitive to every example of `level`. The results lie along a first axis.

    Each family registers its rule below. This fallback, as for a host call, loops over the
    examples.
    """
    refuse_effect("vmap", primitive)
    columns = [show_axis(x, level).unbind() for x in operands]
    return stack([apply(primitive, *example) for example in zip(*columns)])


@functools.singledispatch
def shifted(primitive: Primitive, size: int) -> Primitive:
    """The same primitive, for operands that have an extra first axis of this size."""
    return primitive


@shifted.register
def _(primitive: Reshape | Expand, size: int) -> Primitive:
    return dataclasses.replace(primitive, shape=(size, *primitive.shape))


@shifted.register
def _(primitive: Permute, size: int) -> Primitive:
    return Permute((0, *(axis + 1 for axis in primitive.order)))


@shifted.register
def _(primitive: Slice, size: int) -> Primitive:
    return Slice((range(size), *primitive.ranges))


@shifted.register
def _(primitive: Window | Concatenate | Scan | ArgSort, size: int) -> Primitive:
    return dataclasses.replace(primitive, axis=primitive.axis + 1)


@shifted.register
def _(primitive: Reduce, size: int) -> Primitive:
    return Reduce(primitive.combine, tuple(axis + 1 for axis in primitive.axes))


@shifted.register
def _(primitive: Gather | Scatter, size: int) -> Primitive:
    return dataclasses.replace(primitive, batch_axes=primitive.batch_axes + 1)


@batch.register(Reshape | Permute | Slice | Window | Diagonal | Concatenate | Transfer)
@batch.register(Reduce | Scan | ArgSort | Scatter | Solve | Factorize)
def _leading(primitive: Primitive, level: Level, *operands: Tensor) -> Tensor:
    return apply(shifted(primitive, level.size), *[show_axis(x, level) for x in operands])


def _padded(x: Tensor, level: Level, ndim: int) -> Tensor:
    """The batch of `x`, whose examples get leading axes of size one up to `ndim` in all."""
    shape, physical = x._data.shape, show_axis(x, level)
    if len(shape) >= ndim:
        return physical
    return apply(Reshape((level.size, *[1] * (ndim - len(shape)), *shape)), physical)


@batch.register
def _elementwise(primitive: Elementwise, level: Level, *operands: Tensor) -> Tensor:
    ndim = max(x.ndim for x in operands)
    return apply(
        primitive, *[_padded(x, level, ndim) if is_batched(x, level) else x for x in operands]
    )


@batch.register
def _expand(primitive: Expand, level: Level, x: Tensor) -> Tensor:
    return apply(shifted(primitive, level.size), _padded(x, level, len(primitive.shape)))


@batch.register
def _update(primitive: Update, level: Level, x: Tensor, value: Tensor) -> Tensor:
    view = shifted(primitive.view, level.size)
    assert isinstance(view, View)
    physical = _padded(x, level, value.ndim if isinstance(view, Expand) else 0)
    updated = apply(Update(view, primitive.combine), physical, show_axis(value, level))
    return updated if physical.ndim == x.ndim + 1 else updated.view(level.size, *x.shape)


@batch.register
def _gather(primitive: Gather, level: Level, table: Tensor, index: Tensor) -> Tensor:
    if primitive.batch_axes or is_batched(table, level):
        return _leading(primitive, level, table, index)
    return apply(primitive, table, show_axis(index, level))


@batch.register
def _contract(primitive: Contract, level: Level, x: Tensor, y: Tensor) -> Tensor:
    label = max((*primitive.left, *primitive.right), default=-1) + 1
    left, right = primitive.left, primitive.right
    if is_batched(x, level):
        x, left = show_axis(x, level), (label, *left)
    if is_batched(y, level):
        y, right = show_axis(y, level), (label, *right)
    return apply(Contract(left, right, (label, *primitive.result)), x, y)


@batch.register
def _require(primitive: Require, level: Level, holds: Tensor, witness: Tensor) -> Tensor:
    return show_axis(_leading(primitive, level, holds, witness), level)
