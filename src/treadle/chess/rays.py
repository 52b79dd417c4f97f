"""Where each piece can go on an empty board, as eight rays: one for each direction or leap."""

from __future__ import annotations

import numpy as np

from treadle.chess.formats.positions import (
    BISHOP,
    BLACK,
    KING,
    KNIGHT,
    PAWN,
    QUEEN,
    ROOK,
    Array,
)

RAYS = 8
RISING_RAYS = 4  # The first ones lead to higher squares, and the others are their opposites.

_DIRECTIONS = [(1, 0), (0, 1), (1, 1), (-1, 1)]  # Files and ranks.
_LEAPS = [(2, 1), (-2, 1), (1, 2), (-1, 2)]
_USED = {ROOK: (0, 1, 4, 5), BISHOP: (2, 3, 6, 7), PAWN: (2, 3), PAWN + BLACK: (6, 7)}


def ray_squares() -> Array:
    """Whether a square lies on a ray, by the piece's code, its square, the ray and that square."""
    table = np.zeros((2 * BLACK, 64, RAYS, 64), bool)
    rank, file = np.divmod(np.arange(64), 8)
    files_to, ranks_to = file - file[:, None], rank - rank[:, None]
    for code in [*range(KING + 1), *range(BLACK, BLACK + KING + 1)]:
        kind = code % BLACK
        for ray in _USED.get(code, _USED.get(kind, range(RAYS))):
            files, ranks = (_LEAPS if kind == KNIGHT else _DIRECTIONS)[ray % RISING_RAYS]
            distances = np.arange(1, 8 if kind in (BISHOP, ROOK, QUEEN) else 2)[:, None, None]
            distances *= 1 if ray < RISING_RAYS else -1
            is_reached = (files_to == distances * files) & (ranks_to == distances * ranks)
            table[code, :, ray] = is_reached.any(axis=0)
    return table
