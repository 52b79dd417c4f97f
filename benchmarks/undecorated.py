"""Each training step as plain eager code, against the same step under `treadle.compile`.

The plain step has to run its Python, so its target allows for each call in the user's code.
The two start from the same weights, and take turns in one process.
"""

import itertools
import json
import sys

import numpy as np

from benchmarks.catalogue import GROUPS, parse
from benchmarks.engines import Run, start
from benchmarks.engines.run import batches_of
from benchmarks.measure import BenchmarkError, Settings, run_python
from benchmarks.tables import Row, duration, times
from benchmarks.worker import median_step_time
from benchmarks.workload import Workload

TITLE = "Steps without the decorator"
TARGET_FACTOR, SECONDS_PER_CALL = 1.3, 2e-6
CALLS_AROUND_THE_LOSS = 4  # zero_grad, backward, step and item.
WARM_UP_STEPS = 100  # Enough for the plain step to be compiled.
LOSS_TOLERANCE = 0.01  # For the mean loss of those steps.
TURNS = 5


def measure(settings: Settings, names: tuple[str, ...] = tuple(GROUPS["workloads"])) -> list[Row]:
    rows = []
    for name in names:
        printed = run_python(["-m", __name__, name, str(settings.seconds)], settings)
        plain, decorated = json.loads(printed.splitlines()[-1])
        calls = count_calls(parse(name))
        allowed = TARGET_FACTOR * decorated + SECONDS_PER_CALL * calls
        rows.append(
            {
                "Workload": name,
                "Undecorated": duration(plain),
                "Decorated": duration(decorated),
                "Ratio": times(plain / decorated),
                "Calls": str(calls),
                "Target": f"{'missed ' if plain > allowed else ''}{duration(allowed)}",
            }
        )
    return rows


def count_calls(workload: Workload) -> int:
    """The functions and tensor methods that one step calls, as PyTorch counts them."""
    import torch

    class Counter(torch.overrides.TorchFunctionMode):
        calls = 0

        def __torch_function__(self, function, types, args=(), kwargs=None):
            self.calls += function.__name__ != "__get__"  # Reading `shape` is not a call.
            return function(*args, **kwargs or {})

    model = workload.model(torch)
    batch = [torch.from_numpy(x) for x in workload.arrange(torch, next(batches_of(workload)))]
    with Counter() as counter:
        workload.loss(torch, model, *batch)
    return counter.calls + CALLS_AROUND_THE_LOSS


def warm_up(run: Run) -> float:
    """Takes the first steps, and returns their mean loss.

    Single losses cannot be compared, since training magnifies differences in rounding.
    """
    batches = itertools.islice(itertools.cycle(run.batches), WARM_UP_STEPS)
    return float(np.mean([run.read(run.step(*batch)) for batch in batches]))


def step_times(name: str, seconds: float) -> list[float]:
    """Undecorated, and then decorated."""
    runs = [start(engine, parse(name)) for engine in ("treadle-eager", "treadle")]
    plain, decorated = map(warm_up, runs)
    if not np.isclose(plain, decorated, rtol=LOSS_TOLERANCE):
        raise BenchmarkError(f"{name}: the mean loss is {plain}, but {decorated} when decorated")
    turns = [[median_step_time(run, seconds / TURNS) for run in runs] for _ in range(TURNS)]
    return np.median(turns, axis=0).tolist()


if __name__ == "__main__":
    print(json.dumps(step_times(sys.argv[1], float(sys.argv[2]))))
