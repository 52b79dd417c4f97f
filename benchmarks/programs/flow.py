"""Density estimation: a normalising flow of affine coupling layers."""

from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy as np

from benchmarks.workload import Batch, Program, normal, perceptron


@dataclass
class Flow(Program):
    batch: int = 250
    half: int = 3  # Of the features.
    hidden: int = 50
    layers: int = 6

    def data(self, rng: np.random.Generator) -> Batch:
        return (normal(rng, self.batch, 2 * self.half),)

    def model(self, torch: ModuleType) -> Any:
        widths = [self.half, self.hidden, self.hidden, 2 * self.half]
        return torch.nn.ModuleList(
            perceptron(torch, widths, "LeakyReLU") for _ in range(self.layers)
        )

    def loss(self, torch: ModuleType, model: Any, x: Any) -> Any:
        log_determinant = 0
        for coupling in model:
            kept, moved = x.chunk(2, dim=1)
            scale, shift = coupling(kept).chunk(2, dim=1)
            scale = torch.tanh(scale)
            x = torch.cat([moved * torch.exp(scale) + shift, kept], dim=1)
            log_determinant = log_determinant + scale.sum(dim=1)
        prior = torch.distributions.Normal(0.0, 1.0)
        return -(prior.log_prob(x).sum(dim=1) + log_determinant).mean()
