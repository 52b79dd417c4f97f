"""Sliding windows over the last axes, which convolution and pooling are both made of."""

from __future__ import annotations

import math
from typing import NamedTuple

from treadle import Tensor
from treadle.core.dispatch import apply
from treadle.core.primitives import Combine, Update, Window
from treadle.core.recording import recorded
from treadle.core.sizes import is_symbolic
from treadle.nn.functional.checks import Sizes, check_spatial, mismatch, per_axis
from treadle.nn.functional.padding import Margins, with_margins


class Kernel(NamedTuple):
    """The size, step and dilation of a window along each spatial axis, for the call `name`."""

    name: str
    sizes: tuple[int, ...]
    steps: tuple[int, ...]
    dilations: tuple[int, ...]

    @classmethod
    def of(cls, name: str, axes: int, size: Sizes, stride: Sizes, dilation: Sizes) -> Kernel:
        return cls(
            name,
            per_axis(name, "kernel_size", size, axes),
            per_axis(name, "stride", stride, axes),
            per_axis(name, "dilation", dilation, axes),
        )

    @property
    def axes(self) -> int:
        return len(self.sizes)

    @property
    def spans(self) -> list[int]:
        """How far a window reaches along each axis."""
        return [(size - 1) * gap + 1 for size, gap in zip(self.sizes, self.dilations)]

    def margins(self, padding: Sizes) -> Margins:
        return [(n, n) for n in per_axis(self.name, "padding", padding, self.axes, least=0)]

    def slide(self, x: Tensor, margins: Margins, fill: float = 0) -> Tensor:
        """From `(..., *spatial)` to a view `(..., *positions, *sizes)` of the padded tensor."""
        padded = with_margins(x, margins, value=fill)
        if any(size < span for size, span in zip(padded.shape[-self.axes :], self.spans)):
            rule = f"a kernel that spans {self.spans} must fit in the padded input"
            raise RuntimeError(mismatch(self.name, rule, input=x))
        lengths = padded.shape[-self.axes :]
        if is_symbolic(self.sizes) and self.sizes == tuple(lengths):  # A `Window` has one width.
            return padded.view(*padded.shape[: -self.axes], *[1] * self.axes, *lengths)
        for view in self._views(x.ndim - self.axes):
            padded = apply(view, padded)
        return padded

    def overlay(self, windows: Tensor) -> Tensor:
        """The adjoint of sliding: puts every window back in its place, and adds up overlaps."""
        for view in reversed(self._views(windows.ndim - 2 * self.axes)):
            shape = list(windows.shape[:-1])
            shape[view.axis] = (shape[view.axis] - 1) * view.step
            shape[view.axis] += (view.size - 1) * view.dilation + 1
            windows = apply(Update(view, Combine.ADD), windows._zeros(tuple(shape)), windows)
        return windows

    def _views(self, first_axis: int) -> list[Window]:
        settings = zip(self.sizes, self.steps, self.dilations)
        return [Window(axis, *setting) for axis, setting in enumerate(settings, first_axis)]


@recorded()
def unfold(
    input: Tensor, kernel_size: Sizes, dilation: Sizes = 1, padding: Sizes = 0, stride: Sizes = 1
) -> Tensor:
    """Lays each sliding window of `([batch,] channels, height, width)` out as a column.

    The result is `([batch,] channels * prod(kernel_size),
    windows)`. The options are those of `conv2d`.
    """
    check_spatial("unfold", input, 2)
    kernel = Kernel.of("unfold", 2, kernel_size, stride, dilation)
    patches = kernel.slide(input, kernel.margins(padding)).movedim((-2, -1), (-4, -3))
    *batch, channels, _, _, rows, columns = patches.shape
    return patches.clone().reshape(*batch, channels * math.prod(kernel.sizes), rows * columns)
