"""A coin toss. It keeps the probability or logit that it was given, and derives the other."""

from __future__ import annotations

import math
from collections.abc import Sequence

import treadle
from treadle.core.tensor import Tensor
from treadle.distributions.distribution import Distribution
from treadle.distributions.utils import broadcast_all, off_the_ends, the_one_given
from treadle.nn import functional as F


class Bernoulli(Distribution):
    """Draws 1 with probability `probs`, and otherwise 0. Give either `probs` or `logits`."""

    _shown = ("probs",)

    def __init__(
        self,
        probs: Tensor | float | None = None,
        logits: Tensor | float | None = None,
        validate_args: bool | None = None,
    ) -> None:
        given = the_one_given("Bernoulli", probs, logits)
        super().__init__(given.shape, (), validate_args)
        self._param, self._is_logits = given, probs is None
        if self._is_logits:
            self._check(lambda: ~given.isnan(), "logits must not be NaN")
        else:
            self._check(lambda: (given >= 0) & (given <= 1), "probs must be between 0 and 1")

    @property
    def probs(self) -> Tensor:
        """The probability of a 1."""
        return self._param.sigmoid() if self._is_logits else self._param

    @property
    def logits(self) -> Tensor:
        """The log-odds of a 1: `log(probs / (1 - probs))`."""
        return self._param if self._is_logits else off_the_ends(self._param).logit()

    @property
    def mean(self) -> Tensor:
        return self.probs

    @property
    def mode(self) -> Tensor:
        probs = self.probs
        return (probs > 0.5).to(probs.dtype).masked_fill(probs == 0.5, math.nan)

    @property
    def variance(self) -> Tensor:
        probs = self.probs
        return probs * (1 - probs)

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return treadle.bernoulli(self.probs.detach().expand(self._extended_shape(sample_shape)))

    def log_prob(self, value: Tensor) -> Tensor:
        self._check_value(value, lambda: (value == 0) | (value == 1), "0 or 1")
        return -self._cross_entropy(value)

    def entropy(self) -> Tensor:
        return self._cross_entropy(self.probs)

    def _cross_entropy(self, target: Tensor) -> Tensor:
        logits, target = broadcast_all(self.logits, target.to(self._param.dtype))
        return F.binary_cross_entropy_with_logits(logits, target, reduction="none")
