"""As much of chess as it takes to replay a recorded game and to notice when it is corrupt."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from treadle.chess.formats.bits import (
    below,
    count,
    has,
    int64,
    leading_zeros,
    lowest,
    native,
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


def _reach(steps: Iterable[tuple[int, int]]) -> Array:
    """For each square, the set of those that lie some (files, ranks) away."""
    table = np.zeros(64, np.int64)
    rank, file = np.divmod(np.arange(64), 8)
    for files, ranks in steps:
        inside = (file + files >= 0) & (file + files < 8) & (rank + ranks >= 0) & (rank + ranks < 8)
        table[inside] |= 1 << (np.flatnonzero(inside) + 8 * ranks + files)
    return table


_NEAR = [(files, ranks) for files in range(-2, 3) for ranks in range(-2, 3)]
_KNIGHT = _reach(step for step in _NEAR if abs(step[0] * step[1]) == 2)
_KING = _reach(step for step in _NEAR if max(map(abs, step)) == 1)
_PAWN = np.stack([_reach([(-1, ahead), (1, ahead)]) for ahead in (1, -1)])
_LINES = np.stack(
    [
        _reach((n * files, n * ranks) for n in range(-7, 8) if n)
        for files, ranks in [(1, 0), (0, 1), (1, 1), (1, -1)]
    ]
)


@native
def _slide(line: int, square: int, blockers: int) -> int:
    """The squares of a line, as far as the first blocker each way."""
    squares = _LINES[line, square]
    first = 63 - leading_zeros(squares & blockers & below(square) | 1)
    last = lowest(squares & blockers & ~below(square) | -1 << 63)
    return squares & ~below(first) & ~(-2 << last)


@native
def attacks(kind: int, side: int, square: int, blockers: int) -> int:
    if kind == PAWN:
        return _PAWN[side, square]
    if kind == KNIGHT:
        return _KNIGHT[square]
    if kind == KING:
        return _KING[square]
    squares = 0
    if kind != BISHOP:
        squares |= _slide(0, square, blockers) | _slide(1, square, blockers)
    if kind != ROOK:
        squares |= _slide(2, square, blockers) | _slide(3, square, blockers)
    return squares


@native
def _is_attacked(position: Position, square: int, blockers: int, enemies: int) -> bool:
    """A piece attacks the square if one of its kind would attack it from there."""
    side = int64(position.mover)
    suspects = (attacks(int64(QUEEN), side, square, blockers) | _KNIGHT[square]) & enemies
    while suspects:
        suspect = lowest(suspects)
        if has(attacks(position.board[suspect] & 7, side, square, blockers), suspect):
            return True
        suspects = without_lowest(suspects)
    return False


@native
def in_check(position: Position) -> bool:
    king = int64(position.kings[position.mover])
    return _is_attacked(position, king, occupied(position), position.sides[1 - position.mover])


@native
def targets(position: Position, origin: int) -> int:
    """Where the mover's piece can go but for pins and checks, castling aside."""
    kind, side = position.board[origin] & 7, int64(position.mover)
    blockers = occupied(position)
    squares = attacks(kind, side, origin, blockers) & ~position.sides[side]
    if kind != PAWN:
        return squares
    passed = 0 if position.en_passant == NO_SQUARE else 1 << position.en_passant
    squares &= blockers | passed
    step = -8 if side else 8
    if 0 <= origin + step < 64 and not has(blockers, origin + step):
        squares |= 1 << origin + step
        if origin >> 3 == (6 if side else 1):
            squares |= 1 << origin + 2 * step & ~blockers
    return squares


@native
def promotes(position: Position, origin: int) -> bool:
    return position.board[origin] & 7 == PAWN and origin >> 3 == (1 if position.mover else 6)


@native
def kind_of_move(position: Position, origin: int, target: int) -> int:
    if has(position.sides[position.mover], target):
        return CASTLING
    if promotes(position, origin):
        return PROMOTION
    is_pawn = position.board[origin] & 7 == PAWN
    return EN_PASSANT if is_pawn and target == position.en_passant else ORDINARY


@native
def _castled(king: int, rook: int) -> tuple[int, int]:
    """Where the king and the rook end."""
    corner = king & 56
    return (corner + 6, corner + 5) if rook > king else (corner + 2, corner + 3)


@native
def _between(first: int, second: int) -> int:
    """Both ends included."""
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
    king = target if origin == king else king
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
def _lift(position: Position, square: int) -> int:
    piece = int64(position.board[square])
    position.board[square] = EMPTY
    position.sides[piece >> 3] &= ~(1 << square)
    return piece


@native
def _place(position: Position, square: int, piece: int) -> None:
    position.board[square] = piece
    position.sides[piece >> 3] |= 1 << square
    if piece & 7 == KING:
        position.kings[piece >> 3] = square
        position.castling &= ~(255 << 56 * (piece >> 3))


@native
def play(position: Position) -> None:
    """Makes the position's own move, which must be legal. The move and score become stale."""
    origin, target, kind, promotion = split_move(int64(position.move))
    piece, taken = _lift(position, origin), _lift(position, target)
    position.castling &= ~(1 << origin | 1 << target)
    if kind == CASTLING:
        king, rook = _castled(origin, target)
        _place(position, king, piece)
        _place(position, rook, taken)
    else:
        _place(position, target, piece + KNIGHT + promotion if kind == PROMOTION else piece)
    if kind == EN_PASSANT:
        _lift(position, target ^ 8)
    is_pawn = piece & 7 == PAWN
    resets = is_pawn or (taken != EMPTY and kind != CASTLING)
    position.clock = 0 if resets else position.clock + 1
    position.ply += 1
    position.mover ^= 1
    position.result = -position.result
    position.en_passant = NO_SQUARE
    if is_pawn and origin ^ target == 16:
        position.en_passant = target ^ 8
        _drop_idle_en_passant(position)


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
    position.sides[0] = position.sides[1] = 0
    kings = 0
    for square in range(64):
        piece = position.board[square]
        if piece != EMPTY:
            if piece & 7 > KING:
                return Fault.PIECE
            position.sides[piece >> 3] |= 1 << square
            if piece & 7 == KING:
                position.kings[piece >> 3] = square
                kings |= 1 << square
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
