"""An endless stream of batches from data files, which can be put down and taken up again.

A *lap* reads every span of every file once, in a random order, and gathers the positions into
shuffled *pools*. All the randomness follows from the seed and a pool's place in the lap, so a few
numbers are the whole state.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from treadle.chess.data.decoding import Decoder
from treadle.chess.data.files import OPAQUE, DataFile, Source, data_files
from treadle.chess.formats.bits import native, prefetch
from treadle.chess.formats.bulletformat import RECORD
from treadle.chess.formats.faults import DataError
from treadle.chess.formats.games import LARGEST_BLOCK
from treadle.chess.formats.positions import Array

DEFAULT_POOL = 1 << 20
_SWAPS_AHEAD = 32


class Place(NamedTuple):
    lap: int = 0
    span: int = 0  # In the lap's order.
    block: int = 0


class Batches:
    """An endless stream of training batches from data files, as arrays of `RECORD`.

    When the files run out it starts again, so a batch can span two passes. Without `shuffle` they
    are read in order. Otherwise about `pool` positions are mixed at a time.
    """

    _place: Place  # Where the present pool starts.
    _records: Array
    _taken: int  # How many of them.

    def __init__(
        self,
        sources: Source | Sequence[Source],
        batch_size: int = 16384,
        *,
        shuffle: bool = True,
        seed: int = 0,
        pool: int = DEFAULT_POOL,
    ) -> None:
        if batch_size < 1 or pool < 1 or seed < 0:
            raise ValueError("Batches: batch_size and pool must be positive, and seed not negative")
        self.files = data_files(sources)
        self.batch_size, self.shuffle, self.seed, self.pool = batch_size, shuffle, seed, pool
        self._spans = [(file, span) for file in self.files for span in _checked_spans(file)]
        self._room = _aligned(pool + LARGEST_BLOCK)  # Reused, as new pages are slow to touch.
        self._decoder = Decoder()
        self._move_to(Place(), 0)

    def __iter__(self) -> Iterator[Array]:
        return self

    def __next__(self) -> Array:
        batch, size = np.empty(self.batch_size, OPAQUE), 0
        while size < len(batch):
            while self._taken >= len(self._records):
                self._next_pool()
            part = self._records[self._taken : self._taken + len(batch) - size]
            batch[size : size + len(part)] = part
            self._taken, size = self._taken + len(part), size + len(part)
        return batch.view(RECORD)

    def decode_among(self, rank: int = 0, ranks: int = 1) -> None:
        """From now on `ranks` processes draw the same batches in step, and share the decoding."""
        self._decoder = Decoder(rank, ranks)
        self._move_to(self._place, self._taken)

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch that was drawn, as plain values."""
        return {"data": self._identity(), "place": list(self._place), "taken": self._taken}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Goes on after the last batch drawn. With other files or settings, it starts afresh."""
        if state["data"] == self._identity():
            place, taken = Place(*map(int, state["place"])), int(state["taken"])
            if min(place) < 0 or not 0 <= taken <= len(self._room):
                raise ValueError(f"Batches: there is no position {taken} at {place}")
            self._move_to(place, taken)

    def _identity(self) -> list[Any]:
        files = [[file.path.name, file.size] for file in self.files]
        return [files, self.shuffle, self.seed, self.pool]

    def _move_to(self, place: Place, taken: int) -> None:
        self._place = place
        self._taken = taken
        self._records = self._room[:0]
        self._pools = self._pools_from(place)

    def _next_pool(self) -> None:
        try:
            self._place, records = next(self._pools)
        except BaseException:  # That ends a generator, and the stream must not seem to end too.
            self._move_to(self._place, self._taken)
            raise
        self._decoder.rest()
        self._taken, self._records = self._taken - len(self._records), records

    def _pools_from(self, start: Place) -> Iterator[tuple[Place, Array]]:
        for lap in itertools.count(start.lap):
            is_empty, blocks = start[1:] == (0, 0), self._blocks_from(start)
            for place, records in blocks:
                is_empty, later = False, (block for _, block in blocks)
                yield place, self._mixed(itertools.chain([records], later), place)
            if is_empty:
                names = ", ".join(str(file.path) for file in self.files)
                raise DataError(f"{names}: no position passes the filter")
            start = Place(lap + 1)

    def _blocks_from(self, start: Place) -> Iterator[tuple[Place, Array]]:
        """Yields each block of records with its place, from `start` to the end of the lap."""
        order = np.arange(len(self._spans))
        if self.shuffle:
            np.random.default_rng([self.seed, 0, start.lap]).shuffle(order)
        seeded = (
            (self._spans[n], [self.seed, 2, start.lap, n]) for n in order[start.span :].tolist()
        )
        spans = self._decoder.decoded((file, span, seed) for (file, span), seed in seeded)
        for span, blocks in enumerate(spans, start.span):
            for block, records in enumerate(blocks):
                place = Place(start.lap, span, block)
                if place >= start and len(records):
                    yield place, records

    def _mixed(self, blocks: Iterable[Array], place: Place) -> Array:
        """Fills a pool from as many of the blocks as it takes, and shuffles it."""
        rng = np.random.default_rng([self.seed, 1, *place])
        size = 0
        for block in blocks:
            if self.shuffle:
                _insert(block, rng.random(len(block)), self._room.view(RECORD), size)
            else:
                self._room[size : size + len(block)] = block.view(OPAQUE)
            if (size := size + len(block)) >= self.pool:
                break
        return self._room[:size]


def first_records(sources: Source | Sequence[Source], limit: int) -> Array:
    """The first `limit` positions that pass the files' filters, or all if they are fewer."""
    files, blocks, count = data_files(sources), [], 0
    for block in (block for file in files for block in file.records()):
        blocks.append(block)
        if (count := count + len(block)) >= limit:
            break
    if not count:
        raise DataError(f"{files[0].path}: there is no position to validate on")
    return np.concatenate(blocks)[:limit]


def _checked_spans(file: DataFile) -> list[range]:
    """The file's spans, after a trial read of the last one.

    That finds a file that is cut short, or in another format, before the run starts.
    """
    if not file.size:
        raise DataError(f"{file.path}: the file is empty")
    spans = file.spans()
    next(file.records(spans[-1]), None)
    return spans


def _aligned(count: int) -> Array:
    """An array for `count` records, each within one cache line, which halves a shuffle's cost."""
    size = OPAQUE.itemsize
    memory = np.empty((count + 1) * size, np.uint8)
    return memory[-memory.ctypes.data % size :][: count * size].view(OPAQUE)


@native
def _insert(block: Array, draws: Array, records: Array, size: int) -> None:
    """Adds a block to the `size` shuffled records, each one at a random position.

    This is Fisher and Yates's shuffle turned inside out, so that it runs while the block is in
    cache.
    """
    for i in range(len(block)):
        later = min(i + _SWAPS_AHEAD, len(block) - 1)  # The pool is far larger than the cache.
        prefetch(records[int(draws[later] * (size + later + 1))])
        slot = int(draws[i] * (size + i + 1))
        records[size + i] = records[slot]
        records[slot] = block[i]
