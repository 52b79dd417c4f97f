"""Files compressed with zstd or gzip, as streams of bounded memory. The extension tells which."""

from __future__ import annotations

import contextlib
import gzip
import io
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, cast

from treadle.chess.formats.faults import PathLike
from treadle.extras import needs

with needs("treadle.chess", "zstandard"):
    import zstandard

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

_ZSTD, _GZIP = (".zst", ".zstd"), (".gz", ".gzip")
_ZSTD_PIECE = 1 << 9  # Compressed bytes at a time. Even a run of zeros grows only to 16 MiB.
_GZIP_PIECE = 1 << 16  # Decompressed bytes at a time.


class CompressionError(Exception):
    """The compressed stream is damaged."""


def is_compressed(path: PathLike) -> bool:
    """Whether the extension is that of zstd or gzip."""
    return Path(path).suffix.lower() in _ZSTD + _GZIP


def format_suffix(path: PathLike) -> str:
    """The extension, in lower case, that comes before any for compression."""
    return Path(Path(path).stem if is_compressed(path) else path).suffix.lower()


def decompressed(path: PathLike, file: BinaryIO) -> BinaryIO:
    """A readable stream of what `file` holds, decompressed if `path` says so.

    A compressed one can only be read in order.
    """
    if not is_compressed(path):
        return file
    pieces = _zstd_pieces if Path(path).suffix.lower() in _ZSTD else _gzip_pieces
    return io.BufferedReader(_Stream(pieces(file)))


def compressing(path: PathLike, file: BinaryIO) -> contextlib.AbstractContextManager[BinaryIO]:
    """A stream that writes to `file`, compressed if `path` says so. It leaves `file` open."""
    if not is_compressed(path):
        return contextlib.nullcontext(file)
    if Path(path).suffix.lower() in _ZSTD:
        return zstandard.ZstdCompressor(write_checksum=True).stream_writer(file, closefd=False)
    return cast(BinaryIO, gzip.GzipFile("", "wb", fileobj=file, mtime=0))


def _zstd_pieces(file: BinaryIO) -> Iterator[bytes]:
    """Decompresses a zstd file piece by piece, and raises if it ends inside a frame.

    zstandard's own reader would take a file that is cut short for a whole one.
    """
    decompressor = zstandard.ZstdDecompressor()
    while data := file.read(_ZSTD_PIECE):
        frame = decompressor.decompressobj()
        yield frame.decompress(data)
        while not frame.eof:
            if not (data := file.read(_ZSTD_PIECE)):
                raise EOFError("the file ends inside a zstd frame")
            yield frame.decompress(data)
        file.seek(-len(frame.unused_data), io.SEEK_CUR)


def _gzip_pieces(file: BinaryIO) -> Iterator[bytes]:
    with gzip.GzipFile(fileobj=file) as stream:
        while piece := stream.read(_GZIP_PIECE):
            yield piece


class _Stream(io.RawIOBase):
    def __init__(self, pieces: Iterator[bytes]) -> None:
        self._pieces, self._rest = pieces, memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: WriteableBuffer) -> int:
        try:
            while not self._rest:
                self._rest = memoryview(next(self._pieces))
        except StopIteration:
            return 0
        except (EOFError, gzip.BadGzipFile, zlib.error, zstandard.ZstdError) as error:
            raise CompressionError(f"cannot decompress: {error}") from None
        room = memoryview(buffer).cast("B")
        size = min(len(room), len(self._rest))
        room[:size], self._rest = self._rest[:size], self._rest[size:]
        return size
