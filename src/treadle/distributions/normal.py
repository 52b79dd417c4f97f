"""The normal distribution. Its samples are differentiable."""

from __future__ import annotations

import math
from collections.abc import Sequence

import treadle
from treadle.core.functions.checks import require
from treadle.core.recording import recorded
from treadle.core.tensor import Tensor
from treadle.distributions.distribution import Distribution, check_value
from treadle.distributions.utils import broadcast_all

_LOG_ROOT_TWO_PI = math.log(2 * math.pi) / 2


class Normal(Distribution):
    """The normal distribution with mean `loc` and standard deviation `scale`, which broadcast.

        log_prob(x) = -((x - loc) / scale)**2 / 2 - log(scale) - log(2 * pi) / 2

    Examples:
        >>> normal = treadle.distributions.Normal(treadle.zeros(2), 1.0)
        >>> normal.log_prob(treadle.tensor([0.0, 1.0]))
        tensor([-0.9189, -1.4189])
    """

    has_rsample = True
    _shown = ("loc", "scale")

    def __init__(
        self, loc: Tensor | float, scale: Tensor | float, validate_args: bool | None = None
    ) -> None:
        validates = self._validate_args if validate_args is None else validate_args
        self.loc, self.scale = _parameters(loc, scale, validates)
        super().__init__(self.loc.shape, (), validate_args)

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
        return _sample(self.loc, self.scale, self._extended_shape(sample_shape))

    def log_prob(self, value: Tensor) -> Tensor:
        return _log_prob(self.loc, self.scale, value, self._validate_args)

    def cdf(self, value: Tensor) -> Tensor:
        """The probability that a draw is at most `value`."""
        standard = _standardized(self.loc, self.scale, value, self._validate_args)
        return (1 + (standard / math.sqrt(2)).erf()) / 2

    def entropy(self) -> Tensor:
        return self.scale.log() + (0.5 + _LOG_ROOT_TWO_PI)


# A policy makes these calls on every step of a rollout, so each is one entry of the record.


@recorded(is_long=True)
def _parameters(loc: Tensor | float, scale: Tensor | float, validates: bool) -> tuple[Tensor, ...]:
    loc, scale = broadcast_all(loc, scale)
    if validates:
        require(~loc.isnan(), ValueError, "Normal: loc must not be NaN")
        require(scale > 0, ValueError, "Normal: scale must be positive")
    return loc, scale


@recorded(is_long=True, draws=True, takes_sizes=True)
def _sample(loc: Tensor, scale: Tensor, shape: tuple[int, ...]) -> Tensor:
    return loc + treadle.randn_like(loc.expand(shape)) * scale


@recorded(is_long=True)
def _log_prob(loc: Tensor, scale: Tensor, value: Tensor, validates: bool) -> Tensor:
    standard = _standardized(loc, scale, value, validates)
    return -standard.square() / 2 - scale.log() - _LOG_ROOT_TWO_PI


def _standardized(loc: Tensor, scale: Tensor, value: Tensor, validates: bool) -> Tensor:
    check_value("Normal", value, loc.shape)
    if validates:
        require(~value.isnan(), ValueError, "Normal: the value must be a number")
    return (value - loc) / scale
