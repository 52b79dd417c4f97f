"""Credit scoring: a batch-normalised perceptron with label smoothing and gradient clipping."""

from dataclasses import dataclass
from itertools import pairwise
from types import ModuleType
from typing import Any

import numpy as np

from benchmarks.workload import (
    Batch,
    Program,
    normal,
)


@dataclass
class CreditRisk(Program):
    batch: int = 300
    features: int = 23
    hidden: int = 90
    grades: int = 5

    max_gradient_norm = 0.25

    def data(self, rng: np.random.Generator) -> Batch:
        return normal(rng, self.batch, self.features), rng.integers(self.grades, size=self.batch)

    def model(self, torch: ModuleType) -> Any:
        nn = torch.nn
        widths = [self.features, self.hidden, self.hidden // 2]
        layers = []
        for inputs, outputs in pairwise(widths):
            layers += [
                nn.Linear(inputs, outputs, bias=False),
                nn.BatchNorm1d(outputs),
                nn.LeakyReLU(),
            ]
        return nn.Sequential(*layers, nn.Linear(widths[-1], self.grades))

    def loss(self, torch: ModuleType, model: Any, applicants: Any, grades: Any) -> Any:
        return torch.nn.functional.cross_entropy(model(applicants), grades, label_smoothing=0.1)
