"""Recommendation: matrix factorisation with a bias for each user and each film."""

from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy as np

from benchmarks.workload import (
    Batch,
    Program,
    skewed_indices,
    uniform,
)


@dataclass
class Ratings(Program):
    batch: int = 1000
    users: int = 943
    films: int = 1682
    rank: int = 20

    def data(self, rng: np.random.Generator) -> Batch:
        users = rng.integers(self.users, size=self.batch)
        return users, skewed_indices(rng, self.films, self.batch), 1 + 4 * uniform(rng, self.batch)

    def model(self, torch: ModuleType) -> Any:
        nn = torch.nn
        model = nn.Module()
        model.users = nn.Embedding(self.users, self.rank)
        model.films = nn.Embedding(self.films, self.rank)
        model.user_bias = nn.Parameter(torch.zeros(self.users))
        model.film_bias = nn.Parameter(torch.zeros(self.films))
        return model

    def loss(self, torch: ModuleType, model: Any, users: Any, films: Any, stars: Any) -> Any:
        tastes, traits = model.users(users), model.films(films)
        predicted = 3 + model.user_bias[users] + model.film_bias[films] + (tastes * traits).sum(1)
        penalty = tastes.pow(2).mean() + traits.pow(2).mean()
        return torch.nn.functional.mse_loss(predicted, stars) + 0.05 * penalty
