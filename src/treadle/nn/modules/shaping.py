"""Modules that rearrange, resize or pad their input."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar

from treadle import Tensor
from treadle.nn import functional as F
from treadle.nn.functional.checks import Sizes
from treadle.nn.functional.resampling import Factors
from treadle.nn.modules.layer import Layer, settings


@settings
class Flatten(Layer):
    """Merges the axes from `start_dim` to `end_dim`: by default, all but the batch axis."""

    start_dim: int = 1
    end_dim: int = -1

    def forward(self, input: Tensor) -> Tensor:
        return input.flatten(self.start_dim, self.end_dim)


@settings
class Unflatten(Layer):
    """Splits axis `dim` into axes of the sizes `unflattened_size`."""

    dim: int
    unflattened_size: Sequence[int]

    def forward(self, input: Tensor) -> Tensor:
        return input.unflatten(self.dim, self.unflattened_size)


@settings
class Unfold(Layer):
    """Lays each sliding window of an image out as a column; see `F.unfold`."""

    kernel_size: Sizes
    dilation: Sizes = 1
    padding: Sizes = 0
    stride: Sizes = 1

    def forward(self, input: Tensor) -> Tensor:
        return F.unfold(input, self.kernel_size, self.dilation, self.padding, self.stride)


@settings
class Upsample(Layer):
    """Resizes the axes after the batch and the channels; see `F.interpolate`."""

    size: Sizes | None = None
    scale_factor: Factors | None = None
    mode: str = "nearest"
    align_corners: bool | None = None
    recompute_scale_factor: bool | None = None

    def forward(self, input: Tensor) -> Tensor:
        options = self.mode, self.align_corners, self.recompute_scale_factor
        return F.interpolate(input, self.size, self.scale_factor, *options)


class _Pad(Layer):
    axes: ClassVar[int]
    mode: ClassVar[str] = "constant"
    value: float = 0

    def __init__(self, padding: Sizes) -> None:
        self.padding = (
            tuple(padding) if isinstance(padding, Sequence) else (padding,) * 2 * self.axes
        )

    def forward(self, input: Tensor) -> Tensor:
        return F.pad(input, self.padding, self.mode, self.value)


class _ConstantPad(_Pad):
    def __init__(self, padding: Sizes, value: float) -> None:
        super().__init__(padding)
        self.value = value


class ConstantPad1d(_ConstantPad):
    """Pads the last axis with `value`, by one width or by `(left, right)`."""

    axes = 1


class ConstantPad2d(_ConstantPad):
    """Pads the last two axes with `value`, by one width or by `(left, right, top, bottom)`."""

    axes = 2


class ConstantPad3d(_ConstantPad):
    """Pads the last three axes with `value`, by one width or by six in the order of `F.pad`."""

    axes = 3


class ZeroPad1d(_Pad):
    """Pads the last axis with zeros, by one width or by `(left, right)`."""

    axes = 1


class ZeroPad2d(_Pad):
    """Pads the last two axes with zeros, by one width or by `(left, right, top, bottom)`."""

    axes = 2


class ZeroPad3d(_Pad):
    """Pads the last three axes with zeros, by one width or by six in the order of `F.pad`."""

    axes = 3


class ReflectionPad1d(_Pad):
    """Pads the last axis with its mirror image: by 2, `abc` becomes `cbabcba`."""

    axes, mode = 1, "reflect"


class ReflectionPad2d(_Pad):
    """`ReflectionPad1d` for the last two axes, with widths in the order of `F.pad`."""

    axes, mode = 2, "reflect"


class ReflectionPad3d(_Pad):
    """`ReflectionPad1d` for the last three axes, with widths in the order of `F.pad`."""

    axes, mode = 3, "reflect"


class ReplicationPad1d(_Pad):
    """Pads the last axis by repeating its ends: by 2, `abc` becomes `aaabccc`."""

    axes, mode = 1, "replicate"


class ReplicationPad2d(_Pad):
    """`ReplicationPad1d` for the last two axes, with widths in the order of `F.pad`."""

    axes, mode = 2, "replicate"


class ReplicationPad3d(_Pad):
    """`ReplicationPad1d` for the last three axes, with widths in the order of `F.pad`."""

    axes, mode = 3, "replicate"


class CircularPad1d(_Pad):
    """Pads the last axis by wrapping around: by 2, `abc` becomes `bcabcab`."""

    axes, mode = 1, "circular"


class CircularPad2d(_Pad):
    """`CircularPad1d` for the last two axes, with widths in the order of `F.pad`."""

    axes, mode = 2, "circular"


class CircularPad3d(_Pad):
    """`CircularPad1d` for the last three axes, with widths in the order of `F.pad`."""

    axes, mode = 3, "circular"
