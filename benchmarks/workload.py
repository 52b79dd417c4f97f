"""What a benchmark states: its sizes, its data, its model and its loss.

Models and losses are given the library as an argument named `torch`, which is either PyTorch or
treadle, so both run the same lines.
"""

from dataclasses import dataclass
from itertools import pairwise
from types import ModuleType
from typing import Any, ClassVar

import numpy as np

LEARNING_RATE = 1e-3
WEIGHT_DECAY = 1e-2

Batch = tuple[np.ndarray, ...]


@dataclass
class Workload:
    """A subclass's fields are its sizes, each of which the command line can override."""

    target: ClassVar[float]  # The fastest peer's time over treadle's.
    peers: ClassVar[tuple[str, ...]] = ("pytorch", "torch.compile", "jax")
    trains: ClassVar[bool] = True  # If not, a step is the model's forward pass.
    max_gradient_norm: ClassVar[float | None] = None
    is_mixed = False  # Whether each library runs it under its own mixed precision, in bfloat16.

    def data(self, rng: np.random.Generator) -> Batch:
        raise NotImplementedError

    def model(self, torch: ModuleType) -> Any:
        raise NotImplementedError

    def loss(self, torch: ModuleType, model: Any, *batch: Any) -> Any:
        raise NotImplementedError

    def arrange(self, torch: ModuleType, batch: Batch) -> Batch:
        """The batch in the form that suits the library best. This is not timed."""
        return batch

    def flops(self) -> int | None:
        """The least arithmetic that a step's contractions and table look-ups can take."""
        return None


class Program(Workload):
    """An everyday model, at sizes that suit no vector width, timed against PyTorch eager."""

    target = 4
    peers = ("pytorch",)


def normal(rng: np.random.Generator, *shape: int) -> np.ndarray:
    return rng.standard_normal(shape, np.float32)


def uniform(rng: np.random.Generator, *shape: int) -> np.ndarray:
    return rng.random(shape, np.float32)


def coin_flips(rng: np.random.Generator, *shape: int) -> np.ndarray:
    return uniform(rng, *shape).round()


def skewed_indices(rng: np.random.Generator, rows: int, *shape: int) -> np.ndarray:
    """The square of a uniform draw, so that low rows are the popular ones."""
    return (rng.random(shape) ** 2 * rows).astype(np.int64)


def perceptron(torch: ModuleType, widths: list[int], activation: str = "ReLU") -> Any:
    """Linear layers, with the activation that `torch.nn` has by this name between them."""
    layers = []
    for inputs, outputs in pairwise(widths):
        layers += [torch.nn.Linear(inputs, outputs), getattr(torch.nn, activation)()]
    return torch.nn.Sequential(*layers[:-1])


def training_flops(rows: int, multiplies: list[int]) -> int:
    """Of layers with these products per row: three passes each, but no gradient of the input."""
    return 2 * rows * (3 * sum(multiplies) - multiplies[0])
