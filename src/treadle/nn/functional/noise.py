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
    return _dropped(name, x, draws, p, _scale(p), inplace) if training and p != 0 else x


def _scale(p: float) -> float:
    return 1.0 if p == 1 else 1 / (1 - p)


def _dropped(
    name: str, x: Tensor, draws: Sequence[int], p: float, scale: float, inplace: bool
) -> Tensor:
    check_floating(name, x)
    factor = (treadle.rand(draws, device=x.device) >= p).to(x.dtype) * scale
    return x.mul_(factor) if inplace else x * factor


def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """Zeroes each element with probability `p`, and scales the others by `1 / (1 - p)`."""
    if not 0 <= p <= 1:
        check_probability("dropout", p)
    return _dropout(input, float(p), _scale(p), inplace) if training and p != 0 else input


@recorded(draws=True, floats_vary=True)  # So a search over the rate builds one program.
def _dropout(input: Tensor, p: float, scale: float, inplace: bool) -> Tensor:
    return _dropped("dropout", input, input.shape, p, scale, inplace)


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
