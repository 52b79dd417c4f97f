"""Language: a bidirectional LSTM tags each word of padded sentences."""

from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy as np

from benchmarks.workload import Batch, Program, skewed_indices


@dataclass
class Tagger(Program):
    batch: int = 20
    words: int = 2000
    length: int = 25
    width: int = 30
    hidden: int = 40
    tags: int = 17

    def data(self, rng: np.random.Generator) -> Batch:
        text = skewed_indices(rng, self.words, self.batch, self.length)
        tags = rng.integers(self.tags, size=text.shape)
        is_padding = np.arange(self.length) > rng.integers(self.length, size=(self.batch, 1))
        return np.where(is_padding, 0, text), np.where(is_padding, -100, tags)

    def model(self, torch: ModuleType) -> Any:
        nn = torch.nn
        model = nn.Module()
        model.embedding = nn.Embedding(self.words, self.width, padding_idx=0)
        model.lstm = nn.LSTM(self.width, self.hidden, batch_first=True, bidirectional=True)
        model.head = nn.Linear(2 * self.hidden, self.tags)
        return model

    def loss(self, torch: ModuleType, model: Any, text: Any, tags: Any) -> Any:
        states, _ = model.lstm(model.embedding(text))
        return torch.nn.functional.cross_entropy(
            model.head(states).view(-1, self.tags), tags.view(-1)
        )
