"""A small convolutional classifier."""

from dataclasses import dataclass
from itertools import pairwise
from types import ModuleType
from typing import Any

import numpy as np

from benchmarks.workload import (
    Batch,
    Workload,
    normal,
    perceptron,
    training_flops,
)


@dataclass
class Lenet(Workload):
    batch: int = 64
    side: int = 28
    kernel: int = 5
    channels1: int = 6
    channels2: int = 16
    hidden1: int = 120
    hidden2: int = 84
    outputs: int = 10

    target = 8

    @property
    def sides(self) -> tuple[int, int]:
        """Of each convolution's result."""
        first = self.side - self.kernel + 1
        return first, first // 2 - self.kernel + 1

    @property
    def widths(self) -> list[int]:
        features = self.channels2 * (self.sides[1] // 2) ** 2
        return [features, self.hidden1, self.hidden2, self.outputs]

    def data(self, rng: np.random.Generator) -> Batch:
        images = normal(rng, self.batch, 1, self.side, self.side)
        return images, rng.integers(self.outputs, size=self.batch)

    def model(self, torch: ModuleType) -> Any:
        nn = torch.nn
        model = nn.Sequential(
            nn.Conv2d(1, self.channels1, self.kernel),
            nn.ReLU(),
            nn.MaxPool2d(2),
            nn.Conv2d(self.channels1, self.channels2, self.kernel),
            nn.ReLU(),
            nn.MaxPool2d(2),
            nn.Flatten(),
            perceptron(torch, self.widths),
        )
        if torch.__name__ == "torch":  # Its pooling is vectorised only in this layout.
            model.to(memory_format=torch.channels_last)
        return model

    def loss(self, torch: ModuleType, model: Any, images: Any, labels: Any) -> Any:
        return torch.nn.functional.cross_entropy(model(images), labels)

    def flops(self) -> int:
        channels = pairwise([1, self.channels1, self.channels2])
        convolutions = [
            a * b * (side * self.kernel) ** 2 for (a, b), side in zip(channels, self.sides)
        ]
        return training_flops(self.batch, convolutions + [a * b for a, b in pairwise(self.widths)])
