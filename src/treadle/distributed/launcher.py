"""What this process can know and do as a rank without loading MPI."""

from __future__ import annotations

import os
import signal
import sys
import time

from treadle.core.threads import local_rank

# What a launcher tells a process: MPICH's or `srun --mpi=pmi2`, and Open MPI's.
_VARIABLES = {"PMI_RANK": "PMI_SIZE", "OMPI_COMM_WORLD_RANK": "OMPI_COMM_WORLD_SIZE"}
_RANK_WITHOUT_SIZE = "PMIX_RANK"

OUTPUT_SECONDS = 0.1  # A launcher that ends a job drops the output that it has not yet passed on.


def launched_as() -> tuple[int, int]:
    """This process's rank, and the number of them, as far as the launcher has said."""
    for rank, size in _VARIABLES.items():
        if rank in os.environ and size in os.environ:
            return int(os.environ[rank]), int(os.environ[size])
    if _is_slurm_task():
        return int(os.environ["SLURM_PROCID"]), int(os.environ["SLURM_STEP_NUM_TASKS"])
    return 0, 1


def _is_slurm_task() -> bool:
    """Whether `srun` started this process. A command typed in its `--pty` shell runs only once."""
    is_typed = "SLURM_PTY_PORT" in os.environ and os.getenv("SLURM_TASK_PID") != str(os.getpid())
    return {"SLURM_PROCID", "SLURM_STEP_NUM_TASKS"} <= os.environ.keys() and not is_typed


def is_child_of_mpiexec() -> bool:
    """Whether `mpiexec` itself started this process, so that its exit is the end of its rank.

    A wrapper script's commands and a rank's workers inherit the launcher's variables. But only
    the launcher's own child leads a process group, and only the first to import this lacks `RANK`.
    """
    is_rank = "MPI_LOCALNRANKS" in os.environ or "OMPI_COMM_WORLD_SIZE" in os.environ
    leads = hasattr(os, "getpgrp") and os.getpgrp() == os.getpid()
    return is_rank and leads and "RANK" not in os.environ


def is_launched() -> bool:
    """Whether `mpiexec` or `srun` started this process as one of several. It loads no MPI."""
    return launched_as()[1] > 1 or _RANK_WITHOUT_SIZE in os.environ


def publish(rank: int, size: int) -> None:
    """Sets the variables that PyTorch's launcher sets, and its programs read."""
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(size), LOCAL_RANK=str(local_rank()))


def end_job(cause: str) -> None:
    """Prints the cause, and ends every rank of the job."""
    print(f"treadle: ending the job, because {cause}", file=sys.stderr, flush=True)
    sys.stdout.flush()
    time.sleep(OUTPUT_SECONDS)
    if (mpi := sys.modules.get("mpi4py.MPI")) and mpi.Is_initialized() and not mpi.Is_finalized():
        mpi.COMM_WORLD.Abort(1)
        os._exit(1)  # MPICH's only asks the launcher, and returns.
    # Until it has joined, a rank's exit goes unnoticed, but its death by a signal does not.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.raise_signal(signal.SIGTERM)
