"""Gives each rank its share of its host's cores."""

from __future__ import annotations

import contextlib
import os
import threading
from typing import Any

from threadpoolctl import threadpool_limits

from treadle.core.threads import available_cpus, get_num_threads, set_num_threads
from treadle.core.topology import fast_cores


def take_share_of_cores(communicator: Any, host: str) -> None:
    """Sets the threads of compiled code and of NumPy. All ranks must call it."""
    has_default_threads = get_num_threads() == available_cpus()
    if was_bound := _is_bound_needlessly():
        _unbind()
    rivals = _count_rivals(communicator, host)
    if was_bound or (rivals > 1 and "OMP_NUM_THREADS" not in os.environ):
        if has_default_threads:
            set_num_threads(max(available_cpus() // rivals, 1))
        threadpool_limits(get_num_threads(), "blas")  # NumPy's, for eager products.


def _count_rivals(communicator: Any, host: str) -> int:
    """The ranks that may run on this one's cores, itself included."""
    cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else {0}
    places = communicator.allgather((host, cores))
    return sum(name == host and not cores.isdisjoint(theirs) for name, theirs in places)


def _is_bound_needlessly() -> bool:
    """Whether Open MPI has bound the host's only rank to one core, as it does by default.

    Open MPI 4 tells a rank if the user asked for a binding, but 5 does not. With either, the user
    can keep one by asking for one thread.
    """
    return (
        os.getenv("OMPI_COMM_WORLD_LOCAL_SIZE") == "1"
        and "OMPI_MCA_hwloc_base_binding_policy" not in os.environ
        and os.getenv("OMP_NUM_THREADS") != "1"
        and fast_cores() == 1
    )


def _unbind() -> None:
    """Lets every thread run where the launcher may, which keeps to a scheduler's allocation."""
    if hasattr(os, "sched_setaffinity"):
        for thread in threading.enumerate():
            with contextlib.suppress(ProcessLookupError):  # The thread has just ended.
                os.sched_setaffinity(thread.native_id or 0, os.sched_getaffinity(os.getppid()))
