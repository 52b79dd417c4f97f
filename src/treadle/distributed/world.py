"""The job that this process is a rank of: joining it, sharing a host, and leaving it.

A rank that is gone leaves the others waiting in their next collective for ever. The launcher ends
a job when a rank is killed, an uncaught exception aborts it, and a rank that merely exits says
how many collectives it took part in, so that any rank that has begun one more can abort.
"""

from __future__ import annotations

import atexit
import importlib.util
import os
import sys
import threading
import time
from typing import Any

from treadle.core.threads import available_cpus, get_num_threads, local_rank, set_num_threads

# What MPICH's, Open MPI's and Slurm's launchers tell a process.
_SIZE_VARIABLES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE")
_RANK_VARIABLE = "PMIX_RANK"

POLL_SECONDS = 0.1


class World:
    def __init__(self) -> None:
        try:
            from mpi4py import MPI
        except ModuleNotFoundError as error:
            message = "training on several processes needs an extra: pip install 'treadle[mpi]'"
            raise ModuleNotFoundError(message, name=error.name) from error
        self.mpi: Any = MPI
        self.rank, self.size = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size
        if _launched_size() > self.size:
            raise RuntimeError(
                f"init_process_group: {_launched_size()} processes were started, but MPI sees "
                f"{self.size}; use the mpiexec of the library that mpi4py loads, {MPI.get_vendor()}"
            )
        # Our own communicators, so that the program's use of MPI cannot be confused with ours.
        self._communicator, self._farewells = MPI.COMM_WORLD.Dup(), MPI.COMM_WORLD.Dup()
        self._collectives = 0
        self._share_host()
        self._excepthook, sys.excepthook = sys.excepthook, self._on_exception
        self._watcher = threading.Thread(target=self._watch, name="treadle-mpi", daemon=True)
        self._is_watching = MPI.Query_thread() == MPI.THREAD_MULTIPLE
        if self._is_watching:
            self._watcher.start()
        atexit.register(self.leave)

    def next_collective(self) -> Any:
        """The communicator, for exactly one call that every rank makes."""
        self._collectives += 1
        return self._communicator

    def leave(self) -> None:
        """Returns when every rank has left."""
        atexit.unregister(self.leave)
        if self._is_watching and not self.mpi.Is_finalized():
            sys.stdout.flush()
            farewell = {self.rank: self._collectives}
            for rank in range(self.size):
                self._farewells.send(farewell, rank)
            self._watcher.join()
        if sys.excepthook == self._on_exception:
            sys.excepthook = self._excepthook

    def _share_host(self) -> None:
        host = self.mpi.Get_processor_name()
        cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else {0}
        places = self._communicator.allgather((host, cores))
        rivals = sum(name == host and not cores.isdisjoint(theirs) for name, theirs in places)
        if "OMP_NUM_THREADS" not in os.environ and get_num_threads() == available_cpus():
            set_num_threads(max(available_cpus() // rivals, 1))
        # PyTorch's launcher sets these, and its programs read them.
        os.environ["RANK"], os.environ["WORLD_SIZE"] = str(self.rank), str(self.size)
        os.environ["LOCAL_RANK"] = str(local_rank())

    def _watch(self) -> None:
        counts: dict[int, int] = {}  # Of the ranks that have left, this one included.
        while len(counts) < self.size and not self.mpi.Is_finalized():
            if message := self._farewells.improbe():
                counts.update(message.recv())
            else:
                time.sleep(POLL_SECONDS)
            for rank, count in counts.items():
                if count < self._collectives:
                    self._abort(f"rank {rank} has exited while rank {self.rank} waits for it")

    def _on_exception(self, *exception: Any) -> None:
        self._excepthook(*exception)
        if self.size > 1:
            self._abort(f"rank {self.rank} raised {exception[0].__name__}")

    def _abort(self, cause: str) -> None:
        print(f"treadle: ending the job, because {cause}", file=sys.stderr, flush=True)
        sys.stdout.flush()
        time.sleep(POLL_SECONDS)  # The launcher drops the output that it has not yet passed on.
        self.mpi.COMM_WORLD.Abort(1)


_world: World | None = None


def current() -> World:
    if _world is None:
        raise ValueError("the process group has not been initialized; call init_process_group()")
    return _world


def _launched_size() -> int:
    return max(int(os.environ.get(name, 1)) for name in _SIZE_VARIABLES)


def is_launched() -> bool:
    """Whether an MPI launcher started this process as one of several. It does not load MPI."""
    return _launched_size() > 1 or _RANK_VARIABLE in os.environ


def is_available() -> bool:
    return importlib.util.find_spec("mpi4py") is not None


def is_initialized() -> bool:
    return _world is not None


def init_process_group(
    backend: str | None = None,
    init_method: str | None = None,
    *,
    world_size: int = -1,
    rank: int = -1,
) -> None:
    """Joins the job that `mpiexec` started; without one, this process is the whole job.

    MPI stands in for whichever `backend` and `init_method` are named.
    """
    global _world
    if _world is not None:
        raise ValueError("init_process_group: the process group is already initialized")
    _world = world = World()
    if world_size not in (-1, world.size) or rank not in (-1, world.rank):
        raise ValueError(
            f"init_process_group: got rank={rank} and world_size={world_size}, but this process "
            f"is rank {world.rank} of {world.size}; start the ranks with mpiexec"
        )


def destroy_process_group() -> None:
    global _world
    world, _world = current(), None
    world.leave()


def get_backend() -> str:
    return "mpi"


def get_rank() -> int:
    return current().rank


def get_world_size() -> int:
    return current().size
