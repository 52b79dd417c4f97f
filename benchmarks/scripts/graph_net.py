"""A graph convolutional network that labels nodes, with boolean masks for the splits."""

import os

import numpy as np
import torch
import torch.nn as nn
import torch.nn.functional as F

EPOCHS = max(1, round(800 * float(os.environ.get("BENCHMARK_SCALE", 1))))
NODES, FEATURES, CLASSES, EDGES = 2500, 100, 6, 6000

torch.manual_seed(0)
rng = np.random.default_rng(0)
labels = rng.integers(CLASSES, size=NODES)
pairs = rng.integers(NODES, size=(2, 10 * EDGES))
pairs = pairs[:, (labels[pairs[0]] == labels[pairs[1]]) | (rng.random(10 * EDGES) < 0.05)]
pairs = pairs[:, :EDGES]
loops = np.tile(np.arange(NODES), (2, 1))
features = 0.15 * rng.normal(size=(CLASSES, FEATURES))[labels] + rng.normal(size=(NODES, FEATURES))

x, y = torch.tensor(features, dtype=torch.float), torch.tensor(labels)
edge_index = torch.tensor(np.hstack([pairs, pairs[::-1], loops]))
split = torch.tensor(rng.random(NODES))
train_mask, val_mask, test_mask = split < 0.2, (split >= 0.2) & (split < 0.5), split >= 0.5


class GraphConvolution(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.linear = nn.Linear(inputs, outputs, bias=False)
        self.bias = nn.Parameter(torch.zeros(outputs))

    def forward(self, x, edge_index):
        row, col = edge_index
        degree = torch.zeros(x.size(0)).scatter_add_(0, col, torch.ones(col.size(0)))
        norm = degree[row].pow(-0.5) * degree[col].pow(-0.5)
        x = self.linear(x)
        return torch.zeros_like(x).index_add_(0, col, x[row] * norm.view(-1, 1)) + self.bias


class GCN(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1 = GraphConvolution(FEATURES, 32)
        self.conv2 = GraphConvolution(32, CLASSES)

    def forward(self, x, edge_index):
        x = F.dropout(F.relu(self.conv1(x, edge_index)), p=0.5, training=self.training)
        return F.log_softmax(self.conv2(x, edge_index), dim=1)


model = GCN()
optimizer = torch.optim.Adam(model.parameters(), lr=0.01, weight_decay=5e-4)


def train():
    model.train()
    optimizer.zero_grad()
    loss = F.nll_loss(model(x, edge_index)[train_mask], y[train_mask])
    loss.backward()
    optimizer.step()
    return float(loss.detach())


@torch.no_grad()
def test():
    model.eval()
    prediction = model(x, edge_index).argmax(dim=1)
    return [int((prediction[m] == y[m]).sum()) / int(m.sum()) for m in (val_mask, test_mask)]


best_val = final_test = 0
for epoch in range(EPOCHS):
    loss = train()
    val_accuracy, test_accuracy = test()
    if val_accuracy > best_val:
        best_val, final_test = val_accuracy, test_accuracy
    if epoch % 100 == 0:
        print(f"epoch {epoch}: loss {loss:.4f} val {val_accuracy:.3f} test {test_accuracy:.3f}")

print(f"accuracy {final_test:.4f}")
