"""Pooling is windows, then a reduction over each."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import treadle
from treadle import Tensor
from treadle.core.dispatch import custom_gradient
from treadle.core.functions.arguments import check_floating
from treadle.core.primitives import Combine, Pullbacks
from treadle.nn.functional.checks import Sizes, check_spatial, mismatch, per_axis
from treadle.nn.functional.padding import Margins, with_margins
from treadle.nn.functional.windows import Kernel

# A size for every spatial axis or one for each, where None keeps the input's.
OutputSize = int | Sequence[int | None] | None

_NOWHERE = 2**31 - 1  # After every place in an image.


class _Pooling:
    """A function that exists for one, two and three spatial axes."""

    def __init__(self, name: str, axes: int) -> None:
        self.axes = axes
        self.__name__ = f"{name}{axes}d"

    def _kernel(self, input: Tensor, size: Sizes, stride: Sizes | None, dilation: Sizes) -> Kernel:
        check_spatial(self.__name__, input, self.axes)
        stride = size if stride is None or stride in ((), []) else stride
        return Kernel.of(self.__name__, self.axes, size, stride, dilation)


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
        """The maxima, and with `return_indices` the place of each in its flattened image."""
        kernel = self._kernel(input, kernel_size, stride, dilation)
        margins = _margins(input, kernel, padding, ceil_mode)
        windows = kernel.slide(input, margins, Combine.MAX.identity(input.dtype.numpy))
        if return_indices or any(map(any, margins)):
            places = kernel.slide(_numbered(input.shape[-self.axes :]), margins, _NOWHERE)
        else:
            places = _numbered(kernel.sizes)
        axes = tuple(range(-self.axes, 0))
        maxima = _maximum(windows, places, axes=axes)
        return (maxima, _first(windows, maxima, places, axes).long()) if return_indices else maxima


def _numbered(shape: Sequence[int]) -> Tensor:
    return treadle.arange(math.prod(shape), dtype=treadle.int32).reshape(shape)


def _spread(pooled: Tensor, axes: tuple[int, ...]) -> Tensor:
    return pooled.reshape(*pooled.shape, *[1] * len(axes))


def _first(windows: Tensor, maxima: Tensor, places: Tensor, axes: tuple[int, ...]) -> Tensor:
    reached = (windows == _spread(maxima, axes)) | windows.isnan()
    return places.where(reached, _NOWHERE).amin(axes)


def _maximum_vjp(
    result: Tensor, windows: Tensor, places: Tensor, *, axes: tuple[int, ...]
) -> Pullbacks:
    # It finds the maxima again, so that the result may be edited in place. Compiled, that is free.
    def to_first_maximum(grad: Tensor) -> Tensor:
        first = _first(windows, windows.detach().amax(axes), places, axes)
        return _spread(grad, axes).where(places == _spread(first, axes), 0)

    return [to_first_maximum, None]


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
        check_floating(kernel.name, input)
        if divisor_override == 0:
            raise RuntimeError(f"{kernel.name}: divisor_override must not be zero")
        margins = _margins(input, kernel, padding, ceil_mode)
        axes = tuple(range(-self.axes, 0))
        totals = kernel.slide(input, margins).sum(axes)
        uncounted = [(0, b - a) for a, b in margins] if count_include_pad else margins
        if divisor_override or not any(map(any, uncounted)):
            return totals / (divisor_override or math.prod(kernel.sizes))
        counted = input.new_ones(input.shape[-self.axes :])
        if count_include_pad:
            counted = with_margins(counted, kernel.margins(padding), value=1)
        return totals / kernel.slide(counted, uncounted).sum(axes)


class _AdaptivePooling(_Pooling):
    def _pool(
        self, x: Tensor, output_size: OutputSize, reduce: Callable[[Tensor, int], Tensor]
    ) -> Tensor:
        """Reduces one axis at a time, each in as many nearly equal runs as the output has."""
        name = self.__name__
        check_spatial(name, x, self.axes)
        lengths = x.shape[-self.axes :]
        wanted = (
            list(output_size) if isinstance(output_size, Iterable) else [output_size] * self.axes
        )
        if len(wanted) != self.axes or 0 in lengths:
            raise RuntimeError(mismatch(name, f"cannot pool to size {output_size}", input=x))
        wanted_sizes = [length if size is None else size for size, length in zip(wanted, lengths)]
        counts = per_axis(name, "output_size", wanted_sizes, self.axes)
        for axis in range(-1, -self.axes - 1, -1):
            length, count = lengths[axis], counts[axis]
            if length % count == 0:
                x = reduce(x.unflatten(axis, (count, length // count)), axis)
                continue
            bounds = [(i * length // count, -(-(i + 1) * length // count)) for i in range(count)]
            runs = [x.narrow(axis, start, stop - start) for start, stop in bounds]
            x = treadle.stack([reduce(run, axis) for run in runs], axis)
        return x


class _AdaptiveAveragePooling(_AdaptivePooling):
    def __call__(self, input: Tensor, output_size: OutputSize) -> Tensor:
        return self._pool(input, output_size, lambda x, axis: x.mean(axis))


class _AdaptiveMaxPooling(_AdaptivePooling):
    def __call__(
        self, input: Tensor, output_size: OutputSize, return_indices: bool = False
    ) -> Tensor:
        if return_indices:
            raise NotImplementedError(f"{self.__name__}: return_indices is not supported")
        return self._pool(input, output_size, lambda x, axis: x.max(axis).values)


max_pool1d, max_pool2d, max_pool3d = (_MaxPooling("max_pool", axes) for axes in (1, 2, 3))
avg_pool1d, avg_pool2d, avg_pool3d = (_AveragePooling("avg_pool", axes) for axes in (1, 2, 3))
adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d = (
    _AdaptiveAveragePooling("adaptive_avg_pool", axes) for axes in (1, 2, 3)
)
adaptive_max_pool1d, adaptive_max_pool2d, adaptive_max_pool3d = (
    _AdaptiveMaxPooling("adaptive_max_pool", axes) for axes in (1, 2, 3)
)
