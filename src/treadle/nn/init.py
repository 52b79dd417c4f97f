"""Initial values for parameters. Each function fills a tensor in place, and returns it."""

from __future__ import annotations

import math

import numpy as np

import treadle
from treadle import Generator, Tensor, no_grad
from treadle.core.execution import context

_GAINS = {
    **dict.fromkeys(["linear", "sigmoid", "conv1d", "conv2d", "conv3d"], 1.0),
    **dict.fromkeys(["conv_transpose1d", "conv_transpose2d", "conv_transpose3d"], 1.0),
    "tanh": 5 / 3,
    "relu": math.sqrt(2),
    "selu": 3 / 4,
}


def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    """The factor on the weights' scale that makes up for the nonlinearity that follows them.

    It is `sqrt(2)` for `"relu"`, 5/3 for `"tanh"`, 3/4 for `"selu"`, and 1 for `"sigmoid"`,
    `"linear"` and the convolutions. For `"leaky_relu"` it is `sqrt(2 / (1 + param**2))`, where
    `param` is the slope.
    """
    if nonlinearity == "leaky_relu":
        return math.sqrt(2 / (1 + (0.01 if param is None else param) ** 2))
    if nonlinearity not in _GAINS:
        raise ValueError(f"calculate_gain: unsupported nonlinearity {nonlinearity!r}")
    return _GAINS[nonlinearity]


def _calculate_fan_in_and_fan_out(tensor: Tensor) -> tuple[int, int]:
    """How many inputs feed each output of a weight, and the reverse. Scripts call it by name."""
    if tensor.ndim < 2:
        raise ValueError(f"fans need a tensor of at least 2 axes, got shape {list(tensor.shape)}")
    outputs, inputs, *kernel = tensor.shape
    return inputs * math.prod(kernel), outputs * math.prod(kernel)


@no_grad()
def constant_(tensor: Tensor, val: float) -> Tensor:
    """Fills the tensor with `val`."""
    return tensor.fill_(val)


def zeros_(tensor: Tensor) -> Tensor:
    """Fills the tensor with 0."""
    return constant_(tensor, 0)


def ones_(tensor: Tensor) -> Tensor:
    """Fills the tensor with 1."""
    return constant_(tensor, 1)


@no_grad()
def eye_(tensor: Tensor) -> Tensor:
    """Fills a matrix with 1 on its diagonal and 0 elsewhere."""
    if tensor.ndim != 2:
        raise ValueError(f"eye_: expected a matrix, got shape {list(tensor.shape)}")
    return tensor.copy_(treadle.eye(*tensor.shape))


@no_grad()
def uniform_(
    tensor: Tensor, a: float = 0.0, b: float = 1.0, generator: Generator | None = None
) -> Tensor:
    """Fills the tensor with uniform draws from `a` to `b`."""
    return tensor.uniform_(a, b, generator=generator)


@no_grad()
def normal_(
    tensor: Tensor, mean: float = 0.0, std: float = 1.0, generator: Generator | None = None
) -> Tensor:
    """Fills the tensor with normal draws."""
    return tensor.normal_(mean, std, generator=generator)


@no_grad()
def trunc_normal_(
    tensor: Tensor,
    mean: float = 0.0,
    std: float = 1.0,
    a: float = -2.0,
    b: float = 2.0,
    generator: Generator | None = None,
) -> Tensor:
    """Fills the tensor with normal draws that are restricted to lie between `a` and `b`."""
    if not (std > 0 and a <= b):
        raise ValueError(f"trunc_normal_: expected std > 0 and a <= b, got {std}, {a} and {b}")
    # Inverts the distribution function, in the lower tail, where probabilities keep their digits.
    side = -1 if a + b > 2 * mean else 1
    low, high = sorted(math.erfc(side * (mean - x) / std / math.sqrt(2)) / 2 for x in (a, b))
    if high == 0:
        raise ValueError(f"trunc_normal_: [{a}, {b}] is too far from the mean to draw from")
    draws = treadle.rand(tensor.shape, dtype=treadle.float64, generator=generator)
    return tensor.copy_((mean + side * std * _quantile(low + (high - low) * draws)).clamp(a, b))


def _quantile(probabilities: Tensor) -> Tensor:
    from statistics import NormalDist  # It is slow to import, and seldom needed.

    inside = context.executor.read(probabilities, "trunc_normal_").clip(math.ulp(0), 1 - 2**-53)
    return treadle.from_numpy(np.vectorize(NormalDist().inv_cdf, [np.float64])(inside))


def _xavier_std(tensor: Tensor, gain: float) -> float:
    return gain * math.sqrt(2 / max(sum(_calculate_fan_in_and_fan_out(tensor)), 1))


def xavier_uniform_(
    tensor: Tensor, gain: float = 1.0, generator: Generator | None = None
) -> Tensor:
    """Fills a weight with uniform draws within `gain * sqrt(6 / (fan_in + fan_out))` of zero.

    For a weight of shape `(outputs, inputs, *kernel)`, `fan_in` is `inputs * prod(kernel)` and
    `fan_out` is `outputs * prod(kernel)`.
    """
    bound = math.sqrt(3) * _xavier_std(tensor, gain)
    return uniform_(tensor, -bound, bound, generator)


def xavier_normal_(tensor: Tensor, gain: float = 1.0, generator: Generator | None = None) -> Tensor:
    """Fills a weight with normal draws of deviation `gain * sqrt(2 / (fan_in + fan_out))`."""
    return normal_(tensor, 0, _xavier_std(tensor, gain), generator)


def _kaiming_std(tensor: Tensor, slope: float, mode: str, nonlinearity: str) -> float:
    fans = dict(zip(("fan_in", "fan_out"), _calculate_fan_in_and_fan_out(tensor)))
    if mode.lower() not in fans:
        raise ValueError(f"mode must be 'fan_in' or 'fan_out', got {mode!r}")
    return calculate_gain(nonlinearity, slope) / math.sqrt(max(fans[mode.lower()], 1))


def kaiming_uniform_(
    tensor: Tensor,
    a: float = 0,
    mode: str = "fan_in",
    nonlinearity: str = "leaky_relu",
    generator: Generator | None = None,
) -> Tensor:
    """Fills a weight with uniform draws within `gain * sqrt(3 / fan)` of zero.

    The gain is `calculate_gain(nonlinearity, a)`. `mode="fan_in"` keeps the scale of activations
    from layer to layer, and `"fan_out"` that of gradients.
    """
    bound = math.sqrt(3) * _kaiming_std(tensor, a, mode, nonlinearity)
    return uniform_(tensor, -bound, bound, generator)


def kaiming_normal_(
    tensor: Tensor,
    a: float = 0,
    mode: str = "fan_in",
    nonlinearity: str = "leaky_relu",
    generator: Generator | None = None,
) -> Tensor:
    """Fills a weight with normal draws of deviation `gain / sqrt(fan)`; see `kaiming_uniform_`."""
    return normal_(tensor, 0, _kaiming_std(tensor, a, mode, nonlinearity), generator)


@no_grad()
def orthogonal_(tensor: Tensor, gain: float = 1, generator: Generator | None = None) -> Tensor:
    """Fills a weight with a random orthogonal matrix, times `gain`.

    The axes after the first count as one. Its rows or its columns are orthonormal, whichever are
    fewer.
    """
    if tensor.ndim < 2:
        raise ValueError(f"orthogonal_: expected at least 2 axes, got shape {list(tensor.shape)}")
    rows, columns = tensor.shape[0], math.prod(tensor.shape[1:])
    tall = max(rows, columns), min(rows, columns)
    draws = treadle.randn(tall, dtype=treadle.float64, generator=generator)
    q, r = np.linalg.qr(context.executor.read(draws, "orthogonal_"))
    q *= gain * np.sign(np.diagonal(r))  # These signs make every such matrix equally likely.
    return tensor.copy_(treadle.from_numpy(q.T if rows < columns else q).reshape(tensor.shape))
