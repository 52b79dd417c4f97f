"""Matrix factorisation from clicks, with sampled negatives, ranked against every item."""

import os

import numpy as np
import torch
import torch.nn as nn
import torch.nn.functional as F

EPOCHS = max(1, round(30 * float(os.environ.get("BENCHMARK_SCALE", 1))))
USERS, ITEMS, CLICKS, BATCH_SIZE = 3000, 1500, 25, 512

torch.manual_seed(0)
rng = np.random.default_rng(0)
taste = rng.normal(size=(USERS, 6)) @ rng.normal(size=(6, ITEMS)) + rng.gumbel(size=(USERS, ITEMS))
clicked = rng.permuted(np.argpartition(-taste, CLICKS, axis=1)[:, :CLICKS], axis=1)
held_out, seen = torch.from_numpy(clicked[:, 0]), torch.from_numpy(clicked[:, 1:])
users = torch.arange(USERS).repeat_interleave(CLICKS - 1)
items = seen.reshape(-1)


class Factorisation(nn.Module):
    def __init__(self, factors=32):
        super().__init__()
        self.user = nn.Embedding(USERS, factors)
        self.item = nn.Embedding(ITEMS, factors)
        self.bias = nn.Embedding(ITEMS, 1)
        nn.init.normal_(self.user.weight, std=0.05)
        nn.init.normal_(self.item.weight, std=0.05)
        self.bias.weight.data.zero_()

    def forward(self, user, item):
        return (self.user(user) * self.item(item)).sum(dim=1) + self.bias(item).squeeze()


def hit_rate(k=20):
    hits = 0
    with torch.no_grad():
        for batch in torch.arange(USERS).split(500):
            scores = model.user(batch) @ model.item.weight.t() + model.bias.weight.t()
            scores.scatter_(1, seen[batch], float("-inf"))
            top = torch.topk(scores, k, dim=1).indices
            hits += (top == held_out[batch].unsqueeze(1)).any(dim=1).sum().item()
    return hits / USERS


model = Factorisation()
optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
for epoch in range(EPOCHS):
    permutation = torch.randperm(len(users))
    losses = []
    for i in range(0, len(users), BATCH_SIZE):
        batch = permutation[i : i + BATCH_SIZE]
        user, positive = users[batch], items[batch]
        negative = torch.randint(0, ITEMS, (len(batch),))
        loss = -F.logsigmoid(model(user, positive) - model(user, negative)).mean()
        loss += 1e-3 * (model.user(user).norm(2).pow(2) / len(batch))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    if epoch % 5 == 0:
        print(f"epoch {epoch}: loss {np.mean(losses):.4f} hit rate {hit_rate():.3f}")

print(f"hit rate {hit_rate():.4f}")
