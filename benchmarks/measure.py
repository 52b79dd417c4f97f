"""Runs each engine in a fresh process, and keeps its timing only if it trains as PyTorch does."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.catalogue import group_of, parse
from benchmarks.engines import OURS
from benchmarks.engines.run import Weights
from benchmarks.results import Result, Timing
from benchmarks.worker import Job

ROOT = Path(__file__).parent.parent
REFERENCE = "pytorch"
LOSS_TOLERANCE = 1e-4
# Adam makes a full-sized step from any gradient, so rounding can reverse the step of a weight
# whose gradient is nearly zero. Changes are therefore compared by their norm.
CHANGE_TOLERANCE = 0.02
# In bfloat16 the libraries round at different places, and each rounding is 65,536 times as coarse.
MIXED_LOSS_TOLERANCE, MIXED_CHANGE_TOLERANCE = 2**-8, 0.25

# Settings that would slow or restrict one library, or give it a warm cache.
UNSET = (
    "OPENBLAS_CORETYPE",
    "OPENBLAS_L2_SIZE",
    "OPENBLAS_NUM_THREADS",
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "JAX_COMPILATION_CACHE_DIR",
    "TREADLE_TARGET",
    "PYTHONDONTWRITEBYTECODE",  # Installed libraries have bytecode, and a checkout would not.
)
ONLY_AVX2 = {
    "TREADLE_TARGET": "avx2",
    "NPY_DISABLE_CPU_FEATURES": "X86_V4 AVX512_ICL AVX512_SPR",
    "OPENBLAS_CORETYPE": "Haswell",
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    # XLA's YNNPACK kernels use AVX-512 whatever the limit, so they have to be switched off.
    "XLA_FLAGS": "--xla_cpu_max_isa=AVX2 --xla_cpu_experimental_ynn_fusion_type=",
}


class BenchmarkError(Exception):
    """An engine raised, or gave other answers than PyTorch."""


@dataclass(frozen=True)
class Settings:
    threads: int
    seconds: float
    avx2: bool = False
    engines: Sequence[str] | None = None  # By default, treadle's two and each workload's peers.
    device: str = "cpu"
    scale: float = 1  # The share of its steps that a whole script takes.
    is_mixed: bool = False


def measure(specification: str, settings: Settings) -> Result:
    workload = parse(specification)
    result = Result(specification, group_of(specification), workload.target, workload.flops())
    engines = settings.engines or (*OURS, *workload.peers)
    with tempfile.TemporaryDirectory(prefix="treadle-benchmark-") as folder:
        seconds = settings.seconds if REFERENCE in engines else 0
        reference = Job(
            specification, REFERENCE, settings.threads, seconds, folder, settings.device
        )._replace(is_mixed=settings.is_mixed)
        try:
            reference_timing = _run(reference, settings)
        except BenchmarkError as error:
            result.failures = dict.fromkeys(engines, f"PyTorch's reference run failed: {error}")
            return result
        for engine in engines:
            job = reference._replace(engine=engine, seconds=settings.seconds)
            try:
                result.timings[engine] = (
                    reference_timing
                    if engine == REFERENCE
                    else _checked_run(job, reference, settings)
                )
            except BenchmarkError as error:
                result.failures[engine] = str(error)
    return result


def _checked_run(job: Job, reference: Job, settings: Settings) -> Timing:
    timing = _run(job, settings)
    _check(job, reference)
    if job.engine == "treadle":
        timing.cached_first_call = _run(job._replace(seconds=0), settings).first_call
        _check(job, reference)
    return timing


def _run(job: Job, settings: Settings) -> Timing:
    cache = str(Path(job.folder, f"{job.engine}-cache"))
    caches = {"TREADLE_CACHE_DIR": cache, "TORCHINDUCTOR_CACHE_DIR": cache}
    run_python(["-m", "benchmarks.worker", json.dumps(job)], settings, **caches)
    findings = json.loads(job.findings.read_text())
    return Timing(findings["step"], findings["first_call"], findings["memory"])


def find_mpiexec() -> str | None:
    """That of the `mpich` wheel, or else the system's."""
    return shutil.which("mpiexec", path=Path(sys.executable).parent) or shutil.which("mpiexec")


def environment(settings: Settings, **variables: str) -> dict[str, str]:
    """That of a process that is timed."""
    return {name: value for name, value in os.environ.items() if name not in UNSET} | {
        "JAX_PLATFORMS": settings.device,
        **variables,
        **(ONLY_AVX2 if settings.avx2 else {}),
    }


def failure(stderr: str, status: int) -> str:
    """Why a process failed, in one line."""
    return stderr.strip().rpartition("\n")[2] or f"the process ended with status {status}"


def run_python(
    arguments: list[str], settings: Settings, launcher: Sequence[str] = (), **variables: str
) -> str:
    process = subprocess.run(
        [*launcher, sys.executable, *arguments],
        cwd=ROOT,
        env=environment(settings, **variables),
        capture_output=True,
        text=True,
    )
    if process.returncode != 0:
        raise BenchmarkError(failure(process.stderr, process.returncode))
    return process.stdout


def _check(job: Job, reference: Job) -> None:
    ours, theirs = (json.loads(each.findings.read_text())["outputs"] for each in (job, reference))
    check_outputs(ours, theirs, job.is_mixed)
    with (
        np.load(job.initial_weights) as initial,
        np.load(job.trained_weights) as trained,
        np.load(reference.trained_weights) as expected,
    ):
        check_changes(initial, trained, expected, job.is_mixed)


def check_outputs(
    outputs: Sequence[float], expected: Sequence[float], is_mixed: bool = False
) -> None:
    """The first steps' losses or, for inference, the model's outputs."""
    tolerance = (MIXED_LOSS_TOLERANCE if is_mixed else LOSS_TOLERANCE) * np.abs(expected).max()
    if not np.allclose(outputs, expected, rtol=0, atol=tolerance):
        raise BenchmarkError(f"the first steps gave {outputs}, but PyTorch's gave {expected}")


def check_changes(
    initial: Weights, trained: Weights, expected: Weights, is_mixed: bool = False
) -> None:
    tolerance = MIXED_CHANGE_TOLERANCE if is_mixed else CHANGE_TOLERANCE
    for name in initial:
        change = np.linalg.norm(expected[name] - initial[name])
        error = np.linalg.norm(trained[name] - expected[name])
        if not error <= tolerance * change:
            raise BenchmarkError(
                f"{name} ended {error:.3g} from PyTorch's, which moved by {change:.3g}"
            )


def import_time(module: str, settings: Settings) -> float:
    """The median of three fresh processes."""
    script = f"from time import perf_counter as now; t = now(); import {module}; print(now() - t)"
    return float(np.median([float(run_python(["-c", script], settings)) for _ in range(3)]))
