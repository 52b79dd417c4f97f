"""Processes that each hold a copy of a dataset, and take turns to make its batches."""

from __future__ import annotations

import itertools
import multiprocessing
import os
import signal
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from typing import Any, NamedTuple, cast

import treadle
from treadle.utils.data.randomness import seed_all
from treadle.utils.data.recipe import Loaded, Recipe
from treadle.utils.digest import digest


class WorkerInfo(NamedTuple):
    id: int
    num_workers: int
    seed: int
    dataset: Any


class _Worker:
    """What a worker process knows."""

    info: WorkerInfo | None = None
    recipe: Recipe
    initialize: Callable[[int], object] | None
    stream: Iterator[Loaded] | None


_worker = _Worker()


def get_worker_info() -> WorkerInfo | None:
    """In a loader's worker process, an object that says which worker it is; elsewhere None."""
    return _worker.info


class Workers:
    def __init__(
        self, count: int, recipe: Recipe, initialize: Callable[[int], object] | None, context: Any
    ) -> None:
        if isinstance(context, str):
            context = multiprocessing.get_context(context)
        # A pool each: which worker makes which batch, and so its random draws, must not vary.
        self._pools = [
            ProcessPoolExecutor(1, context, _start, (recipe, initialize)) for _ in range(count)
        ]
        self.close = weakref.finalize(self, _stop, self._pools, os.getpid())

    def batches(
        self, tasks: Iterable[Any] | None, seed: int, ahead: int, timeout: float
    ) -> Iterator[Loaded]:
        """The batch for each task, in order. Without tasks, those of each worker's own stream."""
        pools, remaining = self._pools, itertools.repeat(None) if tasks is None else iter(tasks)
        pending: deque[tuple[ProcessPoolExecutor, Future[Loaded | None]]] = deque()

        def ask(pool: ProcessPoolExecutor) -> None:
            for task in itertools.islice(remaining, 1):
                pending.append((pool, pool.submit(_make, task)))

        try:
            beginnings = [
                pool.submit(_begin, number, len(pools), seed + number, tasks is None)
                for number, pool in enumerate(pools)
            ]
            for beginning in beginnings:
                self._result(beginning, timeout)
            for pool in pools * ahead:
                ask(pool)
            while pending:
                pool, future = pending.popleft()
                if (loaded := self._result(future, timeout)) is not None:
                    ask(pool)
                    yield loaded
        except BrokenProcessPool as error:
            self.close()
            raise RuntimeError("DataLoader: a worker process exited unexpectedly") from error

    def digest(self) -> int | None:
        """A checksum of the workers' copies of the dataset, or None if it cannot be known."""
        digests = [self._result(pool.submit(_digest), 0) for pool in self._pools]
        return None if None in digests else hash(tuple(digests))

    def _result(self, future: Future[Any], timeout: float) -> Any:
        if not wait([future], timeout or None).done:
            self.close()
            raise RuntimeError(f"DataLoader timed out after {timeout} seconds")
        return future.result()


def _stop(pools: list[ProcessPoolExecutor], owner: int) -> None:
    if os.getpid() != owner:  # Another loader's worker has inherited this object.
        return
    # The executor has no public way to do any of this.
    readers: list[Any] = [pool._executor_manager_thread for pool in pools]
    for pool in pools:
        for process in list((pool._processes or {}).values()):
            process.kill()
        # Else the pool's thread would wait for ever for the rest of a batch that was half sent.
        cast(Any, pool._result_queue)._writer.close()
        pool.shutdown(wait=False, cancel_futures=True)
    for reader in readers:  # Python prints an error if it exits while one of these is ending.
        if reader is not None and reader is not threading.current_thread():
            reader.join(timeout=0.25)


# The rest runs in a worker.


def _start(recipe: Recipe, initialize: Callable[[int], object] | None) -> None:
    def end_with_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=end_with_parent, daemon=True).start()
    for number in (signal.SIGINT, signal.SIGTERM):  # The parent may want to finish its step.
        signal.signal(number, signal.SIG_IGN)
    treadle.set_num_threads(1)
    _worker.recipe, _worker.initialize = recipe, initialize


def _begin(number: int, count: int, seed: int, is_stream: bool) -> None:
    _worker.info = WorkerInfo(number, count, seed, _worker.recipe.dataset)
    seed_all(seed)
    initialize, _worker.initialize = _worker.initialize, None
    if initialize is not None:
        initialize(number)
    _worker.stream = _worker.recipe.stream() if is_stream else None


def _digest() -> int | None:
    return digest([_worker.recipe.dataset, _worker.recipe.collate])


def _make(task: Any) -> Loaded | None:
    return _worker.recipe.load(task) if _worker.stream is None else next(_worker.stream, None)
