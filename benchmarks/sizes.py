"""Whole runs whose sizes vary or whose loops are long, against PyTorch's eager mode.

Each has a new process and an empty disk cache, so compiling counts. Imports do not.
"""

import importlib
import json
import random
import statistics
import sys
import tempfile
from collections.abc import Callable
from time import perf_counter
from typing import Any

from benchmarks.measure import Settings, run_python
from benchmarks.tables import Row, duration, times

TITLE = "Sizes that vary and long loops, with an empty cache"
LIBRARIES = ("treadle", "torch")
HEIGHTS, STEPS = 150, 6000
ROWS, BATCH, EPOCHS = 455, 32, 30  # 450 steps.
TIME_STEPS = 700


def training_step(library: Any, parameters: Any, loss_of: Callable[..., Any]) -> Callable[..., Any]:
    optimizer = library.optim.AdamW(parameters, fused=True)

    def step(*batch: Any) -> Any:
        optimizer.zero_grad()
        loss = loss_of(*batch)
        loss.backward()
        optimizer.step()
        return loss

    return library.compile(step) if library.__name__ == "treadle" else step


def classifier(library: Any, rate: float) -> tuple[Any, Callable[..., Any]]:
    nn = library.nn
    hidden = nn.Linear(30, 64), nn.ReLU(), nn.Dropout(rate), nn.Linear(64, 64), nn.ReLU()
    model = nn.Sequential(*hidden, nn.Linear(64, 5))
    return model, lambda x, y: nn.functional.cross_entropy(model(x), y)


def many_heights(library: Any) -> float:
    model, loss_of = classifier(library, 0.1)
    step = training_step(library, model.parameters(), loss_of)
    batches = [(library.randn(n, 30), library.randint(5, (n,))) for n in range(1, HEIGHTS + 1)]
    started = perf_counter()
    for batch in random.Random(0).choices(batches, k=STEPS):
        step(*batch).item()
    return perf_counter() - started


def fit(library: Any, rows: int, rate: float) -> float:
    """With treadle's `Trainer`, or with the quickest plain loop in PyTorch."""
    x, y, started = library.randn(rows, 30), library.randint(5, (rows,)), perf_counter()
    model, loss_of = classifier(library, rate)
    if library.__name__ == "treadle":
        data, optimizer = library.utils.data, library.optim.AdamW(model.parameters())
        trainer = library.train.Trainer(model, optimizer, lambda _, b: loss_of(*b), progress=False)
        trainer.fit(data.DataLoader(data.TensorDataset(x, y), BATCH, shuffle=True), EPOCHS)
    else:
        step = training_step(library, model.parameters(), loss_of)
        for _ in range(EPOCHS):
            for batch in library.randperm(rows).split(BATCH):
                step(x[batch], y[batch]).item()
    return perf_counter() - started


def later_fit(library: Any) -> float:
    fits = [fit(library, ROWS + i, 0.1 + i / 30) for i in range(8)]
    return statistics.median(fits[1:])


def recurrence(library: Any, has_cell: bool, is_first: bool) -> float:
    layer = (library.nn.LSTMCell if has_cell else library.nn.LSTM)(8, 32)

    def loss_of(x: Any) -> Any:
        if not has_cell:
            return layer(x)[0][-1].square().mean()
        state = None
        for row in x.unbind():
            state = layer(row, state)
        return state[0].square().mean()

    step, x = training_step(library, layer.parameters(), loss_of), library.randn(TIME_STEPS, 16, 8)
    calls = []
    for _ in range(1 if is_first else 30):
        started = perf_counter()
        step(x).item()
        calls.append(perf_counter() - started)
    return statistics.median(calls)


RUNS: dict[str, Callable[[Any], float]] = {
    f"{STEPS:,} steps on {HEIGHTS} heights of batch": many_heights,
    "A later fit, with a new dropout rate and row count": later_fit,
    f"`LSTM` over {TIME_STEPS} steps: the first call": lambda x: recurrence(x, False, True),
    "`LSTM`: a later call": lambda x: recurrence(x, False, False),
    "A Python loop over `LSTMCell`: the first call": lambda x: recurrence(x, True, True),
    "That loop: a later call": lambda x: recurrence(x, True, False),
}


def measure(settings: Settings) -> list[Row]:
    rows = []
    for name in RUNS:
        ours, theirs = (in_new_process(name, library, settings) for library in LIBRARIES)
        cells = {"treadle": duration(ours), "PyTorch": duration(theirs)}
        rows.append({"Run": name, **cells, "Ratio": times(theirs / ours)})
    return rows


def in_new_process(name: str, library: str, settings: Settings) -> float:
    with tempfile.TemporaryDirectory(prefix="treadle-benchmark-") as cache:
        output = run_python(["-m", __name__, name, library], settings, TREADLE_CACHE_DIR=cache)
    return json.loads(output)


if __name__ == "__main__":
    module = importlib.import_module(sys.argv[2])
    for part in ("nn", "optim", "utils.data", *["train"] * (module.__name__ == "treadle")):
        importlib.import_module(f"{module.__name__}.{part}")
    module.optim.SGD([module.zeros(1)])  # PyTorch's first optimizer imports much more.
    print(json.dumps(RUNS[sys.argv[1]](module)))
