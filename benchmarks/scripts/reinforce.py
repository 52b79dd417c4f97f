"""REINFORCE on a cart and pole, with one backward pass through each episode's steps."""

import math
import os
import random

import torch
import torch.nn as nn
from torch.distributions import Categorical

STEPS = max(1, round(30_000 * float(os.environ.get("BENCHMARK_SCALE", 1))))
LONGEST, GAMMA = 200, 0.99

random.seed(0)
torch.manual_seed(0)


def push(state, action):
    x, speed, angle, spin = state
    force = ((10 if action else -10) + 0.05 * spin**2 * math.sin(angle)) / 1.1
    turn = (9.8 * math.sin(angle) - math.cos(angle) * force) / (0.667 - math.cos(angle) ** 2 / 22)
    thrust = force - turn * math.cos(angle) / 22
    return [x + 0.02 * speed, speed + 0.02 * thrust, angle + 0.02 * spin, spin + 0.02 * turn]


policy = nn.Sequential(nn.Linear(4, 64), nn.ReLU(), nn.Linear(64, 2), nn.Softmax(dim=-1))
optimizer = torch.optim.Adam(policy.parameters(), lr=5e-3)
lengths = []
while sum(lengths) < STEPS:
    state, log_probs = [random.uniform(-0.05, 0.05) for _ in range(4)], []
    while abs(state[0]) < 2.4 and abs(state[2]) < 0.21 and len(log_probs) < LONGEST:
        choices = Categorical(policy(torch.tensor(state).unsqueeze(0)))
        action = choices.sample()
        log_probs.append(choices.log_prob(action))
        state = push(state, action.item())

    returns, total = [], 0.0
    for _ in log_probs:
        total = 1 + GAMMA * total
        returns.insert(0, total)
    returns = torch.tensor(returns)
    returns = (returns - returns.mean()) / (returns.std() + 1e-8)
    losses = [-log_prob * gain for log_prob, gain in zip(log_probs, returns)]
    optimizer.zero_grad()
    torch.cat(losses).sum().backward()
    optimizer.step()
    lengths.append(len(log_probs))

print(f"{len(lengths)} episodes; the best ten lasted {sum(sorted(lengths)[-10:]) / 10 / LONGEST}")
