"""Layers that scale their input by its own statistics, and differ in the axes they take them on."""

from __future__ import annotations

import math
from collections.abc import Iterable

import numpy as np

from treadle import Tensor, no_grad
from treadle.core.dispatch import custom_gradient
from treadle.core.functions.arguments import check_floating
from treadle.core.primitives import Pullbacks, Saving
from treadle.core.recording import recorded, with_routines
from treadle.nn.functional.checks import Sizes, check_same_dtype, mismatch
from treadle.nn.functional.pooling import mean_of
from treadle.nn.functional.windows import Kernel

Axes = tuple[int, ...]


def _moments(x: Tensor, axes: Axes) -> tuple[Tensor, Tensor, Tensor]:
    """The mean, `x` less that, and the biased variance. A variance in one pass would cancel."""
    mean = x.mean(axes, keepdim=True)
    centred = x - mean
    return mean, centred, (centred * centred).mean(axes, keepdim=True)


def _standardize_vjp(result: Tensor, x: Tensor, *, axes: Axes, eps: float) -> Pullbacks:
    return [Saving([x], lambda grad: _without_shift_and_scale(grad, x, axes, eps))]


@with_routines
def _without_shift_and_scale(grad: Tensor, x: Tensor, axes: Axes, eps: float) -> Tensor:
    # The same expressions as in the forward pass, so that compiled code shares them.
    standard, scale = _standard_and_scale(x, axes, eps)
    along_standard = (grad * standard).mean(axes, keepdim=True)
    return (grad - grad.mean(axes, keepdim=True) - standard * along_standard) * scale


def _standard_and_scale(x: Tensor, axes: Axes, eps: float) -> tuple[Tensor, Tensor]:
    _, centred, variance = _moments(x, axes)
    scale = (variance + eps).rsqrt()
    return centred * scale, scale


@custom_gradient(_standardize_vjp)
def _standardize(x: Tensor, *, axes: Axes, eps: float) -> Tensor:
    return _standard_and_scale(x, axes, eps)[0]


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _check(name: str, input: Tensor, shape: tuple[int, ...], **others: Tensor | None) -> None:
    check_same_dtype(name, input=input, **others)
    check_floating(name, input)
    for role, other in others.items():
        if other is not None and other.shape != shape:
            rule = f"{role} must have shape {list(shape)}"
            raise RuntimeError(mismatch(name, rule, input=input, **{role: other}))


def _last_axes(name: str, input: Tensor, normalized_shape: Sizes, **others: Tensor | None) -> Axes:
    shape = as_shape(normalized_shape)
    if not shape or input.shape[-len(shape) :] != shape:
        raise RuntimeError(mismatch(name, f"the last axes must be {list(shape)}", input=input))
    _check(name, input, shape, **others)
    return tuple(range(-len(shape), 0))


def as_shape(sizes: Sizes) -> tuple[int, ...]:
    return tuple(sizes) if isinstance(sizes, Iterable) else (sizes,)


@recorded()
def layer_norm(
    input: Tensor,
    normalized_shape: Sizes,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """`(x - mean) / sqrt(variance + eps) * weight + bias`, over each sample's last axes.

    `normalized_shape` gives their sizes, and is the shape of `weight` and `bias`.
    """
    axes = _last_axes("layer_norm", input, normalized_shape, weight=weight, bias=bias)
    return _affine(_standardize(input, axes=axes, eps=eps), weight, bias)


@recorded()
def rms_norm(
    input: Tensor, normalized_shape: Sizes, weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    """`x / sqrt(mean(x**2) + eps) * weight`, over last axes of the sizes `normalized_shape`.

    By default `eps` is the dtype's `finfo(...).eps`.
    """
    axes = _last_axes("rms_norm", input, normalized_shape, weight=weight)
    eps = float(np.finfo(input.dtype.numpy).eps) if eps is None else eps
    return _affine(input * (input.square().mean(axes, keepdim=True) + eps).rsqrt(), weight, None)


def _check_channels(name: str, input: Tensor, **vectors: Tensor | None) -> None:
    if input.ndim < 2:
        raise RuntimeError(mismatch(name, "expected shape (batch, channels, ...)", input=input))
    _check(name, input, (input.shape[1],), **vectors)


def _by_channel(vector: Tensor, x: Tensor) -> Tensor:
    return vector.reshape(*vector.shape, *[1] * (x.ndim - 2))


def _channel_affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    weight, bias = (None if vector is None else _by_channel(vector, x) for vector in (weight, bias))
    return _affine(x, weight, bias)


@recorded()
def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Gives each group of a sample's channels a mean of 0 and a variance of 1.

    `input` is `(batch, channels, ...)`. `weight` and `bias` then scale and shift each channel.
    """
    _check_channels("group_norm", input, weight=weight, bias=bias)
    if num_groups < 1 or input.shape[1] % num_groups:
        rule = f"the channels must divide into {num_groups} groups"
        raise RuntimeError(mismatch("group_norm", rule, input=input))
    groups = input.unflatten(1, (num_groups, input.shape[1] // num_groups))
    standard = _standardize(groups, axes=tuple(range(2, groups.ndim)), eps=eps)
    return _channel_affine(standard.flatten(1, 2), weight, bias)


@recorded()
def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float | Tensor = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """`(x - mean) / sqrt(variance + eps) * weight + bias`, for each channel.

    `input` is `(batch, channels, ...)`. If `training`, it uses the batch's mean and variance, and
    moves the running ones the fraction `momentum` of the way towards them, in place. Otherwise it
    uses the running ones.
    """
    if input.shape == (0,):  # An empty batch, with no axis of channels to check.
        return input.clone()
    _check_channels("batch_norm", input, weight=weight, bias=bias)
    axes = (0, *range(2, input.ndim)) if training else None
    standard = _track("batch_norm", input, running_mean, running_var, axes, momentum, eps)
    return _channel_affine(standard, weight, bias)


@recorded()
def instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """`batch_norm`, with the mean and variance of each sample's channel by itself."""
    _check_channels("instance_norm", input, weight=weight, bias=bias)
    axes = tuple(range(2, input.ndim)) if use_input_stats else None
    standard = _track("instance_norm", input, running_mean, running_var, axes, momentum, eps)
    return _channel_affine(standard, weight, bias)


def _track(
    name: str,
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    axes: Axes | None,
    momentum: float | Tensor,
    eps: float,
) -> Tensor:
    """Standardises over `axes` and updates the running statistics, or without axes uses those."""
    _check_channels(name, input, running_mean=running_mean, running_var=running_var)
    if eps < 0:
        raise ValueError(f"{name}: eps must not be negative, got {eps}")
    if axes is None:
        if running_mean is None or running_var is None:
            raise RuntimeError(f"{name}: evaluation needs running_mean and running_var")
        # Later training updates the statistics in place, so the gradient must not hold them.
        scale = (running_var.detach() + eps).rsqrt()
        return (input - _by_channel(running_mean.detach(), input)) * _by_channel(scale, input)

    count = math.prod(input.shape[axis] for axis in axes)
    if count == 1:
        rule = "expected more than 1 value per channel when training"
        raise ValueError(mismatch(name, rule, input=input))
    if (running_mean is None) != (running_var is None):
        raise ValueError(f"{name}: give both running_mean and running_var, or neither")
    if running_mean is not None and running_var is not None and input.numel():
        with no_grad():
            mean, _, variance = _moments(input, axes)
            unbiased = variance * (count / (count - 1))
            for running, latest in ((running_mean, mean), (running_var, unbiased)):
                running.copy_((1 - momentum) * running + momentum * latest.mean(0).flatten())
    return _standardize(input, axes=axes, eps=eps)


@recorded()
def local_response_norm(
    input: Tensor, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0
) -> Tensor:
    """`x / (k + alpha * mean(x**2)) ** beta`, with the mean over `size` neighbouring channels."""
    name = "local_response_norm"
    if input.ndim < 3:
        raise ValueError(mismatch(name, "expected at least 3 axes", input=input))
    if input.numel() == 0:
        return input
    squares = input.square().movedim(1, -1)
    neighbours = Kernel.of(name, 1, size, 1, 1).slide(squares, [(size // 2, (size - 1) // 2)])
    return input / (mean_of(neighbours.sum(-1), size).movedim(-1, 1) * alpha + k) ** beta
