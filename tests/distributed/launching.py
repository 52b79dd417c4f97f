"""Starts a job on this machine."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.measure import find_mpiexec

MPIEXEC = find_mpiexec()

needs_mpi = pytest.mark.skipif(MPIEXEC is None, reason="needs mpiexec")


def launch(size, *arguments, launcher=None):
    command = [*(launcher or [MPIEXEC, "-n", str(size)]), sys.executable, *map(str, arguments)]
    environment = {key: x for key, x in os.environ.items() if key != "OMP_NUM_THREADS"}
    environment["MPIEXEC_TIMEOUT"] = "240"
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    result = subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, **options)
    assert "TIMED OUT" not in result.stdout
    return result
