"""How a dataset's samples become one rank's batches, whichever thread or process does the work."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from treadle.utils.data.collate import arrays_in
from treadle.utils.data.dataset import samples_at
from treadle.utils.data.sampler import chunks
from treadle.utils.data.table import Rows, Table, Take

# A batch, and the number of rows that it counts for: 0 if it only keeps an idle rank in step.
Loaded: TypeAlias = tuple[Any, int]


class Shard(NamedTuple):
    rank: int = 0
    world_size: int = 1

    def part(self, items: Any) -> tuple[Any, bool]:
        """This rank's run of the items, and whether it has one. If not, it gets them all."""
        if self.world_size == 1:
            return items, True
        start, stop = (-(-len(items) * i // self.world_size) for i in (self.rank, self.rank + 1))
        return (items[start:stop], True) if start < stop else (items, False)


@dataclass
class Recipe:
    """A task is a list of indices, or of a stream's samples, of which each rank takes a part.

    If the samples are whole batches already, a task has one of them for each rank.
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

    def stream(self) -> Iterator[Loaded]:
        for samples in self.tasks(self.dataset):
            yield self._collated(*self.shard.part(samples))

    def load(self, task: Sequence[Any]) -> Loaded:
        if self.table is not None:
            return self.gather([task])[0]
        indices, counts = self.shard.part(task)
        if not self.is_batching:
            return self._collated([self.dataset[indices[0]]], counts)
        return self.collate(samples_at(self.dataset, indices)), len(indices) * counts

    def gather(self, tasks: Sequence[Any], take: Take | None = None) -> list[Loaded]:
        assert self.table is not None
        parts = list(map(self.shard.part, tasks))
        batches = self.table.batches([indices for indices, _ in parts], take)
        return [(batch, len(indices) * counts) for batch, (indices, counts) in zip(batches, parts)]

    def defer(self, order: np.ndarray, starts: range) -> Iterator[Loaded]:
        """The batches that begin at `starts`, as the `Rows` that they will be made of."""
        assert self.table is not None
        dataset, positions, size = self.table.dataset, self.table.positions(order), starts.step
        for start in starts:
            rows, counts = self.shard.part(positions[start : start + size])
            yield Rows(dataset, rows), len(rows) * counts

    def _collated(self, samples: list[Any], counts: bool) -> Loaded:
        if self.is_batching:
            return self.collate(samples), len(samples) * counts
        batch = self.collate(samples[0])
        return batch, next((len(x) for x in arrays_in(batch) if x.ndim), 1) * counts
