"""How a dataset's samples become one rank's batches, whichever thread or process does the work."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from treadle.utils.data.background import in_background
from treadle.utils.data.collate import arrays_in, default_convert
from treadle.utils.data.dataset import samples_at
from treadle.utils.data.sampler import chunks
from treadle.utils.data.table import Table

# A batch, and the number of rows that it counts for: 0 if it only keeps an idle rank in step.
Loaded: TypeAlias = tuple[Any, int]
Batches: TypeAlias = Generator[Loaded, None, None]


class Shard(NamedTuple):
    rank: int = 0
    world_size: int = 1

    def part(self, items: Any) -> tuple[Any, bool]:
        """This rank's share of the items, and whether that share counts.

        A rank whose share would be empty gets all the items, which do not count, so that it keeps
        in step.
        """
        if self.world_size == 1:
            return items, True
        start, stop = (-(-len(items) * i // self.world_size) for i in (self.rank, self.rank + 1))
        return (items[start:stop], True) if start < stop else (items, False)


@dataclass
class Recipe:
    """Turns tasks into this rank's batches, in the loader's process or in a worker.

    A task is a list of indices, or of a stream's samples, of which each rank takes a part. If the
    samples are whole batches already, a task has one of them for each rank.
    """

    dataset: Any
    collate: Callable[[Any], Any]
    is_batching: bool
    batch_size: int | None
    drop_last: bool
    shard: Shard
    table: Table | None

    def tasks(self, items: Iterable[Any]) -> Iterator[list[Any]]:
        return chunks(items, self.batch_size or self.shard.world_size, self.drop_last)

    def stream(self) -> Batches:
        for samples in self.tasks(self.dataset):
            yield self._collated(*self.shard.part(samples))

    def load(self, task: Sequence[Any]) -> Loaded:
        indices, counts = self.shard.part(task)
        if self.table is not None:
            positions = self.table.positions(np.asarray(indices))
            return self.table.batch(positions), len(positions) * counts
        if not self.is_batching:
            return self._collated([self.dataset[indices[0]]], counts)
        return self.collate(samples_at(self.dataset, indices)), len(indices) * counts

    def gathered(
        self, order: np.ndarray, starts: range, defers: bool, background: bool | None
    ) -> Batches:
        """The table's batches that begin at `starts` in `order`; if it `defers`, as `Rows`."""
        table = self.table
        assert table is not None
        positions, size = table.positions(order), starts.step

        def parts() -> Iterator[tuple[np.ndarray, bool]]:
            return (self.shard.part(positions[start : start + size]) for start in starts)

        def batches() -> Batches:
            for rows, counts in parts():
                yield make(rows), len(rows) * counts

        deferral = table.deferral() if defers and not background else None
        make = deferral or table.batch
        if background:
            with closing(in_background(table.grouped(batches(), size))) as groups:
                for group in groups:
                    yield from group
        elif background is None and not deferral and table.files():
            # Another process may write to the file, so the thread's values are never used.
            touched = table.grouped(map(table.touch, (rows for rows, _ in parts())), size)
            with closing(in_background(touched)) as ahead:
                remaining = batches()
                for ready in ahead:
                    yield from itertools.islice(remaining, len(ready))
        else:
            yield from batches()

    def _collated(self, samples: list[Any], counts: bool) -> Loaded:
        if self.is_batching:
            return self.collate(samples), len(samples) * counts
        batch = self.collate(samples[0])
        # In the sample an entry is still marked if it is `Shared`, and so is not counted.
        arrays = arrays_in(samples[0] if self.collate is default_convert else batch)
        return batch, next((len(x) for x in arrays if x.ndim), 1) * counts
