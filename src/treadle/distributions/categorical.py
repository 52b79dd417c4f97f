"""One of a few outcomes. It keeps probabilities or logits, as given, and derives the other."""

from __future__ import annotations

import math
from collections.abc import Sequence

import treadle
from treadle.core.functions.checks import require
from treadle.core.recording import recorded
from treadle.core.tensor import Tensor
from treadle.distributions.distribution import Distribution, check_value
from treadle.distributions.utils import broadcast_all, off_the_ends, the_one_given


class Categorical(Distribution):
    """Draws an index along the last axis of `probs` or `logits`, which need not be normalised.

    Examples:
        >>> policy = treadle.distributions.Categorical(probs=treadle.tensor([1.0, 3.0]))
        >>> policy.log_prob(treadle.tensor(1)).exp()
        tensor(0.7500)
        >>> policy.sample((5,)).shape
        treadle.Size([5])
    """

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
        self._param = _normalized(given, self._is_logits, self._validate_args)

    @property
    def probs(self) -> Tensor:
        """The probability of each outcome. They add up to 1 along the last axis."""
        return _probs(self._param, self._is_logits)

    @property
    def logits(self) -> Tensor:
        """The logarithms of `probs`."""
        return _logits(self._param, self._is_logits)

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
        return _sample(self._param, self._is_logits, tuple(sample_shape))

    def log_prob(self, value: Tensor) -> Tensor:
        return _log_prob(self._param, self._is_logits, value, self._validate_args)

    def entropy(self) -> Tensor:
        return _entropy(self._param, self._is_logits)


# A policy makes these calls on every step of a rollout, so each is one entry of the record.


def _probs(param: Tensor, is_logits: bool) -> Tensor:
    return param.exp() if is_logits else param


def _logits(param: Tensor, is_logits: bool) -> Tensor:
    return param if is_logits else off_the_ends(param).log()


@recorded(is_long=True)
def _normalized(given: Tensor, is_logits: bool, validates: bool) -> Tensor:
    param = given.log_softmax(-1) if is_logits else given / given.sum(-1, keepdim=True)
    if validates and is_logits:
        require(~param.isnan(), ValueError, "Categorical: logits must not be NaN, or all infinite")
    elif validates:
        require(param >= 0, ValueError, "Categorical: probs must not be negative, NaN or all zero")
    return param


@recorded(is_long=True, draws=True)
def _sample(param: Tensor, is_logits: bool, sample_shape: tuple[int, ...]) -> Tensor:
    rows = _probs(param.detach(), is_logits).reshape(-1, param.size(-1))
    draws = treadle.multinomial(rows, math.prod(sample_shape), replacement=True)
    return draws.t().reshape((*sample_shape, *param.shape[:-1]))


@recorded(is_long=True)
def _log_prob(param: Tensor, is_logits: bool, value: Tensor, validates: bool) -> Tensor:
    check_value("Categorical", value, param.shape[:-1])
    if validates:
        count = param.size(-1)
        message = f"Categorical: the value must be a whole number from 0 to {count - 1}"
        require((value >= 0) & (value < count) & (value == value.long()), ValueError, message)
    index, logits = broadcast_all(value.long().unsqueeze(-1), _logits(param, is_logits))
    return logits.gather(-1, index[..., :1]).squeeze(-1)


@recorded(is_long=True)
def _entropy(param: Tensor, is_logits: bool) -> Tensor:
    # An impossible outcome adds nothing, where zero times minus infinity would be NaN.
    finite = _logits(param, is_logits).clamp(min=treadle.finfo(param.dtype).min)
    return -(_probs(param, is_logits) * finite).sum(-1)
