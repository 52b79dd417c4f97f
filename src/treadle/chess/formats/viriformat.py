"""viriformat: a game is a marlinformat board, a 32-bit word for each move, and a word of zeros."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import BinaryIO

import numpy as np

from treadle.chess.formats import marlinformat
from treadle.chess.formats.base import SPAN, GameFormat, read_bytes
from treadle.chess.formats.bits import int64, native
from treadle.chess.formats.faults import LONGEST_GAME, Fault, Reporter
from treadle.chess.formats.filters import VIRIFORMAT_FILTER
from treadle.chess.formats.games import BLOCK, refuse, room_for_block, whole_games
from treadle.chess.formats.marlinformat import unpack
from treadle.chess.formats.positions import NO_MOVE, Array, make_move, sign, split_move
from treadle.chess.formats.rules import is_legal, play

_HEADER = 8  # In words, as are all the places in this module's native code.


class Viriformat(GameFormat):
    name = "viriformat"
    usual_filter = VIRIFORMAT_FILTER

    def read(self, file: BinaryIO, span: range, report: Reporter) -> Iterator[Array]:
        start = span.start
        for words, unfinished in _whole_games(file, span):
            if not len(words):
                is_last = unfinished <= 4 * (_HEADER + LONGEST_GAME)
                report("byte", start, Fault.CUT_SHORT if is_last else Fault.ENDLESS)
                return
            # A header can begin at any word.
            headers = np.ndarray(len(words) - _HEADER, marlinformat.RECORD, words, strides=(4,))
            place = 0
            while place < len(words):
                positions = room_for_block()
                place, filled, fault, where = _decode(words, headers, place, positions)
                if fault:
                    report("byte", start + 4 * where, fault)
                yield positions[:filled]
            start += words.nbytes

    def cuts(self, file: BinaryIO, size: int) -> Iterator[int]:
        start = file.seek(0)
        for words, _ in _whole_games(file, range(size)):
            yield start
            start += words.nbytes

    def games(self, blocks: Iterable[Array]) -> Iterator[bytes]:
        for positions, bounds in whole_games(blocks):
            refuse(positions, positions["move"] == NO_MOVE, "viriformat needs the move played")
            headers = marlinformat.Marlinformat().pack(positions[bounds[:-1]])
            headers["score"] = 0
            scores = np.where(positions["mover"], -positions["score"], positions["score"])
            words = (scores.clip(max=32767) << 16 | positions["move"]).astype("<i4")
            for header, start, stop in zip(headers, bounds, bounds[1:]):
                yield header.tobytes() + words[start:stop].tobytes() + bytes(4)


def _whole_games(file: BinaryIO, span: range) -> Iterator[tuple[Array, int]]:
    """Runs of whole games, each with the bytes read beyond it. An empty run is the last."""
    start, rest = span.start, np.empty(0, np.uint8)
    while True:
        more = read_bytes(file, min(SPAN, span.stop - start) - len(rest))
        if not len(data := np.concatenate([rest, more])):
            return
        words = data[: len(data) // 4 * 4].view("<i4")
        words = words[: _end_of_games(words)]
        start, rest = start + words.nbytes, data[words.nbytes :]
        yield words, len(rest)
        if not len(words):
            return


@native
def _end_of_game(words: Array, start: int) -> int:
    """The index after the word of zeros that ends the game at `start`, or 0 if there is none."""
    for place in range(start + _HEADER, min(start + _HEADER + LONGEST_GAME + 1, len(words))):
        if words[place] == 0:
            return place + 1
    return 0


@native
def _end_of_games(words: Array) -> int:
    place = int64(0)
    while True:
        end = _end_of_game(words, place)
        if not end:
            return place
        place = end


@native
def replay(words: Array, positions: Array) -> int:
    """Plays the moves from the first position. Returns how many of them are legal."""
    for i in range(len(words)):
        if i:
            play(positions[i - 1], positions[i])
        position = positions[i]
        move = make_move(*split_move(words[i] & 0xFFFF))
        if not is_legal(position, move):
            return i
        position.move, position.score = move, sign(position) * (words[i] >> 16)
    return len(words)


@native
def _decode(
    words: Array, headers: Array, place: int, positions: Array
) -> tuple[int, int, Fault, int]:
    """Returns the place to go on from, the number of positions, and any fault with its place."""
    filled = 0
    while place < len(words) and filled < BLOCK:
        end = _end_of_game(words, place)
        fault = unpack(headers[place], positions[filled])
        if fault != Fault.NONE:
            return end, filled, fault, place
        moves = words[place + _HEADER : end - 1]
        legal = replay(moves, positions[filled:])
        if legal < len(moves):
            return end, filled, Fault.MOVE, place + _HEADER + legal
        place, filled = end, filled + legal
    return place, filled, Fault.NONE, 0
