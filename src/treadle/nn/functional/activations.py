"""Elementwise nonlinearities. Each takes PyTorch's slope at its kinks, and keeps NaN."""

from __future__ import annotations

import math

import treadle
from treadle import Tensor
from treadle.core.dispatch import custom_gradient
from treadle.core.dtypes import DType
from treadle.core.execution import context
from treadle.core.functions.arguments import check_floating
from treadle.core.mutation import in_place
from treadle.core.primitives import Pullbacks, Saving
from treadle.core.recording import recorded
from treadle.nn.functional.checks import check_same_dtype, mismatch


@recorded()
def relu(input: Tensor, inplace: bool = False) -> Tensor:
    """`max(x, 0)` for each element. Its gradient at zero is zero.

    Examples:
        >>> F.relu(treadle.tensor([-1.0, 2.0]))
        tensor([0., 2.])
    """
    return input.relu_() if inplace else input.relu()


@recorded()
def leaky_relu(input: Tensor, negative_slope: float = 0.01, inplace: bool = False) -> Tensor:
    """`x` where it is positive, and `negative_slope * x` elsewhere."""
    if inplace:
        return leaky_relu_(input, negative_slope)
    return input.where(input > 0, input * negative_slope)


@recorded()
def prelu(input: Tensor, weight: Tensor) -> Tensor:
    """`x` where it is positive, and `weight * x` elsewhere.

    `weight` has one slope, or one for each channel on axis 1.
    """
    check_same_dtype("prelu", input=input, weight=weight)
    channels = input.shape[1] if input.ndim > 1 else 1
    if weight.ndim > 1 or weight.numel() not in (1, channels):
        rule = "expected one slope, or one for each channel"
        raise RuntimeError(mismatch("prelu", rule, input=input, weight=weight))
    slopes = weight.reshape([weight.numel(), *[1] * (input.ndim - 2)] if input.ndim > 1 else [])
    return input.where(input > 0, input * slopes)


@recorded()
def hardtanh(
    input: Tensor, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False
) -> Tensor:
    """`clamp(x, min_val, max_val)`, but with no gradient at the bounds themselves."""
    if min_val > max_val:
        raise ValueError(f"hardtanh: min_val {min_val} is greater than max_val {max_val}")
    if inplace:
        return hardtanh_(input, min_val, max_val)
    if not input.dtype.is_floating_point:
        return input.clamp(int(min_val), int(max_val))
    return _hardtanh(input, low=min_val, high=max_val)


def _hardtanh_vjp(result: Tensor, x: Tensor, *, low: float, high: float) -> Pullbacks:
    return [Saving([x], lambda grad: grad.masked_fill((x <= low) | (x >= high), 0))]


@custom_gradient(_hardtanh_vjp)
def _hardtanh(x: Tensor, *, low: float, high: float) -> Tensor:
    return x.clamp(low, high)


@recorded()
def relu6(input: Tensor, inplace: bool = False) -> Tensor:
    """`clamp(x, 0, 6)` for each element."""
    return hardtanh(input, 0, 6, inplace)


@recorded()
def hardsigmoid(input: Tensor, inplace: bool = False) -> Tensor:
    """`clamp(x / 6 + 1 / 2, 0, 1)`, a sigmoid made of straight lines."""
    return _hardsigmoid_(input) if inplace else relu6(input + 3) / 6


@recorded()
def hardswish(input: Tensor, inplace: bool = False) -> Tensor:
    """`x * hardsigmoid(x)` for each element."""
    return _hardswish_(input) if inplace else input * hardsigmoid(input)


@recorded()
def elu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    """`x` where it is positive, and `alpha * (exp(x) - 1)` elsewhere."""
    if inplace:
        return elu_(input, alpha)
    positive = input > 0
    # Masking first keeps an overflow in the unused branch out of the gradient.
    return input.where(positive, alpha * input.masked_fill(positive, 0).expm1())


@recorded()
def celu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    """`x` where it is positive, and `alpha * (exp(x / alpha) - 1)` elsewhere."""
    if inplace:
        return celu_(input, alpha)
    positive = input > 0
    return input.where(positive, alpha * (input.masked_fill(positive, 0) / alpha).expm1())


# The constants at which a mean of 0 and a variance of 1 are a fixed point (Klambauer et al., 2017).
_SELU_SCALE, _SELU_ALPHA = 1.0507009873554805, 1.6732632423543772


@recorded()
def selu(input: Tensor, inplace: bool = False) -> Tensor:
    """`1.0507 * elu(x, alpha=1.6733)`, whose constants keep a mean of 0 and a variance of 1."""
    return selu_(input) if inplace else _SELU_SCALE * elu(input, _SELU_ALPHA)


@recorded()
def gelu(input: Tensor, approximate: str = "none") -> Tensor:
    """`x * (1 + erf(x / sqrt(2))) / 2`: `x` times the normal distribution function at `x`.

    `approximate="tanh"` replaces the `erf` with `tanh(sqrt(2 / pi) * (x + 0.044715 * x**3))`.
    """
    if approximate not in ("none", "tanh"):
        raise RuntimeError(f"gelu: approximate must be 'none' or 'tanh', got {approximate!r}")
    check_floating("gelu", input)
    return _gelu(input) if approximate == "none" else _tanh_gelu(input)


def _normal_cdf(x: Tensor) -> Tensor:
    return 0.5 * (x * math.sqrt(0.5)).erf() + 0.5


def _gelu_slope(x: Tensor) -> Tensor:
    return _normal_cdf(x) + x * (-0.5 * x * x).exp() * (1 / math.sqrt(math.tau))


@custom_gradient(lambda _, x: [Saving([x], lambda grad: grad * _gelu_slope(x))])
def _gelu(x: Tensor) -> Tensor:
    return x * _normal_cdf(x)


# The approximation is x * sigmoid(_LINEAR * x + _CUBIC * x ** 3), as tanh(u) = 2 sigmoid(2u) - 1.
_LINEAR = 2 * math.sqrt(2 / math.pi)
_CUBIC = _LINEAR * 0.044715


def _tanh_gelu_gate(x: Tensor) -> Tensor:
    return (x * (_CUBIC * (x * x) + _LINEAR)).sigmoid()


def _tanh_gelu_slope(x: Tensor) -> Tensor:
    gate = _tanh_gelu_gate(x)
    return gate + x * gate * (1 - gate) * (3 * _CUBIC * (x * x) + _LINEAR)


@custom_gradient(lambda _, x: [Saving([x], lambda grad: grad * _tanh_gelu_slope(x))])
def _tanh_gelu(x: Tensor) -> Tensor:
    return x * _tanh_gelu_gate(x)


@recorded()
def silu(input: Tensor, inplace: bool = False) -> Tensor:
    """`x * sigmoid(x)` for each element. It is also called swish."""
    return _silu_(input) if inplace else input * input.sigmoid()


@custom_gradient(lambda _, x: [Saving([x], lambda grad: grad * x.sigmoid())])
def log1p_exp(x: Tensor) -> Tensor:
    """`log(1 + exp(x))`, without overflow."""
    return x.relu() + (-x.abs()).exp().log1p()


@recorded()
def softplus(input: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    """`log(1 + exp(beta * x)) / beta`, a smooth ReLU. It is `x` where `beta * x > threshold`."""
    scaled = input * beta
    return input.where(scaled > threshold, log1p_exp(scaled) / beta)


@recorded()
def logsigmoid(input: Tensor) -> Tensor:
    """`log(sigmoid(x))` for each element, computed without overflow."""
    return -log1p_exp(-input)


@recorded()
def mish(input: Tensor, inplace: bool = False) -> Tensor:
    """`x * tanh(softplus(x))` for each element."""
    return _mish_(input) if inplace else input * log1p_exp(input).tanh()


@recorded()
def softsign(input: Tensor) -> Tensor:
    """`x / (1 + abs(x))` for each element."""
    return input / (input.abs() + 1)


@recorded()
def tanhshrink(input: Tensor) -> Tensor:
    """`x - tanh(x)` for each element."""
    return input - input.tanh()


@recorded()
def glu(input: Tensor, dim: int = -1) -> Tensor:
    """Halves the input along `dim` into `a` and `b`, and gives `a * sigmoid(b)`."""
    if input.ndim == 0 or input.size(dim) % 2:
        raise RuntimeError(mismatch("glu", f"dim {dim} must have an even size", input=input))
    half = input.size(dim) // 2
    return input.narrow(dim, 0, half) * input.narrow(dim, half, half).sigmoid()


@recorded()
def softmax(input: Tensor, dim: int | None = None, *, dtype: DType | None = None) -> Tensor:
    """`exp(x) / sum(exp(x))` along `dim`. Without `dim` it guesses the axis, and warns."""
    return treadle.softmax(input, _class_axis("softmax", input, dim), dtype=dtype)


@recorded()
def log_softmax(input: Tensor, dim: int | None = None, *, dtype: DType | None = None) -> Tensor:
    """`x - logsumexp(x)` along `dim`: the logarithm of `softmax`, without its underflow."""
    return treadle.log_softmax(input, _class_axis("log_softmax", input, dim), dtype=dtype)


def _class_axis(name: str, input: Tensor, dim: int | None) -> int:
    if dim is None:
        dim = 0 if input.ndim in (0, 1, 3) else 1
        context.executor.warn(f"{name}: no dim was given, so it takes dim={dim}")
    return dim


celu_ = in_place(celu)
elu_ = in_place(elu)
hardtanh_ = in_place(hardtanh)
leaky_relu_ = in_place(leaky_relu)
selu_ = in_place(selu)
_hardsigmoid_ = in_place(hardsigmoid)
_hardswish_ = in_place(hardswish)
_mish_ = in_place(mish)
_silu_ = in_place(silu)
