"""The loader: which batches a pass has, where they are prepared, and how far it has come.

A pass is decided by the generators' states at its start. So its position is those states and a
count, and it is resumed by starting it again and skipping that many batches.
"""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from typing import Any, Generic

import numpy as np

import treadle
from treadle import Tensor
from treadle.core.execution import context
from treadle.utils.data.background import in_background
from treadle.utils.data.collate import arrays_in, default_collate, default_convert
from treadle.utils.data.dataset import IterableDataset, Sample
from treadle.utils.data.randomness import draw_seed, global_states, set_global_states
from treadle.utils.data.recipe import Loaded, Recipe, Shard
from treadle.utils.data.sampler import (
    ArraySampler,
    BatchSampler,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    check_count,
    chunks,
    count_chunks,
)
from treadle.utils.data.table import Table, Take, take_rows
from treadle.utils.data.workers import Workers

# Handing work to a thread costs as much as a small step, so it gathers many batches at once.
THREAD_GROUP_BYTES = 4 << 20
MOST_IN_GROUP = 256
LONGEST_ORDER = 1 << 24  # A pass that repeats rows to more than this is drawn as it goes.
# Compiled code gathers on all cores, and as much at once as stays in their caches. A small batch
# of narrow rows is left to the step itself; wider ones would make the compiler plan that worse.
COMPILED_GROUP_BYTES = 2 << 20
NARROW_BYTES, SMALL_BYTES = 512, 128 << 10

# Some batches, and the dataset's state after them if it has one.
Group = tuple[Iterable[Loaded], Any]
Groups = Generator[Group, None, None]


@dataclass
class _Position:
    start: dict[str, Any]  # The states of the generators, and of the sampler.
    batches: int = 0
    dataset: Any = None


class DataLoader(Generic[Sample]):
    """Iterates over a dataset in batches. `pin_memory` changes nothing.

    Without worker processes, a thread prepares the next batch while the caller uses this one. By
    default a pass stays on the caller's thread if its first batches draw from a global generator
    or reuse memory, since reading ahead would then change results. `background` overrides that.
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
        self._shard = Shard()
        self._workers: Workers | None = None
        self._position: _Position | None = None  # Of the latest pass, until it ends.
        self._resumes = False
        self._take: Take = treadle.compile(take_rows)

    def __len__(self) -> int:
        if self.batch_sampler is not None:
            return len(self.batch_sampler)
        items = len(self.dataset if self._is_stream else self.sampler)
        return count_chunks(items, self.batch_size or self._shard.world_size, self.drop_last)

    def __iter__(self) -> Iterator[Any]:
        return (batch for batch, _ in self.counted())

    def counted(self, compiles: bool = False) -> Generator[Loaded, None, None]:
        """One pass, as pairs of a batch and the number of rows that it counts for.

        If it `compiles`, arrays in memory are gathered by compiled code: here, or else by the
        caller's step, which then gets `Rows`.
        """
        resumed, self._resumes = self._position if self._resumes else None, False
        position = self._position = resumed or _Position(self._states())
        groups = self._resumed(resumed, compiles) if resumed else self._groups(0, compiles)
        with closing(groups):
            for batches, state in groups:
                position.dataset = state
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
        """The place after the batch that the caller got last, whatever has been read ahead."""
        if self._position is None:
            return {"now": self._states(), "dataset": self._dataset_state(), "start": None}
        return {"now": self._states(), **vars(self._position)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next pass go on from there. This also sets the global generators."""
        self._set_states(state["now"])
        if state["dataset"] is not None:
            self.dataset.load_state_dict(state["dataset"])
        self._resumes = state["start"] is not None
        self._position = None
        if self._resumes:
            self._position = _Position(state["start"], state["batches"], state["dataset"])

    @property
    def _row_sampler(self) -> Any:
        return getattr(self.batch_sampler, "sampler", self.sampler)

    def _holders(self) -> dict[str, Any]:
        """What the order of a pass may depend on."""
        sampler = self._row_sampler
        return {
            "generator": self.generator,
            "sampler's generator": getattr(sampler, "generator", None),
            "sampler": sampler,
            "batch sampler": self.batch_sampler,
        }

    def _states(self) -> dict[str, Any]:
        states = {"global": global_states()}
        for name, holder in self._holders().items():
            if isinstance(holder, treadle.Generator):
                states[name] = holder.get_state().tolist()
            elif hasattr(holder, "state_dict"):
                states[name] = copy.deepcopy(holder.state_dict())
        return states

    def _set_states(self, states: Mapping[str, Any]) -> None:
        set_global_states(states["global"])
        for name, holder in self._holders().items():
            if name in states and isinstance(holder, treadle.Generator):
                holder.set_state(treadle.tensor(states[name]))
            elif name in states and hasattr(holder, "load_state_dict"):
                holder.load_state_dict(states[name])

    def _dataset_state(self) -> Any:
        """Workers have datasets of their own, so with them a pass is always replayed."""
        has_state = hasattr(self.dataset, "state_dict") and not self.num_workers
        return copy.deepcopy(self.dataset.state_dict()) if has_state else None

    def _resumed(self, position: _Position, compiles: bool) -> Groups:
        if self._is_stream and position.dataset is not None:
            return self._groups(0, compiles)  # It has found its own place.
        now = self._states()
        self._set_states(position.start)
        try:
            return self._groups(position.batches, compiles)
        finally:
            self._set_states({name: now[name] for name in now if not name.endswith("sampler")})

    # Making batches. These methods do their skipping before they return.

    def _groups(self, skipped: int, compiles: bool) -> Groups:
        is_plain = self.collate_fn is default_collate and self._is_batching
        recipe = Recipe(
            self.dataset,
            self.collate_fn,
            self._is_batching,
            self.batch_size,
            self.drop_last,
            self._shard,
            Table.of(self.dataset) if is_plain else None,
        )
        if recipe.table is not None and self._has_whole_order():
            return self._gathered(recipe, skipped, compiles)
        if self.num_workers:
            return self._singly(_after(skipped, self._from_workers(recipe)))
        if self._is_stream:
            batches = _after(skipped, recipe.stream())
        else:
            batches = (recipe.load(task) for task in _after(skipped, self._tasks(recipe)))
        return self._ahead(self._singly(batches), is_safe=False)

    def _has_whole_order(self) -> bool:
        return (
            type(self.batch_sampler) is BatchSampler
            and type(self.batch_sampler.sampler).__iter__ is ArraySampler.__iter__
            and len(self.batch_sampler.sampler) <= max(len(self.dataset), LONGEST_ORDER)
        )

    def _gathered(self, recipe: Recipe, skipped: int, compiles: bool) -> Groups:
        assert recipe.table is not None
        order, size = self._row_sampler.order(), self.batch_sampler.batch_size
        starts = range(skipped * size, len(self) * size, size)
        table = recipe.table
        batch_bytes = table.row_bytes * size // self._shard.world_size + 1

        def groups(group_bytes: int, take: Take | None) -> Groups:
            at_once = min(max(group_bytes // batch_bytes, 1), MOST_IN_GROUP)
            for tasks in chunks((order[i : i + size] for i in starts), at_once, False):
                yield recipe.gather(tasks, take), None

        if self.background or not (compiles and table.is_in_memory):
            return self._ahead(groups(THREAD_GROUP_BYTES, None), is_safe=True)
        if table.is_on_gpu or (table.row_bytes <= NARROW_BYTES and batch_bytes <= SMALL_BYTES):
            return ((batches, None) for batches in [recipe.defer(order, starts)])
        return groups(COMPILED_GROUP_BYTES, self._take)

    def _tasks(self, recipe: Recipe) -> Iterator[Any]:
        return iter(self.batch_sampler) if self._is_batching else recipe.tasks(iter(self.sampler))

    def _from_workers(self, recipe: Recipe) -> Iterator[Loaded]:
        workers = self._workers
        if workers is None or not workers.close.alive:
            context = self.multiprocessing_context
            workers = Workers(self.num_workers, recipe, self.worker_init_fn, context)
            self._workers = workers if self.persistent_workers else None
        seed = draw_seed(self.generator) + self._shard.rank * self.num_workers
        tasks = None if self._is_stream else self._tasks(recipe)
        try:
            yield from workers.batches(tasks, seed, self.prefetch_factor, self.timeout)
        finally:
            if not self.persistent_workers:
                workers.close()

    def _singly(self, batches: Iterable[Loaded]) -> Groups:
        return (([loaded], self._dataset_state()) for loaded in batches)

    def _ahead(self, groups: Iterator[Group], is_safe: bool) -> Groups:
        """Moves to the background, unless the first two batches show that this would be noticed."""
        first: Group | None = None
        is_checked = self.background is None and not is_safe
        is_wanted = self.background is not False
        before = is_checked and global_states()
        for group in groups:
            if is_checked and (global_states() != before or _share_memory(first, group)):
                is_checked = is_wanted = False
            if is_wanted and first is not None:
                with closing(in_background(groups)) as later:
                    yield group
                    yield from later
                return
            first = group if is_wanted else None
            yield group
            before = is_checked and global_states()


def _share_memory(first: Group | None, second: Group) -> bool:
    """Whether a source refills its arrays, as it may if each batch is used before the next."""
    old, new = (
        [context.numpy.layout(x) if isinstance(x, Tensor) else x for x in arrays_in(batches)]
        for batches in (first and first[0], second[0])
    )
    return any(map(np.may_share_memory, old, new))


def _after(count: int, items: Iterator[Any]) -> Iterator[Any]:
    """Skips `count` items now."""
    next(itertools.islice(items, count, count), None)
    return items
