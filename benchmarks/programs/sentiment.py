"""Language: convolutions of several widths over word vectors, and a maximum over time."""

from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy as np

from benchmarks.workload import Batch, Program, skewed_indices


@dataclass
class Sentiment(Program):
    batch: int = 50
    words: int = 3000
    length: int = 35
    width: int = 30
    filters: int = 25

    def data(self, rng: np.random.Generator) -> Batch:
        return skewed_indices(rng, self.words, self.batch, self.length), rng.integers(
            2, size=self.batch
        )

    def model(self, torch: ModuleType) -> Any:
        nn = torch.nn
        model = nn.Module()
        model.embedding = nn.Embedding(self.words, self.width, padding_idx=0)
        model.convolutions = nn.ModuleList(
            nn.Conv1d(self.width, self.filters, size) for size in (3, 4, 5)
        )
        model.head = nn.Linear(3 * self.filters, 2)
        return model

    def loss(self, torch: ModuleType, model: Any, text: Any, labels: Any) -> Any:
        x = model.embedding(text).permute(0, 2, 1)
        pooled = [convolution(x).relu().max(dim=2).values for convolution in model.convolutions]
        return torch.nn.functional.cross_entropy(model.head(torch.cat(pooled, dim=1)), labels)
