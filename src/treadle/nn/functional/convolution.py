"""Convolution is windows, then a contraction. Its transpose is a contraction, then an overlay."""

from __future__ import annotations

from treadle import Tensor
from treadle.core.dispatch import apply
from treadle.core.primitives import Contract
from treadle.nn.functional.checks import Sizes, check_same_dtype, check_spatial, mismatch, per_axis
from treadle.nn.functional.padding import Margins, with_margins
from treadle.nn.functional.spatial import Spatial, as_function
from treadle.nn.functional.windows import Kernel


class _Convolution(Spatial):
    def __call__(
        self,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
    ) -> Tensor:
        name, axes = self.name, self.axes
        _check(name, axes, input, weight, bias, groups, transposed=False)
        kernel = Kernel.of(name, axes, weight.shape[2:], stride, dilation)
        windows = kernel.slide(input, convolution_margins(kernel, padding))
        return _add_bias(_contract(windows, weight, groups, transposed=False), bias, axes)


class _TransposedConvolution(Spatial):
    def __call__(
        self,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Sizes = 1,
        padding: Sizes = 0,
        output_padding: Sizes = 0,
        groups: int = 1,
        dilation: Sizes = 1,
    ) -> Tensor:
        name, axes = self.name, self.axes
        _check(name, axes, input, weight, bias, groups, transposed=True)
        kernel = Kernel.of(name, axes, weight.shape[2:], stride, dilation)
        extras = per_axis(name, "output_padding", output_padding, axes, least=0)
        if any(n >= max(limits) for n, *limits in zip(extras, kernel.steps, kernel.dilations)):
            raise RuntimeError(f"{name}: output_padding must be less than stride or dilation")
        full = kernel.overlay(_contract(input, weight, groups, transposed=True))
        full = with_margins(full, [(0, extra) for extra in extras])
        cuts = per_axis(name, "padding", padding, axes, least=0)
        if any(size <= 2 * cut for size, cut in zip(full.shape[-axes:], cuts)):
            rule = f"a padding of {padding} leaves no output"
            raise RuntimeError(mismatch(name, rule, input=input, weight=weight))
        output = with_margins(full, [(-cut, -cut) for cut in cuts])
        return _add_bias(output, bias, axes).contiguous()


conv1d = as_function(
    _Convolution("conv", 1),
    """`conv2d` over one axis, for an input of `([batch,] inputs, length)`.""",
)
conv2d = as_function(
    _Convolution("conv", 2),
    """Slides filters over an image, and sums their products with each window of it.

    `input` is `([batch,] inputs, height, width)`, `weight` is
    `(outputs, inputs // groups, *kernel)` and `bias` is `(outputs,)`. The result has `outputs`
    channels, and along each axis this size:

        (size + 2 * padding - dilation * (kernel - 1) - 1) // stride + 1

    `stride`, `padding` and `dilation` are each one integer, or one for each axis.

    - `stride` is the step from one window to the next.
    - `padding` is the number of zeros added on each side. `"same"` keeps the size, and `"valid"`
      adds none.
    - `dilation` is the step between the elements of one window.
    - `groups` cuts the channels into that many parts, which are convolved separately.

    Examples:
        >>> F.conv2d(treadle.ones(1, 3, 3), treadle.ones(1, 1, 2, 2))
        tensor([[[4., 4.],
                 [4., 4.]]])
    """,
)
conv3d = as_function(
    _Convolution("conv", 3),
    """`conv2d` over three axes, for an input of `([batch,] inputs, depth, height, width)`.""",
)
conv_transpose1d = as_function(
    _TransposedConvolution("conv_transpose", 1),
    """`conv_transpose2d` over one axis, for an input of `([batch,] inputs, length)`.""",
)
conv_transpose2d = as_function(
    _TransposedConvolution("conv_transpose", 2),
    """Adds a copy of the filters, scaled by each input pixel, into a larger image.

    It is the gradient of `conv2d` with respect to its input. `input` is
    `([batch,] inputs, height, width)`, and `weight` is `(inputs, outputs // groups, *kernel)`. The
    result has `outputs` channels, and along each axis this size:

        (size - 1) * stride - 2 * padding + dilation * (kernel - 1) + output_padding + 1

    So `padding` crops both sides, and `output_padding` extends the far one.
    """,
)
conv_transpose3d = as_function(
    _TransposedConvolution("conv_transpose", 3),
    """`conv_transpose2d` over three axes: `([batch,] inputs, depth, height, width)`.""",
)


def convolution_margins(kernel: Kernel, padding: Sizes | str) -> Margins:
    if not isinstance(padding, str):
        return kernel.margins(padding)
    if padding == "valid":
        return kernel.margins(0)
    if padding != "same":
        raise RuntimeError(f"{kernel.name}: padding must be 'same' or 'valid', got {padding!r}")
    if max(kernel.steps) > 1:
        raise RuntimeError(f"{kernel.name}: padding='same' needs a stride of 1")
    return [((span - 1) // 2, span // 2) for span in kernel.spans]


def _check(
    name: str,
    axes: int,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    groups: int,
    transposed: bool,
) -> None:
    check_same_dtype(name, input=input, weight=weight, bias=bias)
    check_spatial(name, input, axes)
    if weight.ndim != axes + 2 or groups < 1 or weight.shape[0] % groups:
        rule = f"the weight must have {axes + 2} axes, the first divisible into {groups} groups"
        raise RuntimeError(mismatch(name, rule, input=input, weight=weight))
    channels = weight.shape[0], weight.shape[1] * groups
    inputs, outputs = channels if transposed else channels[::-1]
    if input.shape[-axes - 1] != inputs:
        rule = f"expected {inputs} input channels"
        raise RuntimeError(mismatch(name, rule, input=input, weight=weight))
    if bias is not None and bias.shape != (outputs,):
        rule = f"expected a bias for each of {outputs} output channels"
        raise RuntimeError(mismatch(name, rule, weight=weight, bias=bias))


def _contract(x: Tensor, weight: Tensor, groups: int, transposed: bool) -> Tensor:
    """Maps windows to pixels through `weight`, or if `transposed`, pixels to windows."""
    axes = weight.ndim - 2
    channel_axis = x.ndim - 1 - (axes if transposed else 2 * axes)
    batch, group = (0,) * channel_axis, (1,) * (groups > 1)
    pixel_channel, window_channel = 2, 3
    positions, places = range(4, 4 + axes), range(4 + axes, 4 + 2 * axes)
    pixels = (*batch, *group, pixel_channel, *positions)
    windows = (*batch, *group, window_channel, *positions, *places)
    filters = (*group, pixel_channel, window_channel, *places)
    source, result = (pixels, windows) if transposed else (windows, pixels)
    contract = Contract(source, filters, result)
    if groups == 1:
        return apply(contract, x, weight)
    x = x.unflatten(channel_axis, (groups, x.shape[channel_axis] // groups))
    weight = weight.unflatten(0, (groups, weight.shape[0] // groups))
    return apply(contract, x, weight).flatten(channel_axis, channel_axis + 1)


def _add_bias(output: Tensor, bias: Tensor | None, axes: int) -> Tensor:
    return output if bias is None else output + bias.reshape(*bias.shape, *[1] * axes)
