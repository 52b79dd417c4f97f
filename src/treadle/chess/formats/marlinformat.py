"""marlinformat: 32 bytes a position, the right way up, with the score and result for White."""

from __future__ import annotations

import numpy as np

from treadle.chess.formats.base import RecordFormat
from treadle.chess.formats.bits import below, count, has, lowest, native, without_lowest
from treadle.chess.formats.faults import Fault
from treadle.chess.formats.positions import (
    BLACK,
    EMPTY,
    POSITION,
    ROOK,
    Array,
    Position,
    occupied,
    set_nibble,
    sign,
    stored_score,
    unpack_codes,
)
from treadle.chess.formats.rules import settle
from treadle.chess.formats.vectors import pack_pieces

RECORD = np.dtype(
    [
        ("occupancy", "<i8"),
        ("pieces", "u1", 16),
        ("turn", "u1"),  # The mover in the top bit, over the en passant square.
        ("clock", "u1"),
        ("fullmove", "<u2"),
        ("score", "<i2"),
        ("result", "u1"),
        ("spare", "u1"),
    ]
)
_CASTLING_ROOK = 6


class Marlinformat(RecordFormat):
    name = "marlinformat"
    record = RECORD

    def faults(self, records: Array) -> Array:
        return _unpacked(records)[1]

    def unpack(self, records: Array) -> Array:
        return _unpacked(records)[0]

    def pack(self, positions: Array) -> Array:
        records = np.zeros(len(positions), RECORD)
        _pack_all(positions, records)
        return records


def _unpacked(records: Array) -> tuple[Array, Array]:
    positions, faults = np.zeros(len(records), POSITION), np.empty(len(records), np.uint8)
    _unpack_all(records, positions, faults)
    return positions, faults


@native
def unpack(record: Position, position: Position) -> Fault:
    fault = unpack_codes(record.occupancy, record.pieces, position)
    if fault != Fault.NONE:
        return fault
    for square in range(64):
        code = position.board[square]
        if code == EMPTY and has(record.occupancy, square):
            return Fault.PIECE
        if code & 7 == _CASTLING_ROOK:
            position.board[square] = code & BLACK | ROOK
            position.castling |= 1 << square
    if record.result > 2:
        return Fault.RESULT
    position.mover, position.en_passant = record.turn >> 7, record.turn & 127
    position.clock = record.clock
    position.ply = 2 * max(record.fullmove - 1, 0) + position.mover
    position.score = sign(position) * record.score
    position.result = sign(position) * (record.result - 1)
    return settle(position)


@native
def _unpack_all(records: Array, positions: Array, faults: Array) -> None:
    for i in range(len(records)):
        faults[i] = unpack(records[i], positions[i]).value


@native
def _pack_all(positions: Array, records: Array) -> None:
    for i in range(len(positions)):
        position, record = positions[i], records[i]
        record.occupancy = occupied(position)
        pack_pieces(position, record, False)
        rooks = position.castling
        while rooks:
            square = lowest(rooks)
            code = position.board[square] & BLACK | _CASTLING_ROOK
            set_nibble(record.pieces, count(record.occupancy & below(square)), code)
            rooks = without_lowest(rooks)
        record.turn = position.mover << 7 | position.en_passant
        record.clock = min(position.clock, 255)
        record.fullmove = min(position.ply // 2 + 1, 65535)
        record.score = stored_score(sign(position) * position.score)
        record.result = sign(position) * position.result + 1
