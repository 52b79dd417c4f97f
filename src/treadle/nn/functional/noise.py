"""Random layers. Dropout zeroes values, and scales up the rest to keep the mean."""

from __future__ import annotations

from collections.abc import Sequence

import treadle
from treadle import Tensor
from treadle.core.functions.arguments import check_floating
from treadle.core.recording import recorded
from treadle.nn.functional.checks import check_probability, check_spatial


def _drop(
    name: str, x: Tensor, draws: Sequence[int], p: float, training: bool, inplace: bool
) -> Tensor:
    check_probability(name, p)
    if not training or p == 0:
        return x
    check_floating(name, x)
    kept = (treadle.rand(draws, device=x.device) >= p).to(x.dtype)
    factor = kept if p == 1 else kept * (1 / (1 - p))
    return x.mul_(factor) if inplace else x * factor


def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """Zeroes each element with probability `p`, and scales the others by `1 / (1 - p)`."""
    if not training and 0 <= p <= 1:
        return input
    return _dropout(input, p, inplace)


@recorded(draws=True)
def _dropout(input: Tensor, p: float, inplace: bool) -> Tensor:
    return _drop("dropout", input, input.shape, p, True, inplace)


@recorded(draws=True)
def dropout1d(
    input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    """Drops whole channels of `(batch, channels, length)` or `(channels, length)`."""
    check_spatial("dropout1d", input, 1)
    return _drop("dropout1d", input, (*input.shape[:-1], 1), p, training, inplace)


@recorded(draws=True)
def dropout2d(
    input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    """Drops whole channels of `(batch, channels, ...)`."""
    draws = (*input.shape[:2], *[1] * (input.ndim - 2))
    return _drop("dropout2d", input, draws, p, training, inplace)


@recorded(draws=True)
def gumbel_softmax(
    logits: Tensor, tau: float = 1, hard: bool = False, eps: float = 1e-10, dim: int = -1
) -> Tensor:
    """A differentiable draw of a class: `softmax((logits + gumbel_noise) / tau)` along `dim`.

    A `hard` draw is one-hot, but has the soft one's gradient.
    """
    noise = -treadle.empty_like(logits).exponential_().log()
    soft = ((logits + noise) / tau).softmax(dim)
    if not hard:
        return soft
    chosen = treadle.zeros_like(logits).scatter_(dim, soft.argmax(dim, keepdim=True), 1.0)
    return chosen + (soft - soft.detach())
