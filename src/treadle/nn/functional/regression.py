"""Losses on the difference between a prediction and its target, and how losses are reduced."""

from __future__ import annotations

import treadle
from treadle import Tensor
from treadle.core.execution import context
from treadle.core.functions.promotion import broadcast_shape
from treadle.core.recording import recorded
from treadle.nn.functional.checks import mismatch


def reduce_losses(
    name: str, losses: Tensor, reduction: str, shares: Tensor | None = None
) -> Tensor:
    """Applies a `reduction`. A mean divides by the sum of `shares`, if given."""
    if reduction == "mean":
        return losses.mean() if shares is None else losses.sum() / shares.sum()
    if reduction == "sum":
        return losses.sum()
    if reduction == "none":
        return losses
    raise ValueError(f"{name}: reduction must be 'none', 'mean' or 'sum', got {reduction!r}")


def chosen_reduction(size_average: bool | None, reduce: bool | None, reduction: str) -> str:
    """PyTorch's losses take two older flags, which override `reduction` when either is given."""
    if size_average is None and reduce is None:
        return reduction
    if reduce is not None and not reduce:
        return "none"
    return "mean" if size_average is None or size_average else "sum"


def difference(name: str, input: Tensor, target: Tensor) -> Tensor:
    """`input - target`, with a warning if they broadcast, which is seldom meant."""
    if input.shape != target.shape:
        broadcast_shape(name, [input.shape, target.shape])
        context.executor.warn(
            f"{name}: using a target size ({list(target.shape)}) that is different to the input "
            f"size ({list(input.shape)}); they broadcast, which likely gives the wrong loss"
        )
    return input - target


def _weighted(name: str, losses: Tensor, weight: Tensor | None) -> Tensor:
    if weight is None:
        return losses
    if weight.shape != losses.shape:
        raise ValueError(mismatch(name, "expected equal shapes", input=losses, weight=weight))
    return losses * weight


@recorded()
def mse_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    weight: Tensor | None = None,
) -> Tensor:
    """The mean of `(input - target) ** 2`.

    As in every loss, `reduction="sum"` adds the terms up and `"none"` returns them, while
    `size_average` and `reduce` are older ways to say that. `weight` makes it a weighted mean.
    Shapes that differ are broadcast, with a warning, since that is seldom meant.

    Examples:
        >>> F.mse_loss(treadle.tensor([1.0, 3.0]), treadle.zeros(2))
        tensor(5.)
    """
    losses = _weighted("mse_loss", difference("mse_loss", input, target).square(), weight)
    reduction = chosen_reduction(size_average, reduce, reduction)
    return reduce_losses("mse_loss", losses, reduction, weight)


@recorded()
def l1_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    weight: Tensor | None = None,
) -> Tensor:
    """The mean of `abs(input - target)`. The options are those of `mse_loss`."""
    losses = _weighted("l1_loss", difference("l1_loss", input, target).abs(), weight)
    reduction = chosen_reduction(size_average, reduce, reduction)
    return reduce_losses("l1_loss", losses, reduction, weight)


def _huber(error: Tensor, delta: float) -> Tensor:
    distance = error.abs()
    return treadle.where(distance < delta, 0.5 * error.square(), delta * (distance - 0.5 * delta))


@recorded()
def huber_loss(
    input: Tensor,
    target: Tensor,
    reduction: str = "mean",
    delta: float = 1.0,
    weight: Tensor | None = None,
) -> Tensor:
    """A loss that is quadratic for errors within `delta` of zero, and linear beyond.

    With `e = abs(input - target)`, it is the mean of `e**2 / 2` or of `delta * (e - delta / 2)`.
    """
    if delta <= 0:
        raise RuntimeError(f"huber_loss: delta must be positive, got {delta}")
    losses = _huber(difference("huber_loss", input, target), delta)
    return reduce_losses("huber_loss", _weighted("huber_loss", losses, weight), reduction)


@recorded()
def smooth_l1_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    beta: float = 1.0,
) -> Tensor:
    """`huber_loss` with `delta=beta`, divided by `beta` so that its linear part has slope 1."""
    if beta < 0:
        raise RuntimeError(f"smooth_l1_loss: beta must not be negative, got {beta}")
    error = difference("smooth_l1_loss", input, target)
    losses = error.abs() if beta == 0 else _huber(error, beta) / beta
    reduction = chosen_reduction(size_average, reduce, reduction)
    return reduce_losses("smooth_l1_loss", losses, reduction)
