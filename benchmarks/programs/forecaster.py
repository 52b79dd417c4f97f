"""Time series: a GRU reads a window of sensor readings and predicts the next few."""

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
class Forecaster(Program):
    batch: int = 50
    steps: int = 24
    sensors: int = 7
    hidden: int = 40
    horizon: int = 3

    def data(self, rng: np.random.Generator) -> Batch:
        return normal(rng, self.batch, self.steps, self.sensors), normal(
            rng, self.batch, self.horizon
        )

    def model(self, torch: ModuleType) -> Any:
        model = torch.nn.Module()
        model.gru = torch.nn.GRU(self.sensors, self.hidden, batch_first=True)
        model.head = torch.nn.Linear(self.hidden, self.horizon)
        return model

    def loss(self, torch: ModuleType, model: Any, history: Any, future: Any) -> Any:
        states, _ = model.gru(history)
        return torch.nn.functional.smooth_l1_loss(model.head(states[:, -1]), future)
