"""Models whose first layer looks up rows of a table."""

from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy as np

from benchmarks.workload import (
    Batch,
    Workload,
    coin_flips,
    skewed_indices,
    uniform,
)


@dataclass
class Nnue128(Workload):
    """A chess evaluator: both players' views of the board go through one table."""

    batch: int = 16384
    inputs: int = 768
    hidden: int = 128
    fewest: int = 6  # Indices in a view.
    most: int = 32

    target = 20

    def data(self, rng: np.random.Generator) -> Batch:
        pieces = rng.integers(self.fewest, self.most, size=(self.batch, 1), endpoint=True)
        views = [
            skewed_indices(rng, self.inputs, self.batch, self.most).astype(np.int32)
            for _ in range(2)
        ]
        for view in views:
            view[np.arange(self.most) >= pieces] = -1
        return uniform(rng, self.batch, 1), *views

    def arrange(self, torch: ModuleType, batch: Batch) -> Batch:
        """PyTorch takes each view as its indices without padding, then its offsets."""
        if torch.__name__ == "treadle":
            return batch
        score, *views = batch
        bags = []
        for view in views:
            counts = (view >= 0).sum(axis=1)
            bags += [view[view >= 0], (counts.cumsum() - counts).astype(view.dtype)]
        return score, *bags

    def model(self, torch: ModuleType) -> Any:
        model = torch.nn.Module()
        model.table = torch.nn.Parameter(0.1 * torch.randn(self.inputs, self.hidden))
        model.bias = torch.nn.Parameter(torch.zeros(self.hidden))
        model.output = torch.nn.Linear(2 * self.hidden, 1)
        return model

    def loss(self, torch: ModuleType, model: Any, score: Any, *views: Any) -> Any:
        F = torch.nn.functional
        if torch.__name__ == "treadle":
            sums = [F.sparse_linear(view, model.table, model.bias) for view in views]
        else:
            sums = [
                F.embedding_bag(indices, model.table, offsets, mode="sum") + model.bias
                for indices, offsets in (views[:2], views[2:])
            ]
        hidden = torch.cat(sums, dim=1).clamp(0, 1) ** 2
        return F.mse_loss(model.output(hidden).sigmoid(), score)

    def flops(self) -> int:
        # Each row looked up is added once forwards and once backwards.
        rows = self.fewest + self.most
        return self.batch * self.hidden * (2 * rows + 12)


@dataclass
class Nnue1024(Nnue128):
    hidden: int = 1024

    target = 16


@dataclass
class Fm(Workload):
    """A factorisation machine. AdamW updates every row of its tables, used or not."""

    batch: int = 4096
    rows: int = 100_000
    fields: int = 39
    width: int = 16

    target = 6

    def data(self, rng: np.random.Generator) -> Batch:
        return skewed_indices(rng, self.rows, self.batch, self.fields), coin_flips(rng, self.batch)

    def model(self, torch: ModuleType) -> Any:
        model = torch.nn.Module()
        model.factor_table = torch.nn.Parameter(0.01 * torch.randn(self.rows, self.width))
        model.linear_table = torch.nn.Parameter(0.01 * torch.randn(self.rows, 1))
        model.bias = torch.nn.Parameter(torch.zeros(1))
        return model

    def loss(self, torch: ModuleType, model: Any, indices: Any, clicked: Any) -> Any:
        F = torch.nn.functional
        factors = F.embedding(indices, model.factor_table)
        pairs = 0.5 * (factors.sum(1) ** 2 - (factors**2).sum(1)).sum(1)
        singles = F.embedding(indices, model.linear_table).sum((1, 2))
        return F.binary_cross_entropy_with_logits(model.bias + singles + pairs, clicked)

    def flops(self) -> int:
        # Three operations a factor forwards and three backwards; one each way for a linear term.
        return self.batch * self.fields * (6 * self.width + 2)
