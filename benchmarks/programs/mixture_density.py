"""Inverse problems: a network that predicts a mixture of Gaussians."""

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
class MixtureDensity(Program):
    batch: int = 500
    inputs: int = 3
    hidden: int = 45
    components: int = 5

    def data(self, rng: np.random.Generator) -> Batch:
        return normal(rng, self.batch, self.inputs), normal(rng, self.batch, 1)

    def model(self, torch: ModuleType) -> Any:
        return perceptron(
            torch, [self.inputs, self.hidden, self.hidden, 3 * self.components], "SiLU"
        )

    def loss(self, torch: ModuleType, model: Any, x: Any, y: Any) -> Any:
        logits, means, spreads = model(x).chunk(3, dim=1)
        scales = torch.nn.functional.softplus(spreads) + 1e-3
        gaussians = torch.distributions.Normal(means, scales, validate_args=False)
        return -torch.logsumexp(logits.log_softmax(1) + gaussians.log_prob(y), dim=1).mean()
