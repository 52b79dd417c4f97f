"""A classifier on a table, with a loader, running metrics, validation and a schedule."""

import copy
import os

import numpy as np
import torch
import torch.nn as nn
from torch.utils.data import DataLoader, TensorDataset, random_split

EPOCHS = max(1, round(30 * float(os.environ.get("BENCHMARK_SCALE", 1))))

torch.manual_seed(0)
rng = np.random.default_rng(0)
features = rng.normal(size=(15000, 40))
scores = np.tanh(features @ rng.normal(size=(40, 12)) / 5) @ rng.normal(size=(12, 5))
labels = (scores + 0.2 * rng.normal(size=scores.shape)).argmax(1)

dataset = TensorDataset(torch.tensor(features, dtype=torch.float32), torch.tensor(labels))
train_set, val_set = random_split(dataset, [12000, 3000])
train_loader = DataLoader(train_set, batch_size=64, shuffle=True)
val_loader = DataLoader(val_set, batch_size=256)

device = torch.device("cpu")
model = nn.Sequential(
    nn.Linear(40, 128),
    nn.BatchNorm1d(128),
    nn.ReLU(),
    nn.Dropout(0.1),
    nn.Linear(128, 64),
    nn.ReLU(),
    nn.Linear(64, 5),
).to(device)
criterion = nn.CrossEntropyLoss()
optimizer = torch.optim.Adam(model.parameters(), lr=2e-3, weight_decay=1e-4)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=EPOCHS)


def train_one_epoch():
    model.train()
    running_loss, correct, total = 0.0, 0, 0
    for inputs, targets in train_loader:
        inputs, targets = inputs.to(device), targets.to(device)
        optimizer.zero_grad()
        outputs = model(inputs)
        loss = criterion(outputs, targets)
        loss.backward()
        optimizer.step()
        running_loss += loss.item() * inputs.size(0)
        _, predicted = torch.max(outputs, 1)
        correct += (predicted == targets).sum().item()
        total += targets.size(0)
    return running_loss / total, correct / total


@torch.no_grad()
def evaluate():
    model.eval()
    predictions, truth = [], []
    for inputs, targets in val_loader:
        predictions.append(model(inputs.to(device)).argmax(dim=1).cpu())
        truth.append(targets)
    return (torch.cat(predictions) == torch.cat(truth)).float().mean().item()


best_accuracy, best_state = 0.0, None
for epoch in range(EPOCHS):
    train_loss, train_accuracy = train_one_epoch()
    val_accuracy = evaluate()
    scheduler.step()
    if val_accuracy > best_accuracy:
        best_accuracy, best_state = val_accuracy, copy.deepcopy(model.state_dict())
    print(f"epoch {epoch}: loss {train_loss:.4f} train {train_accuracy:.3f} val {val_accuracy:.3f}")

model.load_state_dict(best_state)
print(f"accuracy {evaluate():.4f}")
