"""Cuts a tensor into consecutive parts, whose gradients join in time that grows with their size.

A slice's own gradient is as large as what it was cut from. With plain slices, the backward pass of
a loop over time steps would grow with the square of their number.
"""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING

import numpy as np

from treadle.core.dispatch import apply, needs_grad
from treadle.core.execution import context
from treadle.core.joint import Joint, Outlet, TakeTotal
from treadle.core.primitives import Concatenate, Reshape, Shape, Slice
from treadle.core.sizes import span, whole
from treadle.core.state import tick, wrap

if TYPE_CHECKING:
    from treadle.core.tensor import Tensor

MOST_PLAIN_SLICES = 4


def cut(x: Tensor, axis: int, lengths: list[int], drops_axis: bool = False) -> list[Tensor]:
    """Views of these lengths along `axis`. If `drops_axis`, each is one long, and has no `axis`."""
    is_differentiated = context.grad_enabled and needs_grad(x)
    if is_differentiated and len(lengths) > MOST_PLAIN_SLICES and type(x._data) is np.ndarray:
        return _with_one_node(x, axis, lengths, drops_axis)
    parts = (_by_halves if is_differentiated else _sliced)(x, axis, lengths)
    if not drops_axis:
        return parts
    reshape = _without(x._data.shape, axis)
    return [apply(reshape, part) for part in parts]


def _slices(shape: Shape, axis: int, lengths: list[int]) -> list[Slice]:
    before, after = whole(shape[:axis]), whole(shape[axis + 1 :])
    runs = zip(itertools.accumulate(lengths, initial=0), lengths)
    return [Slice((*before, span(start, count), *after)) for start, count in runs]


def _without(shape: Shape, axis: int) -> Reshape:
    return Reshape((*shape[:axis], *shape[axis + 1 :]))


def _sliced(x: Tensor, axis: int, lengths: list[int]) -> list[Tensor]:
    return [apply(view, x) for view in _slices(x._data.shape, axis, lengths)]


def _by_halves(x: Tensor, axis: int, lengths: list[int]) -> list[Tensor]:
    """Halves of halves, for a trace, which can only keep autograd nodes that have one result."""
    if len(lengths) <= MOST_PLAIN_SLICES:
        return _sliced(x, axis, lengths)
    first, second = lengths[: len(lengths) // 2], lengths[len(lengths) // 2 :]
    left, right = _sliced(x, axis, [sum(first), sum(second)])
    return _by_halves(left, axis, first) + _by_halves(right, axis, second)


def _with_one_node(x: Tensor, axis: int, lengths: list[int], drops_axis: bool) -> list[Tensor]:
    node = _CutBackward(x, axis, lengths)
    base, now = x if x._base is None else x._base, tick()
    reshapes = (_without(x._data.shape, axis),) if drops_axis else ()
    parts = []
    for position, view in enumerate(_slices(x._data.shape, axis, lengths)):
        data = view.evaluate(x._data)
        for reshape in reshapes:
            data = reshape.evaluate(data)
        part = wrap(data, x._storage, (*x._path, view, *reshapes))
        part._base, part._viewed_at = base, now
        part._grad_fn, part._requires_grad = Outlet(node, position, data), True
        parts.append(part)
    return parts


class _CutBackward(Joint):
    """Joins the gradients of the parts, with zeros for those that got none."""

    __slots__ = ("_axis", "_lengths")

    gives_private_gradients = True

    def __init__(self, x: Tensor, axis: int, lengths: list[int]) -> None:
        super().__init__(cut, [x], [x], lambda node, grads: [])
        self._axis, self._lengths = axis, lengths

    def pull(self, grads: dict[int, Tensor], keep: bool, take: TakeTotal) -> list[Tensor | None]:
        axis, lengths, like = self._axis, self._lengths, next(iter(grads.values()))
        parts = []
        for is_reached, run in itertools.groupby(range(len(lengths)), grads.__contains__):
            if is_reached:
                parts += self._with_axis([grads[i] for i in run])
            else:
                parts.append(like._zeros(self._shape_of(sum(lengths[i] for i in run))))
        return [apply(Concatenate(axis), *parts)]

    def release(self) -> None:
        """Frees nothing, since it saves no tensor. So each part may have its own backward pass."""

    def _with_axis(self, grads: list[Tensor]) -> list[Tensor]:
        """Gradients of consecutive parts, ready to be joined along the axis that was cut."""
        if grads[0].ndim == len(self.shape):
            return grads
        if self._axis == grads[0].ndim:
            return [grad.unsqueeze(-1) for grad in grads]
        return [apply(Concatenate(self._axis), *grads).view(self._shape_of(len(grads)))]

    def _shape_of(self, length: int) -> Shape:
        return (*self.shape[: self._axis], length, *self.shape[self._axis + 1 :])
