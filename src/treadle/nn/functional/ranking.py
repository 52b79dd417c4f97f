"""Losses that rank one score or distance against another, as in metric learning."""

from __future__ import annotations

from treadle import Tensor
from treadle.core.recording import recorded
from treadle.nn.functional.checks import mismatch
from treadle.nn.functional.dense import pairwise_distance
from treadle.nn.functional.regression import chosen_reduction, reduce_losses


def _check_axes(name: str, **tensors: Tensor) -> None:
    if len({tensor.ndim for tensor in tensors.values()}) > 1:
        raise RuntimeError(mismatch(name, "expected equal numbers of axes", **tensors))


@recorded()
def margin_ranking_loss(
    input1: Tensor,
    input2: Tensor,
    target: Tensor,
    margin: float = 0,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """`max(margin - target * (input1 - input2), 0)`, averaged by default.

    `target` is 1 where `input1` should be the greater, and -1 where `input2` should.
    """
    name = "margin_ranking_loss"
    _check_axes(name, input1=input1, input2=input2, target=target)
    losses = (margin - target * (input1 - input2)).clamp(min=0)
    return reduce_losses(name, losses, chosen_reduction(size_average, reduce, reduction))


@recorded()
def triplet_margin_loss(
    anchor: Tensor,
    positive: Tensor,
    negative: Tensor,
    margin: float = 1.0,
    p: float = 2,
    eps: float = 1e-6,
    swap: bool = False,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """`max(distance(anchor, positive) - distance(anchor, negative) + margin, 0)`, averaged.

    The distance is `pairwise_distance`. With `swap`, the negative is measured from whichever of the
    other two is nearer to it.
    """
    name = "triplet_margin_loss"
    _check_axes(name, anchor=anchor, positive=positive, negative=negative)
    if margin <= 0:
        raise ValueError(f"{name}: margin must be positive, got {margin}")
    far = pairwise_distance(anchor, negative, p, eps)
    if swap:
        far = far.minimum(pairwise_distance(positive, negative, p, eps))
    losses = (margin + pairwise_distance(anchor, positive, p, eps) - far).clamp(min=0)
    return reduce_losses(name, losses, chosen_reduction(size_average, reduce, reduction))
