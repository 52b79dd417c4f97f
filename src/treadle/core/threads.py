"""A process's share of its host: how many threads compiled code may use, and which GPU."""

from __future__ import annotations

import contextlib
import ctypes
import math
import operator
import os
from collections.abc import Callable
from pathlib import Path

from treadle.core import settings
from treadle.core.topology import fast_cores

MAX_THREADS = 256

_chosen: int | None = None

# Another library's `GOMP_parallel_start` and `GOMP_parallel_end`, or zeros. While they are set,
# compiled code runs on that library's threads, since two pools that spin would fight for the cores.
openmp = (ctypes.c_int64 * 2)()


def get_num_threads() -> int:
    """The threads that compiled code may use: by default, one for each fast physical core."""
    global _chosen
    if _chosen is None:
        _chosen = min(available_cpus(), MAX_THREADS)
    return _chosen


def set_num_threads(count: int) -> None:
    """Sets the threads that compiled code may use, the calling one included."""
    global _chosen
    if not 1 <= operator.index(count) <= MAX_THREADS:
        raise RuntimeError(f"set_num_threads: expected 1 to {MAX_THREADS} threads, got {count}")
    if count != _chosen:
        settings.before_change("set_num_threads()")
        _chosen = int(count)


def available_cpus(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """The fast cores that this process may use, within a container's quota and OMP_NUM_THREADS."""
    limits = [fast_cores()]
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with contextlib.suppress(OSError, ValueError):  # No such file, or a quota of "max".
            quota, period = " ".join((cgroup / name).read_text() for name in names).split()
            limits.append(math.ceil(int(quota) / int(period)))
    with contextlib.suppress(KeyError, ValueError):
        limits.append(int(os.environ["OMP_NUM_THREADS"]))
    return min(limit for limit in limits if limit > 0)


def after_fork(action: Callable[[], object]) -> None:
    """Runs `action` in every forked child, which inherits none of the other threads."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=action)


def local_rank() -> int:
    """This process's number among those that an MPI launcher has started on this host."""
    names = ("MPI_LOCALRANKID", "OMPI_COMM_WORLD_LOCAL_RANK", "SLURM_LOCALID")
    return next((int(os.environ[name]) for name in names if name in os.environ), 0)
