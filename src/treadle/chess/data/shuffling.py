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
    """`convert`, in a random order and about `memory` bytes. The piles go beside the new file.

    From games to games it interleaves whole games, unless `whole_games` is false: a game takes a
    few bytes for each position, and a position on its own takes about ten times as many.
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
    """Games differ in length, so they wait in a file while their places in it are shuffled."""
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
    hands = _hands(blocks, memory)
    hand, is_all = next(hands)
    if is_all:
        order = rng.permutation(len(hand))
        for start in range(0, len(hand), _BLOCK):
            yield hand.take(order[start : start + _BLOCK])
        return
    with tempfile.TemporaryDirectory(prefix=".shuffle-", dir=folder) as scratch:
        piles = [Path(scratch, str(i)) for i in range(min(_MOST_PILES, len(hand)))]
        dtype = hand.dtype
        _deal(hand, piles, rng)
        for hand, _ in hands:
            _deal(hand, piles, rng)
        del hand  # The piles need its memory.
        for pile in piles:
            yield from shuffled(_picked_up(pile, dtype), rng, memory, Path(scratch))


def _hands(blocks: Iterable[Array], memory: int) -> Iterator[tuple[Array, bool]]:
    """As many positions as fit, in one reused array, and whether they are the last."""
    hand, filled = np.empty(0), 0
    for block in blocks:
        if not len(hand):  # Each position also takes 8 bytes in a permutation.
            hand = np.empty(max(memory // (block.itemsize + 8), 2), block.dtype)
        while len(block):
            if filled == len(hand):
                yield hand, False
                filled = 0
            taken, block = np.split(block, [len(hand) - filled])
            hand[filled : filled + len(taken)] = taken
            filled += len(taken)
    yield hand[:filled], True


def _deal(hand: Array, piles: list[Path], rng: np.random.Generator) -> None:
    sizes = rng.multinomial(len(hand), np.full(len(piles), 1 / len(piles)))
    for pile, chosen in zip(piles, np.split(rng.permutation(len(hand)), sizes.cumsum())):
        with pile.open("ab") as file:
            file.write(hand.take(chosen).tobytes())


def _picked_up(pile: Path, dtype: np.dtype[np.void]) -> Iterator[Array]:
    with pile.open("rb") as file:
        while data := file.read(_BLOCK * dtype.itemsize):
            yield np.frombuffer(data, dtype)
    pile.unlink()
