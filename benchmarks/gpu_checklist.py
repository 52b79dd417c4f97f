"""Runs all that needs a real GPU, the most valuable first, in rounds of under ten minutes.

A step that fails or outlasts its limit is reported, and the next one starts. Each step's whole
output is in a file of its name in the folder of logs.
"""

import argparse
import os
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

from benchmarks import chess, machine
from benchmarks.catalogue import GROUPS
from benchmarks.gpu import TARGETS

ROOT = Path(__file__).parents[1]
SHOWN_LINES = 20
THREAD_COUNTS = (4, 8, 16)
THREADED_WORKLOADS = ("tabular", "mnist", "nnue1024", "gpt")

# A long traceback prints arrays that stand for device memory, which crashes.
PYTEST = (sys.executable, "-m", "pytest", "-q", "--tb=short")
SAMPLES = "tests/cuda/test_samples.py"
RANDOM_GRAPHS = ("tests/cuda/test_random_graphs.py", "tests/cuda/test_products.py")
# `torch.compile` takes most of a comparison's time, so it has steps of its own.
QUICK_ENGINES = "treadle,pytorch,pytorch-graph,jax"
SLOW_ENGINES = "treadle,torch.compile,torch.compile-graph"
CPU_ENGINES = "treadle,pytorch,jax"
MOST_TEST_PROCESSES = 12


class Step(NamedTuple):
    name: str
    seconds: int  # The limit.
    command: list[str]


# It comes first, because without a GPU the tests would pass on the simulator.
_SCRIPT = "import treadle; print(treadle.cuda.get_device_name(), treadle.ones(1).cuda().item())"
PROBE = Step("probe", 30, [sys.executable, "-c", _SCRIPT])


def rounds(games: Path) -> dict[str, list[Step]]:
    """The steps by round. The limits of a round add up to less than ten minutes."""
    cores = machine.usable_cores()
    tests = [*PYTEST, "-n", str(min(cores, MOST_TEST_PROCESSES))]
    gpu = [sys.executable, "-m", "benchmarks.gpu", "--seconds", "0.3", "--engines"]
    cpu = [sys.executable, "-m", "benchmarks", *THREADED_WORKLOADS, "--seconds", "0.3"]
    others = [name for name in GROUPS["workloads"] if name not in TARGETS]

    def sanitizer(tool: str, seconds: int) -> Step:
        # API errors are left out, because treadle checks every status itself.
        options = ["--tool", tool, "--error-exitcode", "1", "--report-api-errors", "no"]
        return Step(tool, seconds, ["compute-sanitizer", *options, *PYTEST, *RANDOM_GRAPHS])

    return {
        "first": [
            Step("tests", 180, [*tests, "tests/cuda", "--ignore", SAMPLES]),
            Step("targets", 240, [*gpu, QUICK_ENGINES, *TARGETS]),
            sanitizer("memcheck", 130),
        ],
        "second": [
            Step("others", 160, [*gpu, QUICK_ENGINES, *others]),
            Step("samples", 200, [*tests, SAMPLES]),
            *(
                Step(
                    f"threads-{count}",
                    60,
                    [*cpu, "--threads", str(count), "--engines", CPU_ENGINES],
                )
                for count in THREAD_COUNTS
                if count <= cores
            ),
        ],
        "third": [
            Step("targets-compiled", 330, [*gpu, SLOW_ENGINES, *TARGETS]),
            Step("chess", 100, [*gpu, "treadle", "chess", "--games", str(games)]),
            sanitizer("racecheck", 120),
        ],
        "fourth": [
            Step("others-compiled", 420, [*gpu, SLOW_ENGINES, *others]),
            sanitizer("synccheck", 120),
        ],
    }


def run(step: Step, logs: Path) -> bool:
    """Runs a step, prints how it ended and its last lines, and returns whether it passed."""
    path, started = logs / f"{step.name}.log", time.monotonic()
    with path.open("wb") as log:
        outcome = _outcome(step, log.fileno())
    print(f"== {step.name}: {outcome} after {time.monotonic() - started:.0f} s")
    lines = path.read_text(errors="replace").splitlines()
    print(*lines[-SHOWN_LINES:], sep="\n", flush=True)
    return outcome == "passed"


def _outcome(step: Step, log: int) -> str:
    paths = filter(None, [str(ROOT / "src"), os.environ.get("PYTHONPATH")])
    environment = os.environ | {"PYTHONUNBUFFERED": "1", "PYTHONPATH": os.pathsep.join(paths)}
    try:
        process = subprocess.Popen(
            step.command, cwd=ROOT, env=environment, stdout=log, stderr=log, process_group=0
        )
    except FileNotFoundError:
        return f"found no {step.command[0]}"
    try:
        return "failed" if process.wait(step.seconds) else "passed"
    except subprocess.TimeoutExpired:
        return "timed out"
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)  # Its workers too, which hold the GPU.
            process.wait()


def main(arguments: list[str] | None = None) -> int:
    """The exit status is 1 if any step did not pass."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_checklist", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", metavar="name", help="rounds or single steps (default: list them)")
    add("--logs", type=Path, default=Path("gpu-logs"), metavar="DIR", help="default: gpu-logs")
    add("--games", type=Path, default=chess.GAMES, metavar="FILE", help="a .binpack for 'chess'")
    options = parser.parse_args(arguments)
    by_round = rounds(options.games.resolve())
    if not options.names:
        for name, steps in by_round.items():
            print(f"{name}:")
            for step in steps:
                print(f"  {step.name}, at most {step.seconds} s: {shlex.join(step.command)}")
        return 0
    known = by_round | {step.name: [step] for steps in by_round.values() for step in steps}
    if unknown := [name for name in options.names if name not in known]:
        parser.error(f"there is no round or step {unknown[0]!r}; choose from {', '.join(known)}")
    options.logs.mkdir(parents=True, exist_ok=True)
    if not run(PROBE, options.logs):
        return 1
    passed = [run(step, options.logs) for name in options.names for step in known[name]]
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main())
