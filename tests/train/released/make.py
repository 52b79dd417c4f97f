"""Wrote the files beside it, when run on release 0.1.0. Later releases must read them unchanged."""

import collections
import contextlib
import random
import signal
from pathlib import Path

import numpy as np

import treadle
from treadle import nn, optim
from treadle.train import Callback, EarlyStopping, Trainer
from treadle.utils.data import DataLoader

FOLDER = Path(__file__).parent
X = np.sin(np.arange(72, dtype="f4") ** 2).reshape(24, 3)


class Noisy:
    """It holds two generators of one kind, whose saved states only their order tells apart."""

    def __init__(self):
        self.scales, self.shift = [np.random.default_rng(1)], np.random.default_rng(2)

    def __len__(self):
        return len(X)

    def __getitem__(self, index):
        return X[index] * self.scales[0].random() + self.shift.random()


class Interrupt(Callback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, trainer):
        if len(trainer.history.losses) == self.step:
            signal.raise_signal(signal.SIGINT)


def loss(model, x):
    return (model(x) - x[:, :1]).square().mean()


def fit(directory, stop=0):
    treadle.manual_seed(0), random.seed(0), np.random.seed(0)
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(0.2), nn.Linear(4, 1))
    optimizer = optim.RMSprop(model.parameters(), 0.02, eps=1e-3)
    scheduler = optim.lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 2, 2)
    options = {"callbacks": [EarlyStopping(9), Interrupt(stop)], "scheduler_interval": "step"}
    trainer = Trainer(model, optimizer, loss, scheduler=scheduler, directory=directory, **options)
    loader = DataLoader(Noisy(), 6, shuffle=True)
    return trainer.fit(loader, 3, validation=[X], resume=directory is not None)


def values():
    return {
        "weights": collections.OrderedDict(w=nn.Parameter(treadle.tensor([[1.5, -2]]))),
        "tensors": [treadle.tensor([True]), treadle.arange(3), treadle.ones(()).double()],
        "array": np.arange(4, dtype="i2"),
        "plain": (None, 1, 2.5, "é", b"\x00", {3}, {4: treadle.float32}),
    }


if __name__ == "__main__":
    treadle.save(values(), FOLDER / "saved.safetensors")
    treadle.save(fit(None).losses, FOLDER / "losses.safetensors")
    with contextlib.suppress(KeyboardInterrupt):
        fit(FOLDER, stop=6)
    (FOLDER / "log.csv").unlink()
