"""Where a tensor's elements lie in its storage. The answers are the same under tracing."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from treadle.core.execution import context
from treadle.core.recording import note_effect
from treadle.core.state import wrap
from treadle.core.stretch import finish_changes

if TYPE_CHECKING:
    from treadle.core.tensor import Tensor


def strides(tensor: Tensor) -> tuple[int, ...]:
    """The step along each axis, in elements."""
    layout = context.executor.layout(tensor)
    if not layout.flags.c_contiguous:
        return tuple(step // layout.itemsize for step in layout.strides)
    steps = [1]  # NumPy is free to choose the step along an axis of one element or none.
    for size in reversed(layout.shape):
        steps.append(steps[-1] * max(size, 1))
    return tuple(steps[-2::-1])


def storage_offset(tensor: Tensor) -> int:
    """How many elements into its storage the tensor starts."""
    note_effect("storage_offset()")
    if tensor._storage.stretch.is_deferred:
        finish_changes(tensor, "storage_offset()")
    root = context.executor.layout(wrap(tensor._storage.root, tensor._storage))
    return (context.executor.layout(tensor).ctypes.data - root.ctypes.data) // root.itemsize


def repeats_elements(tensor: Tensor) -> bool:
    """Whether an axis has been expanded, so that several elements share one place."""
    layout = context.executor.layout(tensor)
    if 0 not in layout.strides or not layout.size:
        return False
    return any(size > 1 and not step for size, step in zip(layout.shape, layout.strides))


def overlap_in_part(x: Tensor, y: Tensor) -> bool:
    """Whether two gapless views of one storage share places without lining up."""
    layouts = context.executor.layout(x), context.executor.layout(y)
    if not all(map(_is_gapless, layouts)):
        return False
    x_start, y_start = storage_offset(x), storage_offset(y)
    if x_start == y_start and x.numel() == y.numel():
        return layouts[0].squeeze().strides != layouts[1].squeeze().strides
    return x_start < y_start + y.numel() and y_start < x_start + x.numel()


def _is_gapless(layout: np.ndarray) -> bool:
    return bool(layout.size) and layout.transpose(np.argsort(layout.strides)).flags.f_contiguous
