"""The uniform distribution. Its samples are differentiable."""

from __future__ import annotations

import math
from collections.abc import Sequence

import treadle
from treadle.core.tensor import Tensor
from treadle.distributions.distribution import Distribution
from treadle.distributions.utils import broadcast_all


class Uniform(Distribution):
    """The uniform distribution from `low` up to, but not including, `high`."""

    has_rsample = True
    _shown = ("low", "high")

    def __init__(
        self, low: Tensor | float, high: Tensor | float, validate_args: bool | None = None
    ) -> None:
        self.low, self.high = broadcast_all(low, high)
        super().__init__(self.low.shape, (), validate_args)
        self._check(lambda: self.low < self.high, "low must be below high")

    @property
    def mean(self) -> Tensor:
        return (self.low + self.high) / 2

    @property
    def mode(self) -> Tensor:
        return self.high * math.nan

    @property
    def variance(self) -> Tensor:
        return (self.high - self.low).square() / 12

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self.icdf(treadle.rand_like(self.low.expand(self._extended_shape(sample_shape))))

    def log_prob(self, value: Tensor) -> Tensor:
        self._check_support(value)
        return (-self.entropy()).where((self.low <= value) & (value < self.high), -math.inf)

    def cdf(self, value: Tensor) -> Tensor:
        """The probability that a draw is at most `value`."""
        self._check_support(value)
        return ((value - self.low) / (self.high - self.low)).clamp(0, 1)

    def icdf(self, value: Tensor) -> Tensor:
        """The inverse of `cdf`: the point below which a draw falls with probability `value`."""
        return self.low + value * (self.high - self.low)

    def entropy(self) -> Tensor:
        return (self.high - self.low).log()

    def _check_support(self, value: Tensor) -> None:
        self._check_value(
            value, lambda: (self.low <= value) & (value <= self.high), "between low and high"
        )
