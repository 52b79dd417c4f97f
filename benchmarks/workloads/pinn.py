"""A physics-informed network: its loss holds second derivatives of its output."""

import math
from dataclasses import dataclass
from itertools import pairwise
from types import ModuleType
from typing import Any

import numpy as np

from benchmarks.workload import (
    Batch,
    Workload,
    perceptron,
    training_flops,
    uniform,
)

VISCOSITY = 0.01 / math.pi


@dataclass
class Pinn(Workload):
    """The squared residual of Burgers' equation, at random points of space and time."""

    batch: int = 1024
    hidden: int = 32
    depth: int = 4

    target = 6

    @property
    def widths(self) -> list[int]:
        return [2, *[self.hidden] * self.depth, 1]

    def data(self, rng: np.random.Generator) -> Batch:
        return 2 * uniform(rng, self.batch, 1) - 1, uniform(rng, self.batch, 1)

    def model(self, torch: ModuleType) -> Any:
        return perceptron(torch, self.widths, "Tanh")

    def loss(self, torch: ModuleType, model: Any, x: Any, t: Any) -> Any:
        x, t = x.detach().requires_grad_(), t.detach().requires_grad_()
        u = model(torch.cat([x, t], dim=1))
        u_x, u_t = torch.autograd.grad(u.sum(), (x, t), create_graph=True)
        (u_xx,) = torch.autograd.grad(u_x.sum(), x, create_graph=True)
        return ((u_t + u * u_x - VISCOSITY * u_xx) ** 2).mean()

    def flops(self) -> int:
        # Each layer carries u and three of its derivatives.
        return training_flops(4 * self.batch, [a * b for a, b in pairwise(self.widths)])
