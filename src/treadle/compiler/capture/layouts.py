"""The layouts of traced tensors: shapes and strides, with no memory behind them.

A layout is a NumPy array that is never read, or a `SymbolicLayout` if its sizes vary.
"""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from treadle.core import primitives as p
from treadle.core.primitives import Shape, TensorType
from treadle.core.sizes import is_symbolic

MAX_LAYOUTS = 4096

_NO_MEMORY = np.zeros(1, np.int64)


@functools.lru_cache(MAX_LAYOUTS)
def hollow(type: TensorType, strides: tuple[int, ...] | None = None) -> np.ndarray:
    """An array with no memory behind it, which is C-contiguous unless it is given `strides`."""
    if is_symbolic((type.shape, strides)):
        return SymbolicLayout(*type, strides)  # type: ignore[return-value]
    if strides is None:
        strides = _packed_strides(tuple([size or 1 for size in type.shape]), type.dtype.itemsize)
    return as_strided(_NO_MEMORY.view(type.dtype)[:1], type.shape, strides)


def seen_through(layout: Any, view: p.View) -> np.ndarray:
    """The layout of a view, where the view or the layout may have symbolic sizes."""
    if type(layout) is not SymbolicLayout:
        if not is_symbolic(view):
            return view.evaluate(layout)
        layout = SymbolicLayout(layout.shape, layout.dtype, layout.strides)
    return layout.viewed(view)


@dataclass(frozen=True)
class SymbolicLayout:
    """Stands in for an array whose sizes vary. An answer that depends on them leaves a guard."""

    shape: Shape
    dtype: np.dtype[Any]
    given_strides: tuple[int, ...] | None  # In bytes. None if it is C-contiguous.

    @property
    def strides(self) -> tuple[int, ...]:
        """The step along each axis, in bytes."""
        given = self.given_strides
        return _packed_strides(self.shape, self.itemsize) if given is None else given

    @property
    def itemsize(self) -> int:
        """The bytes in one element."""
        return self.dtype.itemsize

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def flags(self) -> SymbolicLayout:
        """The layout itself, so that `flags.c_contiguous` works as on an array."""
        return self

    @property
    def c_contiguous(self) -> bool:
        """Whether the elements lie in row-major order, without gaps."""
        if self.given_strides is None or not self.size:
            return True
        steps = zip(self.shape, self.strides, _packed_strides(self.shape, self.itemsize))
        # From the last axis, where a difference is likeliest to hold at every size.
        return all(step == packed or size == 1 for size, step, packed in reversed([*steps]))

    def reshape(self, shape: Shape, copy: bool = False) -> SymbolicLayout:
        """The same elements in another shape. Raises `ValueError` if that would need a copy."""
        if self.c_contiguous:
            return SymbolicLayout(shape, self.dtype, None)
        old = [(size, step) for size, step in zip(self.shape, self.strides) if size != 1]
        new, strides = list(shape), []
        while old:  # Each run of evenly spaced axes becomes a run of the new ones.
            count, step = old.pop()
            while old and old[-1][1] == count * step:
                count *= old.pop()[0]
            covered = 1
            while covered != count:
                if not new:
                    raise ValueError("the strides do not allow this shape")
                strides.append(covered * step)
                covered *= new.pop()
        return SymbolicLayout(shape, self.dtype, (*[self.itemsize] * len(new), *strides[::-1]))

    def viewed(self, view: p.View) -> SymbolicLayout:
        """The layout of this view of it."""
        shape, old = view.infer(TensorType(self.shape, self.dtype)).shape, self.strides
        match view:
            case p.Reshape():
                return self.reshape(shape)
            case p.Permute(order):
                strides = [old[axis] for axis in order]
            case p.Slice(ranges):
                strides = [step * kept.step for step, kept in zip(old, ranges)]
            case p.Expand():
                added = len(shape) - len(self.shape)
                pairs = zip(self.shape, shape[added:], old)
                strides = [0] * added + [step if had == has else 0 for had, has, step in pairs]
            case p.Window(axis, _, step, dilation):
                strides = [*old[:axis], old[axis] * step, *old[axis + 1 :], old[axis] * dilation]
            case p.Diagonal():
                strides = [*old[:-2], old[-2] + old[-1]]
            case _:
                raise NotImplementedError(view)
        return SymbolicLayout(shape, self.dtype, tuple(strides))


def _packed_strides(shape: Shape, itemsize: int) -> tuple[int, ...]:
    steps = [itemsize]
    for size in reversed(shape):
        steps.append(steps[-1] * size)
    return tuple(steps[-2::-1])
