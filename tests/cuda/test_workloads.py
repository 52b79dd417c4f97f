"""The benchmark's workloads: as PTX at their full sizes, and trained at small ones."""

import re
import shutil
import subprocess

import pytest

from benchmarks import build
from benchmarks.catalogue import CATALOGUE, GROUPS, parse
from benchmarks.engines import start
from benchmarks.measure import check_changes, check_outputs
from tests.cuda.test_random_graphs import on_gpu
from treadle.compiler.cuda.report import CudaReport
from treadle.compiler.explaining import rehearse

H100_PROCESSORS = 132
MOST_LAUNCHES = {"tiny": 1, "tabular": 4, "pinn": 4, "fm": 4, "nnue128": 4, "nnue1024": 4}

SMALL = [
    "tiny",
    "tabular:batch=150",
    "mnist:batch=40",
    "pinn:batch=300,hidden=16,depth=2",
    "fm:batch=300,rows=900",
    "nnue128:batch=200,hidden=48",
    "lenet:batch=5,side=20,hidden1=12,hidden2=8",
    "gpt:batch=3,depth=1,width=32,positions=20",
    "tabular_inference",
]


def explained(name):
    """The step as it would be on an H100. Tracing it on the CPU gives the same graph."""
    run = build(name)
    (program,) = rehearse(run.step.__wrapped__, run.batches[0], {}).programs
    return CudaReport(on_gpu(program.graph), H100_PROCESSORS)


@pytest.mark.parametrize("name", GROUPS["workloads"])
def test_ptxas_assembles_it(name, tmp_path):
    if not shutil.which("ptxas"):
        pytest.skip("ptxas, of NVIDIA's toolkit, is not on the path")
    explanation = explained(name)
    assert len(explanation.plan.phases) <= MOST_LAUNCHES.get(name, 200)
    (tmp_path / "step.ptx").write_text(explanation.assembly())
    command = ["ptxas", "-v", "-arch=sm_90", "step.ptx"]
    log = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stderr
    assert set(re.findall(r"(\d+) bytes spill", log)) == {"0"}


@pytest.mark.parametrize("specification", SMALL)
def test_it_trains_as_on_the_cpu(gpu, specification):
    check_training(specification)


@pytest.mark.parametrize("name", CATALOGUE)
def test_it_trains_at_full_size(real_gpu, name):
    check_training(name)


def check_training(specification):
    reference = build(specification, "treadle-eager")
    initial = {name: array.copy() for name, array in reference.weights().items()}
    run = start("treadle", parse(specification), initial, device="cuda")
    check_outputs(*([each.read(each.step(*x)) for x in each.batches] for each in (run, reference)))
    check_changes(initial, run.weights(), reference.weights())
