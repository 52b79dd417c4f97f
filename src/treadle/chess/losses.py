"""The losses that engine authors train with. Each is a mean over the batch."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

from treadle import Tensor
from treadle.chess.architecture import Architecture
from treadle.chess.boards import Boards
from treadle.chess.features import (
    SCORE_CURVE,
    blend,
    blended_target,
    expected_points,
    result_target,
)
from treadle.nn import functional as F

Loss: TypeAlias = Callable[[Tensor, Boards, Tensor], Tensor]  # From the output, boards and wdl.

OUTPUT_CURVE = 270.0, 340.0  # nnue-pytorch's `in_offset` and `in_scaling`.


def sigmoid_loss(scale: float = 400, *, win_rate: bool = False, power: float = 2) -> Loss:
    """Returns the loss `mean(abs(sigmoid(output) - blended_target) ** power)`, for `train`."""
    mean_error = _mean_error(power)

    def loss(output: Tensor, boards: Boards, wdl: Tensor) -> Tensor:
        target = blended_target(boards, wdl, scale, win_rate=win_rate)
        return mean_error(output.reshape(len(boards)).sigmoid(), target)

    return loss


def win_rate_loss(
    scale: float = 400,
    *,
    power: float = 2,
    output_curve: tuple[float, float] = OUTPUT_CURVE,
    score_curve: tuple[float, float] = SCORE_CURVE,
) -> Loss:
    """nnue-pytorch's loss: the output times `scale`, and the score, both go through a win rate.

    Each curve is an offset and a scaling, in centipawns. nnue-pytorch's own power is 2.5.
    """
    if not all(abs(x) < float("inf") and y > 0 for x, y in (output_curve, score_curve)):
        raise ValueError("a win rate's offset must be finite, and its scaling positive")
    mean_error = _mean_error(power)

    def loss(output: Tensor, boards: Boards, wdl: Tensor) -> Tensor:
        target = blend(boards, wdl, expected_points(boards.score.float(), *score_curve))
        predicted = expected_points(scale * output.reshape(len(boards)), *output_curve)
        return mean_error(predicted, target)

    return loss


def result_loss(output: Tensor, boards: Boards, wdl: Tensor) -> Tensor:
    """The cross-entropy of three logits against the game's result. The score plays no part."""
    return F.cross_entropy(output, result_target(boards))


def usual_loss(architecture: Architecture) -> Loss:
    """What `train` lowers for a `Network` unless it is told otherwise."""
    return result_loss if architecture.wdl_head else sigmoid_loss(architecture.scale)


def _mean_error(power: float) -> Callable[[Tensor, Tensor], Tensor]:
    if not 0 < power < float("inf"):
        raise ValueError(f"the loss's power must be positive and finite, not {power}")
    if power == 2:
        return lambda predicted, target: (predicted - target).square().mean()
    return lambda predicted, target: F.abs_power_error(predicted, target, power)
