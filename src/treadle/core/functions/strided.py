"""`as_strided`: any strides, spelled as a chain of sliding windows over a tensor's memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from treadle.core.dispatch import apply
from treadle.core.functions.arguments import describe, integers, sizes
from treadle.core.primitives import Window

if TYPE_CHECKING:
    from treadle.core.tensor import Tensor


def as_strided(
    input: Tensor, size: Sequence[int], stride: Sequence[int], storage_offset: int | None = None
) -> Tensor:
    """A view with the given shape and steps. It may reach only the input's own elements."""
    shape, steps = sizes("as_strided", size), integers("as_strided", stride)
    if len(shape) != len(steps) or min((*steps, storage_offset or 0)) < 0:
        raise RuntimeError(
            f"as_strided: expected a stride for each size in {list(shape)} and nothing negative, "
            f"got {list(steps)} and the offset {storage_offset}"
        )
    memory = _gapless_start(input)
    if 0 in shape:
        return memory[:0].view(shape)
    start = 0 if storage_offset is None else storage_offset - input.storage_offset()
    stop = start + 1 + sum((count - 1) * step for count, step in zip(shape, steps))
    if start < 0 or stop > len(memory):
        raise NotImplementedError(
            f"as_strided: the view reaches memory that is not part of {describe(input)}"
        )
    # The longest steps go first, which keeps the windows' gradients small.
    order = sorted(range(len(shape)), key=lambda axis: -steps[axis])
    windows = memory[start:stop]
    for axis in order:
        windows = apply(Window(0, shape[axis] if steps[axis] else 1, 1, steps[axis] or 1), windows)
    return windows[0].permute([order.index(axis) for axis in range(len(shape))]).expand(shape)


def _gapless_start(x: Tensor) -> Tensor:
    """As a vector, the elements of `x` that follow its first in memory without a gap."""
    if x.is_contiguous():
        return x.view(-1)
    for axis in reversed(range(x.ndim)):
        x = x if x.stride(axis) else x.select(axis, 0)
    steps = x.stride()
    x = x.permute(sorted(range(x.ndim), key=lambda axis: -steps[axis]))
    while not x.is_contiguous():
        x = x[0]
    return x.view(-1)
