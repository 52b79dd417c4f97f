"""The loader: which batches a pass has, where they are prepared, and how far it has come.

A pass is decided by the generators' states at its start, and by what the loop draws from them
between its batches. So its position is those and a count, and it is resumed by starting it again
and skipping that many batches.
"""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any, Generic

import numpy as np

import treadle
from treadle.nn import Parameter
from treadle.utils.data.background import in_background
from treadle.utils.data.collate import default_collate, default_convert
from treadle.utils.data.dataset import IterableDataset, Sample
from treadle.utils.data.draws import logged
from treadle.utils.data.randomness import (
    KINDS,
    draw_seed,
    generator_states,
    generators_in,
    set_generator_states,
)
from treadle.utils.data.recipe import Batches, Recipe, Shard
from treadle.utils.data.sampler import (
    ArraySampler,
    BatchSampler,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    check_count,
    count_chunks,
)
from treadle.utils.data.table import Table
from treadle.utils.data.workers import Workers
from treadle.utils.digest import digest

LONGEST_ORDER = 1 << 24  # A pass that repeats rows to more than this is drawn as it goes.
_SAVED = *KINDS, Parameter  # Changes to these are restored without replaying a pass.


@dataclass
class Position:
    """How far a pass has come."""

    start: dict[str, Any]  # The states of the generators, and of the sampler.
    batches: int = 0
    dataset: Any = None  # Its state, while a thread has taken the dataset itself further.
    draws: bytearray = field(default_factory=bytearray)  # The log that `draws.logged` keeps.


class DataLoader(Generic[Sample]):
    """Iterates over a dataset in batches.

    - The order is the dataset's own, random with `shuffle`, or that of `sampler`. `batch_sampler`
      gives each batch's indices itself.
    - `collate_fn` makes a batch from a list of samples: by default, `default_collate`.
      `batch_size=None` yields the samples as they are, and `drop_last` drops a short last batch.
    - `num_workers` processes read the dataset, each up to `prefetch_factor` batches ahead. With
      none, it is read on the caller's thread when a batch is asked for.
    - With `background=True` a thread makes the next batch while the caller uses this one. With
      `False` there is no thread at all, not even to prefetch the pages of a memory-mapped file.
    - `pin_memory` changes nothing.

    Examples:
        >>> from treadle.utils.data import DataLoader, TensorDataset
        >>> for (x,) in DataLoader(TensorDataset(treadle.arange(5)), batch_size=2):
        ...     print(x)
        tensor([0, 1])
        tensor([2, 3])
        tensor([4])
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Any = None,
        batch_sampler: Any = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], object] | None = None,
        multiprocessing_context: Any = None,
        generator: treadle.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        background: bool | None = None,
    ) -> None:
        has_index = hasattr(dataset, "__getitem__")
        self._is_stream = isinstance(dataset, IterableDataset) or not has_index
        has_sampler, has_batches = sampler is not None, batch_sampler is not None
        check_count("DataLoader", "num_workers", num_workers, least=0)
        for name, count in {"batch_size": batch_size, "prefetch_factor": prefetch_factor}.items():
            if count is not None:
                check_count("DataLoader", name, count)
        faults = {
            "an iterable dataset sets its own order, so it takes no shuffle or sampler": (
                self._is_stream and (shuffle or has_sampler or has_batches)
            ),
            "sampler and shuffle exclude each other": has_sampler and shuffle,
            "batch_sampler excludes batch_size, shuffle, sampler and drop_last": (
                has_batches and (batch_size != 1 or shuffle or has_sampler or drop_last)
            ),
            "drop_last needs a batch_size": drop_last and batch_size is None,
            "timeout cannot be negative": timeout < 0,
            "timeout, prefetch_factor and persistent_workers need num_workers > 0": (
                not num_workers and (timeout or prefetch_factor or persistent_workers)
            ),
        }
        for fault in filter(faults.get, faults):
            raise ValueError(f"DataLoader: {fault}")

        if has_batches:
            batch_size = None
        elif not self._is_stream:
            if shuffle:
                sampler = RandomSampler(dataset, generator=generator)
            elif not has_sampler:
                sampler = SequentialSampler(dataset)
            if batch_size is not None:
                batch_sampler = BatchSampler(sampler, batch_size, drop_last)
        self._is_batching = has_batches or batch_size is not None
        self.dataset, self.sampler, self.batch_sampler = dataset, sampler, batch_sampler
        self.batch_size, self.drop_last, self.generator = batch_size, drop_last, generator
        self.collate_fn = collate_fn or (default_collate if self._is_batching else default_convert)
        self.num_workers, self.worker_init_fn, self.timeout = num_workers, worker_init_fn, timeout
        self.multiprocessing_context, self.pin_memory = multiprocessing_context, pin_memory
        self.prefetch_factor, self.persistent_workers = prefetch_factor or 2, persistent_workers
        self.background = background
        self._shard, self._is_part = Shard(), False
        self._workers: Workers | None = None
        self._position: Position | None = None  # Of the latest pass, until it ends.
        self._resumes = False
        self.is_resumable = True  # A trainer that saves nothing clears it, to spare the logging.

    def __len__(self) -> int:
        if self.batch_sampler is not None:
            return len(self.batch_sampler)
        items = len(self.dataset if self._is_stream else self.sampler)
        return count_chunks(items, self.batch_size or self._shard.world_size, self.drop_last)

    def __iter__(self) -> Iterator[Any]:
        return (batch for batch, _ in self.counted())

    def counted(self, defers: bool = False) -> Batches:
        """Yields one pass, as pairs of a batch and the number of rows that it counts for.

        With `defers`, a batch of arrays in memory comes as `Rows`, for a compiled step to gather.
        """
        yield from self.begin_pass(defers)[1]

    def begin_pass(self, defers: bool = False) -> tuple[Position, Batches]:
        """Starts a pass as `counted` does, and returns its live position too.

        The order is drawn before this returns.
        """
        resumed, self._resumes = self._position if self._resumes else None, False
        position = self._position = resumed or Position(self._states())
        batches = self._resumed(position, defers) if resumed else self._batches(position, 0, defers)
        return position, self._counting(batches, position)

    def _counting(self, batches: Batches, position: Position) -> Batches:
        with closing(batches):
            for loaded in batches:
                position.batches += 1
                yield loaded
        if self._position is position:
            self._position = None

    def sharded(self, rank: int, world_size: int) -> DataLoader[Sample]:
        """A loader of one rank's part of each batch. Every rank must shuffle alike.

        Batches that the dataset makes itself are dealt out whole, unless it has this method too.
        """
        part = copy.copy(self)
        part._workers = None
        part._position = copy.copy(self._position) if self._resumes else None
        if world_size == 1:
            return part
        part._is_part = True
        if not self._is_batching and hasattr(self.dataset, "sharded"):
            part.dataset = self.dataset.sharded(rank, world_size)
        elif not isinstance(self._row_sampler, DistributedSampler):
            part._shard = Shard(rank, world_size)
        return part

    @property
    def is_split(self) -> bool:
        """Whether `sharded` divides the data, and not the dataset or its sampler."""
        return self._shard.world_size > 1

    def set_epoch(self, epoch: int) -> None:
        """Passes the number of the next pass on to a sampler or dataset that asks for it."""
        for source in (self.batch_sampler, self._row_sampler, self.dataset):
            if hasattr(source, "set_epoch"):
                source.set_epoch(epoch)

    # Position.

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch that the caller got, whatever has been read ahead."""
        state: dict[str, Any] = {"now": self._states(), "start": None}
        if position := self._position:
            state |= vars(position) | {"draws": np.array(position.draws, np.uint8)}
        return state | {"dataset": state.get("dataset") or self._dataset_state()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next pass resume from a saved position. It also sets the global generators."""
        self.set_states(state["now"])
        if state["dataset"] is not None:
            self.dataset.load_state_dict(state["dataset"])
        self._resumes = state["start"] is not None
        self._position = None
        if self._resumes:
            draws = bytearray(state.get("draws", b""))  # The first release kept no log.
            self._position = Position(state["start"], state["batches"], draws=draws)

    def sources(self) -> list[Any]:
        """The user's objects that decide what the batches are."""
        samplers = [] if self._has_own_order() else [self.sampler, self.batch_sampler]
        return [*samplers, self.dataset, self.collate_fn]

    @property
    def remakes_batches(self) -> bool:
        """Whether resuming in the middle of a pass runs the user's code for its earlier batches."""
        if self._is_stream:
            return not self._has_state
        return bool(self.num_workers) or not self._has_own_order()

    def digest(self) -> int | None:
        """A checksum of what a pass may change and `state_dict` does not hold. None if unknown."""
        parts: list[int | None] = [0]
        if self._is_stream:
            is_read_here = not (self.num_workers or self._has_state)
            parts += [digest(self.sources(), _SAVED)] if is_read_here else []
        elif not (self._has_own_order() or self._holders()):
            parts.append(digest([self.sampler, self.batch_sampler], _SAVED))
        if self.persistent_workers:
            workers = self._workers
            parts.append(workers.digest() if workers and workers.close.alive else None)
        return None if None in parts else hash(tuple(parts))

    def table(self) -> Table | None:
        """The dataset's arrays, if batches are simply rows of them."""
        is_plain = self.collate_fn is default_collate and self._is_batching
        return Table.of(self.dataset) if is_plain else None

    @property
    def _row_sampler(self) -> Any:
        return getattr(self.batch_sampler, "sampler", self.sampler)

    def _holders(self) -> dict[str, Any]:
        """The samplers that keep a state of their own."""
        samplers = {"sampler": self._row_sampler, "batch sampler": self.batch_sampler}
        return {name: x for name, x in samplers.items() if hasattr(x, "state_dict")}

    def _drawers(self) -> list[Any]:
        """The objects to search for the random generators that a pass depends on."""
        drawers = [self.generator, getattr(self._row_sampler, "generator", None)]
        if self._is_part:  # Ranks share these states, and a dataset's may be meant to differ.
            return drawers
        return [*drawers, *self.sources()]

    def _states(self) -> dict[str, Any]:
        states = {name: copy.deepcopy(x.state_dict()) for name, x in self._holders().items()}
        return states | {"generators": generator_states(*self._drawers())}

    def set_states(self, states: Mapping[str, Any]) -> None:
        """Restores the random generators and the samplers from one entry of a `state_dict`."""
        set_generator_states(states["generators"], *self._drawers())
        for name, holder in self._holders().items():
            if name in states:
                holder.load_state_dict(states[name])

    @property
    def _has_state(self) -> bool:
        """Whether the dataset saves its own position. With workers it cannot: each has a copy."""
        return hasattr(self.dataset, "state_dict") and not self.num_workers

    def _dataset_state(self) -> Any:
        return copy.deepcopy(self.dataset.state_dict()) if self._has_state else None

    def _resumed(self, position: Position, defers: bool) -> Batches:
        if self._is_stream and self._has_state:
            return self._batches(position, 0, defers)  # It has found its own place.
        now = self._states()
        self.set_states(position.start)
        try:
            return self._batches(position, position.batches, defers)
        finally:
            self.set_states({"generators": now["generators"]})

    # Making batches.

    def _batches(self, position: Position, skipped: int, defers: bool) -> Batches:
        """One pass, without its first `skipped` batches.

        The order is drawn, and the skipping done, before this returns.
        """
        recipe = Recipe(
            self.dataset,
            self.collate_fn,
            self._is_batching,
            self.batch_size,
            self.drop_last,
            self._shard,
            self.table(),
        )
        if recipe.table is not None and self._has_whole_order():
            size = self.batch_sampler.batch_size
            starts = range(skipped * size, len(self) * size, size)
            return recipe.gathered(self._row_sampler.order(), starts, defers, self.background)
        if self.num_workers:
            return _after(skipped, self._from_workers(recipe, position))
        items = _after(skipped, self._items(recipe, position))
        batches = (item if self._is_stream else recipe.load(item) for item in items)
        return self._ahead(batches, position) if self.background else batches

    def _has_own_order(self) -> bool:
        """Whether the order comes from our samplers, which settle it as a pass begins."""
        is_ours = self.batch_sampler is None or type(self.batch_sampler) is BatchSampler
        return is_ours and getattr(type(self._row_sampler), "__iter__", 0) is ArraySampler.__iter__

    def _has_whole_order(self) -> bool:
        longest = max(len(self.dataset), LONGEST_ORDER)
        return self._has_own_order() and len(self._row_sampler) <= longest

    def _items(self, recipe: Recipe, position: Position) -> Iterator[Any]:
        """A stream's batches, or else the indices of each batch."""
        items: Iterator[Any]
        if self._is_stream:
            items, is_replayed = recipe.stream(), not self._has_state
        else:
            is_replayed = not self._has_own_order()
            tasks = self.batch_sampler if self._is_batching else recipe.tasks(iter(self.sampler))
            items = iter(tasks)
        if is_replayed and self.is_resumable and not self.background:
            return logged(items, generators_in(self._drawers()), position.draws)
        return items

    def _from_workers(self, recipe: Recipe, position: Position) -> Batches:
        workers = self._workers
        if workers is None or not workers.close.alive:
            context = self.multiprocessing_context
            workers = Workers(self.num_workers, recipe, self.worker_init_fn, context)
            self._workers = workers if self.persistent_workers else None
        seed = draw_seed(self.generator) + self._shard.rank * self.num_workers
        tasks = None if self._is_stream else self._items(recipe, position)
        try:
            yield from workers.batches(tasks, seed, self.prefetch_factor, self.timeout)
        finally:
            if not self.persistent_workers:
                workers.close()

    def _ahead(self, batches: Batches, position: Position) -> Batches:
        position.dataset = self._dataset_state()
        with closing(in_background((x, self._dataset_state()) for x in batches)) as ready:
            for loaded, position.dataset in ready:
                yield loaded


def _after(count: int, items: Any) -> Any:
    """Skips `count` items now."""
    next(itertools.islice(items, count, count), None)
    return items
