"""What the formats that hold whole games share."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import numpy as np

from treadle.chess.formats.bits import native
from treadle.chess.formats.faults import LONGEST_GAME, DataError
from treadle.chess.formats.fen import fens, has_standard_castling
from treadle.chess.formats.positions import NO_MOVE, POSITION, Array, Position
from treadle.chess.formats.rules import play

BLOCK = 1 << 14  # A decoder returns once it has this many positions, at the end of a game.
LARGEST_BLOCK = BLOCK + LONGEST_GAME  # Of any format.


def room_for_block() -> Array:
    return np.empty(LARGEST_BLOCK, POSITION)


@native
def _is_same(first: Position, second: Position) -> bool:
    for square in range(64):
        if first.board[square] != second.board[square]:
            return False
    return (
        first.mover == second.mover
        and first.castling == second.castling
        and first.en_passant == second.en_passant
        and first.ply == second.ply
        and first.result == second.result
    )


@native
def _mark_starts(positions: Array, played: Array, starts: Array) -> None:
    length = 1
    for i in range(1, len(positions)):
        if length < LONGEST_GAME and NO_MOVE not in (positions[i - 1].move, positions[i].move):
            play(positions[i - 1], played[0])
            starts[i] = not _is_same(played[0], positions[i])
        length = 1 if starts[i] else length + 1


def game_starts(positions: Array) -> Array:
    """Which positions do not follow from the one before by its move."""
    starts = np.ones(len(positions), bool)
    _mark_starts(positions, np.empty(1, POSITION), starts)
    return starts


def whole_games(blocks: Iterable[Array]) -> Iterator[tuple[Array, Array]]:
    """Regroups positions so that no game is split, with the bounds of the games in each group."""
    rest = np.empty(0, POSITION)
    for block in blocks:
        positions = np.concatenate([rest, block], dtype=POSITION)
        if len(bounds := np.flatnonzero(game_starts(positions))):
            yield positions, bounds
            rest = positions[bounds[-1] :]
    yield rest, np.unique([0, len(rest)])


def refuse(positions: Array, unfit: Array, reason: str) -> None:
    if unfit.any():
        raise DataError(f"cannot write {fens(positions[unfit][:1])[0]}: {reason}")


def refuse_chess960(positions: Array, format: str) -> None:
    refuse(positions, ~has_standard_castling(positions), f"{format} has no Chess960 castling")
