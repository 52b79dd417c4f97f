"""Recommendation: a transformer encoder reads padded sessions, and predicts the next item."""

from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy as np

from benchmarks.workload import Batch, Program, skewed_indices


@dataclass
class Sessions(Program):
    batch: int = 30
    items: int = 500
    length: int = 15
    width: int = 36

    def data(self, rng: np.random.Generator) -> Batch:
        seen = 1 + skewed_indices(rng, self.items - 1, self.batch, self.length)
        seen[np.arange(self.length) > rng.integers(self.length, size=(self.batch, 1))] = 0
        return seen, skewed_indices(rng, self.items, self.batch)

    def model(self, torch: ModuleType) -> Any:
        nn, width = torch.nn, self.width
        model = nn.Module()
        model.items, model.places = (
            nn.Embedding(self.items, width),
            nn.Embedding(self.length, width),
        )
        # The keys' bias would have no gradient but rounding, which Adam turns into whole steps.
        layer = nn.TransformerEncoderLayer(
            width, 3, 2 * width, dropout=0, batch_first=True, bias=False
        )
        model.encoder, model.head = (
            nn.TransformerEncoder(layer, 2, enable_nested_tensor=False),
            nn.Linear(width, self.items),
        )
        return model

    def loss(self, torch: ModuleType, model: Any, seen: Any, following: Any) -> Any:
        x = model.items(seen) + model.places(torch.arange(seen.size(1), device=seen.device))
        x = model.encoder(x, src_key_padding_mask=seen == 0)
        is_real = (seen != 0).unsqueeze(-1).float()
        pooled = (x * is_real).sum(1) / is_real.sum(1)
        return torch.nn.functional.cross_entropy(model.head(pooled), following)
