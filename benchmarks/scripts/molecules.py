"""A graph network on batches of small graphs, so that the counts of nodes and edges both vary."""

import os
import random

import torch
import torch.nn as nn
import torch.nn.functional as F

EPOCHS = max(1, round(40 * float(os.environ.get("BENCHMARK_SCALE", 1))))
KINDS, WIDTH, BATCH = 6, 32, 16

random.seed(0)
torch.manual_seed(0)


def molecule():
    """A random tree. Its label says whether many bonds join atoms of one kind."""
    atoms = [random.randrange(KINDS) for _ in range(random.randint(6, 24))]
    bonds = [(i, random.randrange(i)) for i in range(1, len(atoms))]
    alike = sum(atoms[i] == atoms[j] for i, j in bonds) / len(bonds)
    edges = torch.tensor(bonds + [(j, i) for i, j in bonds]).t()
    return torch.tensor(atoms), edges, int(alike > 1 / KINDS)


def collate(graphs):
    atoms, edges, labels = zip(*graphs)
    sizes = torch.tensor([len(x) for x in atoms])
    starts = (sizes.cumsum(0) - sizes).tolist()
    edges = torch.cat([pairs + start for pairs, start in zip(edges, starts)], dim=1)
    owners = torch.arange(len(graphs)).repeat_interleave(sizes)
    return torch.cat(atoms), edges, owners, sizes, torch.tensor(labels)


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.kinds = nn.Embedding(KINDS, WIDTH)
        self.messages = nn.ModuleList(nn.Linear(2 * WIDTH, WIDTH) for _ in range(2))
        self.norms = nn.ModuleList(nn.BatchNorm1d(WIDTH) for _ in range(2))
        self.head = nn.Linear(WIDTH, 2)

    def forward(self, atoms, edges, owners, sizes):
        x = self.kinds(atoms)
        source, target = edges
        for message, norm in zip(self.messages, self.norms):
            sent = F.relu(message(torch.cat([x[source], x[target]], dim=1)))
            x = x + norm(torch.zeros_like(x).index_add_(0, target, sent))
        pooled = x.new_zeros(len(sizes), WIDTH).index_add_(0, owners, x) / sizes.unsqueeze(1)
        return self.head(pooled)


graphs = [molecule() for _ in range(2000)]
training, held_out = graphs[:1600], graphs[1600:]
model = Network()
optimizer = torch.optim.Adam(model.parameters(), lr=2e-3)
for _ in range(EPOCHS):
    random.shuffle(training)
    for start in range(0, len(training), BATCH):
        *batch, labels = collate(training[start : start + BATCH])
        loss = F.cross_entropy(model(*batch), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

model.eval()
with torch.no_grad():
    *batch, labels = collate(held_out)
    print(f"accuracy {(model(*batch).argmax(1) == labels).float().mean():.4f}")
