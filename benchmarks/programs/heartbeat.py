"""Signal processing: a one-dimensional convolutional classifier of heartbeats."""

from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy as np

from benchmarks.workload import (
    Batch,
    Program,
    normal,
)


@dataclass
class Heartbeat(Program):
    batch: int = 50
    samples: int = 187
    channels: int = 10
    classes: int = 5

    def data(self, rng: np.random.Generator) -> Batch:
        return normal(rng, self.batch, 1, self.samples), rng.integers(self.classes, size=self.batch)

    def model(self, torch: ModuleType) -> Any:
        nn = torch.nn
        return nn.Sequential(
            nn.Conv1d(1, self.channels, 7, padding=3),
            nn.ReLU(),
            nn.MaxPool1d(3),
            nn.Conv1d(self.channels, 2 * self.channels, 5, stride=2),
            nn.ReLU(),
            nn.AdaptiveAvgPool1d(1),
            nn.Flatten(),
            nn.Linear(2 * self.channels, self.classes),
        )

    def loss(self, torch: ModuleType, model: Any, beats: Any, labels: Any) -> Any:
        return torch.nn.functional.cross_entropy(model(beats), labels)
