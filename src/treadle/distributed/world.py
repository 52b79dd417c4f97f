"""The job that this process is a rank of: joining it, making its calls, and leaving it.

Ranks that do not make the same collective calls wait for each other for ever. So each numbers its
calls, with its exit as the last, and a thread tells the next rank which it has come to. That rank
ends the job if its own cannot match.
"""

from __future__ import annotations

import atexit
import functools
import importlib.util
import math
import sys
import threading
import time
from datetime import timedelta
from typing import Any

from treadle.core.devices import DeviceLike, resolve
from treadle.distributed.joining import check_everyone_joins
from treadle.distributed.launcher import end_job, publish
from treadle.extras import needs

POLL_SECONDS = 0.1
EXIT = "exit"

Call = tuple[int, str]  # Its number, and MPI's name for it.


class World:
    """A process joins once, and stays until it exits or finalizes MPI."""

    def __init__(self) -> None:
        with needs("training on several processes", "mpi4py threadpoolctl"):
            from mpi4py import MPI

            from treadle.distributed.cores import take_share_of_cores
        self.mpi: Any = MPI
        self.rank, self.size = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size
        check_everyone_joins(MPI)
        publish(self.rank, self.size)
        self.timeout = math.inf
        # Our own communicators, so that the program's use of MPI cannot be confused with ours.
        self._communicator, self._ring = MPI.COMM_WORLD.Dup(), MPI.COMM_WORLD.Dup()
        self._latest: Call = (0, "Init")
        self._is_waiting = False
        take_share_of_cores(self._communicator, MPI.Get_processor_name())
        if self.size > 1 and MPI.Query_thread() == MPI.THREAD_MULTIPLE:
            self._watcher = threading.Thread(target=self._watch, name="treadle-mpi", daemon=True)
            self._watcher.start()
            atexit.register(self._leave)
            on_finalize = MPI.Comm.Create_keyval(delete_fn=lambda *_: self._leave())
            MPI.COMM_SELF.Set_attr(on_finalize, None)

    def call(self, name: str, *arguments: Any) -> Any:
        """Calls the communicator's collective method of that `name`."""
        self._latest, self._is_waiting = (self._latest[0] + 1, name), True
        try:
            return getattr(self._communicator, name)(*arguments)
        finally:
            self._is_waiting = False

    def _leave(self) -> None:
        if self._watcher.is_alive():
            sys.stdout.flush()
            self._latest = (self._latest[0] + 1, EXIT)
            self._watcher.join()

    def _watch(self) -> None:
        before, after = (self.rank - 1) % self.size, (self.rank + 1) % self.size
        theirs = ours = (0, "Init")
        since = time.monotonic()
        while not theirs[1] == ours[1] == EXIT:
            time.sleep(POLL_SECONDS)
            if self._latest != ours:
                ours, since = self._latest, time.monotonic()
                self._ring.send(ours, after)
            while message := self._ring.improbe():
                theirs = message.recv()
            if _cannot_match(ours, theirs):
                end_job(
                    f"rank {before} has reached {theirs[1]} while rank {self.rank} is at {ours[1]};"
                    " all ranks must take the same number of steps, and make the same calls"
                )
            is_stuck = self._is_waiting and self._latest == ours
            if is_stuck and time.monotonic() - since > self.timeout:
                end_job(f"rank {self.rank} has timed out in {ours[1]}, after {self.timeout:g} s")


def _cannot_match(*calls: Call) -> bool:
    earlier, later = sorted(calls)
    return earlier != later and (earlier[0] == later[0] or earlier[1] == EXIT)


_joined = functools.cache(World)
_world: World | None = None


def current() -> World:
    if _world is None:
        raise ValueError("the process group has not been initialized; call init_process_group()")
    return _world


def is_available() -> bool:
    """Whether mpi4py is installed."""
    return importlib.util.find_spec("mpi4py") is not None


def is_initialized() -> bool:
    """Whether `init_process_group` has been called, and not undone."""
    return _world is not None


def init_process_group(
    backend: str | None = None,
    init_method: str | None = None,
    timeout: timedelta | None = None,
    world_size: int = -1,
    rank: int = -1,
    *,
    device_id: DeviceLike | None = None,
) -> None:
    """Joins the job that `mpiexec` started; without one, this process is the whole job.

    MPI stands in for whichever `backend` and `init_method` are named. A later call that waits for
    longer than `timeout` ends the job.
    """
    global _world
    if _world is not None:
        raise ValueError("init_process_group: the process group is already initialized")
    resolve("init_process_group", device_id)
    world = _joined()
    if world_size not in (-1, world.size) or rank not in (-1, world.rank):
        raise ValueError(
            f"init_process_group: got rank={rank} and world_size={world_size}, but this process "
            f"is rank {world.rank} of {world.size}; start the ranks with mpiexec"
        )
    world.timeout = math.inf if timeout is None else timeout.total_seconds()
    _world = world


def destroy_process_group(group: None = None) -> None:
    """Undoes `init_process_group`.

    It does not wait for the other ranks: in a `finally`, that would hold up the report of an
    exception.
    """
    global _world
    current()
    _world = None


class group:
    """The process groups. `group.WORLD`, which holds every rank, is the only one."""

    WORLD = None  # The only one, and every call's default.


def get_backend(group: None = None) -> str:
    """Always `"mpi"`, whichever back end `init_process_group` was given."""
    return "mpi"


def get_rank(group: None = None) -> int:
    """This process's number in the job, from 0."""
    return current().rank


def get_world_size(group: None = None) -> int:
    """How many ranks the job has."""
    return current().size
