"""Whole PyTorch scripts, run by PyTorch, by treadle and by both, with an empty disk cache.

A script's figure of merit is the last number that it prints. The libraries draw different random
numbers, so the two figures need only be as close as those of two seeds.
"""

import json
import re
import statistics
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from benchmarks.measure import BenchmarkError, Settings, run_python
from benchmarks.tables import Row, duration, times

TITLE = "Unchanged scripts, with an empty cache"
FOLDER = Path(__file__).with_name("scripts")
STOPWATCH = Path(__file__).with_name("stopwatch.py")
LAUNCHERS = {"PyTorch": [], "treadle": ["-m", "treadle"], "both": ["-m", "treadle", "--pytorch"]}
NUMBER = re.compile(r"[-+]?(?:\d*\.?\d+(?:e[-+]?\d+)?|\bnan\b|\binf\b)", re.IGNORECASE)
OTHER_TOLERANCE = 0.2  # For a script from elsewhere, as a share of PyTorch's figure.


class Script(NamedTuple):
    path: Path
    tolerance: float | None = None  # How far apart the figures of two full runs may be.
    has_fixed_shapes: bool = False  # A few shapes repeat, such as a batch and a last batch.


SCRIPTS = {
    name: Script(FOLDER / f"{name}.py", tolerance, has_fixed_shapes)
    for name, tolerance, has_fixed_shapes in [
        ("supervised", 0.03, True),
        ("own_dataset", 0.04, True),
        ("on_policy", 0.04, True),
        ("off_policy", 0.06, True),
        ("heat_equation", 0.01, True),
        ("padded_rnn", 0.04, False),
        ("transformer", 0.03, False),
        ("recommender", 0.03, True),
        ("graph_net", 0.03, False),
        ("cross_validation", 0.02, False),
        ("generation", 0.05, False),
        ("reinforce", 0.2, False),
        ("molecules", 0.06, False),
    ]
}


class Outcome(NamedTuple):
    seconds: float
    processor_seconds: float
    merit: float | None


def find(name: str) -> Script:
    """One of `SCRIPTS`, or any Python file."""
    if name in SCRIPTS:
        return SCRIPTS[name]
    if not Path(name).is_file():
        raise ValueError(f"there is no script {name!r}; give a file or one of {', '.join(SCRIPTS)}")
    return Script(Path(name).resolve())


def run(script: Script, library: str, settings: Settings) -> Outcome:
    arguments = [*LAUNCHERS[library], str(STOPWATCH), str(script.path)]
    with tempfile.TemporaryDirectory(prefix="treadle-benchmark-") as cache:
        variables = {"TREADLE_CACHE_DIR": cache, "BENCHMARK_SCALE": str(settings.scale)}
        try:
            output = run_python(arguments, settings, **variables)
        except BenchmarkError as error:
            raise BenchmarkError(f"{library} failed: {error}") from error
    printed, _, clocks = output.rstrip().rpartition("\n")
    numbers = NUMBER.findall(printed)
    return Outcome(*json.loads(clocks), float(numbers[-1]) if numbers else None)


def check_merit(script: Script, ours: float | None, theirs: float | None, scale: float) -> None:
    """A shortened run stops while it is still learning, where seeds differ more."""
    if ours is None and theirs is None:
        return
    if ours is not None and theirs is not None:
        tolerance = script.tolerance or OTHER_TOLERANCE * abs(theirs)
        if abs(ours - theirs) <= tolerance / min(scale, 1):
            return
    raise BenchmarkError(f"its figure of merit is {ours}, and PyTorch's is {theirs}")


def measure(names: list[str], settings: Settings) -> tuple[list[Row], dict[str, str]]:
    """The table, and why each script that is missing from it failed."""
    rows, failures, ratios, adapted = [], {}, {}, {}
    for name in names:
        script = find(name)
        try:
            theirs, ours, both = (run(script, library, settings) for library in LAUNCHERS)
            for outcome in ours, both:
                check_merit(script, outcome.merit, theirs.merit, settings.scale)
        except BenchmarkError as error:
            failures[name] = str(error)
            print(f"\n  {name}: {error}", end="", file=sys.stderr, flush=True)
            continue
        ratios[script] = theirs.seconds / ours.seconds
        adapted[script] = theirs.seconds / both.seconds
        print(f"\n  {name} {times(ratios[script])}", end="", file=sys.stderr, flush=True)
        rows.append(
            {
                "Script": name,
                "treadle": duration(ours.seconds),
                "PyTorch": duration(theirs.seconds),
                "Ratio": times(ratios[script]),
                "With --pytorch": times(adapted[script]),
                "Processor times": ", ".join(duration(x.processor_seconds) for x in (ours, theirs)),
                "Figures of merit": "" if ours.merit is None else f"{ours.merit}, {theirs.merit}",
            }
        )
    fixed = [script for script in ratios if script.has_fixed_shapes]
    for label, found in ("with fixed shapes", fixed), ("in all", list(ratios)):
        if len(found) > 1:
            cells = {"Script": f"Geometric mean of {len(found)} {label}"}
            for column, each in ("Ratio", ratios), ("With --pytorch", adapted):
                cells[column] = times(statistics.geometric_mean(map(each.get, found)))
            rows.append(dict.fromkeys(rows[0], "") | cells)
    return rows, failures
