"""A grid search over small regressors, each scored by cross-validation."""

import itertools
import os

import numpy as np
import torch
import torch.nn as nn

EPOCHS = max(1, round(24 * float(os.environ.get("BENCHMARK_SCALE", 1))))
FOLDS, BATCH_SIZE = 4, 64
GRID = {"hidden": [32, 64], "dropout": [0.0, 0.2], "lr": [3e-3, 1e-2]}

torch.manual_seed(0)
rng = np.random.default_rng(0)
X = rng.uniform(size=(1402, 10))
y = 10 * np.sin(np.pi * X[:, 0] * X[:, 1]) + 20 * (X[:, 2] - 0.5) ** 2 + 10 * X[:, 3] + 5 * X[:, 4]
y = (y + rng.normal(size=len(y)) - y.mean()) / y.std()
folds = np.array_split(rng.permutation(len(X)), FOLDS)


def fit_and_score(train, val, hidden, dropout, lr):
    X_train, X_val = (torch.tensor(X[rows], dtype=torch.float32) for rows in (train, val))
    y_train, y_val = (torch.tensor(y[rows], dtype=torch.float32) for rows in (train, val))
    mean, std = X_train.mean(0), X_train.std(0)
    X_train, X_val = (X_train - mean) / std, (X_val - mean) / std

    model = nn.Sequential(
        nn.Linear(10, hidden),
        nn.ReLU(),
        nn.Dropout(dropout),
        nn.Linear(hidden, hidden),
        nn.ReLU(),
        nn.Linear(hidden, 1),
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=lr)
    loss_fn = nn.MSELoss()
    best = float("inf")
    for _ in range(EPOCHS):
        model.train()
        for batch in torch.randperm(len(X_train)).split(BATCH_SIZE):
            loss = loss_fn(model(X_train[batch]).squeeze(1), y_train[batch])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        model.eval()
        with torch.no_grad():
            best = min(best, loss_fn(model(X_val).squeeze(1), y_val).sqrt().item())
    return best


results = []
for values in itertools.product(*GRID.values()):
    settings = dict(zip(GRID, values))
    scores = [
        fit_and_score(np.concatenate(folds[:k] + folds[k + 1 :]), folds[k], **settings)
        for k in range(FOLDS)
    ]
    results.append(np.mean(scores))
    print(f"{settings}: {np.mean(scores):.4f} +- {np.std(scores):.4f}")

print(f"best error {min(results):.4f}")
