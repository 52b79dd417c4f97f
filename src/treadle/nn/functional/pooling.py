"""Pooling is windows, then a reduction over each."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

import treadle
from treadle import Tensor
from treadle.core.dispatch import custom_gradient
from treadle.core.primitives import Combine, Pullbacks, Saving
from treadle.nn.functional.checks import Sizes, check_spatial, mismatch, per_axis
from treadle.nn.functional.padding import Margins, with_margins
from treadle.nn.functional.spatial import Spatial, as_function
from treadle.nn.functional.windows import Kernel

# A size for every spatial axis or one for each, where None keeps the input's.
OutputSize = int | Sequence[int | None] | None

_NOWHERE = 2**31 - 1  # After every place in an image.


class _Pooling(Spatial):
    takes_sizes = True  # A kernel is often as long as its sequence.

    def _check(self, input: Tensor) -> None:
        check_spatial(self.name, input, self.axes)
        if 0 in input.shape[-self.axes - 1 :]:
            raise RuntimeError(mismatch(self.name, "only the batch may be empty", input=input))

    def _kernel(self, input: Tensor, size: Sizes, stride: Sizes | None, dilation: Sizes) -> Kernel:
        self._check(input)
        stride = size if stride is None or stride in ((), []) else stride
        return Kernel.of(self.name, self.axes, size, stride, dilation)


def _margins(input: Tensor, kernel: Kernel, padding: Sizes, ceil_mode: bool) -> Margins:
    """The padding, and with `ceil_mode` room for a last window that starts inside the input."""
    margins = []
    for length, (pad, _), size, span, step in zip(
        input.shape[-kernel.axes :],
        kernel.margins(padding),
        kernel.sizes,
        kernel.spans,
        kernel.steps,
    ):
        if pad > size // 2:
            raise RuntimeError(f"{kernel.name}: padding {pad} is over half the kernel size {size}")
        slack = length + 2 * pad - span
        overhang = -slack % step
        needed = ceil_mode and 0 <= slack + overhang < length + pad
        margins.append((pad, pad + overhang if needed else pad))
    return margins


class _MaxPooling(_Pooling):
    def __call__(
        self,
        input: Tensor,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        ceil_mode: bool = False,
        return_indices: bool = False,
    ) -> Any:
        kernel = self._kernel(input, kernel_size, stride, dilation)
        margins = _margins(input, kernel, padding, ceil_mode)
        windows = kernel.slide(input, margins, Combine.MAX.identity(input.dtype.numpy))
        if return_indices or any(map(any, margins)):
            places = kernel.slide(_numbered(input.shape[-self.axes :], input), margins, _NOWHERE)
        else:
            places = _numbered(kernel.sizes, input)
        axes = tuple(range(-self.axes, 0))
        maxima = _maximum(windows, places, axes=axes)
        return (maxima, _first(windows, places, axes).long()) if return_indices else maxima


def _numbered(shape: Sequence[int], like: Tensor) -> Tensor:
    return treadle.arange(math.prod(shape), dtype=treadle.int32, device=like.device).reshape(shape)


def _spread(pooled: Tensor, axes: tuple[int, ...]) -> Tensor:
    return pooled.reshape(*pooled.shape, *[1] * len(axes))


def _first(windows: Tensor, places: Tensor, axes: tuple[int, ...]) -> Tensor:
    """The least of the `places` at which a window has its maximum."""
    # Compiled code shares these maxima with the forward pass.
    reached = (windows == _spread(windows.detach().amax(axes), axes)) | windows.isnan()
    return places.where(reached, _NOWHERE).amin(axes)


def _maximum_vjp(
    result: Tensor, windows: Tensor, places: Tensor, *, axes: tuple[int, ...]
) -> Pullbacks:
    def to_first_maximum(grad: Tensor) -> Tensor:
        first = _first(windows, places, axes)
        return _spread(grad, axes).where(places == _spread(first, axes), 0)

    return [Saving([windows, places], to_first_maximum), None]


@custom_gradient(_maximum_vjp)
def _maximum(windows: Tensor, places: Tensor, *, axes: tuple[int, ...]) -> Tensor:
    return windows.amax(axes)


class _AveragePooling(_Pooling):
    def __call__(
        self,
        input: Tensor,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> Tensor:
        kernel = self._kernel(input, kernel_size, stride, 1)
        if divisor_override == 0:
            raise RuntimeError(f"{kernel.name}: divisor_override must not be zero")
        margins = _margins(input, kernel, padding, ceil_mode)
        axes = tuple(range(-self.axes, 0))
        totals = kernel.slide(input, margins).sum(axes)
        uncounted = [(0, b - a) for a, b in margins] if count_include_pad else margins
        if divisor_override or not any(map(any, uncounted)):
            return mean_of(totals, divisor_override or math.prod(kernel.sizes))
        counted = input.new_ones(input.shape[-self.axes :])
        if count_include_pad:
            counted = with_margins(counted, kernel.margins(padding), value=1)
        return mean_of(totals, kernel.slide(counted, uncounted).sum(axes))


def mean_of(totals: Tensor, count: Tensor | int) -> Tensor:
    """A pool of integers averages to an integer, toward zero."""
    return totals.div(count, rounding_mode=None if totals.dtype.is_floating_point else "trunc")


class _AdaptivePooling(_Pooling):
    """Reduces one axis at a time, from the last, each in as many runs as the output has."""

    def _counts(self, input: Tensor, output_size: OutputSize) -> list[tuple[int, int]]:
        """Each axis, and its number of runs."""
        self._check(input)
        given = (
            list(output_size) if isinstance(output_size, Iterable) else [output_size] * self.axes
        )
        if len(given) != self.axes:
            raise RuntimeError(f"{self.name}: expected {self.axes} sizes, got {output_size}")
        wanted = [old if new is None else new for old, new in zip(input.shape[-self.axes :], given)]
        counts = per_axis(self.name, "output_size", wanted, self.axes)
        return list(enumerate(counts, -self.axes))[::-1]


def _runs(x: Tensor, axis: int, count: int) -> list[Tensor]:
    """Cuts `axis` into two: `count` runs, and the places in each. Unequal runs come one by one."""
    length = x.shape[axis]
    if length % count == 0:
        return [x.unflatten(axis, (count, length // count))]
    bounds = [(i * length // count, -(-(i + 1) * length // count)) for i in range(count)]
    return [x.narrow(axis, start, stop - start).unsqueeze(axis - 1) for start, stop in bounds]


def _joined(parts: list[Tensor], axis: int) -> Tensor:
    return parts[0] if len(parts) == 1 else treadle.cat(parts, axis)


class _AdaptiveAveragePooling(_AdaptivePooling):
    def __call__(self, input: Tensor, output_size: OutputSize) -> Tensor:
        for axis, count in self._counts(input, output_size):
            input = _joined([run.mean(axis) for run in _runs(input, axis, count)], axis)
        return input


class _AdaptiveMaxPooling(_AdaptivePooling):
    def __call__(self, input: Tensor, output_size: OutputSize, return_indices: bool = False) -> Any:
        counts = self._counts(input, output_size)
        maxima, places = input, _numbered(input.shape[-self.axes :], input).expand(input.shape)
        for axis, count in counts:
            runs = [
                (values.movedim(axis, -1), numbers.movedim(axis, -1))
                for values, numbers in zip(_runs(maxima, axis, count), _runs(places, axis, count))
            ]
            maxima = _joined([_maximum(*run, axes=(-1,)) for run in runs], axis)
            places = _joined([_first(*run, axes=(-1,)) for run in runs], axis)
        return (maxima, places.long()) if return_indices else maxima


max_pool1d = as_function(
    _MaxPooling("max_pool", 1),
    """`max_pool2d` over one axis, for an input of `([batch,] channels, length)`.""",
)
max_pool2d = as_function(
    _MaxPooling("max_pool", 2),
    """The maximum of each window of `([batch,] channels, height, width)`.

    `stride` is `kernel_size` by default, and the other sizes are as in `conv2d`. The padding never
    wins. `ceil_mode` keeps a last window that hangs over the edge. With `return_indices`, it also
    returns each maximum's position in its flattened image.

    Examples:
        >>> F.max_pool2d(treadle.tensor([[[1, 2, 5, 0], [3, 4, 6, 0]]]), 2)
        tensor([[[4, 6]]])
    """,
)
max_pool3d = as_function(
    _MaxPooling("max_pool", 3),
    """`max_pool2d` over three axes: `([batch,] channels, depth, height, width)`.""",
)
avg_pool1d = as_function(
    _AveragePooling("avg_pool", 1),
    """`avg_pool2d` over one axis, for an input of `([batch,] channels, length)`.""",
)
avg_pool2d = as_function(
    _AveragePooling("avg_pool", 2),
    """The mean of each window of `([batch,] channels, height, width)`.

    The sizes are as in `max_pool2d`. The padding is zeros, which count towards the mean unless
    `count_include_pad` is false. `divisor_override` divides each sum by that number instead.
    """,
)
avg_pool3d = as_function(
    _AveragePooling("avg_pool", 3),
    """`avg_pool2d` over three axes: `([batch,] channels, depth, height, width)`.""",
)
adaptive_avg_pool1d = as_function(
    _AdaptiveAveragePooling("adaptive_avg_pool", 1),
    """`adaptive_avg_pool2d` over one axis, for an input of `([batch,] channels, length)`.""",
)
adaptive_avg_pool2d = as_function(
    _AdaptiveAveragePooling("adaptive_avg_pool", 2),
    """Shrinks `([batch,] channels, height, width)` to `output_size`, by the mean of each window.

    Along an axis that goes from `n` to `m`, window `i` runs from `floor(i * n / m)` up to
    `ceil((i + 1) * n / m)`. A size of None keeps the input's.
    """,
)
adaptive_avg_pool3d = as_function(
    _AdaptiveAveragePooling("adaptive_avg_pool", 3),
    """`adaptive_avg_pool2d` over three axes: `([batch,] channels, depth, height, width)`.""",
)
adaptive_max_pool1d = as_function(
    _AdaptiveMaxPooling("adaptive_max_pool", 1),
    """`adaptive_max_pool2d` over one axis, for an input of `([batch,] channels, length)`.""",
)
adaptive_max_pool2d = as_function(
    _AdaptiveMaxPooling("adaptive_max_pool", 2),
    """`adaptive_avg_pool2d`, with the maximum of each window in place of its mean.

    With `return_indices`, it also returns each maximum's position in its flattened image.
    """,
)
adaptive_max_pool3d = as_function(
    _AdaptiveMaxPooling("adaptive_max_pool", 3),
    """`adaptive_max_pool2d` over three axes: `([batch,] channels, depth, height, width)`.""",
)
