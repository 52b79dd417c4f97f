"""What launchers do to a rank before it joins: its variables, its cores, and an early exit."""

import os
import sys

import pytest

from tests.distributed.launching import MPIEXEC, launch, needs_mpi
from treadle import distributed
from treadle.core.topology import fast_cores

BATCH_SCRIPT = {"SLURM_PROCID": "0", "SLURM_NTASKS": "4"}
TASK = BATCH_SCRIPT | {"SLURM_STEP_NUM_TASKS": "4"}
SHELL = TASK | {"SLURM_PTY_PORT": "40000", "SLURM_TASK_PID": "1"}


def env(variables):
    return ["env", *(f"{name}={value}" for name, value in variables.items())]


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        (BATCH_SCRIPT, False),
        (TASK, True),
        (TASK | {"SLURM_STEP_NUM_TASKS": "1"}, False),
        (TASK | {"PMI_RANK": "0", "PMI_SIZE": "1"}, False),
        (SHELL, False),
        (SHELL | {"SLURM_TASK_PID": None}, True),
    ],
    ids=["sbatch", "srun", "one task", "mpiexec in srun", "shell", "srun from a shell"],
)
def test_only_sruns_own_tasks_are_ranks(variables, expected, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, value or str(os.getpid()))
    assert distributed.is_launched() == expected


@needs_mpi
def test_tasks_that_mpi_does_not_connect_are_refused(tmp_path):
    result = launch(1, "tests/train/job.py", tmp_path, "epochs=1", launcher=env(TASK))
    assert result.returncode and "4 processes were started, but MPI sees 1" in result.stdout
    assert "srun --mpi=pmi2" in result.stdout and not list(tmp_path.iterdir())


@needs_mpi
@pytest.mark.parametrize("leave", ["raise SystemExit('the cause')", "print('the cause'); exit()"])
def test_a_rank_that_exits_before_joining_ends_the_job(leave):
    program = f"""
import os, treadle.distributed
if os.environ["RANK"] == "1":
    {leave}
treadle.distributed.init_process_group()
"""
    result = launch(2, "-c", program)
    assert result.returncode and "the cause" in result.stdout, result.stdout
    assert "rank 1 exited before it joined" in result.stdout


@needs_mpi
def test_ranks_need_not_join_and_their_children_never_do():
    program = """
import os, subprocess, sys, treadle.distributed
if os.environ["RANK"] == "1":
    child = [sys.executable, "-c", "import treadle.distributed"]
    subprocess.run(child, check=True, start_new_session=True)
print("finished")
"""
    result = launch(2, "-c", program)
    assert result.returncode == 0 and result.stdout.count("finished") == 2, result.stdout


@needs_mpi
def test_a_wrapper_may_run_another_program_first():
    wrapper = ["sh", "-c", '"$0" -c "import treadle.distributed" && "$0" "$@"']
    program = "import treadle; treadle.distributed.init_process_group()"
    result = launch(2, "-c", program, launcher=[MPIEXEC, "-n", "2", *wrapper])
    assert result.returncode == 0, result.stdout


@needs_mpi
@pytest.mark.skipif(sys.platform != "linux" or fast_cores() < 2, reason="needs cores to bind to")
@pytest.mark.parametrize(
    ("variables", "is_freed"),
    [
        ({}, True),
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": "2"}, False),
        ({"OMPI_MCA_hwloc_base_binding_policy": "core"}, False),
        ({"OMP_NUM_THREADS": "1"}, False),
    ],
)
def test_a_lone_rank_leaves_the_core_that_open_mpi_bound_it_to(variables, is_freed):
    program = """
import os
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
import threadpoolctl, treadle
treadle.get_num_threads()
treadle.distributed.init_process_group()
threads = {treadle.get_num_threads(), *(x["num_threads"] for x in threadpoolctl.threadpool_info())}
print(len(os.sched_getaffinity(0)), threads == {treadle.core.threads.available_cpus()})
"""
    launcher = env({"OMPI_COMM_WORLD_LOCAL_SIZE": "1"} | variables)
    cpus = len(os.sched_getaffinity(0)) if is_freed else 1
    assert launch(1, "-c", program, launcher=launcher).stdout.split() == [str(cpus), "True"]
