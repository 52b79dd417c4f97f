"""Segmentation: a small U-Net, with cross-entropy and a Dice loss."""

from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy as np

from benchmarks.workload import Batch, Program, coin_flips, normal


@dataclass
class Segmentation(Program):
    batch: int = 10
    side: int = 28
    channels: int = 10

    def data(self, rng: np.random.Generator) -> Batch:
        shape = self.batch, 1, self.side, self.side
        return normal(rng, *shape), coin_flips(rng, *shape)

    def model(self, torch: ModuleType) -> Any:
        nn, width = torch.nn, self.channels

        def block(inputs: int, outputs: int) -> Any:
            first = nn.Conv2d(inputs, outputs, 3, padding=1)
            return nn.Sequential(
                first, nn.ReLU(), nn.Conv2d(outputs, outputs, 3, padding=1), nn.ReLU()
            )

        model = nn.Module()
        model.down, model.middle = block(1, width), block(width, 2 * width)
        model.enlarge = nn.ConvTranspose2d(2 * width, width, 2, stride=2)
        model.up, model.head = block(2 * width, width), nn.Conv2d(width, 1, 1)
        return model

    def loss(self, torch: ModuleType, model: Any, images: Any, masks: Any) -> Any:
        F = torch.nn.functional
        skip = model.down(images)
        x = model.enlarge(model.middle(F.max_pool2d(skip, 2)))
        logits = model.head(model.up(torch.cat([x, skip], dim=1)))
        found, axes = logits.sigmoid(), (1, 2, 3)
        dice = (2 * (found * masks).sum(axes) + 1) / (found.sum(axes) + masks.sum(axes) + 1)
        return F.binary_cross_entropy_with_logits(logits, masks) + 1 - dice.mean()
