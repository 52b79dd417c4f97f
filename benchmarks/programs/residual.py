"""Images: residual blocks with batch normalisation, and global average pooling."""

from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy as np

from benchmarks.workload import Batch, Program, normal


@dataclass
class Residual(Program):
    batch: int = 30
    side: int = 20
    channels: int = 12
    blocks: int = 2

    def data(self, rng: np.random.Generator) -> Batch:
        return normal(rng, self.batch, 3, self.side, self.side), rng.integers(10, size=self.batch)

    def model(self, torch: ModuleType) -> Any:
        nn, width = torch.nn, self.channels

        def layer(inputs: int, stride: int = 1) -> Any:
            convolution = nn.Conv2d(inputs, width, 3, stride, padding=1, bias=False)
            return nn.Sequential(convolution, nn.BatchNorm2d(width))

        model = nn.Module()
        model.stem, model.head = layer(3, stride=2), nn.Linear(width, 10)
        model.blocks = nn.ModuleList(
            nn.Sequential(layer(width), nn.ReLU(inplace=True), layer(width))
            for _ in range(self.blocks)
        )
        return model

    def loss(self, torch: ModuleType, model: Any, images: Any, labels: Any) -> Any:
        F = torch.nn.functional
        x = F.relu(model.stem(images))
        for block in model.blocks:
            x = F.relu(x + block(x))
        return F.cross_entropy(model.head(F.adaptive_avg_pool2d(x, 1).flatten(1)), labels)
