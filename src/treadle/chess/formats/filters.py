"""Which positions of a game are worth learning from: quiet ones, with an ordinary score."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from treadle.chess.formats.bits import count, int64, native
from treadle.chess.formats.positions import (
    CASTLING,
    EMPTY,
    NO_MOVE,
    NO_SCORE,
    ORDINARY,
    Array,
    occupied,
    split_move,
)
from treadle.chess.formats.rules import in_check

MOST_PIECES = 32
_UNLIMITED = 1 << 32


@dataclass(frozen=True)
class Filter:
    """Chooses the positions to train on: called on an array of them, it returns a mask.

    By default it keeps all that have a score. `max_contradiction` limits how far the score may lie
    on the wrong side of the result, and `drop_tactical` drops captures and promotions. `skip` is
    the chance of dropping any position, and `skip_by_pieces[n]` a further chance of dropping one
    with `n` pieces. Training draws those anew in each pass over the data.
    """

    min_ply: int = 0
    min_pieces: int = 0
    max_score: int | None = None
    max_contradiction: int | None = None  # How far the score may lie on the result's wrong side.
    drop_checks: bool = False
    drop_tactical: bool = False  # The move is a capture or a promotion.
    drop_castling: bool = False
    skip: float = 0.0
    skip_by_pieces: tuple[float, ...] = ()  # Counts beyond its end are not skipped.

    def __post_init__(self) -> None:
        if not (0 <= self.skip < 1 and all(0 <= chance <= 1 for chance in self.skip_by_pieces)):
            raise ValueError("a chance of skipping must be from 0 to 1, and leave some positions")
        if len(self.skip_by_pieces) > MOST_PIECES + 1:
            raise ValueError(f"skipping by pieces takes chances for 0 to {MOST_PIECES} pieces")

    def __call__(self, positions: Array, rng: np.random.Generator | None = None) -> Array:
        limits = self.min_ply, self.min_pieces, self.max_score, self.max_contradiction
        rules: list[Any] = [_UNLIMITED if x is None else min(x, _UNLIMITED) for x in limits]
        rules += [self.drop_checks, self.drop_tactical, self.drop_castling]
        keep = np.empty(len(positions), bool)
        _mark_kept(positions, keep, *rules)
        if self.skip or self.skip_by_pieces:
            keep &= np.random.default_rng(rng).random(len(keep)) < self._chances(positions)
        return keep

    def _chances(self, positions: Array) -> Array:
        """Each position's probability of not being skipped."""
        skips = np.zeros(MOST_PIECES + 1)
        skips[: len(self.skip_by_pieces)] = self.skip_by_pieces
        white, black = np.bitwise_count(positions["sides"].view(np.uint64)).T
        return (1 - self.skip) * (1 - skips)[white + black]


@native
def _mark_kept(
    positions: Array,
    keep: Array,
    min_ply: int,
    min_pieces: int,
    max_score: int,
    max_contradiction: int,
    drop_checks: bool,
    drop_tactical: bool,
    drop_castling: bool,
) -> None:
    for i in range(len(positions)):
        position = positions[i]
        score, result = position.score, position.result
        _, target, kind, _ = split_move(int64(position.move))
        is_capture = (position.board[target] != EMPTY) & (position.move != NO_MOVE)
        is_tactical = (kind != CASTLING) & (is_capture | (kind != ORDINARY))
        is_dropped = (  # Without branches, which would be hard to predict.
            (score == NO_SCORE)
            | (position.ply < min_ply)
            | (count(occupied(position)) < min_pieces)
            | (abs(score) > max_score)
            | ((abs(score) * (result == 0) - result * score) > max_contradiction)
            | (drop_tactical & is_tactical)
            | (drop_castling & (kind == CASTLING))
            | (drop_checks and in_check(position))
        )
        keep[i] = not is_dropped


VIRIFORMAT_FILTER = Filter(
    min_ply=16, min_pieces=4, max_score=31338, drop_checks=True, drop_tactical=True
)
BINPACK_FILTER = Filter(
    min_ply=16, max_score=10000, drop_checks=True, drop_tactical=True, drop_castling=True
)
