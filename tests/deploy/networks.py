"""Small networks of each kind, each with a function that makes its arguments for some rows."""

import treadle
from treadle import nn, optim
from treadle.nn import functional as F


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(5, 12, batch_first=True)
        self.head = nn.Linear(12, 3)

    def forward(self, x):
        states, (_, cell) = self.lstm(x)
        return self.head(states[:, -1]), cell[0]


class Sparse(nn.Module):
    def __init__(self):
        super().__init__()
        self.bag = nn.EmbeddingBag(50, 24, mode="sum", padding_idx=0)
        self.head = nn.Linear(25, 2)

    def forward(self, features, extra):
        return self.head(treadle.cat([self.bag(features).clamp(0, 1), extra], dim=1))


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(11, 16), nn.Parameter(treadle.randn(9, 16))
        self.layer = nn.TransformerEncoderLayer(16, 2, 24, activation="gelu", batch_first=True)
        self.head = nn.Linear(16, 11)

    def forward(self, tokens):
        x = self.tokens(tokens) + self.positions[: tokens.shape[1]]
        mask = treadle.ones(6, 6, dtype=treadle.bool).triu(1)
        return self.head(self.layer(x, mask)).log_softmax(-1)


def dense():
    model = nn.Sequential(
        nn.Linear(7, 33), nn.Tanh(), nn.Dropout(), nn.Linear(33, 5), nn.Softmax(1)
    )
    return model, lambda rows: (treadle.randn(rows, 7),)


def convolutional():
    model = nn.Sequential(
        nn.Conv2d(2, 6, 3, padding=1),
        nn.BatchNorm2d(6),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(54, 4),
    )
    model(treadle.randn(8, 2, 6, 6))  # So that the running statistics are not the first ones.
    return model, lambda rows: (treadle.randn(rows, 2, 6, 6),)


def recurrent():
    return Recurrent(), lambda rows: (treadle.randn(rows, 4, 5),)


def sparse():
    return Sparse(), lambda rows: (treadle.randint(50, (rows, 8)), treadle.randn(rows, 1))


def transformer():
    return Transformer(), lambda rows: (treadle.randint(11, (rows, 6)),)


NETWORKS = [dense, convolutional, recurrent, sparse, transformer]


def training_step():
    """It has state of every kind: weights, moments, a count, running statistics, a generator."""
    layers = nn.Embedding(300, 20), nn.Flatten(), nn.BatchNorm1d(60), nn.Dropout(0.2)
    model = nn.Sequential(*layers, nn.Linear(60, 3))
    optimizer = optim.AdamW(model.parameters(), lr=0.05)

    def step(x, y):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        return loss

    return step, lambda: (treadle.randint(9, (8, 3)), treadle.randint(3, (8,)))
