"""Real jobs, which mpiexec starts on this machine."""

import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import treadle
from tests.distributed.launching import MPIEXEC, launch, needs_mpi
from tests.train import job

RANKS = ["-m", "tests.distributed.ranks"]
# The last batch has two rows, so one of three ranks has none; and validation's last has one.
UNEVEN = {"noisy": False, "rows": (66, 17)}

pytestmark = needs_mpi


def train(size, directory, launcher=None, **options):
    words = [f"{name}={value}" for name, value in options.items()]
    result = launch(size, job.__file__, directory, "epochs=3", *words, launcher=launcher)
    assert result.returncode == 0, result.stdout
    outcomes = [treadle.load(directory / f"outcome{rank}") for rank in range(size)]
    assert outcomes == outcomes[:1] * size
    return outcomes[0], result.stdout


def assert_like_one_process(found, **options):
    trainer, loader, validation = job.build(**options)
    trainer.fit(loader, 3, validation=validation)
    expected = job.outcome(trainer)
    assert found["losses"] == pytest.approx(expected["losses"], rel=1e-5)
    assert found["epochs"] == [pytest.approx(record, rel=1e-5) for record in expected["epochs"]]
    for name, weights in expected["weights"].items():
        np.testing.assert_allclose(found["weights"][name], weights, atol=1e-6)


@pytest.mark.parametrize("size", [2, 3])
def test_collectives_and_data_parallel(size):
    result = launch(size, *RANKS, "checks")
    assert result.returncode == 0 and result.stdout.count("passed") == size, result.stdout


@pytest.mark.parametrize(("size", "accumulate"), [(2, 2), (3, 1)])
def test_an_unchanged_script_trains_like_one_process(size, accumulate, tmp_path):
    found, output = train(size, tmp_path, accumulate=accumulate, **UNEVEN)
    assert output.count("epoch 3/3") == 1
    assert_like_one_process(found, accumulate=accumulate, **UNEVEN)


def test_across_two_network_namespaces(tmp_path):
    private = ["unshare", "--map-root-user", "--net", "--mount"]
    trial = [*private, "ip", "link", "add", "type", "veth"]
    if not shutil.which("unshare") or subprocess.run(trial, capture_output=True).returncode:
        pytest.skip("needs Linux's network namespaces, and iproute2")
    launcher = [*private, Path(__file__).with_name("two_hosts.sh"), MPIEXEC]
    found, output = train(2, tmp_path, launcher, **UNEVEN)
    assert_like_one_process(found, **UNEVEN)
    assert int(re.search(r"carried (\d+)", output)[1]) > 10_000


@pytest.mark.parametrize(
    ("how", "causes", "resumers"),
    [
        ("raise", ["KeyError: 'the cause'", "rank 1 raised KeyError"], 3),
        ("kill", ["signal 9"], 1),
    ],
)
def test_a_failing_rank_ends_the_job(how, causes, resumers, tmp_path):
    result = launch(2, *RANKS, "fail", how, tmp_path)
    assert result.returncode and all(cause in result.stdout for cause in causes), result.stdout
    found, output = train(resumers, tmp_path, **UNEVEN)
    assert "epoch 1/3" not in output
    assert_like_one_process(found, **UNEVEN)


@pytest.mark.parametrize(
    ("check", "cause"),
    [
        ("fail_before_joining", "KeyError: 'the cause'.*rank 1 raised KeyError"),
        ("fail_in_own_loop raise", "KeyError: 'the cause'.*rank 1 raised KeyError"),
        ("fail_in_own_loop exit", "(?=.*the cause).*rank 1 (has reached|is at) exit"),
        ("fail_in_own_loop barrier", "rank 1 (has reached|is at) Barrier"),
        ("fail_in_own_loop stall", "rank [02] has timed out in Allreduce"),
    ],
)
def test_no_rank_is_left_waiting(check, cause):
    result = launch(3, *RANKS, *check.split())
    assert result.returncode and re.search(cause, result.stdout, re.DOTALL), result.stdout


def test_another_launchers_processes_are_refused(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")  # As torchrun does.
    result = launch(1, "-c", "import treadle; treadle.distributed.init_process_group()")
    assert "2 processes were started, but MPI sees 1" in result.stdout


def test_an_interrupted_job_resumes_bit_for_bit(tmp_path):
    result = launch(2, *RANKS, "fail", "interrupt", tmp_path / "broken", "noisy")
    assert result.stdout.count("interrupted after step 8; saved") == 1, result.stdout
    assert train(2, tmp_path / "broken")[0] == train(2, tmp_path / "whole")[0]


def test_asking_before_joining_explains():
    assert not treadle.distributed.is_initialized()
    with pytest.raises(ValueError, match="init_process_group"):
        treadle.distributed.get_rank()
