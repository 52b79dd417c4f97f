"""As much of chess as it takes to replay a recorded game and to notice when it is corrupt."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from treadle.chess.formats.bits import (
    below,
    count,
    has,
    int64,
    lowest,
    native,
    pick,
    without_lowest,
)
from treadle.chess.formats.faults import Fault
from treadle.chess.formats.positions import (
    BISHOP,
    BLACK,
    CASTLING,
    EMPTY,
    EN_PASSANT,
    KING,
    KNIGHT,
    NO_SQUARE,
    ORDINARY,
    PAWN,
    PROMOTION,
    QUEEN,
    ROOK,
    Array,
    Position,
    make_move,
    occupied,
    split_move,
)
from treadle.chess.formats.vectors import copy_board, set_square, slides, squares_where


def _reach(steps: Iterable[tuple[int, int]]) -> Array:
    """For each square, the set of those that lie some (files, ranks) away."""
    table = np.zeros(64, np.int64)
    rank, file = np.divmod(np.arange(64), 8)
    for files, ranks in steps:
        inside = (file + files >= 0) & (file + files < 8) & (rank + ranks >= 0) & (rank + ranks < 8)
        table[inside] |= 1 << (np.flatnonzero(inside) + 8 * ranks + files)
    return table


_KIND = BLACK - 1  # The bits of a code that give its kind.
_NO_KINDS = 6  # The bits that the two kinds beyond a king share.
_NEAR = [(files, ranks) for files in range(-2, 3) for ranks in range(-2, 3)]
_KNIGHT = _reach(step for step in _NEAR if abs(step[0] * step[1]) == 2)
_KING = _reach(step for step in _NEAR if max(map(abs, step)) == 1)
_PAWN = np.stack([_reach([(-1, ahead), (1, ahead)]) for ahead in (1, -1)])
_AHEAD = np.stack([_reach([(0, ahead)]) for ahead in (1, -1)])
_LEAP = np.stack([_reach([(0, 2 * ahead)]) for ahead in (1, -1)]) * (
    np.arange(64) // 8 == [[1], [6]]
)
_LINES = np.stack(  # By square, in the order that `slides` takes.
    [
        _reach((way * n * files, way * n * ranks) for n in range(1, 8))
        for way in (-1, 1)
        for files, ranks in [(1, 0), (0, 1), (1, 1), (-1, 1)]
    ],
    axis=1,
)
# By piece code: where it captures with one step, and whether it slides straight and diagonally.
_STEPS = np.zeros((2 * BLACK, 64), np.int64)
_STEPS[PAWN::BLACK], _STEPS[KNIGHT::BLACK], _STEPS[KING::BLACK] = _PAWN, _KNIGHT, _KING
_IS_LEAP = np.zeros((BLACK, 64), np.int64)  # A mask, by kind and by the origin XOR the target.
_IS_LEAP[PAWN, 16] = -1
_STRAIGHT, _DIAGONAL = (
    -np.isin(np.arange(2 * BLACK) % BLACK, [kind, QUEEN]).astype(np.int64)
    for kind in (ROOK, BISHOP)
)


@native
def _is_attacked(position: Position, square: int, blockers: int, enemies: int) -> bool:
    """Whether one of `enemies` attacks the square, with `blockers` in the way of sliding pieces.

    It looks outward from the square, as each kind of piece would attack from there.
    """
    straight, diagonal = slides(_LINES, square, blockers)
    attackers = (
        _PAWN[position.mover & 1, square & 63] & squares_where(position, _KIND, PAWN)
        | _KNIGHT[square & 63] & squares_where(position, _KIND, KNIGHT)
        | diagonal & squares_where(position, _KIND, BISHOP)
        | straight & squares_where(position, _KIND, ROOK)
        | (straight | diagonal) & squares_where(position, _KIND, QUEEN)
        | _KING[square & 63] & squares_where(position, _KIND, KING)
    )
    return attackers & enemies != 0


@native
def in_check(position: Position) -> bool:
    king = int64(position.kings[position.mover])
    return _is_attacked(position, king, occupied(position), position.sides[1 - position.mover])


@native
def attacks(position: Position, origin: int) -> int:
    """The squares that the piece on `origin` attacks.

    It computes every kind's attacks and masks them, since a branch on the kind is hard to predict.
    """
    piece = position.board[origin] & 15
    straight, diagonal = slides(_LINES, origin, occupied(position))
    return _STEPS[piece, origin] | straight & _STRAIGHT[piece] | diagonal & _DIAGONAL[piece]


@native
def targets(position: Position, origin: int) -> int:
    """The squares that the mover's piece can go to, ignoring pins, checks and castling."""
    piece, blockers, squares = position.board[origin], occupied(position), attacks(position, origin)
    passed = (position.en_passant != NO_SQUARE) << (position.en_passant & 63)
    ahead = _AHEAD[position.mover & 1, origin] & ~blockers
    leap = pick(ahead != 0, _LEAP[position.mover & 1, origin] & ~blockers, 0)
    squares = pick(piece & 7 == PAWN, squares & (blockers | passed) | ahead | leap, squares)
    return squares & ~position.sides[position.mover]


@native
def promotes(position: Position, origin: int) -> bool:
    return (position.board[origin] & 7 == PAWN) & (origin >> 3 == 6 - 5 * position.mover)


@native
def kind_of_move(position: Position, origin: int, target: int) -> int:
    if has(position.sides[position.mover], target):
        return CASTLING
    if promotes(position, origin):
        return PROMOTION
    is_pawn = position.board[origin] & 7 == PAWN
    return EN_PASSANT if is_pawn & (target == position.en_passant) else ORDINARY


@native
def _castled(king: int, rook: int) -> tuple[int, int]:
    """The squares on which the king and the rook end after castling."""
    corner = king & 56
    return (corner + 6, corner + 5) if rook > king else (corner + 2, corner + 3)


@native
def _between(first: int, second: int) -> int:
    """The set of squares from `first` to `second`, with both included."""
    return ~below(min(first, second)) & ~(-2 << max(first, second))


@native
def is_legal(position: Position, move: int) -> bool:
    origin, target, kind, _ = split_move(move)
    if not has(position.sides[position.mover], origin):
        return False
    if kind == CASTLING:
        is_offered = origin == position.kings[position.mover] and has(position.castling, target)
    else:
        is_offered = has(targets(position, origin), target)
    return is_offered and kind == kind_of_move(position, origin, target) and is_safe(position, move)


@native
def is_safe(position: Position, move: int) -> bool:
    """Whether a move to one of a piece's `targets`, or castling with the right to, is legal.

    Castling out of check or through it passes, as it leaves a position that can be used.
    """
    origin, target, kind, _ = split_move(move)
    own, enemies = position.sides[position.mover], position.sides[1 - position.mover]
    king = int64(position.kings[position.mover])
    others = (own | enemies) & ~(1 << origin) & ~(1 << target)
    if kind == CASTLING:
        king, rook = _castled(origin, target)
        if others & (_between(origin, king) | _between(target, rook)):
            return False
        return not _is_attacked(position, king, others | 1 << rook, enemies)
    if position.board[target] & 7 == KING:
        return False
    if kind == EN_PASSANT:
        others &= ~(1 << (target ^ 8))
    king = pick(origin == king, target, king)
    return not _is_attacked(position, king, others | 1 << target, enemies & others)


@native
def _drop_idle_en_passant(position: Position) -> None:
    target = int64(position.en_passant)
    takers = _PAWN[1 - position.mover, target] & position.sides[position.mover]
    while takers:
        if is_legal(position, make_move(lowest(takers), target, EN_PASSANT, 0)):
            return
        takers = without_lowest(takers)
    position.en_passant = NO_SQUARE


@native
def play(before: Position, after: Position) -> None:
    """Fills in `after` from the move of `before`, which must be legal. It gets no move or score."""
    origin, target, kind, promotion = split_move(int64(before.move))
    mover, piece, taken = before.mover & 1, int64(before.board[origin]), int64(before.board[target])
    touched = 1 << origin | 1 << target
    own, other = before.sides[mover] & ~touched, before.sides[1 - mover] & ~touched
    is_pawn, is_king = piece & 7 == PAWN, piece & 7 == KING
    copy_board(before, after)
    set_square(after, origin, EMPTY)
    if kind == CASTLING:
        set_square(after, target, EMPTY)
        target, rook = _castled(origin, target)
        set_square(after, rook, taken)
        own |= 1 << rook
    elif kind == EN_PASSANT:
        set_square(after, target ^ 8, EMPTY)
        other &= ~(1 << (target ^ 8))
    set_square(after, target, piece + KNIGHT + promotion if kind == PROMOTION else piece)
    after.sides[mover], after.sides[1 - mover] = own | 1 << target, other
    after.kings[mover] = pick(is_king, target, before.kings[mover])
    after.kings[1 - mover] = before.kings[1 - mover]
    after.castling = before.castling & ~touched & ~pick(is_king, 255 << 56 * mover, 0)
    after.clock = pick(is_pawn | (taken != EMPTY) & (kind != CASTLING), 0, before.clock + 1)
    after.ply, after.mover, after.result = before.ply + 1, 1 - mover, -before.result
    after.en_passant = NO_SQUARE
    if _PAWN[mover, target ^ 8] & other & _IS_LEAP[piece & 7, origin ^ target]:
        after.en_passant = target ^ 8
        _drop_idle_en_passant(after)


@native
def _may_hold_rights(position: Position, side: int) -> bool:
    rooks, king = position.castling & position.sides[side], int64(position.kings[side])
    home = 255 << 56 * side
    if rooks and (rooks & ~home or not has(home, king)):
        return False
    return count(rooks & below(king)) <= 1 and count(rooks & ~below(king)) <= 1


@native
def settle(position: Position) -> Fault:
    """Checks a position that a reader has filled in, and derives its `sides` and `kings`."""
    pieces = ~squares_where(position, 255, EMPTY)
    kings, black = squares_where(position, _KIND, KING), squares_where(position, BLACK, BLACK)
    if pieces & squares_where(position, _NO_KINDS, _NO_KINDS):
        return Fault.PIECE
    position.sides[0], position.sides[1] = pieces & ~black, black
    position.kings[0], position.kings[1] = lowest(kings & ~black), lowest(kings & black)
    if count(occupied(position)) > 32:
        return Fault.CROWDED
    if count(kings & position.sides[0]) != 1 or count(kings & position.sides[1]) != 1:
        return Fault.KINGS
    for side in range(2):
        if not _may_hold_rights(position, side):
            return Fault.CASTLING
    if not -1 <= position.result <= 1:
        return Fault.RESULT
    target = position.en_passant
    if target != NO_SQUARE:
        if target >> 3 != (2 if position.mover else 5) or position.board[target] != EMPTY:
            return Fault.EN_PASSANT
        if position.board[target ^ 8] != PAWN + BLACK * (1 - position.mover):
            return Fault.EN_PASSANT
        _drop_idle_en_passant(position)
    return Fault.NONE
