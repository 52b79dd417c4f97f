"""Stockfish's binpack: chunks of about a megabyte, each a header and some whole chains."""

from __future__ import annotations

import itertools
import struct
from collections.abc import Iterable, Iterator
from typing import BinaryIO

import numpy as np

from treadle.chess.formats import chains
from treadle.chess.formats.base import GameFormat, read_bytes
from treadle.chess.formats.faults import Reporter
from treadle.chess.formats.filters import BINPACK_FILTER
from treadle.chess.formats.games import refuse, refuse_chess960, room_for_block, whole_games
from treadle.chess.formats.positions import Array

MAGIC = b"BINP"
_HEADER = struct.Struct("<4sI")
_USUAL_CHUNK, _LARGEST_CHUNK = 1 << 20, 100 << 20


class Binpack(GameFormat):
    name = "binpack"
    usual_filter = BINPACK_FILTER

    def read(self, file: BinaryIO, span: range, report: Reporter) -> Iterator[Array]:
        start = span.start
        while start < span.stop:
            if not len(header := read_bytes(file, _HEADER.size)):
                return
            try:
                payload = _payload_after(header, start)
                data, place = read_bytes(file, len(payload)), 0
                if len(data) < len(payload):
                    cause = f"the file ends {len(data):,} bytes into a chunk of {len(payload):,}"
                    raise ValueError(cause)
            except ValueError as error:
                report("byte", start, str(error))
                return
            while place < len(data):
                positions = room_for_block()
                place, filled, fault = chains.decode(data, place, positions)
                if fault:
                    report("byte", payload.start + place, fault)
                    place = len(data)  # Nothing marks where the next chain starts.
                yield positions[:filled]
            start = payload.stop

    def cuts(self, file: BinaryIO, size: int) -> Iterator[int]:
        start = 0
        while start < size:
            yield start
            file.seek(start)
            try:
                start = _payload_after(read_bytes(file, _HEADER.size), start).stop
            except ValueError:
                return

    def games(self, blocks: Iterable[Array]) -> Iterator[bytes]:
        return _chains(blocks)

    def join(self, games: Iterable[bytes]) -> Iterator[bytes]:
        payload = bytearray()
        for chain in games:
            payload += chain
            if len(payload) >= _USUAL_CHUNK:
                yield _HEADER.pack(MAGIC, len(payload)) + payload
                payload.clear()
        if payload:
            yield _HEADER.pack(MAGIC, len(payload)) + payload


def _payload_after(header: Array, start: int) -> range:
    if len(header) < _HEADER.size:
        raise ValueError("the file ends inside a chunk's header")
    magic, size = _HEADER.unpack(header.tobytes())
    first = start + _HEADER.size
    if magic != MAGIC:
        raise ValueError(f"a chunk should start with {MAGIC!r}, not {magic!r}")
    if size > _LARGEST_CHUNK:
        raise ValueError(f"a chunk claims {size:,} bytes, and the limit is {_LARGEST_CHUNK:,}")
    return range(first, first + size)


def _chains(blocks: Iterable[Array]) -> Iterator[bytes]:
    for positions, bounds in whole_games(blocks):
        refuse_chess960(positions, "binpack")
        too_late = positions["ply"] > chains.MAX_PLY
        refuse(positions, too_late, f"binpack holds no ply above {chains.MAX_PLY}")
        data = np.zeros(chains.HEAD * len(bounds) + chains.LONGEST_LINK * len(positions), np.uint8)
        offsets = np.zeros(len(bounds), np.int64)
        chains.encode(positions, bounds, data, offsets)
        for start, stop in itertools.pairwise(offsets.tolist()):
            yield data[start:stop].tobytes()
