"""Click prediction: a factorisation machine and a perceptron that share their embeddings."""

from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy as np

from benchmarks.workload import (
    Batch,
    Program,
    coin_flips,
    perceptron,
    skewed_indices,
)


@dataclass
class Deepfm(Program):
    batch: int = 1000
    rows: int = 20_011
    fields: int = 13
    width: int = 10
    hidden: int = 50

    def data(self, rng: np.random.Generator) -> Batch:
        return skewed_indices(rng, self.rows, self.batch, self.fields), coin_flips(rng, self.batch)

    def model(self, torch: ModuleType) -> Any:
        model = torch.nn.Module()
        model.factors = torch.nn.Embedding(self.rows, self.width)
        model.linear = torch.nn.Embedding(self.rows, 1)
        model.deep = perceptron(torch, [self.fields * self.width, self.hidden, self.hidden, 1])
        for table in model.factors, model.linear:
            torch.nn.init.normal_(table.weight, std=0.05)
        return model

    def loss(self, torch: ModuleType, model: Any, indices: Any, clicked: Any) -> Any:
        factors = model.factors(indices)
        pairs = 0.5 * (factors.sum(1).square() - factors.square().sum(1)).sum(1, keepdim=True)
        logits = model.linear(indices).sum(1) + pairs + model.deep(factors.flatten(1))
        return torch.nn.functional.binary_cross_entropy_with_logits(logits.squeeze(1), clicked)
