"""A small run with every kind of state. As a script: `job.py DIRECTORY [NAME=VALUE ...]`."""

import ast
import sys

import treadle
from treadle import nn, optim
from treadle.nn import functional as F
from treadle.train import Callback, Trainer
from treadle.utils.data import DataLoader, TensorDataset, random_split


def loss(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def accuracy(model, batch):
    return (model(batch[0]).argmax(1) == batch[1]).float().mean()


class AtStep(Callback):
    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_step_end(self, trainer):
        if len(trainer.history.losses) == self.step:
            self.action()


def build(directory=None, *, lr=0.02, noisy=True, rows=(64, 16), **options):
    """A trainer, and the loaders to fit it on. A `noisy` model depends on how a batch is split."""
    treadle.manual_seed(0)
    x = treadle.randn(sum(rows), 5)
    parts = random_split(TensorDataset(x, (x[:, 0] > x[:, 1]).long()), rows)
    noise = [nn.BatchNorm1d(12), nn.Dropout(0.2)] if noisy else []
    model = nn.Sequential(nn.Linear(5, 12), *noise, nn.Tanh(), nn.Linear(12, 2))
    optimizer = optim.SGD(model.parameters(), lr, momentum=0.9)
    options = {
        "scheduler": optim.lr_scheduler.CosineAnnealingLR(optimizer, 500),
        "scheduler_interval": "step",
        "metrics": {"accuracy": accuracy},
        "max_grad_norm": 0.5,
        **options,
    }
    trainer = Trainer(model, optimizer, loss, directory=directory, **options)
    return trainer, DataLoader(parts[0], 16, shuffle=True), DataLoader(parts[1], 16)


def outcome(trainer):
    weights = {name: x.tolist() for name, x in trainer.model.state_dict().items()}
    epochs = [{**record, "seconds": 0} for record in trainer.history.epochs]
    return {"weights": weights, "losses": trainer.history.losses, "epochs": epochs}


if __name__ == "__main__":
    given = {k: ast.literal_eval(v) for k, v in (word.split("=") for word in sys.argv[2:])}
    epochs = given.pop("epochs")
    trainer, loader, validation = build(sys.argv[1], **given)
    trainer.fit(loader, epochs, validation=validation, resume=True)
    treadle.save(outcome(trainer), f"{sys.argv[1]}/outcome{trainer.rank}")
