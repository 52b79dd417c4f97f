"""The process that times one workload on one engine. Its argument is a `Job` as JSON."""

import itertools
import json
import resource
import sys
from collections import deque
from pathlib import Path
from time import perf_counter
from typing import NamedTuple

import numpy as np

from benchmarks.catalogue import parse
from benchmarks.engines import Run, start

FEWEST_STEPS = 5
MOST_KEPT = 20_000  # More times would show in the peak memory.


class Job(NamedTuple):
    specification: str
    engine: str
    threads: int
    seconds: float
    folder: str  # Shared by a workload's jobs. The first of them leaves the initial weights there.
    device: str = "cpu"
    is_mixed: bool = False

    @property
    def initial_weights(self) -> Path:
        return Path(self.folder, "initial.npz")

    @property
    def trained_weights(self) -> Path:
        return Path(self.folder, f"{self.engine}.npz")

    @property
    def findings(self) -> Path:
        return Path(self.folder, f"{self.engine}.json")


def median_step_time(run: Run, seconds: float) -> float:
    step, read = run.step, run.read
    times: deque[float] = deque(maxlen=MOST_KEPT)
    batches = itertools.cycle(run.batches)
    deadline = perf_counter() + seconds
    while len(times) < FEWEST_STEPS or perf_counter() < deadline:
        batch = next(batches)
        started = perf_counter()
        read(step(*batch))
        times.append(perf_counter() - started)
    return float(np.median(list(times)[len(times) // 5 :]))  # The first fifth is the warm-up.


def peak_memory() -> int:
    """In bytes."""
    if sys.platform != "linux":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # Linux's ru_maxrss starts from the parent process's peak.
    return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])


def work(job: Job) -> None:
    weights = np.load(job.initial_weights) if job.initial_weights.exists() else None
    workload = parse(job.specification)
    workload.is_mixed = job.is_mixed
    run = start(job.engine, workload, weights, job.threads, job.device)
    if weights is None:
        np.savez(job.initial_weights, **run.weights())

    started = perf_counter()
    outputs = [run.read(run.step(*batch)) for batch in run.batches]
    first_steps = perf_counter() - started
    np.savez(job.trained_weights, **run.weights())

    step = median_step_time(run, job.seconds)
    findings = {
        "outputs": np.ravel(outputs).tolist(),
        "step": step,
        # An engine that compiles again for its second step is charged for that too.
        "first_call": max(first_steps - (len(outputs) - 1) * step, step),
        "memory": peak_memory(),
    }
    job.findings.write_text(json.dumps(findings))


if __name__ == "__main__":
    work(Job(*json.loads(sys.argv[1])))
