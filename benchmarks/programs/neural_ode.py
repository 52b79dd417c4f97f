"""Dynamical systems: a learned vector field, differentiated through a Runge-Kutta solver."""

from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy as np

from benchmarks.workload import (
    Batch,
    Program,
    normal,
    perceptron,
)


@dataclass
class NeuralOde(Program):
    batch: int = 60
    dimensions: int = 3
    hidden: int = 50
    steps: int = 10

    def data(self, rng: np.random.Generator) -> Batch:
        start = normal(rng, self.batch, self.dimensions)
        return start, start + 0.1 * normal(rng, self.steps, *start.shape).cumsum(axis=0)

    def model(self, torch: ModuleType) -> Any:
        return perceptron(torch, [self.dimensions, self.hidden, self.dimensions], "Tanh")

    def loss(self, torch: ModuleType, field: Any, y: Any, observed: Any) -> Any:
        h = 1 / self.steps
        path = []
        for _ in range(self.steps):
            k1 = field(y)
            k2 = field(y + h / 2 * k1)
            k3 = field(y + h / 2 * k2)
            k4 = field(y + h * k3)
            y = y + h / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
            path.append(y)
        return (torch.stack(path) - observed).abs().mean()
