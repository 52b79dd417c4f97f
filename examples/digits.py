"""Trains a classifier on scikit-learn's 8 x 8 handwritten digits, one native call per step."""

from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import treadle
from treadle import nn, optim
from treadle.nn import functional as F
from treadle.train import Trainer
from treadle.utils.data import DataLoader, TensorDataset

EPOCHS, STEPS_PER_EPOCH, BATCH_SIZE = 10, 500, 64

treadle.manual_seed(0)
pixels, digits = load_digits(return_X_y=True)
images, held_out_images, labels, held_out_labels = train_test_split(
    (pixels / 16).astype("float32"), digits, random_state=0, stratify=digits
)
training = DataLoader(TensorDataset(images, labels), BATCH_SIZE, shuffle=True, drop_last=True)
held_out = DataLoader(TensorDataset(held_out_images, held_out_labels), len(held_out_labels))


def loss(model, batch):
    x, y = batch
    return F.cross_entropy(model(x), y, label_smoothing=0.05)


def accuracy(model, batch):
    x, y = batch
    return (model(x).argmax(dim=1) == y).float().mean()


model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
optimizer = optim.AdamW(model.parameters(), lr=1e-2)
scheduler = optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS)
trainer = Trainer(model, optimizer, loss, scheduler=scheduler, metrics={"accuracy": accuracy})
first, *later = trainer.fit(training, EPOCHS, STEPS_PER_EPOCH, validation=held_out).epochs

speed = STEPS_PER_EPOCH * len(later) / sum(epoch["seconds"] for epoch in later)
print(f"The first epoch, which compiles the step, took {first['seconds']:.1f} s")
print(f"held-out accuracy {later[-1]['accuracy']:.1%}, {speed:,.0f} steps per second")
