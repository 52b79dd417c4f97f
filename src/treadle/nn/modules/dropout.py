"""Dropout as modules. They do nothing in evaluation mode."""

from __future__ import annotations

from treadle import Tensor
from treadle.nn import functional as F
from treadle.nn.functional.checks import check_probability
from treadle.nn.modules.layer import Layer


class _Dropout(Layer):
    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        check_probability(type(self).__name__, p)
        self.p, self.inplace = p, inplace


class Dropout(_Dropout):
    """In training mode, zeroes each element with probability `p` and divides the rest by `1 - p`.

    Examples:
        >>> nn.Dropout(0.5).eval()(treadle.ones(3))  # In evaluation mode it does nothing.
        tensor([1., 1., 1.])
    """

    def forward(self, input: Tensor) -> Tensor:
        return F.dropout(input, self.p, self.training, self.inplace)


class Dropout1d(_Dropout):
    """`Dropout` of whole channels, for inputs of shape `([batch,] channels, length)`."""

    def forward(self, input: Tensor) -> Tensor:
        return F.dropout1d(input, self.p, self.training, self.inplace)


class Dropout2d(_Dropout):
    """`Dropout` of whole channels, for inputs of shape `(batch, channels, height, width)`."""

    def forward(self, input: Tensor) -> Tensor:
        return F.dropout2d(input, self.p, self.training, self.inplace)
