"""What every format can do, and the part of it that formats with 32-byte records share."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import BinaryIO, ClassVar

import numpy as np

from treadle.chess.formats.faults import Fault, Reporter
from treadle.chess.formats.filters import Filter
from treadle.chess.formats.positions import Array

SPAN = 1 << 20  # About how many bytes to read at once.
WHOLE_STREAM = range(1 << 62)  # The span of a compressed file, whose length is not known.


class Format(ABC):
    name: ClassVar[str]
    usual_filter: ClassVar[Filter | None] = None

    @property
    def holds_games(self) -> bool:
        """Whether it stores moves. The other formats hold positions that were chosen already."""
        return self.usual_filter is not None

    @abstractmethod
    def read(self, file: BinaryIO, span: range, report: Reporter) -> Iterator[Array]:
        """Blocks of positions, from the bytes of the whole file or of one of its `spans`.

        `file` stands at the start of the span, and may not be able to seek.
        """

    @abstractmethod
    def encode(self, blocks: Iterable[Array]) -> Iterator[bytes]:
        """The pieces of a file that holds these positions."""

    def cuts(self, file: BinaryIO, size: int) -> Iterable[int]:
        """The offsets at which reading can begin. Damage is for `read` to find."""
        return [0]

    def spans(self, file: BinaryIO) -> list[range]:
        size = size_of(file)
        cuts = list(self.cuts(file, size))
        return list(map(range, cuts, [*cuts[1:], size]))


class GameFormat(Format):
    """A format whose games are encoded one by one, so that they can be put in any order."""

    @abstractmethod
    def games(self, blocks: Iterable[Array]) -> Iterator[bytes]:
        """The bytes of each game among the positions."""

    def join(self, games: Iterable[bytes]) -> Iterator[bytes]:
        """The pieces of a file that holds these games."""
        return iter(games)

    def encode(self, blocks: Iterable[Array]) -> Iterator[bytes]:
        return self.join(self.games(blocks))


class RecordFormat(Format):
    record: ClassVar[np.dtype[np.void]]

    @abstractmethod
    def faults(self, records: Array) -> Array:
        """A `Fault` for each record."""

    @abstractmethod
    def unpack(self, records: Array) -> Array:
        """The positions in records that have no fault."""

    @abstractmethod
    def pack(self, positions: Array) -> Array: ...

    def read_records(self, file: BinaryIO, span: range, report: Reporter) -> Iterator[Array]:
        """The records as they are stored, once checked."""
        size = self.record.itemsize

        def check_end(end: int) -> None:
            if excess := end % size:
                cause = f"the file ends {excess} bytes into a {size}-byte record"
                report("byte", end - excess, cause)

        check_end(span.stop)
        for start in span[::SPAN]:
            if not len(data := read_bytes(file, min(SPAN, span.stop - start))):
                return
            if span == WHOLE_STREAM:
                check_end(start + len(data))
            records = data[: len(data) // size * size].view(self.record)
            faults = self.faults(records)
            for index in np.flatnonzero(faults).tolist():
                report("byte", start + size * index, Fault(faults[index]))
            yield records[faults == Fault.NONE] if faults.any() else records

    def read(self, file: BinaryIO, span: range, report: Reporter) -> Iterator[Array]:
        return map(self.unpack, self.read_records(file, span, report))

    def encode(self, blocks: Iterable[Array]) -> Iterator[bytes]:
        return (self.pack(positions).tobytes() for positions in blocks)

    def cuts(self, file: BinaryIO, size: int) -> Iterable[int]:
        return range(0, size, SPAN)


def size_of(file: BinaryIO) -> int:
    return file.seek(0, os.SEEK_END)


def read_bytes(file: BinaryIO, size: int) -> Array:
    """Reads `size` bytes as an array, or fewer if the file ends first."""
    data = np.empty(size, np.uint8)
    return data[: file.readinto(data)]  # type: ignore[attr-defined]
