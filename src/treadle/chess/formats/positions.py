"""The position that every format converts to and from, and the nibble lists that store boards."""

from __future__ import annotations

from typing import Any, TypeAlias

import numpy as np

from treadle.chess.formats.bits import count, lowest, native, without_lowest
from treadle.chess.formats.faults import Fault

Array: TypeAlias = np.ndarray[Any, Any]
Position: TypeAlias = Any  # An element of an array. Native code changes it in place.

PAWN, KNIGHT, BISHOP, ROOK, QUEEN, KING = range(6)
BLACK = 8  # Added to a piece's type.
EMPTY = 7
NO_SQUARE = 64
NO_SCORE = 32002

# A move is `origin | target << 6 | promotion << 12 | kind << 14`, as in viriformat.
ORDINARY, EN_PASSANT, CASTLING, PROMOTION = range(4)
NO_MOVE = 0

POSITION = np.dtype(
    [
        ("board", "u1", 64),  # The piece on each square, from a1.
        ("sides", "i8", 2),  # The squares of White and of Black.
        ("castling", "i8"),  # The squares of the rooks that may castle.
        ("score", "i4"),  # For the mover.
        ("ply", "i4"),
        ("clock", "u2"),
        ("move", "u2"),
        ("kings", "u1", 2),
        ("mover", "u1"),  # 0 for White and 1 for Black.
        ("en_passant", "u1"),  # The target square, only if a capture there is legal.
        ("result", "i1"),  # For the mover: -1, 0 or 1.
    ],
    align=True,
)


@native
def make_move(origin: int, target: int, kind: int, promotion: int) -> int:
    """Packs a move into 16 bits.

    `promotion` counts from 0 for a knight, and is for that kind only.
    """
    return origin | target << 6 | (promotion << 12 if kind == PROMOTION else 0) | kind << 14


@native
def split_move(move: int) -> tuple[int, int, int, int]:
    return move & 63, move >> 6 & 63, move >> 14, move >> 12 & 3


@native
def stored_score(score: int) -> int:
    """Clamps a score to 16 bits. The only one that can exceed them is -32768 negated."""
    return min(score, 32767)


@native
def sign(position: Position) -> int:
    """1 if White is to move and -1 if Black is, to turn the mover's score into White's."""
    return -1 if position.mover else 1


@native
def occupied(position: Position) -> int:
    return position.sides[0] | position.sides[1]


@native
def nibble(nibbles: Array, index: int) -> int:
    return nibbles[index >> 1] >> 4 * (index & 1) & 15


@native
def set_nibble(nibbles: Array, index: int, code: int) -> None:
    shift = 4 * (index & 1)
    nibbles[index >> 1] = nibbles[index >> 1] & ~(15 << shift) | code << shift


@native
def unpack_codes(occupancy: int, nibbles: Array, position: Position) -> Fault:
    """Starts a position afresh, with the format's own code on each occupied square."""
    pieces = count(occupancy)
    if pieces > 32:
        return Fault.CROWDED
    for square in range(64):
        position.board[square] = EMPTY
    for index in range(pieces):
        position.board[lowest(occupancy)] = nibble(nibbles, index)
        occupancy = without_lowest(occupancy)
    for byte in range(16):
        if nibbles[byte] >> 4 * min(max(pieces - 2 * byte, 0), 2):
            return Fault.SURPLUS
    position.castling = position.mover = position.clock = position.ply = 0
    position.move, position.en_passant = NO_MOVE, NO_SQUARE
    return Fault.NONE
