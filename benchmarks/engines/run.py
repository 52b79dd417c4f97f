"""What an engine hands to the stopwatch."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from benchmarks.workload import Batch, Workload

BATCHES = 3

Weights = Mapping[str, np.ndarray]  # By PyTorch's names, and in its shapes.


class Run(NamedTuple):
    step: Callable[..., Any]  # From a batch's tensors to the loss, or to the model's output.
    batches: list[tuple[Any, ...]]
    read: Callable[[Any], Any]  # Waits for a step's result, and gives it as a float or an array.
    weights: Callable[[], Weights]  # As they are now; later steps may change the arrays.


def batches_of(workload: Workload) -> Iterator[Batch]:
    """The same data in every process. Inference gets no labels."""
    rng = np.random.default_rng(0)
    for _ in range(BATCHES):
        batch = workload.data(rng)
        yield batch if workload.trains else batch[:1]
