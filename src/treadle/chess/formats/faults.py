"""What can be wrong with a file, and where."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from typing import NoReturn, TypeAlias

PathLike: TypeAlias = str | os.PathLike[str]


class DataError(ValueError):
    """A file does not hold what it should. The message names the file and the place."""


class Fault(IntEnum):
    """Native code returns one of these, where Python code would raise."""

    NONE = 0
    CROWDED = 1
    PIECE = 2
    SURPLUS = 3
    KINGS = 4
    KING_SQUARE = 5
    RESULT = 6
    CASTLING = 7
    EN_PASSANT = 8
    MOVE = 9
    SCORE = 10
    CUT_SHORT = 11
    ENDLESS = 12


LONGEST_GAME = 1 << 16  # In positions. The count in a binpack chain can say no more.

CAUSES = {
    Fault.CROWDED: "the board has more than 32 pieces",
    Fault.PIECE: "a piece code is invalid",
    Fault.SURPLUS: "there are more piece codes than occupied squares",
    Fault.KINGS: "each side must have exactly one king",
    Fault.KING_SQUARE: "a king is not on the square given for it",
    Fault.RESULT: "the result is not a loss, a draw or a win",
    Fault.CASTLING: "a castling right does not fit the rooks and the king",
    Fault.EN_PASSANT: "the en passant square is impossible",
    Fault.MOVE: "the move is illegal",
    Fault.SCORE: "a score does not fit in 16 bits",
    Fault.CUT_SHORT: "the game is cut short",
    Fault.ENDLESS: f"the game has no end within {LONGEST_GAME:,} moves",
}


def stop(error: DataError) -> NoReturn:
    raise error


@dataclass(frozen=True)
class Reporter:
    """Tells `handle` of each fault in one file. If that returns, the reader skips the damage."""

    path: PathLike
    format: str
    handle: Callable[[DataError], None] = stop

    def __call__(self, unit: str, place: int, cause: str | Fault) -> None:
        text = CAUSES[cause] if isinstance(cause, Fault) else cause
        self.handle(DataError(f"{self.path}: {unit} {place}: {text} (read as {self.format})"))
