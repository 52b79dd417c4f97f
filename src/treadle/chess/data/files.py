"""Reading, writing and converting files of positions, a block at a time."""

from __future__ import annotations

import contextlib
import copy
import errno
import os
import stat
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO, TypeAlias

import numpy as np

from treadle.chess.data.compression import (
    CompressionError,
    compressing,
    decompressed,
    format_suffix,
    is_compressed,
)
from treadle.chess.formats.base import WHOLE_STREAM, Format, RecordFormat
from treadle.chess.formats.binpack import MAGIC, Binpack
from treadle.chess.formats.bulletformat import Bulletformat
from treadle.chess.formats.faults import DataError, PathLike, Reporter, stop
from treadle.chess.formats.filters import Filter
from treadle.chess.formats.marlinformat import Marlinformat
from treadle.chess.formats.pgn import Pgn
from treadle.chess.formats.positions import Array
from treadle.chess.formats.text import Plain, Text
from treadle.chess.formats.viriformat import Viriformat
from treadle.serialization import atomic_write

Keep: TypeAlias = Callable[[Array], Array]  # From positions to a mask, as a `Filter` does.
Seed: TypeAlias = int | Sequence[int]

BULLETFORMAT = Bulletformat()
FORMATS = {
    format.name: format
    for format in (BULLETFORMAT, Text(), Marlinformat(), Viriformat(), Binpack(), Plain(), Pgn())
}
EXTENSIONS = {
    ".bf": "bulletformat",
    ".data": "bulletformat",
    ".txt": "text",
    ".vf": "viriformat",
    ".viri": "viriformat",
    ".binpack": "binpack",
    ".plain": "plain",
    ".pgn": "pgn",
}
OPAQUE = np.dtype("V32")  # NumPy copies such records several times faster than ones with fields.


class UnknownFormatError(DataError):
    """A file's name does not say which format it is in."""


def format_of(path: PathLike, name: str | None = None) -> Format:
    """The format called `name`, or else the one that the file's extension stands for."""
    if name is None and (name := EXTENSIONS.get(format_suffix(path))) is None:
        raise UnknownFormatError(f"{path}: the extension does not tell the format")
    if name not in FORMATS:
        raise ValueError(f"no format is called {name!r}; choose from {', '.join(FORMATS)}")
    return FORMATS[name]


class DataFile:
    """A file to read. `filter` applies where its games are turned into single positions.

    It is the format's usual one by default, and can be any function from positions to a mask.
    A file whose name ends in `.zst` or `.gz` is decompressed as it is read.
    """

    def __init__(
        self, path: PathLike, format: str | None = None, filter: Keep | None = None
    ) -> None:
        self.path, status = Path(path), os.stat(path)
        if not stat.S_ISREG(status.st_mode):
            raise DataError(f"{path}: expected a file, not a folder or a pipe")
        self.size, self.format = status.st_size, format_of(path, format)
        self.filter = filter or self.format.usual_filter
        if format is None and self.format.name == "binpack" and self.size:
            # viriformat files use this extension too. Damage is for reading to report.
            with self.path.open("rb") as file, contextlib.suppress(CompressionError):
                if decompressed(path, file).read(len(MAGIC)) != MAGIC:
                    raise UnknownFormatError(f"{path}: byte 0: this is not Stockfish's binpack")

    def spans(self) -> list[range]:
        """Runs of bytes that can be read on their own, and in any order."""
        if is_compressed(self.path):
            return [WHOLE_STREAM]
        with self.path.open("rb") as file:
            return self.format.spans(file)

    def positions(
        self,
        span: range | None = None,
        *,
        on_fault: Callable[[DataError], None] = stop,
        tally: Tally | None = None,
    ) -> Iterator[Array]:
        """Every position, unfiltered. If `on_fault` returns, what is damaged is skipped."""
        return self._read(self.format.read, span, on_fault, tally or Tally())

    def passes(self, positions: Array, rng: np.random.Generator) -> Array:
        """Which positions pass the filter. `rng` decides any skipping."""
        if isinstance(self.filter, Filter):
            return self.filter(positions, rng)
        return self.filter(positions) if self.filter else np.ones(len(positions), bool)

    def kept(
        self, span: range | None = None, tally: Tally | None = None, *, seed: Seed = 0
    ) -> Iterator[Array]:
        """The positions that pass the filter."""
        rng = np.random.default_rng(seed)
        for positions in self.positions(span, tally=tally):
            yield positions.compress(self.passes(positions, rng)) if self.filter else positions

    def records(
        self,
        span: range | None = None,
        tally: Tally | None = None,
        format: RecordFormat = BULLETFORMAT,
        *,
        seed: Seed = 0,
    ) -> Iterator[Array]:
        """The positions that pass the filter, as 32-byte records."""
        if self.format is format and not self.filter:
            yield from self._read(format.read_records, span, stop, tally or Tally())
            return
        rng = np.random.default_rng(seed)
        for positions in self.positions(span, tally=tally):
            records = format.pack(positions).view(OPAQUE)  # Packing costs less than moving.
            yield records.compress(self.passes(positions, rng)).view(format.record)

    def _read(
        self,
        read: Callable[[BinaryIO, range, Reporter], Iterator[Array]],
        span: range | None,
        on_fault: Callable[[DataError], None],
        tally: Tally,
    ) -> Iterator[Array]:
        if span is None:
            span = WHOLE_STREAM if is_compressed(self.path) else range(self.size)
        report = Reporter(self.path, self.format.name, on_fault)
        with self.path.open("rb") as file:
            place = file.seek(span.start)
            try:
                for block in read(decompressed(self.path, file), span, report):
                    tally.read += len(block)
                    tally.advance(file.tell() - place)
                    place = file.tell()
                    yield block
            except CompressionError as error:
                report("byte", file.tell(), str(error))


Source: TypeAlias = DataFile | PathLike


@dataclass
class Tally:
    """How many positions a job has read and written. `advance` hears of the bytes read."""

    read: int = 0
    written: int = 0
    advance: Callable[[int], None] = field(default=lambda size: None, repr=False, compare=False)

    @property
    def dropped(self) -> int:
        return self.read - self.written


def data_files(sources: Source | Sequence[Source]) -> list[DataFile]:
    listed = [sources] if isinstance(sources, DataFile | str | os.PathLike) else sources
    if not listed:
        raise ValueError("expected at least one data file")
    return [source if isinstance(source, DataFile) else DataFile(source) for source in listed]


def filled_files(sources: Source | Sequence[Source]) -> list[DataFile]:
    """`data_files`, which must not all be empty."""
    files = data_files(sources)
    if not any(file.size for file in files):
        raise DataError(f"{files[0].path}: the file is empty")
    return files


def read(path: PathLike, format: str | None = None) -> Iterator[Array]:
    """Every position in a file, in arrays of `POSITION`."""
    return DataFile(path, format).positions()


def write(path: PathLike, blocks: Iterable[Array], format: str | None = None) -> None:
    """Writes arrays of `POSITION` to a new file. Consecutive positions are joined into games."""
    write_pieces(path, format_of(path, format).encode(blocks))


def convert(
    sources: Source | Sequence[Source],
    destination: PathLike,
    format: str | None = None,
    *,
    filter: bool = True,
    reorder: Callable[[Iterable[Array]], Iterable[Array]] = iter,
    tally: Tally | None = None,
) -> Tally:
    """Joins files into a new one. Each one's filter applies, unless the new one holds games."""
    files, target = filled_files(sources), format_of(destination, format)
    tally = tally or Tally()

    def blocks(number: int, file: DataFile) -> Iterator[Array]:
        if not filter or target.holds_games:
            file = copy.copy(file)
            file.filter = None
        if isinstance(target, RecordFormat):
            return file.records(None, tally, target, seed=number)
        return file.kept(None, tally, seed=number)

    def counted() -> Iterator[Array]:
        for block in reorder(block for each in enumerate(files) for block in blocks(*each)):
            tally.written += len(block)
            yield block

    if isinstance(target, RecordFormat):
        write_pieces(destination, (block.tobytes() for block in counted()))
    else:
        write_pieces(destination, target.encode(counted()))
    return tally


def write_pieces(path: PathLike, pieces: Iterable[bytes]) -> None:
    """Makes a new data file of these bytes."""
    with new_data_file(path) as file:
        for piece in pieces:
            file.write(piece)


@contextlib.contextmanager
def new_data_file(path: PathLike) -> Iterator[BinaryIO]:
    """A `new_file` that is compressed if its name says so."""
    with new_file(path) as file, compressing(path, file) as output:
        yield output


@contextlib.contextmanager
def new_file(path: PathLike) -> Iterator[BinaryIO]:
    """A file that appears only once it is whole, and never in place of another."""
    refuse_existing(path)
    with atomic_write(path) as file:
        yield file
        refuse_existing(path)


def refuse_existing(path: PathLike) -> None:
    if os.path.lexists(path):
        raise FileExistsError(errno.EEXIST, "it exists already, and is left as it is", str(path))
