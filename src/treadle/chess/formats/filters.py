"""Which positions of a game are worth learning from: quiet ones, with an ordinary score."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from treadle.chess.formats.bits import native
from treadle.chess.formats.positions import (
    CASTLING,
    EMPTY,
    NO_MOVE,
    NO_SCORE,
    ORDINARY,
    Array,
)
from treadle.chess.formats.rules import in_check


@dataclass(frozen=True)
class Filter:
    """Called on positions, it says which to keep. By default, all that have a score."""

    min_ply: int = 0
    min_pieces: int = 0
    max_score: int | None = None
    max_contradiction: int | None = None  # How far the score may lie on the result's wrong side.
    drop_checks: bool = False
    drop_tactical: bool = False  # The move is a capture or a promotion.
    drop_castling: bool = False

    def __call__(self, positions: Array) -> Array:
        score, move = positions["score"], positions["move"]
        kind = move >> 14
        keep = (score != NO_SCORE) & (positions["ply"] >= self.min_ply)
        if self.min_pieces:
            keep &= piece_counts(positions) >= self.min_pieces
        if self.max_score is not None:
            keep &= abs(score) <= self.max_score
        if self.max_contradiction is not None:
            result = positions["result"]
            keep &= np.where(result, -result * score, abs(score)) <= self.max_contradiction
        if self.drop_tactical:
            taken = positions["board"][np.arange(len(positions)), move >> 6 & 63]
            keep &= (kind == ORDINARY) & (taken == EMPTY) | (kind == CASTLING) | (move == NO_MOVE)
        if self.drop_castling:
            keep &= kind != CASTLING
        if self.drop_checks:
            _drop_checks(positions, keep)
        return keep


def piece_counts(positions: Array) -> Array:
    white, black = positions["sides"].T
    return np.bitwise_count((white | black).view(np.uint64))


@native
def _drop_checks(positions: Array, keep: Array) -> None:
    for i in range(len(positions)):
        keep[i] = keep[i] and not in_check(positions[i])


VIRIFORMAT_FILTER = Filter(
    min_ply=16, min_pieces=4, max_score=31338, drop_checks=True, drop_tactical=True
)
BINPACK_FILTER = Filter(
    min_ply=16, max_score=10000, drop_checks=True, drop_tactical=True, drop_castling=True
)
