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


class Format(ABC):
    name: ClassVar[str]
    usual_filter: ClassVar[Filter | None] = None

    @property
    def holds_games(self) -> bool:
        """Whether it stores moves. The other formats hold positions that were chosen already."""
        return self.usual_filter is not None

    @abstractmethod
    def read(self, file: BinaryIO, span: range, report: Reporter) -> Iterator[Array]:
        """Blocks of positions, from the bytes of the whole file or of one of its `spans`."""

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
        if excess := len(span) % size:
            cause = f"the file ends {excess} bytes into a {size}-byte record"
            report("byte", span.stop - excess, cause)
        for start in span[::SPAN]:
            data = read_bytes(file, start, min(SPAN, span.stop - start))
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


def read_bytes(file: BinaryIO, start: int, size: int) -> Array:
    """Fewer than `size` if the file ends first."""
    file.seek(start)
    data = np.empty(size, np.uint8)
    return data[: file.readinto(data)]  # type: ignore[attr-defined]
