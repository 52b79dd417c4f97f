"""Convolutions and their transposes, over one, two or three spatial axes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import ClassVar

from treadle import Tensor
from treadle.core.devices import DeviceLike
from treadle.core.dtypes import DType
from treadle.nn import functional as F
from treadle.nn.functional.checks import Sizes, per_axis
from treadle.nn.functional.convolution import (
    convolution_margins,
)
from treadle.nn.functional.padding import with_margins
from treadle.nn.functional.windows import Kernel
from treadle.nn.modules.layer import Layer
from treadle.nn.modules.linear import fill_uniformly
from treadle.nn.parameter import blank


class _ConvNd(Layer):
    axes: ClassVar[int]
    transposed: ClassVar[bool] = False

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: DeviceLike | None = None,
        dtype: DType | None = None,
    ) -> None:
        name = type(self).__name__
        if groups < 1 or in_channels % groups or out_channels % groups:
            raise ValueError(
                f"{name}: {groups} groups must divide {in_channels} and {out_channels} channels"
            )
        modes = ["zeros"] if self.transposed else ["zeros", "reflect", "replicate", "circular"]
        if padding_mode not in modes:
            raise ValueError(f"{name}: padding_mode must be one of {modes}, got {padding_mode!r}")
        kernel = Kernel.of(name, self.axes, kernel_size, stride, dilation)
        try:
            margins = convolution_margins(kernel, padding)
        except RuntimeError as error:
            raise ValueError(*error.args) from None
        self.in_channels, self.out_channels, self.groups = in_channels, out_channels, groups
        self.kernel_size, self.stride, self.dilation = kernel.sizes, kernel.steps, kernel.dilations
        self.padding = padding if isinstance(padding, str) else tuple(n for n, _ in margins)
        self.padding_mode = padding_mode
        first, second = (in_channels, out_channels)[:: 1 if self.transposed else -1]
        self.weight = blank((first, second // groups, *kernel.sizes), device, dtype)
        self.bias = blank((out_channels,), device, dtype) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draws the weight and bias uniformly within `1 / sqrt(weight[0].numel())` of zero."""
        fill_uniformly(math.prod(self.weight.shape[1:]), self.weight, self.bias)

    def _kernel(self) -> Kernel:
        sizes = self.kernel_size, self.stride, self.dilation
        return Kernel.of(type(self).__name__, self.axes, *sizes)


class _Conv(_ConvNd):
    def forward(self, input: Tensor) -> Tensor:
        padding: Sizes | str = self.padding
        if self.padding_mode != "zeros":
            margins = convolution_margins(self._kernel(), padding)
            input, padding = with_margins(input, margins, self.padding_mode), 0
        convolve = (F.conv1d, F.conv2d, F.conv3d)[self.axes - 1]
        return convolve(
            input, self.weight, self.bias, self.stride, padding, self.dilation, self.groups
        )


class _ConvTranspose(_ConvNd):
    transposed = True
    padding: tuple[int, ...]

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes = 0,
        output_padding: Sizes = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Sizes = 1,
        padding_mode: str = "zeros",
        device: DeviceLike | None = None,
        dtype: DType | None = None,
    ) -> None:
        sizes = in_channels, out_channels, kernel_size, stride, padding, dilation
        super().__init__(*sizes, groups, bias, padding_mode, device, dtype)
        name = type(self).__name__
        self.output_padding = per_axis(name, "output_padding", output_padding, self.axes, least=0)

    def forward(self, input: Tensor, output_size: Sequence[int] | None = None) -> Tensor:
        """Applies the layer. `output_size`, if given, decides the output padding."""
        extras = self.output_padding if output_size is None else self._extras(input, output_size)
        convolve = (F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d)[self.axes - 1]
        sizes = self.stride, self.padding, extras
        return convolve(input, self.weight, self.bias, *sizes, self.groups, self.dilation)

    def _extras(self, input: Tensor, output_size: Sequence[int]) -> tuple[int, ...]:
        """The output padding that gives `output_size`."""
        geometry = zip(input.shape[-self.axes :], self.stride, self.padding, self._kernel().spans)
        least = [(length - 1) * step + span - 2 * pad for length, step, pad, span in geometry]
        extras = tuple(wanted - size for wanted, size in zip(output_size[-self.axes :], least))
        if len(output_size) not in (self.axes, input.ndim) or not all(
            0 <= extra < step for extra, step in zip(extras, self.stride)
        ):
            raise ValueError(
                f"{type(self).__name__}: output_size {list(output_size)} must be from {least} "
                f"to less than a stride more, for an input of {list(input.shape)}"
            )
        return extras


class Conv1d(_Conv):
    """`Conv2d` over one axis: from `([batch,] in_channels, length)` to `out_channels` channels."""

    axes = 1


class Conv2d(_Conv):
    """A learned convolution, from `([batch,] in_channels, height, width)` to `out_channels`.

    `weight` is `(out_channels, in_channels // groups, *kernel_size)`. `F.conv2d` explains the
    arguments and gives the output's size. `padding_mode` is `"zeros"`, `"reflect"`, `"replicate"`
    or `"circular"`.

    Examples:
        >>> layer = nn.Conv2d(3, 16, kernel_size=3, stride=2, padding=1)
        >>> layer(treadle.zeros(8, 3, 32, 32)).shape
        treadle.Size([8, 16, 16, 16])
    """

    axes = 2


class Conv3d(_Conv):
    """`Conv2d` over three axes, for inputs of `([batch,] in_channels, depth, height, width)`."""

    axes = 3


class ConvTranspose1d(_ConvTranspose):
    """`ConvTranspose2d` over one axis, for inputs of `([batch,] in_channels, length)`."""

    axes = 1


class ConvTranspose2d(_ConvTranspose):
    """A learned transposed convolution, which enlarges `([batch,] in_channels, height, width)`.

    `weight` is `(in_channels, out_channels // groups, *kernel_size)`. `F.conv_transpose2d` explains
    the arguments and gives the output's size.
    """

    axes = 2


class ConvTranspose3d(_ConvTranspose):
    """`ConvTranspose2d` over three axes: `([batch,] in_channels, depth, height, width)`."""

    axes = 3
