"""Reinforcement learning: an actor and a critic under PPO's clipped objective."""

import math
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
class Ppo(Program):
    batch: int = 250
    observations: int = 17
    hidden: int = 70
    actions: int = 6

    max_gradient_norm = 0.5

    def data(self, rng: np.random.Generator) -> Batch:
        states = normal(rng, self.batch, self.observations)
        actions = rng.integers(self.actions, size=self.batch)
        old_log_probability = 0.2 * normal(rng, self.batch) - math.log(self.actions)
        advantages, returns = normal(rng, 2, self.batch)
        return states, actions, old_log_probability, advantages, returns

    def model(self, torch: ModuleType) -> Any:
        trunk = [self.observations, self.hidden, self.hidden]
        model = torch.nn.Module()
        model.actor = perceptron(torch, [*trunk, self.actions], "Tanh")
        model.critic = perceptron(torch, [*trunk, 1], "Tanh")
        return model

    def loss(
        self,
        torch: ModuleType,
        model: Any,
        states: Any,
        actions: Any,
        old_log_probability: Any,
        advantages: Any,
        returns: Any,
    ) -> Any:
        policy = torch.distributions.Categorical(logits=model.actor(states), validate_args=False)
        ratio = (policy.log_prob(actions) - old_log_probability).exp()
        advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
        gain = torch.min(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages).mean()
        value_error = torch.nn.functional.mse_loss(model.critic(states).squeeze(1), returns)
        return 0.5 * value_error - gain - 0.01 * policy.entropy().mean()
