"""Ends a job that some rank will never join, since the others would wait for it for ever."""

from __future__ import annotations

import atexit
import os
import sys
from typing import Any

from treadle.distributed.launcher import end_job, is_child_of_mpiexec, launched_as, publish


def become_rank() -> None:
    """Prepares a launched process: sets `RANK` and the like, and makes a failure end the job.

    It runs on import, since a program may raise, or read `RANK`, before it joins.
    """
    previous = sys.excepthook

    def on_exception(*exception: Any) -> None:
        previous(*exception)
        end_job(f"rank {os.environ.get('RANK', '?')} raised {exception[0].__name__}")

    sys.excepthook = on_exception
    if launched_as()[1] > 1:
        if is_child_of_mpiexec():
            atexit.register(_decline, os.getpid())
        publish(*launched_as())


def check_everyone_joins(mpi: Any) -> None:
    """Raises if MPI sees too few processes, and ends the job if a rank exited without joining.

    This is a rank's first collective call. A rank that exits makes the matching one in `_decline`.
    """
    started = max(launched_as()[1], int(os.environ.get("WORLD_SIZE", 1)))
    if started > mpi.COMM_WORLD.size:
        raise RuntimeError(
            f"init_process_group: {started} processes were started, but MPI sees "
            f"{mpi.COMM_WORLD.size}; start them with the mpiexec of the library that mpi4py loads, "
            f"{mpi.get_vendor()}, or with srun --mpi=pmi2 for MPICH or --mpi=pmix for Open MPI"
        )
    joins = mpi.COMM_WORLD.allgather(True)
    if not all(joins):
        end_job(f"rank {joins.index(False)} exited before it joined")


def _decline(process: int) -> None:
    """At exit, tells the other ranks that this one has not joined.

    A launcher can overlook the exit of a rank that never started MPI, and Python does not say
    whether an exit is a failure. So every such rank starts MPI now. If none has joined, they all
    just finish.
    """
    if os.getpid() != process or "mpi4py.MPI" in sys.modules:
        return
    sys.stdout.flush()
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError):  # No mpi4py, or no library for it: nobody can be waiting.
        return
    MPI.COMM_WORLD.allgather(False)
