"""Proximal policy optimisation, with rollouts from NumPy pucks that must stop at a goal."""

import os

import numpy as np
import torch
import torch.nn as nn
from torch.distributions import Categorical

UPDATES = max(1, round(90 * float(os.environ.get("BENCHMARK_SCALE", 1))))
ENVS, STEPS, MINIBATCH, EPISODE = 8, 100, 200, 50
GAMMA, LAMBDA, CLIP = 0.97, 0.95, 0.2
PUSHES = np.array([[0, 0], [1, 0], [-1, 0], [0, 1], [0, -1]])

torch.manual_seed(0)
rng = np.random.default_rng(0)


class Pucks:
    def reset(self):
        self.position = rng.uniform(-1, 1, (ENVS, 2))
        self.velocity = np.zeros((ENVS, 2))
        self.time = 0
        return np.hstack([self.position, self.velocity])

    def step(self, action):
        self.velocity = 0.8 * self.velocity + 0.2 * PUSHES[action]
        self.position = np.clip(self.position + 0.2 * self.velocity, -2, 2)
        self.time += 1
        reward = np.exp(-2 * np.linalg.norm(self.position, axis=1))
        done = self.time == EPISODE
        observation = self.reset() if done else np.hstack([self.position, self.velocity])
        return observation, reward, np.full(ENVS, done)


class ActorCritic(nn.Module):
    def __init__(self):
        super().__init__()
        self.actor = nn.Sequential(
            nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 5)
        )
        self.critic = nn.Sequential(
            nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 1)
        )

    def forward(self, x):
        return Categorical(logits=self.actor(x)), self.critic(x).squeeze(-1)


env, model = Pucks(), ActorCritic()
optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
state = torch.FloatTensor(env.reset())
history = []

for update in range(UPDATES):
    states, actions, log_probs, values, rewards, masks = [], [], [], [], [], []
    for _ in range(STEPS):
        with torch.no_grad():
            dist, value = model(state)
            action = dist.sample()
            log_probs.append(dist.log_prob(action))
        observation, reward, done = env.step(action.numpy())
        states.append(state)
        actions.append(action)
        values.append(value)
        rewards.append(torch.tensor(reward, dtype=torch.float32))
        masks.append(torch.tensor(1.0 - done, dtype=torch.float32))
        state = torch.FloatTensor(observation)
    history.append(torch.stack(rewards).mean().item())

    with torch.no_grad():
        next_value = model(state)[1]
    gae, advantages = 0, []
    for t in reversed(range(STEPS)):
        delta = rewards[t] + GAMMA * next_value * masks[t] - values[t]
        gae = delta + GAMMA * LAMBDA * masks[t] * gae
        advantages.insert(0, gae)
        next_value = values[t]

    states, actions, log_probs = torch.cat(states), torch.cat(actions), torch.cat(log_probs)
    advantages = torch.cat(advantages)
    returns = advantages + torch.cat(values)
    advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)

    for _ in range(6):
        order = torch.randperm(len(states))
        for start in range(0, len(states), MINIBATCH):
            index = order[start : start + MINIBATCH]
            dist, value = model(states[index])
            ratio = (dist.log_prob(actions[index]) - log_probs[index]).exp()
            surrogate = ratio * advantages[index]
            clipped = torch.clamp(ratio, 1 - CLIP, 1 + CLIP) * advantages[index]
            value_loss = (returns[index] - value).pow(2).mean()
            loss = -torch.min(surrogate, clipped).mean() + 0.1 * value_loss
            loss = loss - 0.01 * dist.entropy().mean()
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
    if update % 10 == 0:
        print(f"update {update}: reward {history[-1]:.3f} value loss {value_loss.item():.3f}")

print(f"reward {np.mean(history[-10:]):.4f}")
