"""Pooling as modules, over one, two or three spatial axes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar

from treadle import Tensor
from treadle.nn import functional as F
from treadle.nn.functional.checks import Sizes
from treadle.nn.functional.pooling import OutputSize
from treadle.nn.modules.layer import Layer, settings


class _Pool(Layer):
    _pool: ClassVar[Callable[..., Any]]


@settings
class _FixedPool(_Pool):
    kernel_size: Sizes
    stride: Sizes | None = None
    padding: Sizes = 0

    def __post_init__(self) -> None:
        self.stride = self.kernel_size if self.stride is None else self.stride


@settings
class _MaxPool(_FixedPool):
    dilation: Sizes = 1
    return_indices: bool = False
    ceil_mode: bool = False

    def forward(self, input: Tensor) -> Any:
        sizes = self.kernel_size, self.stride, self.padding, self.dilation
        return self._pool(input, *sizes, self.ceil_mode, self.return_indices)


@settings
class _AvgPool(_FixedPool):
    ceil_mode: bool = False
    count_include_pad: bool = True
    divisor_override: int | None = None

    def forward(self, input: Tensor) -> Tensor:
        sizes = self.kernel_size, self.stride, self.padding
        counting = self.ceil_mode, self.count_include_pad, self.divisor_override
        return self._pool(input, *sizes, *counting)


@settings
class _AdaptiveMaxPool(_Pool):
    output_size: OutputSize
    return_indices: bool = False

    def forward(self, input: Tensor) -> Any:
        return self._pool(input, self.output_size, self.return_indices)


@settings
class _AdaptiveAvgPool(_Pool):
    output_size: OutputSize

    def forward(self, input: Tensor) -> Tensor:
        return self._pool(input, self.output_size)


class MaxPool1d(_MaxPool):
    """The maximum of each window of `([batch,] channels, length)`; see `F.max_pool1d`."""

    _pool = staticmethod(F.max_pool1d)


class MaxPool2d(_MaxPool):
    """The maximum of each window of `([batch,] channels, height, width)`; see `F.max_pool2d`.

    Examples:
        >>> nn.MaxPool2d(2)(treadle.zeros(8, 3, 28, 28)).shape
        treadle.Size([8, 3, 14, 14])
    """

    _pool = staticmethod(F.max_pool2d)


class MaxPool3d(_MaxPool):
    """The maximum of each window over the last three axes; see `F.max_pool3d`."""

    _pool = staticmethod(F.max_pool3d)


class AvgPool1d(_AvgPool):
    """The mean of each window of `([batch,] channels, length)`; see `F.avg_pool1d`."""

    _pool = staticmethod(F.avg_pool1d)


class AvgPool2d(_AvgPool):
    """The mean of each window of `([batch,] channels, height, width)`; see `F.avg_pool2d`."""

    _pool = staticmethod(F.avg_pool2d)


class AvgPool3d(_AvgPool):
    """The mean of each window over the last three axes; see `F.avg_pool3d`."""

    _pool = staticmethod(F.avg_pool3d)


class AdaptiveMaxPool1d(_AdaptiveMaxPool):
    """Shrinks the last axis to `output_size` by maxima; see `F.adaptive_max_pool1d`."""

    _pool = staticmethod(F.adaptive_max_pool1d)


class AdaptiveMaxPool2d(_AdaptiveMaxPool):
    """Shrinks the last two axes to `output_size` by maxima; see `F.adaptive_max_pool2d`."""

    _pool = staticmethod(F.adaptive_max_pool2d)


class AdaptiveMaxPool3d(_AdaptiveMaxPool):
    """Shrinks the last three axes to `output_size` by maxima; see `F.adaptive_max_pool3d`."""

    _pool = staticmethod(F.adaptive_max_pool3d)


class AdaptiveAvgPool1d(_AdaptiveAvgPool):
    """Shrinks the last axis to `output_size` by means; see `F.adaptive_avg_pool1d`."""

    _pool = staticmethod(F.adaptive_avg_pool1d)


class AdaptiveAvgPool2d(_AdaptiveAvgPool):
    """Shrinks the last two axes to `output_size` by means; see `F.adaptive_avg_pool2d`."""

    _pool = staticmethod(F.adaptive_avg_pool2d)


class AdaptiveAvgPool3d(_AdaptiveAvgPool):
    """Shrinks the last three axes to `output_size` by means; see `F.adaptive_avg_pool3d`."""

    _pool = staticmethod(F.adaptive_avg_pool3d)
