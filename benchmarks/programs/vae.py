"""Generative modelling: a variational autoencoder of small binary images."""

from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy as np

from benchmarks.workload import (
    Batch,
    Program,
    coin_flips,
    normal,
    perceptron,
)


@dataclass
class Vae(Program):
    batch: int = 100
    pixels: int = 196
    hidden: int = 100
    latent: int = 10

    def data(self, rng: np.random.Generator) -> Batch:
        return coin_flips(rng, self.batch, self.pixels), normal(rng, self.batch, self.latent)

    def model(self, torch: ModuleType) -> Any:
        model = torch.nn.Module()
        model.encoder = perceptron(torch, [self.pixels, self.hidden, 2 * self.latent])
        model.decoder = perceptron(torch, [self.latent, self.hidden, self.pixels])
        return model

    def loss(self, torch: ModuleType, model: Any, images: Any, noise: Any) -> Any:
        mean, log_variance = model.encoder(images).chunk(2, dim=1)
        logits = model.decoder(mean + noise * (0.5 * log_variance).exp())
        error = torch.nn.functional.binary_cross_entropy_with_logits(
            logits, images, reduction="sum"
        )
        divergence = -0.5 * (1 + log_variance - mean.pow(2) - log_variance.exp()).sum()
        return (error + divergence) / len(images)
