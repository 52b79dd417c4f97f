"""Reinforcement learning: a duelling network under double Q-learning."""

from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy as np

from benchmarks.workload import Batch, Program, coin_flips, normal, perceptron


@dataclass
class Dqn(Program):
    batch: int = 100
    observations: int = 11
    hidden: int = 120
    actions: int = 5

    def data(self, rng: np.random.Generator) -> Batch:
        states, following = normal(rng, 2, self.batch, self.observations)
        actions = rng.integers(self.actions, size=(self.batch, 1))
        return states, actions, normal(rng, self.batch), following, coin_flips(rng, self.batch)

    def model(self, torch: ModuleType) -> Any:
        widths = [self.observations, self.hidden, self.hidden, 1 + self.actions]
        model = torch.nn.Module()
        model.online, model.target = perceptron(torch, widths), perceptron(torch, widths)
        return model

    def loss(
        self,
        torch: ModuleType,
        model: Any,
        states: Any,
        actions: Any,
        rewards: Any,
        following: Any,
        ends: Any,
    ) -> Any:
        def values(network: Any, x: Any) -> Any:
            value, advantages = network(x).split([1, self.actions], dim=1)
            return value + advantages - advantages.mean(dim=1, keepdim=True)

        with torch.no_grad():
            best = values(model.online, following).argmax(dim=1, keepdim=True)
            later = values(model.target, following).gather(1, best).squeeze(1)
        taken = values(model.online, states).gather(1, actions).squeeze(1)
        return torch.nn.functional.smooth_l1_loss(taken, rewards + 0.99 * (1 - ends) * later)
