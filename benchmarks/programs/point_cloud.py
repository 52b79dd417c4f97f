"""Shapes: one perceptron for every point of a cloud, and a maximum over the points."""

from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy as np

from benchmarks.workload import Batch, Program, normal, perceptron


@dataclass
class PointCloud(Program):
    batch: int = 20
    points: int = 150
    hidden: int = 40
    classes: int = 10

    def data(self, rng: np.random.Generator) -> Batch:
        return normal(rng, self.batch, self.points, 3), rng.integers(self.classes, size=self.batch)

    def model(self, torch: ModuleType) -> Any:
        model = torch.nn.Module()
        model.each = perceptron(torch, [3, self.hidden, self.hidden, 2 * self.hidden])
        model.whole = perceptron(torch, [2 * self.hidden, self.hidden, self.classes])
        return model

    def loss(self, torch: ModuleType, model: Any, clouds: Any, labels: Any) -> Any:
        clouds = clouds - clouds.mean(dim=1, keepdim=True)
        clouds = clouds / clouds.norm(dim=2, keepdim=True).amax(dim=1, keepdim=True)
        features, _ = model.each(clouds).max(dim=1)
        return torch.nn.functional.nll_loss(model.whole(features).log_softmax(dim=1), labels)
