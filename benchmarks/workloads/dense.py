"""Stacks of linear layers."""

from dataclasses import dataclass
from itertools import pairwise
from types import ModuleType
from typing import Any, ClassVar

import numpy as np

from benchmarks.workload import (
    Batch,
    Workload,
    normal,
    perceptron,
    training_flops,
)


@dataclass
class Perceptron(Workload):
    batch: int
    inputs: int
    hidden: int
    outputs: int
    depth: int  # Hidden layers.

    activation: ClassVar[str] = "ReLU"

    @property
    def widths(self) -> list[int]:
        return [self.inputs, *[self.hidden] * self.depth, self.outputs]

    @property
    def multiplies(self) -> list[int]:
        return [inputs * outputs for inputs, outputs in pairwise(self.widths)]

    def model(self, torch: ModuleType) -> Any:
        return perceptron(torch, self.widths, self.activation)

    def flops(self) -> int:
        if self.trains:
            return training_flops(self.batch, self.multiplies)
        return 2 * self.batch * sum(self.multiplies)


@dataclass
class Tiny(Perceptron):
    batch: int = 32
    inputs: int = 2
    hidden: int = 32
    outputs: int = 1
    depth: int = 2

    activation = "Tanh"
    target = 6

    def data(self, rng: np.random.Generator) -> Batch:
        return normal(rng, self.batch, self.inputs), normal(rng, self.batch, self.outputs)

    def loss(self, torch: ModuleType, model: Any, x: Any, y: Any) -> Any:
        return torch.nn.functional.mse_loss(model(x), y)


class Classifier(Perceptron):
    def data(self, rng: np.random.Generator) -> Batch:
        return normal(rng, self.batch, self.inputs), rng.integers(self.outputs, size=self.batch)

    def loss(self, torch: ModuleType, model: Any, x: Any, labels: Any) -> Any:
        return torch.nn.functional.cross_entropy(model(x), labels)


@dataclass
class Tabular(Classifier):
    """Each hidden layer is half as wide as the one before."""

    batch: int = 256
    inputs: int = 54
    hidden: int = 128
    outputs: int = 7
    depth: int = 2

    target = 3.5

    @property
    def widths(self) -> list[int]:
        hidden = [max(self.hidden >> layer, 1) for layer in range(self.depth)]
        return [self.inputs, *hidden, self.outputs]


@dataclass
class Mnist(Classifier):
    batch: int = 128
    inputs: int = 784
    hidden: int = 128
    outputs: int = 10
    depth: int = 1

    target = 2.7


@dataclass
class Wide(Classifier):
    batch: int = 512
    inputs: int = 1024
    hidden: int = 1024
    outputs: int = 10
    depth: int = 2

    target = 1.25


@dataclass
class OneRow:
    """Makes a workload into inference on a single row."""

    batch: int = 1

    trains = False
    target = 3
    peers = ("jax",)


@dataclass
class TinyInference(OneRow, Tiny):
    pass


@dataclass
class TabularInference(OneRow, Tabular):
    pass
