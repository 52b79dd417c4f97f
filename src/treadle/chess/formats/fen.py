"""Positions as FEN, and moves in UCI's notation."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from treadle.chess.formats.bits import int64, native
from treadle.chess.formats.faults import CAUSES, Fault
from treadle.chess.formats.positions import (
    CASTLING,
    KING,
    NO_MOVE,
    NO_SQUARE,
    POSITION,
    PROMOTION,
    Array,
    Position,
    make_move,
)
from treadle.chess.formats.rules import is_legal, kind_of_move, settle

_LETTERS = b"PNBRQK?.pnbrqk"  # By piece code.
_TO_CODES = bytes.maketrans(_LETTERS, bytes(range(len(_LETTERS))))
_TO_LETTERS = bytes.maketrans(bytes(range(len(_LETTERS))), _LETTERS)
_FILES = "abcdefgh"
_SQUARES = [file + rank for rank in "12345678" for file in _FILES]
_SQUARE_NUMBERS = {name: square for square, name in enumerate(_SQUARES)} | {"-": NO_SQUARE}
_GAPS = [(str(n), "." * n) for n in range(8, 0, -1)]
_BOARD = re.compile(r"([PNBRQKpnbrqk.]{8}/){7}[PNBRQKpnbrqk.]{8}")
_MOVE = re.compile(r"([a-h][1-8])([a-h][1-8])([nbrq]?)")
_STANDARD_RIGHTS = {7: "K", 0: "Q", 63: "k", 56: "q"}


class Fields(NamedTuple):
    """What a line of text says of a position, before that is checked against the rules."""

    board: str  # A letter or a dot for each square, from a1.
    mover: int
    castling: int = 0
    en_passant: int = NO_SQUARE
    clock: int = 0
    ply: int = 0
    score: int = 0
    result: int = 0
    move: int = NO_MOVE  # Its kind is only known for a promotion.


def parse_board(text: str) -> str:
    expanded = text
    for digit, gap in _GAPS:
        expanded = expanded.replace(digit, gap)
    if "." in text or not _BOARD.fullmatch(expanded):
        raise ValueError(f"{shown(text)} is not a FEN's board, which has 8 ranks of 8 squares")
    return "".join(reversed(expanded.split("/")))


def parse_fen(text: str) -> Fields:
    """Fields may be left off the end. Castling rights may be given as Chess960's rook files."""
    given = text.split()
    if not 1 <= len(given) <= 6:
        raise ValueError(f"{shown(text)} is not a FEN, which has at most 6 fields")
    placement, side, rights, target, clock, fullmove = given + [*"?w--01"][len(given) :]
    board = parse_board(placement)
    mover = parse_side(side)
    if target not in _SQUARE_NUMBERS:
        raise ValueError(f"the en passant square is {shown(target)}, not a square or -")
    return Fields(
        board,
        mover,
        0 if rights == "-" else _parse_rights(rights, board),
        _SQUARE_NUMBERS[target],
        parse_integer("halfmove clock", clock, 0, 65535),
        2 * max(parse_integer("move number", fullmove, 0, 65535) - 1, 0) + mover,
    )


def parse_side(text: str) -> int:
    """0 for White and 1 for Black, in either case."""
    if text.lower() not in ("w", "b"):
        raise ValueError(f"the side to move is {shown(text)}, not w or b")
    return int(text.lower() == "b")


def _parse_rights(rights: str, board: str) -> int:
    rooks = 0
    for letter in rights:
        corner, rook = (0, "R") if letter.isupper() else (56, "r")
        rank, name = board[corner : corner + 8], letter.lower()
        file = {"k": rank.rfind(rook), "q": rank.find(rook)}.get(name, _FILES.find(name))
        king = rank.find("K" if letter.isupper() else "k")
        is_astray = file < king if name == "k" else name == "q" and file > king
        if file < 0 or rank[file] != rook or is_astray:
            raise ValueError(f"the castling right {shown(letter)} has no rook")
        rooks |= 1 << corner + file
    return rooks - (rooks >> 63 << 64)  # As an int64.


def parse_move(text: str) -> int:
    if text in ("0000", "(none)"):
        return NO_MOVE
    if not (match := _MOVE.fullmatch(text.lower())):
        raise ValueError(f"the move is {shown(text)}, and should be like e2e4 or e7e8q")
    origin, target, piece = match.groups()
    promotion = PROMOTION << 14 | "nbrq".index(piece) << 12 if piece else 0
    return _SQUARE_NUMBERS[origin] | _SQUARE_NUMBERS[target] << 6 | promotion


def parse_integer(name: str, text: str, low: int, high: int) -> int:
    digits = text[1:] if text[:1] in ("+", "-") else text
    if digits.isascii() and digits.isdigit() and len(digits) < 20 and low <= int(text) <= high:
        return int(text)
    raise ValueError(f"the {name} is {shown(text)}, not a whole number from {low} to {high}")


def shown(text: str) -> str:
    return ascii(text[:80]) + "..." * (len(text) > 80)


def assemble(rows: Sequence[Fields]) -> tuple[Array, Array]:
    """The positions, and a `Fault` for each."""
    positions, faults = np.zeros(len(rows), POSITION), np.zeros(len(rows), np.uint8)
    for name, column in zip(Fields._fields, zip(*rows)):
        if name == "board":
            codes = "".join(column).encode().translate(_TO_CODES)
            positions[name] = np.frombuffer(codes, np.uint8).reshape(-1, 64)
        else:
            positions[name] = column
    _settle_all(positions, faults)
    return positions, faults


def from_fens(*fens: str) -> Array:
    """Parses FENs into an array of `POSITION`."""
    positions, faults = assemble([parse_fen(text) for text in fens])
    for index in np.flatnonzero(faults):
        raise ValueError(f"{shown(fens[index])}: {CAUSES[Fault(faults[index])]}")
    return positions


@native
def _settle_move(position: Position) -> bool:
    origin, target = position.move & 63, position.move >> 6 & 63
    if position.board[origin] & 7 == KING and origin & 7 == 4 and abs(target - origin) == 2:
        target = origin + 3 if target > origin else origin - 4
    kind = kind_of_move(position, origin, target)
    if (kind == PROMOTION) != (position.move >> 14 == PROMOTION):
        return False
    position.move = make_move(origin, target, kind, position.move >> 12 & 3)
    return is_legal(position, int64(position.move))


@native
def _settle_all(positions: Array, faults: Array) -> None:
    for i in range(len(positions)):
        fault = settle(positions[i])
        if fault == Fault.NONE and positions[i].move != NO_MOVE and not _settle_move(positions[i]):
            fault = Fault.MOVE
        faults[i] = fault.value


def has_standard_castling(positions: Array) -> Array:
    white, black = positions["castling"] & 255, positions["castling"] >> 56 & 255
    kings = positions["kings"].T
    is_home = ((white == 0) | (kings[0] == 4)) & ((black == 0) | (kings[1] == 60))
    return is_home & ((white | black) & 0b0111_1110 == 0)


def fens(positions: Array) -> list[str]:
    """The FEN of each position. Chess960's castling rights are given as the files of the rooks."""
    ranks = np.full((len(positions), 8, 9), ord("/"), np.uint8)
    letters = positions["board"].tobytes().translate(_TO_LETTERS)
    ranks[:, ::-1, :8] = np.frombuffer(letters, np.uint8).reshape(-1, 8, 8)
    ranks[:, -1, -1] = ord(" ")
    boards = ranks.tobytes().decode()
    for digit, gap in _GAPS:
        boards = boards.replace(gap, digit)
    states = positions[["mover", "castling", "en_passant", "clock", "ply"]].tolist()
    return [
        f"{board} {'wb'[mover]} {_rights(rooks, is_standard)} "
        f"{'-' if target == NO_SQUARE else _SQUARES[target]} {clock} {ply // 2 + 1}"
        for board, is_standard, (mover, rooks, target, clock, ply) in zip(
            boards.split(), has_standard_castling(positions).tolist(), states
        )
    ]


def _rights(rooks: int, is_standard: bool) -> str:
    if not rooks:
        return "-"
    if is_standard:
        return "".join(name for square, name in _STANDARD_RIGHTS.items() if rooks >> square & 1)
    white, black = (
        "".join(_FILES[file] for file in reversed(range(8)) if rooks >> corner + file & 1)
        for corner in (0, 56)
    )
    return white.upper() + black


def uci(move: int, chess960: bool = False) -> str:
    """A move as UCI text, such as `e2e4`. With `chess960`, castling is the king taking its rook."""
    move = int(move)
    if move == NO_MOVE:
        return "0000"
    origin, target, kind = move & 63, move >> 6 & 63, move >> 14
    if kind == CASTLING and not chess960:
        target = origin + 2 if target > origin else origin - 2
    piece = "nbrq"[move >> 12 & 3] if kind == PROMOTION else ""
    return _SQUARES[origin] + _SQUARES[target] + piece
