"""What a network is told of a position, and what it is asked to predict."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence

import treadle
from treadle import Tensor
from treadle.chess.boards import SLOTS, Boards

PIECE_SQUARES = 768
SCORE_CURVE = 270.0, 380.0  # The offset and scaling of a win rate that fits Stockfish's scores.


class FeatureSet(ABC):
    """The base class of a network's inputs, which turn a position into active features.

    A subclass sets `inputs`, the number of features, and defines `index`.
    """

    inputs: int

    @abstractmethod
    def index(self, boards: Boards) -> Tensor:
        """The active features in each player's view, or -1 for none.

        The shape is `(N, 2, 32)` for one feature per piece, `(N, 2, 32, k)` for `k` per piece, or
        `(N, 2, any)`, as from joining several with `cat`. Slots without a piece are ignored.
        """

    def __call__(self, boards: Boards) -> Tensor:
        """The active features, as `(N, 2, slots)` padded with -1."""
        index = self.index(boards)
        if index.ndim == 4:
            return index.where(boards.present.unsqueeze(-1), -1).flatten(2)
        if index.shape[-1:] in ((), (1,), (SLOTS,)):
            return index.where(boards.present, -1)
        # The shape does not tell which entries come from a slot with no piece. They are those
        # that change with what is in such slots.
        return index.where(index == self.index(boards.refilled()), -1)


class Chess768(FeatureSet):
    """The 768 features `384 * side + 64 * kind + square`, one for each piece."""

    inputs = PIECE_SQUARES

    def index(self, boards: Boards) -> Tensor:
        return 384 * boards.side + 64 * boards.kind + boards.square


class ChessBuckets(FeatureSet):
    """A set of `Chess768` for each bucket. `table` has the bucket for each square of the king."""

    squares = 64

    def __init__(self, table: Sequence[int]) -> None:
        if len(table) != self.squares or not all(entry in range(64) for entry in table):
            raise ValueError(
                f"{type(self).__name__}: expected {self.squares} buckets from 0 to 63, "
                f"got {list(table)}"
            )
        self.table = treadle.tensor(table, dtype=treadle.int32)
        self.inputs = PIECE_SQUARES * (max(table) + 1)

    def bucket(self, square: Tensor) -> Tensor:
        """Looks squares up in the table of king buckets."""
        return self.table.to(square.device)[square]

    def index(self, boards: Boards) -> Tensor:
        return PIECE_SQUARES * self.bucket(boards.king) + Chess768().index(boards)


class ChessBucketsMirrored(ChessBuckets):
    """`ChessBuckets` that mirror the board to keep the king on files a to d. `table` has 32."""

    squares = 32

    def index(self, boards: Boards) -> Tensor:
        mirror = 7 * (boards.king >> 2 & 1)
        bucket = self.bucket(4 * (boards.king >> 3) + ((boards.king ^ mirror) & 3))
        return PIECE_SQUARES * bucket + (Chess768().index(boards) ^ mirror)


class Factorised(FeatureSet):
    """Bucketed features after a `Chess768` that all buckets share, as in bullet's older networks.

    It doubles the active features. `FeatureLayer(factoriser=True)` learns the same without that.
    """

    def __init__(self, bucketed: FeatureSet) -> None:
        self.bucketed, self.inputs = bucketed, PIECE_SQUARES + bucketed.inputs

    def index(self, boards: Boards) -> Tensor:
        own = self.bucketed(boards)
        pairs = treadle.stack([PIECE_SQUARES + own, own % PIECE_SQUARES], dim=-1)
        return pairs.where(own.unsqueeze(-1) >= 0, -1).flatten(2)

    def __call__(self, boards: Boards) -> Tensor:
        return self.index(boards)


def material_bucket(boards: Boards, buckets: int) -> Tensor:
    """Which of `buckets` equal ranges the number of pieces is in: bullet's `MaterialCount`."""
    return (boards.pieces - 2) // -(-32 // buckets)


def blended_target(
    boards: Boards, wdl: float | Tensor, scale: float = 400, *, win_rate: bool = False
) -> Tensor:
    """The training target for each position: the expected points of the side to move.

        wdl * result + (1 - wdl) * sigmoid(score / scale)

    The result is 0, 0.5 or 1. With `win_rate`, a model of Stockfish's games replaces the sigmoid.
    """
    score = boards.score.float()
    return blend(
        boards, wdl, expected_points(score, *SCORE_CURVE) if win_rate else (score / scale).sigmoid()
    )


def blend(boards: Boards, wdl: float | Tensor, points: Tensor) -> Tensor:
    """`wdl * result + (1 - wdl) * points`, with the game's result as 0, 0.5 or 1."""
    return wdl * (boards.result / 2) + (1 - wdl) * points


def expected_points(score: Tensor, offset: float, scaling: float) -> Tensor:
    """Stockfish's win-rate model, in which a side that is `offset` ahead wins half its games."""
    return (
        1 + ((score - offset) / scaling).sigmoid() - ((-score - offset) / scaling).sigmoid()
    ) / 2


def result_target(boards: Boards) -> Tensor:
    """The game's result as one-hot rows `(N, 3)`, in the order loss, draw, win."""
    return (boards.result.unsqueeze(1) == treadle.arange(3, device=boards.result.device)).float()
