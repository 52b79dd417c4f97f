"""Trains a 784-128-10 network on Fashion-MNIST."""

import argparse
import gzip
from pathlib import Path

import numpy as np

import treadle
from treadle import nn, optim
from treadle.nn import functional as F

BATCH_SIZE = 128

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument(
    "folder",
    nargs="?",
    type=Path,
    default="/usr/share/datasets/fashion-mnist",
    help="holds the four idx files, gzipped or not (default: Debian's dataset-fashion-mnist)",
)
parser.add_argument("--epochs", type=int, default=5)
args = parser.parse_args()


def read_idx(name):
    """An idx file: four bytes that end with the number of axes, their sizes, then the values."""
    path = args.folder / name
    if path.exists():
        raw = path.read_bytes()
    elif path.with_suffix(".gz").exists():
        raw = gzip.decompress(path.with_suffix(".gz").read_bytes())
    else:
        parser.error(f"found neither {path} nor {path}.gz")
    shape = np.frombuffer(raw, ">u4", count=raw[3], offset=4)
    return treadle.tensor(np.frombuffer(raw, np.uint8, offset=4 + shape.nbytes).reshape(shape))


images, labels = read_idx("train-images-idx3-ubyte"), read_idx("train-labels-idx1-ubyte")
test_images, test_labels = read_idx("t10k-images-idx3-ubyte"), read_idx("t10k-labels-idx1-ubyte")

treadle.manual_seed(0)
model = nn.Sequential(nn.Flatten(), nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))
optimizer = optim.AdamW(model.parameters())
scheduler = optim.lr_scheduler.OneCycleLR(
    optimizer, max_lr=5e-3, epochs=args.epochs, steps_per_epoch=len(images) // BATCH_SIZE
)


def predict(pixels):
    """The images stay bytes in memory, and become floats inside the compiled step."""
    return model(pixels / 255 - 0.3)


@treadle.compile
def step(x, y):
    optimizer.zero_grad()
    F.cross_entropy(predict(x), y.long()).backward()
    optimizer.step()


@treadle.compile
def accuracy(x, y):
    return (predict(x).argmax(dim=1) == y).float().mean()


for epoch in range(1, args.epochs + 1):
    order = treadle.randperm(len(images))
    for rows in order.unfold(0, BATCH_SIZE, BATCH_SIZE):
        step(images[rows], labels[rows])
        scheduler.step()  # The new rate is an input of the step, so nothing recompiles.
    print(f"epoch {epoch}  test accuracy {accuracy(test_images, test_labels).item():.1%}")
