"""Graphics: a radiance field, rendered by adding up colours along each ray."""

from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy as np

from benchmarks.workload import Batch, Program, normal, perceptron, uniform


@dataclass
class Radiance(Program):
    batch: int = 100
    samples: int = 20
    octaves: int = 4
    hidden: int = 50

    def data(self, rng: np.random.Generator) -> Batch:
        origins, directions = normal(rng, 2, self.batch, 3)
        return origins, directions, uniform(rng, self.batch, 3)

    def model(self, torch: ModuleType) -> Any:
        return perceptron(torch, [3 + 6 * self.octaves, self.hidden, self.hidden, 4])

    def loss(
        self, torch: ModuleType, model: Any, origins: Any, directions: Any, pixels: Any
    ) -> Any:
        F = torch.nn.functional
        depths = torch.linspace(0.5, 2, self.samples, device=origins.device)
        points = origins[:, None] + F.normalize(directions, dim=-1)[:, None] * depths[:, None]
        waves = [
            wave(2.0**i * points) for i in range(self.octaves) for wave in (torch.sin, torch.cos)
        ]
        field = model(torch.cat([points, *waves], dim=-1))
        opacity = 1 - torch.exp(-F.softplus(field[..., 3]) * 1.5 / self.samples)
        clear = torch.cat([torch.ones_like(opacity[:, :1]), 1 - opacity[:, :-1] + 1e-10], dim=1)
        weights = opacity * torch.cumprod(clear, dim=1)
        return F.mse_loss((weights[..., None] * field[..., :3].sigmoid()).sum(dim=1), pixels)
