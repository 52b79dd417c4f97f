"""An endless stream of batches from data files, which can be put down and taken up again.

A *lap* reads every span of every file once, in a random order. Its positions are gathered into
*pools*, each shuffled by a background thread while the one before is being trained on. All the
randomness follows from the seed and a pool's place, so a few numbers are the whole state.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from treadle.chess.data.files import Source, data_files
from treadle.chess.formats.bits import native
from treadle.chess.formats.bulletformat import RECORD
from treadle.chess.formats.faults import DataError
from treadle.chess.formats.games import LARGEST_BLOCK
from treadle.chess.formats.positions import Array

DEFAULT_POOL = 1 << 20


class Place(NamedTuple):
    lap: int = 0
    span: int = 0  # In the lap's order.
    block: int = 0


class Batches:
    """Arrays of `batch_size` bulletformat records, for ever. One that ends a lap starts the next.

    Without `shuffle` the files are read in order. Otherwise about `pool` positions mix at a time.
    """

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
        self._spans = [(file, span) for file in self.files for span in file.spans()]
        for file in self.files:
            if not file.size:
                raise DataError(f"{file.path}: the file is empty")
        self._reader = ThreadPoolExecutor(1, "treadle-chess")
        self._move_to(Place(), 0)

    def __iter__(self) -> Iterator[Array]:
        return self

    def __next__(self) -> Array:
        parts, wanted = [], self.batch_size
        while wanted:
            if self._taken >= len(self._records):
                self._next_pool()
            parts.append(self._records[self._taken : self._taken + wanted])
            self._taken += len(parts[-1])
            wanted -= len(parts[-1])
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def state_dict(self) -> dict[str, Any]:
        return {"data": self._identity(), "place": list(self._place), "taken": self._taken}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Goes on after the last batch drawn. With other files or settings, it starts afresh."""
        if state["data"] == self._identity():
            self._move_to(Place(*state["place"]), state["taken"])

    def _identity(self) -> list[Any]:
        files = [[file.path.name, file.size] for file in self.files]
        return [files, self.shuffle, self.seed, self.pool]

    def _move_to(self, place: Place, taken: int) -> None:
        self._place, self._taken, self._records = place, taken, np.empty(0, RECORD)
        self._pools = self._pools_from(place)
        self._coming: Future[tuple[Place, Array]] | None = None

    def _next_pool(self) -> None:
        self._coming = self._coming or self._reader.submit(next, self._pools)
        place, records = self._coming.result()
        self._place, self._taken, self._records = place, self._taken - len(self._records), records
        self._coming = self._reader.submit(next, self._pools)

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
        """To the end of the lap."""
        order = np.arange(len(self._spans))
        if self.shuffle:
            np.random.default_rng([self.seed, 0, start.lap]).shuffle(order)
        for index in range(start.span, len(order)):
            file, span = self._spans[order[index]]
            for block, records in enumerate(file.records(span)):
                place = Place(start.lap, index, block)
                if place >= start and len(records):
                    yield place, records

    def _mixed(self, blocks: Iterable[Array], place: Place) -> Array:
        """A pool, from as many of the blocks as it takes."""
        rng = np.random.default_rng([self.seed, 1, *place])
        records, size = np.empty(self.pool + LARGEST_BLOCK, RECORD), 0
        for block in blocks:
            ends = np.arange(size + 1, size + 1 + len(block))
            slots = (rng.random(len(block)) * ends).astype(np.int64) if self.shuffle else ends - 1
            _insert(block, slots, records, size)
            if (size := size + len(block)) >= self.pool:
                break
        return records[:size]


@native
def _insert(block: Array, slots: Array, records: Array, size: int) -> None:
    """Fisher and Yates's shuffle, turned inside out so that it runs while a block is in cache."""
    for i, slot in enumerate(slots):
        records[size + i] = records[slot]
        records[slot] = block[i]
