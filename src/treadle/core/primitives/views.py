"""Primitives whose result shares its operand's memory, and the update through such a view."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from operator import itemgetter
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from treadle.core.kinds import is_bfloat16, widened
from treadle.core.primitives.base import Combine, Primitive, Pullbacks, Shape, TensorType
from treadle.core.sizes import length, span, whole

if TYPE_CHECKING:
    from treadle.core.tensor import Tensor


class View(Primitive):
    """The family whose result shares the memory of its one operand."""

    def put(self, x: Tensor, value: Tensor) -> Tensor:
        """What `x` becomes when `value` is written through this view of it."""
        return x._apply(Update(self, Combine.SET), value)

    def vjp(self, result: Tensor, x: Tensor) -> Pullbacks:
        shape = x._data.shape
        return [lambda grad: grad._zeros(shape)._apply(Update(self, Combine.ADD), grad)]


@dataclass(frozen=True)
class Reshape(View):
    """The same elements in row-major order. The caller makes sure that the strides allow it."""

    shape: Shape

    def infer(self, x: TensorType) -> TensorType:
        return TensorType(self.shape, x.dtype)

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        return x.reshape(self.shape)

    def put(self, x: Tensor, value: Tensor) -> Tensor:
        return value.reshape(x.shape)

    def vjp(self, result: Tensor, x: Tensor) -> Pullbacks:
        shape = x._data.shape
        return [lambda grad: grad.reshape(shape)]


@dataclass(frozen=True)
class Permute(View):
    """Axis `i` of the result is axis `order[i]` of the operand."""

    order: tuple[int, ...]

    def infer(self, x: TensorType) -> TensorType:
        return TensorType(tuple(x.shape[axis] for axis in self.order), x.dtype)

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        return x.transpose(self.order)

    def undo(self, value: Tensor) -> Tensor:
        return value._apply(Permute(tuple(map(self.order.index, range(len(self.order))))))

    def put(self, x: Tensor, value: Tensor) -> Tensor:
        return self.undo(value)

    def vjp(self, result: Tensor, x: Tensor) -> Pullbacks:
        return [self.undo]


@dataclass(frozen=True)
class Expand(View):
    """Broadcasts to `shape`."""

    shape: Shape

    def infer(self, x: TensorType) -> TensorType:
        return TensorType(self.shape, x.dtype)

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        if not x.ndim:
            return _restride(x, self.shape, (0,) * len(self.shape))
        added = len(self.shape) - x.ndim
        kept = zip(x.shape, self.shape[added:], x.strides)
        strides = (0,) * added + tuple([step if old == new else 0 for old, new, step in kept])
        return _restride(x, self.shape, strides)

    def vjp(self, result: Tensor, x: Tensor) -> Pullbacks:
        return [lambda grad: grad]  # The backward loop sums it.


@dataclass(frozen=True)
class Slice(View):
    """Keeps the positions `ranges[i]` of axis `i`. A step may be negative."""

    ranges: tuple[range, ...]

    def infer(self, x: TensorType) -> TensorType:
        return TensorType(tuple(map(length, self.ranges)), x.dtype)

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        return x[self._key()]

    def evaluator(self, result: np.ndarray, *operands: np.ndarray) -> Callable[..., np.ndarray]:
        return itemgetter(self._key())

    def _key(self) -> tuple[Any, ...]:
        slices = [
            slice(kept.start, kept.stop if kept.stop >= 0 else None, kept.step)
            if kept
            else slice(0, 0)
            for kept in self.ranges
        ]
        return (*slices, ...)


@dataclass(frozen=True)
class Window(View):
    """Sliding windows: `result[..., i, ..., j] = x[..., i * step + j * dilation, ...]`.

    Axis `axis` then counts the windows, and a new last axis runs over the `size` places in each.
    """

    axis: int
    size: int
    step: int
    dilation: int = 1

    def shape_from(self, shape: Shape) -> Shape:
        """The result's shape, for an operand of this shape."""
        count = (shape[self.axis] - (self.size - 1) * self.dilation - 1) // self.step + 1
        return (*shape[: self.axis], count, *shape[self.axis + 1 :], self.size)

    def infer(self, x: TensorType) -> TensorType:
        return TensorType(self.shape_from(x.shape), x.dtype)

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        strides = [*x.strides, x.strides[self.axis] * self.dilation]
        strides[self.axis] *= self.step
        return _restride(x, self.shape_from(x.shape), tuple(strides))


class Diagonal(View):
    """`result[..., i] = x[..., i, i]`, where the last two axes are equally long."""

    def infer(self, x: TensorType) -> TensorType:
        return TensorType(x.shape[:-1], x.dtype)

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        return _restride(x, x.shape[:-1], (*x.strides[:-2], x.strides[-2] + x.strides[-1]))


def _restride(x: np.ndarray, shape: Shape, strides: tuple[int, ...]) -> np.ndarray:
    if x.size and x.flags.c_contiguous:  # Then it has a buffer, and this is several times quicker.
        return np.ndarray(shape, x.dtype, x, 0, strides)
    return as_strided(x, shape, strides)


@dataclass(frozen=True)
class Update(Primitive):
    """A copy of `x` with `value` set in, or added to, its `view`. Overlapping additions add up."""

    view: View
    combine: Combine

    def infer(self, x: TensorType, value: TensorType) -> TensorType:
        return x

    def evaluate(self, x: np.ndarray, value: np.ndarray) -> np.ndarray:
        if is_bfloat16(x.dtype) and self.combine is not Combine.SET:
            return self.evaluate(widened(x), widened(value)).astype(x.dtype)
        result = np.array(x, order="C")
        target = self.view.evaluate(result)
        if self.combine is Combine.SET:
            target[...] = value
        elif isinstance(self.view, Window):
            for place in range(self.view.size):
                target[..., place] += value[..., place]
        else:
            target += value
        return result

    def vjp(self, result: Tensor, x: Tensor, value: Tensor) -> Pullbacks:
        shape = value.shape

        def to_x(grad: Tensor) -> Tensor:
            return grad if self.combine is Combine.ADD else grad._apply(self, grad._zeros(shape))

        return [to_x, lambda grad: grad._apply(self.view)]


@dataclass(frozen=True)
class Concatenate(Primitive):
    """The operands joined along `axis`."""

    axis: int

    def infer(self, *parts: TensorType) -> TensorType:
        shape = list(parts[0].shape)
        shape[self.axis] = sum(part.shape[self.axis] for part in parts)
        return TensorType(tuple(shape), parts[0].dtype)

    def evaluate(self, *parts: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(np.concatenate(parts, self.axis))

    def vjp(self, result: Tensor, *parts: Tensor) -> Pullbacks:
        ranges = whole(result._data.shape)
        pullbacks = []
        start = 0
        for part in parts:
            count = part._data.shape[self.axis]
            ranges[self.axis] = span(start, count)
            start += count
            pullbacks.append(lambda grad, own=Slice(tuple(ranges)): grad._apply(own))
        return pullbacks
