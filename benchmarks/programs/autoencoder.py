"""Anomaly detection: a denoising autoencoder with a sparse code."""

from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy as np

from benchmarks.workload import (
    Batch,
    Program,
    normal,
    perceptron,
    uniform,
)


@dataclass
class Autoencoder(Program):
    batch: int = 200
    features: int = 115
    hidden: int = 58
    code: int = 11

    def data(self, rng: np.random.Generator) -> Batch:
        clean = uniform(rng, self.batch, self.features)
        return clean + 0.1 * normal(rng, *clean.shape), clean

    def model(self, torch: ModuleType) -> Any:
        widths = [self.features, self.hidden, self.hidden // 2, self.code]
        model = torch.nn.Module()
        model.encoder = perceptron(torch, widths, "ELU")
        model.decoder = perceptron(torch, widths[::-1], "ELU")
        return model

    def loss(self, torch: ModuleType, model: Any, noisy: Any, clean: Any) -> Any:
        code = model.encoder(noisy)
        error = torch.nn.functional.mse_loss(model.decoder(code).sigmoid(), clean)
        return error + 1e-3 * code.abs().mean()
