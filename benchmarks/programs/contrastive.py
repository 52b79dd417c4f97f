"""Retrieval: two towers, trained so that matching pairs are closer than all others in the batch."""

from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy as np

from benchmarks.workload import (
    Batch,
    Program,
    normal,
    perceptron,
)


@dataclass
class Contrastive(Program):
    batch: int = 120
    query_features: int = 37
    item_features: int = 61
    hidden: int = 75
    embedding: int = 30

    def data(self, rng: np.random.Generator) -> Batch:
        return normal(rng, self.batch, self.query_features), normal(
            rng, self.batch, self.item_features
        )

    def model(self, torch: ModuleType) -> Any:
        model = torch.nn.Module()
        model.queries = perceptron(
            torch, [self.query_features, self.hidden, self.embedding], "GELU"
        )
        model.items = perceptron(torch, [self.item_features, self.hidden, self.embedding], "GELU")
        model.log_scale = torch.nn.Parameter(torch.tensor(2.0))
        return model

    def loss(self, torch: ModuleType, model: Any, queries: Any, items: Any) -> Any:
        F = torch.nn.functional
        similarity = F.normalize(model.queries(queries)) @ F.normalize(model.items(items)).T
        logits = similarity * model.log_scale.exp()
        matches = torch.arange(len(logits), device=logits.device)
        return (F.cross_entropy(logits, matches) + F.cross_entropy(logits.T, matches)) / 2
