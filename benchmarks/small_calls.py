"""The small calls around a step, such as indexing and a dataset's arithmetic, against PyTorch's.

No parameter takes part in them, so there is nothing to gain by compiling. What counts is the
overhead of a call.
"""

import importlib
import json
import sys
import timeit
from time import thread_time
from typing import Any

import numpy as np

from benchmarks.measure import Settings, check_outputs, run_python
from benchmarks.tables import Row, duration, times
from benchmarks.workload import normal

TITLE = "Small calls"
TARGET = 2  # Our time over PyTorch's, at most.
WARM_UP_CALLS = 1000  # Enough for what repeats to have been compiled.
LIBRARIES = ("treadle", "torch")
CALLS_PER_TIMING = 200
FEWEST_TIMINGS = 3

# A statement to time, and then an expression that both libraries must agree on afterwards.
CALLS = {
    "`x[3]`": ("y = x[3]", "y"),
    "`x[3] = row`": ("x[3] = row", "x"),
    "`x[indices]`": ("y = x[indices]", "y"),
    "`x[:, 2]`": ("y = x[:, 2]", "y"),
    "`x[3, 2] = 1.5`": ("x[3, 2] = 1.5", "x"),
    "argmax": ("y = x.argmax(1)", "y"),
    "a causal mask": ("y = torch.triu(torch.full((32, 32), -1e9), diagonal=1)", "y"),
    "repeat_interleave": ("y = torch.arange(32).repeat_interleave(indices)", "y"),
    "stack of 32 rows": ("y = torch.stack(rows)", "y"),
    "mean": ("y = x.mean()", "y"),
    "mean, then item": ("y = x.mean().item()", "torch.tensor(y)"),
    "`row * 2 + 1`": ("y = row * 2 + 1", "y"),
    "tensor of a list": ("y = torch.tensor([0.5, 1.5, 2.5, 3.5])", "y"),
    "Categorical, sample and log_prob": (
        "d = Categorical(logits=row); y = d.log_prob(d.sample())",
        "d.probs",
    ),
    "an image to a tensor": ("y = torch.from_numpy(image).permute(2, 0, 1).float() / 255", "y"),
}


def measure(settings: Settings) -> list[Row]:
    ours, theirs = (
        json.loads(run_python(["-m", __name__, library, str(settings.seconds)], settings))
        for library in LIBRARIES
    )
    rows = []
    for name in CALLS:
        (our_time, our_result), (their_time, their_result) = ours[name], theirs[name]
        check_outputs(our_result, their_result)
        rows.append(
            {
                "Call": name,
                "treadle": duration(our_time),
                "PyTorch": duration(their_time),
                "Over PyTorch's": times(our_time / their_time),
                "Target": f"{'missed ' if our_time > TARGET * their_time else ''}{TARGET}x",
            }
        )
    return rows


def operands(library: str) -> dict[str, Any]:
    """The names that the statements use."""
    torch, rng = importlib.import_module(library), np.random.default_rng(0)
    return {
        "torch": torch,
        "Categorical": torch.distributions.Categorical,
        "x": torch.tensor(normal(rng, 128, 8)),
        "row": torch.tensor(normal(rng, 8)),
        "rows": [torch.tensor(row) for row in normal(rng, 32, 8)],
        "indices": torch.tensor(rng.integers(128, size=32)),
        "image": rng.integers(256, size=(32, 32, 3), dtype=np.uint8),
    }


def time_call(name: str, library: str, seconds: float) -> tuple[float, list[float]]:
    """The median processor time of one call, and its result."""
    statement, result = CALLS[name]
    names = operands(library)
    timer, timings = timeit.Timer(statement, "import gc; gc.enable()", thread_time, names), []
    timer.timeit(WARM_UP_CALLS)
    while len(timings) < FEWEST_TIMINGS or sum(timings) < seconds:
        timings.append(timer.timeit(CALLS_PER_TIMING))
    exec(statement, names)
    return float(np.median(timings)) / CALLS_PER_TIMING, eval(result, names).flatten().tolist()


if __name__ == "__main__":
    library, seconds = sys.argv[1], float(sys.argv[2]) / len(CALLS)
    print(json.dumps({name: time_call(name, library, seconds) for name in CALLS}))
