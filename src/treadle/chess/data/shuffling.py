"""A uniform shuffle of more positions than fit in memory.

Each position is dealt at random to one of many piles on disk. Then each pile is shuffled in turn,
in memory if it fits and otherwise in the same way. Every order comes out equally likely.
"""

from __future__ import annotations

import itertools
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from treadle.chess.data.files import Source, Tally, convert, filled_files, format_of, write_pieces
from treadle.chess.formats.base import GameFormat
from treadle.chess.formats.faults import PathLike
from treadle.chess.formats.positions import Array

DEFAULT_MEMORY = 256 << 20
_BLOCK = 1 << 14
_MOST_PILES = 256
_EXTENT = np.dtype([("start", "i8"), ("size", "i8")])


def shuffle(
    sources: Source | Sequence[Source],
    destination: PathLike,
    format: str | None = None,
    *,
    filter: bool = True,
    seed: int | None = None,
    memory: int = DEFAULT_MEMORY,
    whole_games: bool = True,
    tally: Tally | None = None,
) -> Tally:
    """`convert`, in a uniformly random order, with about `memory` bytes of positions at a time.

    The rest wait in temporary files beside the new one. From games to games it interleaves whole
    games, unless `whole_games` is false: a game takes a few bytes for each position, and a position
    on its own takes about ten times as many.
    """
    files, target = filled_files(sources), format_of(destination, format)
    counts, folder = tally or Tally(), Path(destination).parent

    def reorder(blocks: Iterable[Array]) -> Iterator[Array]:
        return shuffled(blocks, np.random.default_rng(seed), memory, folder)

    if whole_games and isinstance(target, GameFormat) and all(x.format.holds_games for x in files):
        games = target.games(block for file in files for block in file.positions(tally=counts))
        write_pieces(destination, target.join(_reordered(games, reorder, folder)))
        counts.written = counts.read
        return counts
    return convert(files, destination, format, filter=filter, reorder=reorder, tally=counts)


def _reordered(
    games: Iterator[bytes], reorder: Callable[[Iterable[Array]], Iterable[Array]], folder: Path
) -> Iterator[bytes]:
    """Yields the games in a new order.

    They differ in length, so they wait in a temporary file while their offsets in it are shuffled.
    """
    with tempfile.TemporaryFile(prefix=".shuffle-", dir=folder) as scratch:
        extents = ((scratch.tell(), scratch.write(game)) for game in games)

        def blocks() -> Iterator[Array]:
            while len(block := np.fromiter(itertools.islice(extents, _BLOCK), _EXTENT)):
                yield block

        for block in reorder(blocks()):  # Its first block comes after all have been read.
            for start, size in block.tolist():
                scratch.seek(start)
                yield scratch.read(size)


def shuffled(
    blocks: Iterable[Array], rng: np.random.Generator, memory: int, folder: Path
) -> Iterator[Array]:
    chunks = _chunks(blocks, memory)
    chunk, is_all = next(chunks)
    if is_all:
        order = rng.permutation(len(chunk))
        for start in range(0, len(chunk), _BLOCK):
            yield chunk.take(order[start : start + _BLOCK])
        return
    with tempfile.TemporaryDirectory(prefix=".shuffle-", dir=folder) as scratch:
        piles = [Path(scratch, str(i)) for i in range(min(_MOST_PILES, len(chunk)))]
        dtype = chunk.dtype
        _deal(chunk, piles, rng)
        for chunk, _ in chunks:
            _deal(chunk, piles, rng)
        del chunk  # The piles need its memory.
        for pile in piles:
            yield from shuffled(_read_pile(pile, dtype), rng, memory, Path(scratch))


def _chunks(blocks: Iterable[Array], memory: int) -> Iterator[tuple[Array, bool]]:
    """Regroups blocks into chunks that fill `memory`, each with whether it is the last.

    One array is reused for all the chunks.
    """
    chunk, filled = np.empty(0), 0
    for block in blocks:
        if not len(chunk):  # Each position also takes 8 bytes in a permutation.
            chunk = np.empty(max(memory // (block.itemsize + 8), 2), block.dtype)
        while len(block):
            if filled == len(chunk):
                yield chunk, False
                filled = 0
            taken, block = np.split(block, [len(chunk) - filled])
            chunk[filled : filled + len(taken)] = taken
            filled += len(taken)
    yield chunk[:filled], True


def _deal(chunk: Array, piles: list[Path], rng: np.random.Generator) -> None:
    sizes = rng.multinomial(len(chunk), np.full(len(piles), 1 / len(piles)))
    for pile, chosen in zip(piles, np.split(rng.permutation(len(chunk)), sizes.cumsum())):
        with pile.open("ab") as file:
            file.write(chunk.take(chosen).tobytes())


def _read_pile(pile: Path, dtype: np.dtype[np.void]) -> Iterator[Array]:
    with pile.open("rb") as file:
        while data := file.read(_BLOCK * dtype.itemsize):
            yield np.frombuffer(data, dtype)
    pile.unlink()
