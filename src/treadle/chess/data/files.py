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

from treadle.chess.formats.base import Format, RecordFormat
from treadle.chess.formats.binpack import MAGIC, Binpack
from treadle.chess.formats.bulletformat import Bulletformat
from treadle.chess.formats.faults import DataError, PathLike, Reporter, stop
from treadle.chess.formats.marlinformat import Marlinformat
from treadle.chess.formats.positions import Array
from treadle.chess.formats.text import Plain, Text
from treadle.chess.formats.viriformat import Viriformat
from treadle.serialization import atomic_write

Keep: TypeAlias = Callable[[Array], Array]  # From positions to a mask, as a `Filter` does.

BULLETFORMAT = Bulletformat()
FORMATS = {
    format.name: format
    for format in (BULLETFORMAT, Text(), Marlinformat(), Viriformat(), Binpack(), Plain())
}
EXTENSIONS = {
    ".bf": "bulletformat",
    ".data": "bulletformat",
    ".txt": "text",
    ".vf": "viriformat",
    ".viri": "viriformat",
    ".binpack": "binpack",
    ".plain": "plain",
}


class UnknownFormatError(DataError):
    """A file's name does not say which format it is in."""


def format_of(path: PathLike, name: str | None = None) -> Format:
    """The format called `name`, or else the one that the file's extension stands for."""
    if name is None and (name := EXTENSIONS.get(Path(path).suffix.lower())) is None:
        raise UnknownFormatError(f"{path}: the extension does not tell the format")
    if name not in FORMATS:
        raise ValueError(f"no format is called {name!r}; choose from {', '.join(FORMATS)}")
    return FORMATS[name]


class DataFile:
    """A file to read. `filter` applies where its games are turned into single positions.

    It is the format's usual one by default, and can be any function from positions to a mask.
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
            with self.path.open("rb") as file:  # viriformat files use this extension too.
                if file.read(len(MAGIC)) != MAGIC:
                    raise UnknownFormatError(f"{path}: byte 0: this is not Stockfish's binpack")

    def spans(self) -> list[range]:
        """Runs of bytes that can be read on their own, and in any order."""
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

    def kept(self, span: range | None = None, tally: Tally | None = None) -> Iterator[Array]:
        """The positions that pass the filter."""
        for positions in self.positions(span, tally=tally):
            yield positions.compress(self.filter(positions)) if self.filter else positions

    def records(
        self,
        span: range | None = None,
        tally: Tally | None = None,
        format: RecordFormat = BULLETFORMAT,
    ) -> Iterator[Array]:
        """The positions that pass the filter, as 32-byte records."""
        if self.format is format and not self.filter:
            return self._read(format.read_records, span, stop, tally or Tally())
        return map(format.pack, self.kept(span, tally))

    def _read(
        self,
        read: Callable[[BinaryIO, range, Reporter], Iterator[Array]],
        span: range | None,
        on_fault: Callable[[DataError], None],
        tally: Tally,
    ) -> Iterator[Array]:
        span = range(self.size) if span is None else span
        report, place = Reporter(self.path, self.format.name, on_fault), span.start
        with self.path.open("rb") as file:
            for block in read(file, span, report):
                tally.read += len(block)
                tally.advance(file.tell() - place)
                place = file.tell()
                yield block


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


def read(path: PathLike, format: str | None = None) -> Iterator[Array]:
    """Every position in a file, in arrays of `POSITION`."""
    return DataFile(path, format).positions()


def write(path: PathLike, blocks: Iterable[Array], format: str | None = None) -> None:
    """Writes arrays of `POSITION` to a new file. Consecutive positions are joined into games."""
    with new_file(path) as file:
        file.writelines(format_of(path, format).encode(blocks))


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
    files, target = data_files(sources), format_of(destination, format)
    if not any(file.size for file in files):
        raise DataError(f"{files[0].path}: the file is empty")
    tally = tally or Tally()

    def blocks(file: DataFile) -> Iterator[Array]:
        if not filter or target.holds_games:
            file = copy.copy(file)
            file.filter = None
        if isinstance(target, RecordFormat):
            return file.records(None, tally, target)
        return file.kept(None, tally)

    def counted() -> Iterator[Array]:
        for block in reorder(block for file in files for block in blocks(file)):
            tally.written += len(block)
            yield block

    with new_file(destination) as output:
        if isinstance(target, RecordFormat):
            output.writelines(block.tobytes() for block in counted())
        else:
            output.writelines(target.encode(counted()))
    return tally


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
