"""Activations as modules. Each calls the function of the same name."""

from __future__ import annotations

from treadle import Tensor
from treadle.core.devices import DeviceLike
from treadle.core.dtypes import DType
from treadle.nn import functional as F
from treadle.nn.init import constant_
from treadle.nn.modules.attention import MultiheadAttention as MultiheadAttention  # PyTorch's path.
from treadle.nn.modules.layer import Layer, settings
from treadle.nn.parameter import blank


@settings
class ReLU(Layer):
    """`max(x, 0)` for each element; see `F.relu`."""

    inplace: bool = False

    def forward(self, input: Tensor) -> Tensor:
        return F.relu(input, self.inplace)


@settings
class ReLU6(Layer):
    """`clamp(x, 0, 6)` for each element; see `F.relu6`."""

    inplace: bool = False

    def forward(self, input: Tensor) -> Tensor:
        return F.relu6(input, self.inplace)


@settings
class LeakyReLU(Layer):
    """`x` where it is positive, and `negative_slope * x` elsewhere; see `F.leaky_relu`."""

    negative_slope: float = 0.01
    inplace: bool = False

    def forward(self, input: Tensor) -> Tensor:
        return F.leaky_relu(input, self.negative_slope, self.inplace)


@settings
class ELU(Layer):
    """`x` where it is positive, and `alpha * (exp(x) - 1)` elsewhere; see `F.elu`."""

    alpha: float = 1.0
    inplace: bool = False

    def forward(self, input: Tensor) -> Tensor:
        return F.elu(input, self.alpha, self.inplace)


@settings
class CELU(Layer):
    """`x` where it is positive, and `alpha * (exp(x / alpha) - 1)` elsewhere; see `F.celu`."""

    alpha: float = 1.0
    inplace: bool = False

    def forward(self, input: Tensor) -> Tensor:
        return F.celu(input, self.alpha, self.inplace)


@settings
class SELU(Layer):
    """An ELU scaled to keep a mean of 0 and a variance of 1; see `F.selu`."""

    inplace: bool = False

    def forward(self, input: Tensor) -> Tensor:
        return F.selu(input, self.inplace)


@settings
class GELU(Layer):
    """`x` times the standard normal distribution function of `x`; see `F.gelu`."""

    approximate: str = "none"

    def forward(self, input: Tensor) -> Tensor:
        return F.gelu(input, self.approximate)


@settings
class SiLU(Layer):
    """`x * sigmoid(x)` for each element; see `F.silu`."""

    inplace: bool = False

    def forward(self, input: Tensor) -> Tensor:
        return F.silu(input, self.inplace)


@settings
class Mish(Layer):
    """`x * tanh(softplus(x))` for each element; see `F.mish`."""

    inplace: bool = False

    def forward(self, input: Tensor) -> Tensor:
        return F.mish(input, self.inplace)


@settings
class Hardtanh(Layer):
    """`clamp(x, min_val, max_val)` for each element; see `F.hardtanh`."""

    min_val: float = -1.0
    max_val: float = 1.0
    inplace: bool = False

    def forward(self, input: Tensor) -> Tensor:
        return F.hardtanh(input, self.min_val, self.max_val, self.inplace)


@settings
class Hardsigmoid(Layer):
    """`clamp(x / 6 + 1 / 2, 0, 1)` for each element; see `F.hardsigmoid`."""

    inplace: bool = False

    def forward(self, input: Tensor) -> Tensor:
        return F.hardsigmoid(input, self.inplace)


@settings
class Hardswish(Layer):
    """`x * hardsigmoid(x)` for each element; see `F.hardswish`."""

    inplace: bool = False

    def forward(self, input: Tensor) -> Tensor:
        return F.hardswish(input, self.inplace)


@settings
class Softplus(Layer):
    """`log(1 + exp(beta * x)) / beta`, a smooth ReLU; see `F.softplus`."""

    beta: float = 1.0
    threshold: float = 20.0

    def forward(self, input: Tensor) -> Tensor:
        return F.softplus(input, self.beta, self.threshold)


@settings
class GLU(Layer):
    """Halves the input along `dim` into `a` and `b`, and gives `a * sigmoid(b)`; see `F.glu`."""

    dim: int = -1

    def forward(self, input: Tensor) -> Tensor:
        return F.glu(input, self.dim)


@settings
class Softmax(Layer):
    """`exp(x) / sum(exp(x))` along `dim`, which gives probabilities; see `F.softmax`."""

    dim: int | None = None

    def forward(self, input: Tensor) -> Tensor:
        return F.softmax(input, self.dim)


@settings
class LogSoftmax(Layer):
    """The logarithm of `Softmax`, computed without overflow; see `F.log_softmax`."""

    dim: int | None = None

    def forward(self, input: Tensor) -> Tensor:
        return F.log_softmax(input, self.dim)


class Sigmoid(Layer):
    """`1 / (1 + exp(-x))` for each element."""

    def forward(self, input: Tensor) -> Tensor:
        return F.sigmoid(input)


class LogSigmoid(Layer):
    """`log(sigmoid(x))` for each element, computed without overflow."""

    def forward(self, input: Tensor) -> Tensor:
        return F.logsigmoid(input)


class Tanh(Layer):
    """The hyperbolic tangent of each element."""

    def forward(self, input: Tensor) -> Tensor:
        return F.tanh(input)


class Tanhshrink(Layer):
    """`x - tanh(x)` for each element."""

    def forward(self, input: Tensor) -> Tensor:
        return F.tanhshrink(input)


class Softsign(Layer):
    """`x / (1 + abs(x))` for each element."""

    def forward(self, input: Tensor) -> Tensor:
        return F.softsign(input)


class CReLU(Layer):
    """The clipped ReLU, `clamp(x, 0, 1)`. PyTorch lacks it."""

    def forward(self, input: Tensor) -> Tensor:
        return F.crelu(input)


class SCReLU(Layer):
    """The squared clipped ReLU, `clamp(x, 0, 1) ** 2`. PyTorch lacks it."""

    def forward(self, input: Tensor) -> Tensor:
        return F.screlu(input)


class SqrReLU(Layer):
    """The squared ReLU, `max(x, 0) ** 2`. PyTorch lacks it."""

    def forward(self, input: Tensor) -> Tensor:
        return F.sqrrelu(input)


class PairwiseMul(Layer):
    """Multiplies the first half of the last axis by the second half. PyTorch lacks it."""

    def forward(self, input: Tensor) -> Tensor:
        return F.pairwise_mul(input)


class PReLU(Layer):
    """A leaky ReLU whose slope below zero is learned, starting from `init`.

    `num_parameters` is 1 for a single slope, or the size of axis 1 for a slope per channel.
    """

    def __init__(
        self,
        num_parameters: int = 1,
        init: float = 0.25,
        device: DeviceLike | None = None,
        dtype: DType | None = None,
    ) -> None:
        self.num_parameters, self.init = num_parameters, init
        self.weight = blank((num_parameters,), device, dtype)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Sets every slope to `init`."""
        constant_(self.weight, self.init)

    def forward(self, input: Tensor) -> Tensor:
        return F.prelu(input, self.weight)
