"""The chains inside a binpack: a whole position, then a few bits for each one that follows.

A move is stored as its place among the pieces that could move and the squares that they could
reach. One wrong detail of the rules therefore changes the width of every later field.
"""

from __future__ import annotations

from treadle.chess.formats.bits import (
    below,
    count,
    has,
    int64,
    leading_zeros,
    native,
    nth,
    pick,
    word_at,
)
from treadle.chess.formats.faults import Fault
from treadle.chess.formats.games import BLOCK
from treadle.chess.formats.positions import (
    BLACK,
    KING,
    NO_MOVE,
    NO_SQUARE,
    PAWN,
    ROOK,
    Array,
    Position,
    make_move,
    occupied,
    set_nibble,
    split_move,
    stored_score,
    unpack_codes,
)
from treadle.chess.formats.rules import (
    is_legal,
    is_safe,
    kind_of_move,
    play,
    promotes,
    settle,
    targets,
)

HEAD = 34  # Bytes.
LONGEST_LINK = 4  # Bytes: 5 bits for the piece, 5 for its target and 20 for the score.
MAX_PLY = (1 << 14) - 1

_PASSED_PAWN, _WHITE_CASTLER, _BLACK_CASTLER, _BLACK_KING_TO_MOVE = range(12, 16)
_MORE_FOLLOWS = 0b10000_10000_10000_10000  # The first bit of each group of a score.
_KINDS = (0, 3, 2, 1)  # From a binpack's kinds of move to ours, and back.


@native
def _zigzag(value: int) -> int:
    return (value << 1 ^ value >> 63) & 0xFFFF


@native
def _unzigzag(code: int) -> int:
    return code >> 1 ^ -(code & 1)


@native
def _wrapped(value: int) -> int:
    return (value + 0x8000 & 0xFFFF) - 0x8000


@native
def _width(choices: int) -> int:
    return 64 - leading_zeros(max(choices - 1, 0))


@native
def _take(window: int, used: int, width: int) -> tuple[int, int]:
    """Reads `width` bits of a word, after its highest `used`. Returns them and the new `used`."""
    return window >> 63 - used - width >> 1 & below(width), used + width


@native
def _put(data: Array, bit: int, width: int, value: int) -> int:
    """Writes up to 16 bits over zeros, and returns the place after them."""
    window = value << 24 - (bit & 7) - width
    for i in range(3):
        data[(bit >> 3) + i] |= window >> 16 - 8 * i & 255
    return bit + width


@native
def _choices(position: Position, origin: int) -> tuple[int, int, int]:
    """A piece's targets, the rooks that it may castle with, and the moves for each target."""
    is_king = position.board[origin] & 7 == KING
    rooks = pick(is_king, position.castling & position.sides[position.mover], 0)
    return targets(position, origin), rooks, 4 if promotes(position, origin) else 1


@native
def _read_head(head: Array, position: Position) -> Fault:
    occupancy = 0
    for i in range(8):
        occupancy = occupancy << 8 | int64(head[i])
    fault = unpack_codes(occupancy, head[8:24], position)
    if fault != Fault.NONE:
        return fault
    for index in range(count(occupancy)):
        square = nth(occupancy, index)
        code = position.board[square]
        if code == _PASSED_PAWN:
            if square >> 3 not in (3, 4) or position.en_passant != NO_SQUARE:
                return Fault.EN_PASSANT
            position.board[square], position.en_passant = PAWN + BLACK * (square >> 5), square ^ 8
        elif code == _BLACK_KING_TO_MOVE:
            position.board[square], position.mover = KING + BLACK, 1
        elif code >= _WHITE_CASTLER:
            if square & 7 not in (0, 7):
                return Fault.CASTLING
            position.board[square] = ROOK + BLACK * (code - _WHITE_CASTLER)
            position.castling |= 1 << square
        else:
            position.board[square] = (code >> 1) + BLACK * (code & 1)
    move, score, ending, clock = _word(head, 24), _word(head, 26), _word(head, 28), _word(head, 30)
    position.move = make_move(move >> 8 & 63, move >> 2 & 63, _KINDS[move >> 14], move & 3)
    position.score, position.clock = _unzigzag(score), clock
    position.result, position.ply = _unzigzag(ending >> 14), ending & MAX_PLY
    return settle(position)


@native
def _word(head: Array, byte: int) -> int:
    return int64(head[byte]) << 8 | int64(head[byte + 1])


@native
def _read_link(data: Array, bit: int, previous: Position, position: Position) -> tuple[int, Fault]:
    """Fills in the position that follows `previous`."""
    window, used = word_at(data, bit >> 3), bit & 7  # It holds the longest link.
    play(previous, position)
    own = position.sides[position.mover]
    index, used = _take(window, used, _width(count(own)))
    if index >= count(own):
        return (bit & ~7) + used, Fault.MOVE
    origin = nth(own, index)
    squares, rooks, ways = _choices(position, origin)
    steps = ways * count(squares)
    index, used = _take(window, used, _width(steps + count(rooks)))
    bit = (bit & ~7) + used
    if index >= steps + count(rooks):
        return bit, Fault.MOVE
    target = nth(squares, index >> ways // 2) if index < steps else nth(rooks, index - steps)
    move = make_move(origin, target, kind_of_move(position, origin, target), index & 3)
    if not is_safe(position, move):
        return bit, Fault.MOVE
    position.move = move
    groups, _ = _take(window, used, int64(20))  # The most that a score can need.
    last = ~groups & _MORE_FOLLOWS
    if not last:
        return bit + 20, Fault.SCORE
    width = leading_zeros(last) - (64 - 20) + 5
    groups = groups & ~below(20 - width)
    change = groups >> 15 & 15 | groups >> 6 & 0xF0 | groups << 3 & 0xF00 | groups << 12 & 0xF000
    position.score = _wrapped(_unzigzag(change) - previous.score)
    return bit + width, Fault.NONE


@native
def decode(data: Array, place: int, positions: Array) -> tuple[int, int, Fault]:
    """Reads a block of chains. Returns where it stopped, the number of positions, and any fault."""
    filled = 0
    while place < len(data) and filled < BLOCK:
        if place + HEAD > len(data):
            return place, filled, Fault.CUT_SHORT
        head, first = data[place : place + HEAD], positions[filled]
        fault, links = _read_head(head, first), _word(head, 32)
        if fault != Fault.NONE:
            return place, filled, fault
        if (links or first.move != NO_MOVE) and not is_legal(first, int64(first.move)):
            return place + 24, filled, Fault.MOVE
        bit = 8 * (place + HEAD)
        for i in range(filled + 1, filled + 1 + links):
            end, fault = _read_link(data, bit, positions[i - 1], positions[i])
            if end > 8 * len(data):
                return place, filled, Fault.CUT_SHORT
            if fault != Fault.NONE:
                return bit >> 3, filled, fault
            bit = end
        place, filled = bit + 7 >> 3, filled + 1 + links
    return place, filled, Fault.NONE


@native
def _code(position: Position, square: int) -> int:
    piece = int64(position.board[square])
    if square ^ 8 == position.en_passant:
        return _PASSED_PAWN
    if has(position.castling, square):
        return _WHITE_CASTLER + (piece >> 3)
    if piece == KING + BLACK and position.mover:
        return _BLACK_KING_TO_MOVE
    return 2 * (piece & 7) + (piece >> 3)


@native
def _write_head(head: Array, position: Position, links: int) -> None:
    occupancy = occupied(position)
    for i in range(8):
        head[i] = occupancy >> 56 - 8 * i & 255
    for index in range(count(occupancy)):
        set_nibble(head[8:24], index, _code(position, nth(occupancy, index)))
    origin, target, kind, promotion = split_move(int64(position.move))
    words = (
        _KINDS[kind] << 14 | origin << 8 | target << 2 | promotion,
        _zigzag(stored_score(position.score)),
        _zigzag(int64(position.result)) << 14 | position.ply,
        int64(position.clock),
        links,
    )
    for i, word in enumerate(words):
        head[24 + 2 * i], head[25 + 2 * i] = word >> 8, word & 255


@native
def _write_link(data: Array, bit: int, previous: Position, position: Position) -> int:
    origin, target, _, promotion = split_move(int64(position.move))
    own = position.sides[position.mover]
    bit = _put(data, bit, _width(count(own)), count(own & below(origin)))
    squares, rooks, ways = _choices(position, origin)
    steps = ways * count(squares)
    if has(rooks, target):
        index = steps + count(rooks & below(target))
    else:
        index = ways * count(squares & below(target)) + promotion
    bit = _put(data, bit, _width(steps + count(rooks)), index)
    change = _zigzag(_wrapped(stored_score(position.score) + stored_score(previous.score)))
    while change >= 16:
        bit = _put(data, bit, int64(5), 16 | change & 15)
        change >>= 4
    return _put(data, bit, int64(5), change)


@native
def encode(positions: Array, bounds: Array, data: Array, offsets: Array) -> None:
    """Writes a chain for each game over zeros, and notes in `offsets` where each one ends."""
    for game in range(len(bounds) - 1):
        start, stop, place = bounds[game], bounds[game + 1], offsets[game]
        _write_head(data[place : place + HEAD], positions[start], stop - start - 1)
        bit = 8 * (place + HEAD)
        for i in range(start + 1, stop):
            bit = _write_link(data, bit, positions[i - 1], positions[i])
        offsets[game + 1] = bit + 7 >> 3
