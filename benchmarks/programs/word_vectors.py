"""Language: skip-gram word vectors with negative sampling."""

from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy as np

from benchmarks.workload import (
    Batch,
    Program,
    skewed_indices,
)


@dataclass
class WordVectors(Program):
    batch: int = 500
    words: int = 5003
    width: int = 50
    negatives: int = 5

    def data(self, rng: np.random.Generator) -> Batch:
        centres, contexts = skewed_indices(rng, self.words, 2, self.batch)
        return centres, contexts, skewed_indices(rng, self.words, self.batch, self.negatives)

    def model(self, torch: ModuleType) -> Any:
        model = torch.nn.Module()
        model.centres = torch.nn.Embedding(self.words, self.width)
        model.contexts = torch.nn.Embedding(self.words, self.width)
        torch.nn.init.uniform_(model.contexts.weight, -0.1, 0.1)
        return model

    def loss(
        self, torch: ModuleType, model: Any, centres: Any, contexts: Any, negatives: Any
    ) -> Any:
        F = torch.nn.functional
        vectors = model.centres(centres)
        true = (vectors * model.contexts(contexts)).sum(1)
        false = torch.bmm(model.contexts(negatives), vectors.unsqueeze(2)).squeeze(2)
        return -(F.logsigmoid(true) + F.logsigmoid(-false).sum(1)).mean()
