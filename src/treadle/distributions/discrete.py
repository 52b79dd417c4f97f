"""Distributions over a few outcomes, given by probabilities or by logits.

Each keeps the form that it was given, and works out the other whenever that is asked for.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import treadle
from treadle.core.tensor import Tensor
from treadle.distributions.distribution import Distribution, broadcast_all
from treadle.nn import functional as F


class Bernoulli(Distribution):
    """1 with probability `probs`, and otherwise 0."""

    _shown = ("probs",)

    def __init__(
        self,
        probs: Tensor | float | None = None,
        logits: Tensor | float | None = None,
        validate_args: bool | None = None,
    ) -> None:
        given = _the_one_given("Bernoulli", probs, logits)
        super().__init__(given.shape, (), validate_args)
        self._param, self._is_logits = given, probs is None
        if self._is_logits:
            self._check(lambda: ~given.isnan(), "logits must not be NaN")
        else:
            self._check(lambda: (given >= 0) & (given <= 1), "probs must be between 0 and 1")

    @property
    def probs(self) -> Tensor:
        return self._param.sigmoid() if self._is_logits else self._param

    @property
    def logits(self) -> Tensor:
        return self._param if self._is_logits else _off_the_ends(self._param).logit()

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


class Categorical(Distribution):
    """A position along the last axis of `probs` or `logits`, which need not be normalised."""

    _shown = ("probs",)

    def __init__(
        self,
        probs: Tensor | None = None,
        logits: Tensor | None = None,
        validate_args: bool | None = None,
    ) -> None:
        given = _the_one_given("Categorical", probs, logits)
        if given.ndim == 0:
            raise ValueError("Categorical: probs or logits must have at least one axis")
        super().__init__(given.shape[:-1], (), validate_args)
        self._is_logits = probs is None
        if self._is_logits:
            self._param = given.log_softmax(-1)
            self._check(lambda: ~self._param.isnan(), "logits must not be NaN, or all infinite")
        else:
            self._param = given / given.sum(-1, keepdim=True)
            self._check(lambda: self._param >= 0, "probs must not be negative, NaN or all zero")

    @property
    def probs(self) -> Tensor:
        return self._param.exp() if self._is_logits else self._param

    @property
    def logits(self) -> Tensor:
        return self._param if self._is_logits else _off_the_ends(self._param).log()

    @property
    def mean(self) -> Tensor:
        return self._param.new_full(self.batch_shape, math.nan)

    @property
    def mode(self) -> Tensor:
        return self._param.argmax(-1)

    @property
    def variance(self) -> Tensor:
        return self.mean

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        rows = self.probs.detach().reshape(-1, self._param.size(-1))
        draws = treadle.multinomial(rows, math.prod(sample_shape), replacement=True)
        return draws.t().reshape(self._extended_shape(sample_shape))

    def log_prob(self, value: Tensor) -> Tensor:
        count = self._param.size(-1)
        self._check_value(
            value,
            lambda: (value >= 0) & (value < count) & (value == value.long()),
            f"a whole number from 0 to {count - 1}",
        )
        index, logits = broadcast_all(value.long().unsqueeze(-1), self.logits)
        return logits.gather(-1, index[..., :1]).squeeze(-1)

    def entropy(self) -> Tensor:
        # An impossible outcome adds nothing, where zero times minus infinity would be NaN.
        finite = self.logits.clamp(min=treadle.finfo(self._param.dtype).min)
        return -(self.probs * finite).sum(-1)


def _the_one_given(
    name: str, probs: Tensor | float | None, logits: Tensor | float | None
) -> Tensor:
    if (probs is None) == (logits is None):
        raise ValueError(f"{name}: give either probs or logits, but not both")
    return broadcast_all(logits if probs is None else probs)[0]


def _off_the_ends(probs: Tensor) -> Tensor:
    """Probabilities whose logarithms, and those of their complements, are finite."""
    margin = treadle.finfo(probs.dtype).eps
    return probs.clamp(margin, 1 - margin)
