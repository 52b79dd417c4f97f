"""The time from starting Python to a given accuracy on Fashion-MNIST, as a mean over seeds."""

import statistics
import tempfile
from pathlib import Path
from time import perf_counter

from benchmarks import fashion_run
from benchmarks.measure import BenchmarkError, Settings, run_python
from benchmarks.tables import Row, duration, times

TITLE = f"From starting Python to {fashion_run.GOAL:.0%} on Fashion-MNIST"
FOLDER = Path("/usr/share/datasets/fashion-mnist")
SEEDS = range(3)
COLD, CACHED = "treadle", "treadle, compiled before"


def measure(settings: Settings) -> list[Row]:
    if not FOLDER.is_dir():
        raise BenchmarkError(f"there is no {FOLDER}; install Debian's dataset-fashion-mnist")
    runs: dict[str, list[tuple[float, int]]] = {}
    for seed in SEEDS:
        with tempfile.TemporaryDirectory(prefix="treadle-benchmark-") as cache:
            for name in (COLD, CACHED, "PyTorch", "scikit-learn"):
                library, started = name.partition(",")[0], perf_counter()
                arguments = ["-m", fashion_run.__name__, library, str(seed), str(FOLDER)]
                epochs = int(run_python(arguments, settings, TREADLE_CACHE_DIR=cache))
                runs.setdefault(name, []).append((perf_counter() - started, epochs))
    means = {name: statistics.fmean(time for time, _ in found) for name, found in runs.items()}
    return [
        {
            "Library": name,
            "Time": duration(mean),
            "Epochs": ", ".join(str(epochs) for _, epochs in runs[name]),
            "Over treadle's": times(mean / means[COLD]),
        }
        for name, mean in means.items()
    ]
