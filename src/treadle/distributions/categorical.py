"""One of a few outcomes. It keeps probabilities or logits, as given, and derives the other."""

from __future__ import annotations

import math
from collections.abc import Sequence

import treadle
from treadle.core.tensor import Tensor
from treadle.distributions.distribution import Distribution
from treadle.distributions.utils import broadcast_all, off_the_ends, the_one_given


class Categorical(Distribution):
    """A position along the last axis of `probs` or `logits`, which need not be normalised."""

    _shown = ("probs",)

    def __init__(
        self,
        probs: Tensor | None = None,
        logits: Tensor | None = None,
        validate_args: bool | None = None,
    ) -> None:
        given = the_one_given("Categorical", probs, logits)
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
        return self._param if self._is_logits else off_the_ends(self._param).log()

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
