"""Generative modelling: a residual perceptron predicts the noise in a point, given the time."""

import math
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy as np

from benchmarks.workload import Batch, Program, normal, perceptron


@dataclass
class Diffusion(Program):
    batch: int = 200
    features: int = 6
    hidden: int = 70
    blocks: int = 3
    times: int = 100

    def data(self, rng: np.random.Generator) -> Batch:
        points, noise = normal(rng, 2, self.batch, self.features)
        return points, noise, rng.integers(self.times, size=self.batch)

    def model(self, torch: ModuleType) -> Any:
        nn, width = torch.nn, self.hidden
        model = nn.Module()
        model.register_buffer("kept", torch.cumprod(1 - torch.linspace(1e-4, 0.02, self.times), 0))
        model.first, model.last = (
            nn.Linear(self.features + 20, width),
            nn.Linear(width, self.features),
        )
        model.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(width), perceptron(torch, [width] * 3, "SiLU"))
            for _ in range(self.blocks)
        )
        return model

    def loss(self, torch: ModuleType, model: Any, points: Any, noise: Any, times: Any) -> Any:
        kept = model.kept[times].unsqueeze(1)
        noisy = kept.sqrt() * points + (1 - kept).sqrt() * noise
        rates = torch.exp(-math.log(1000) * torch.arange(10, device=times.device) / 10)
        angles = times[:, None].float() * rates
        x = model.first(torch.cat([noisy, angles.sin(), angles.cos()], dim=-1))
        for block in model.blocks:
            x = x + block(x)
        return torch.nn.functional.mse_loss(model.last(x), noise)
