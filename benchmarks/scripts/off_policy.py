"""Double deep Q-learning from a replay buffer, on a NumPy puck that must stop at a goal."""

import os
import random
from collections import deque

import numpy as np
import torch
import torch.nn as nn
import torch.nn.functional as F

EPISODES = max(3, round(130 * float(os.environ.get("BENCHMARK_SCALE", 1))))
BATCH_SIZE, GAMMA, TAU = 64, 0.95, 0.02
PUSHES = np.array([[0, 0], [1, 0], [-1, 0], [0, 1], [0, -1]])

random.seed(0)
np.random.seed(0)
torch.manual_seed(0)


class Puck:
    def reset(self):
        self.position, self.velocity, self.time = np.random.uniform(-1, 1, 2), np.zeros(2), 0
        return np.concatenate([self.position, self.velocity])

    def step(self, action):
        self.velocity = 0.8 * self.velocity + 0.2 * PUSHES[action]
        self.position = np.clip(self.position + 0.2 * self.velocity, -2, 2)
        self.time += 1
        reward = np.exp(-2 * np.linalg.norm(self.position))
        return np.concatenate([self.position, self.velocity]), reward, self.time == 50


class QNetwork(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc1 = nn.Linear(4, 96)
        self.fc2 = nn.Linear(96, 96)
        self.fc3 = nn.Linear(96, 5)

    def forward(self, x):
        return self.fc3(F.relu(self.fc2(F.relu(self.fc1(x)))))


class Agent:
    def __init__(self):
        self.online, self.target = QNetwork(), QNetwork()
        self.target.load_state_dict(self.online.state_dict())
        self.optimizer = torch.optim.Adam(self.online.parameters(), lr=1e-3)
        self.memory = deque(maxlen=10000)
        self.epsilon = 1.0
        self.losses = []

    def act(self, state):
        if random.random() < self.epsilon:
            return random.randrange(5)
        with torch.no_grad():
            return self.online(torch.from_numpy(state).float().unsqueeze(0)).argmax().item()

    def learn(self):
        if len(self.memory) < BATCH_SIZE:
            return
        states, actions, rewards, next_states, dones = zip(*random.sample(self.memory, BATCH_SIZE))
        states = torch.FloatTensor(np.array(states))
        actions = torch.LongTensor(actions).unsqueeze(1)
        rewards = torch.FloatTensor(rewards).unsqueeze(1)
        next_states = torch.FloatTensor(np.array(next_states))
        dones = torch.FloatTensor(dones).unsqueeze(1)

        with torch.no_grad():
            best = self.online(next_states).argmax(1, keepdim=True)
            expected = rewards + GAMMA * self.target(next_states).gather(1, best) * (1 - dones)
        loss = F.smooth_l1_loss(self.online(states).gather(1, actions), expected)
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        self.losses.append(loss.item())

        for target, online in zip(self.target.parameters(), self.online.parameters()):
            target.data.copy_(TAU * online.data + (1.0 - TAU) * target.data)
        self.epsilon = max(0.05, self.epsilon * 0.998)


env, agent, history = Puck(), Agent(), []
for episode in range(EPISODES):
    state, done, rewards = env.reset(), False, []
    while not done:
        action = agent.act(state)
        next_state, reward, done = env.step(action)
        agent.memory.append((state, action, reward, next_state, done))
        agent.learn()
        state = next_state
        rewards.append(reward)
    history.append(np.mean(rewards))
    if episode % 20 == 19:
        print(f"episode {episode}: reward {history[-1]:.3f} loss {np.mean(agent.losses[-50:]):.4f}")

print(f"reward {np.mean(history[-30:]):.4f}")
