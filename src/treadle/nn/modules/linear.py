"""Affine layers, of dense features and of sparse ones."""

from __future__ import annotations

import math
from typing import Any

from treadle import Tensor
from treadle.core.devices import DeviceLike
from treadle.core.dtypes import DType
from treadle.nn import functional as F
from treadle.nn import init
from treadle.nn.modules.layer import Layer
from treadle.nn.modules.module import Module
from treadle.nn.parameter import blank


def fill_uniformly(fan: int, *tensors: Tensor | None) -> None:
    """Draws each tensor uniformly within `1 / sqrt(fan)` of zero, as PyTorch's layers do."""
    bound = 1 / math.sqrt(fan) if fan else 0
    for tensor in tensors:
        if tensor is not None:
            init.uniform_(tensor, -bound, bound)


class Identity(Module):
    """Returns its input. The constructor ignores its arguments, so it can replace any layer."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def forward(self, input: Any) -> Any:
        return input


class Linear(Layer):
    """A dense layer, `input @ weight.T + bias`, from `(..., in_features)` to `(..., out_features)`.

    `weight` is `(out_features, in_features)` and `bias` is `(out_features,)`.

    Examples:
        >>> layer = nn.Linear(20, 5)
        >>> layer(treadle.zeros(64, 20)).shape
        treadle.Size([64, 5])
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: DeviceLike | None = None,
        dtype: DType | None = None,
    ) -> None:
        self.in_features, self.out_features = in_features, out_features
        self.weight = blank((out_features, in_features), device, dtype)
        self.bias = blank((out_features,), device, dtype) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draws the weight and bias uniformly within `1 / sqrt(in_features)` of zero."""
        fill_uniformly(self.in_features, self.weight, self.bias)

    def forward(self, input: Tensor) -> Tensor:
        return F.linear(input, self.weight, self.bias)


class SparseLinear(Layer):
    """A `Linear` whose input lists the active features; see `F.sparse_linear`. PyTorch lacks it.

    It is called as `layer(indices, values=None)`, and maps `(..., slots)` to `(..., outputs)`.
    `weight` is `(inputs, outputs)`, the transpose of `Linear`'s.

    Examples:
        >>> layer = nn.SparseLinear(768, 32)
        >>> layer(treadle.tensor([[3, 700, -1], [5, 6, 7]])).shape  # -1 is an empty slot.
        treadle.Size([2, 32])
    """

    def __init__(
        self,
        inputs: int,
        outputs: int,
        bias: bool = True,
        device: DeviceLike | None = None,
        dtype: DType | None = None,
    ) -> None:
        self.inputs, self.outputs = inputs, outputs
        self.weight = blank((inputs, outputs), device, dtype)
        self.bias = blank((outputs,), device, dtype) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draws the weight and bias uniformly within `1 / sqrt(inputs)` of zero."""
        fill_uniformly(self.inputs, self.weight, self.bias)

    def forward(self, indices: Tensor, values: Tensor | None = None) -> Tensor:
        return F.sparse_linear(indices, self.weight, self.bias, values)


NonDynamicallyQuantizableLinear = Linear  # Programs list PyTorch's subclass in `safe_globals`.
