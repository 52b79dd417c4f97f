"""The normal distribution. Its samples are differentiable."""

from __future__ import annotations

import math
from collections.abc import Sequence

import treadle
from treadle.core.tensor import Tensor
from treadle.distributions.distribution import Distribution
from treadle.distributions.utils import broadcast_all

_LOG_ROOT_TWO_PI = math.log(2 * math.pi) / 2


class Normal(Distribution):
    has_rsample = True
    _shown = ("loc", "scale")

    def __init__(
        self, loc: Tensor | float, scale: Tensor | float, validate_args: bool | None = None
    ) -> None:
        self.loc, self.scale = broadcast_all(loc, scale)
        super().__init__(self.loc.shape, (), validate_args)
        self._check(lambda: ~self.loc.isnan(), "loc must not be NaN")
        self._check(lambda: self.scale > 0, "scale must be positive")

    @property
    def mean(self) -> Tensor:
        return self.loc

    @property
    def mode(self) -> Tensor:
        return self.loc

    @property
    def stddev(self) -> Tensor:
        return self.scale

    @property
    def variance(self) -> Tensor:
        return self.scale.square()

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        noise = treadle.randn_like(self.loc.expand(self._extended_shape(sample_shape)))
        return self.loc + noise * self.scale

    def log_prob(self, value: Tensor) -> Tensor:
        return -self._standardized(value).square() / 2 - self.scale.log() - _LOG_ROOT_TWO_PI

    def cdf(self, value: Tensor) -> Tensor:
        return (1 + (self._standardized(value) / math.sqrt(2)).erf()) / 2

    def entropy(self) -> Tensor:
        return self.scale.log() + (0.5 + _LOG_ROOT_TWO_PI)

    def _standardized(self, value: Tensor) -> Tensor:
        self._check_value(value, lambda: ~value.isnan(), "a number")
        return (value - self.loc) / self.scale
