"""Trains a classifier on scikit-learn's 8 x 8 handwritten digits, one native call per step."""

import time

from rich.progress import track
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import treadle
from treadle import nn, optim
from treadle.nn import functional as F

EPOCHS, BATCH_SIZE = 100, 64

treadle.manual_seed(0)
pixels, digits = load_digits(return_X_y=True)
parts = train_test_split((pixels / 16).astype("float32"), digits, random_state=0, stratify=digits)
images, held_out_images, labels, held_out_labels = map(treadle.tensor, parts)

model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
optimizer = optim.AdamW(model.parameters(), lr=1e-2)
scheduler = optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS)


@treadle.compile  # Without this line the same code runs eagerly, with the same results.
def step(x, y):
    optimizer.zero_grad()
    loss = F.cross_entropy(model(x), y, label_smoothing=0.05)
    loss.backward()
    optimizer.step()
    return loss.detach()


def train_epoch():
    """The loss of each step."""
    order = treadle.randperm(len(images))
    batches = zip(images[order].split(BATCH_SIZE), labels[order].split(BATCH_SIZE))
    losses = [step(x, y).item() for x, y in batches]
    scheduler.step()
    return losses


start = time.perf_counter()
train_epoch()
print(f"The first epoch, which compiles the step, took {time.perf_counter() - start:.1f} s")

steps, start = 0, time.perf_counter()
for epoch in track(range(2, EPOCHS + 1), description="Training", transient=True):
    losses = train_epoch()
    steps += len(losses)
    if epoch % 20 == 0:
        print(f"epoch {epoch:3}  loss {sum(losses) / len(losses):.4f}")
seconds = time.perf_counter() - start

with treadle.no_grad():
    accuracy = (model(held_out_images).argmax(dim=1) == held_out_labels).float().mean().item()
print(f"held-out accuracy {accuracy:.1%}, {steps / seconds:,.0f} steps per second")
