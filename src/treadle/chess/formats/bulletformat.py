"""bulletformat: 32 bytes a position, turned so that White is to move. Training reads these."""

from __future__ import annotations

import numpy as np

from treadle.chess.formats.base import RecordFormat
from treadle.chess.formats.bits import below, count, flip_ranks, has, int64, native
from treadle.chess.formats.faults import Fault
from treadle.chess.formats.positions import (
    BLACK,
    KING,
    POSITION,
    Array,
    Position,
    nibble,
    occupied,
    stored_score,
    unpack_codes,
)
from treadle.chess.formats.rules import settle
from treadle.chess.formats.vectors import pack_pieces

RECORD = np.dtype(
    [
        ("occupancy", "<i8"),
        ("pieces", "u1", 16),
        ("score", "<i2"),
        ("result", "u1"),
        ("king", "u1"),
        ("other_king", "u1"),  # As its owner sees the board.
        ("spare", "u1", 3),
    ]
)
_ONES = 0x1111_1111_1111_1111  # The lowest bit of each nibble.


class Bulletformat(RecordFormat):
    name = "bulletformat"
    record = RECORD

    def faults(self, records: Array) -> Array:
        faults = np.empty(len(records), np.uint8)
        _check(records, records.view("<i8").reshape(-1, 4), faults)
        return faults

    def unpack(self, records: Array) -> Array:
        positions = np.zeros(len(records), POSITION)
        _unpack(records, positions)
        return positions

    def pack(self, positions: Array) -> Array:
        records = np.zeros(len(positions), RECORD)
        _pack(positions, records)
        return records


@native
def _stands_on(record: Position, square: int, piece: int) -> bool:
    if square > 63 or not has(record.occupancy, square):
        return False
    return nibble(record.pieces, count(record.occupancy & below(square))) == piece


@native
def _fault(record: Position, low: int, high: int) -> Fault:
    """What is wrong with a record, if anything. `low` and `high` are its list of pieces.

    Training checks every record that it reads, so this looks at 16 nibbles at a time.
    """
    pieces = count(record.occupancy)
    if pieces > 32:
        return Fault.CROWDED
    if (low >> 2 & low >> 1 | high >> 2 & high >> 1) & _ONES:  # Types 6 and 7.
        return Fault.PIECE
    used_low = -1 if pieces >= 16 else below(4 * pieces)
    used_high = -1 if pieces == 32 else below(4 * max(pieces - 16, 0))
    if low & ~used_low | high & ~used_high:
        return Fault.SURPLUS
    if count(low >> 2 & low & _ONES) + count(high >> 2 & high & _ONES) != 2:  # Type 5.
        return Fault.KINGS
    own, other = int64(record.king), record.other_king ^ 56
    if not (_stands_on(record, own, KING) and _stands_on(record, other, KING + BLACK)):
        return Fault.KING_SQUARE
    return Fault.RESULT if record.result > 2 else Fault.NONE


@native
def _check(records: Array, words: Array, faults: Array) -> None:
    for i in range(len(records)):
        faults[i] = _fault(records[i], words[i, 1], words[i, 2]).value


@native
def _unpack(records: Array, positions: Array) -> None:
    for i in range(len(records)):
        record, position = records[i], positions[i]
        unpack_codes(record.occupancy, record.pieces, position)
        position.score, position.result = record.score, record.result - 1
        settle(position)


@native
def _pack(positions: Array, records: Array) -> None:
    for i in range(len(positions)):
        position, record = positions[i], records[i]
        flip = int64(position.mover)
        record.occupancy = flip_ranks(occupied(position)) if flip else occupied(position)
        pack_pieces(position, record, flip == 1)
        record.score, record.result = stored_score(position.score), position.result + 1
        record.king = position.kings[flip] ^ 56 * flip
        record.other_king = position.kings[1 - flip] ^ 56 * (1 - flip)
