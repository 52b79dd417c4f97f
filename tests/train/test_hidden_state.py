"""State that is in no `state_dict` resumes too: in streams, workers, losses and callbacks."""

import contextlib
import random
import signal

import numpy as np
import pytest

import treadle
from tests.train import job
from treadle import nn, optim
from treadle.train import Callback, Trainer
from treadle.utils.data import DataLoader, IterableDataset, TensorDataset

ROWS, BATCH, EPOCHS = 80, 20, 3  # More rows than a list may have and still be saved item by item.
X = np.random.default_rng(0).normal(size=(ROWS, 3)).astype("f4")
DRAWS = {
    "treadle": lambda: treadle.rand(()).item(),
    "random": lambda: random.gauss() % 1,
    "numpy": lambda: np.random.rand(400)[0],
}


class Buffered(IterableDataset):
    def __init__(self, draw):
        self.draw = draw

    def __iter__(self):
        buffer = []
        for row in X:
            buffer.append(row)
            if len(buffer) > 9:
                yield buffer.pop(int(self.draw() * len(buffer)))
        yield from buffer


class Reshuffled(IterableDataset):
    def __init__(self):
        self.order = list(range(ROWS))

    def __iter__(self):
        random.shuffle(self.order)
        return (X[i] for i in self.order)


class Sampler(Reshuffled):
    def __len__(self):
        return ROWS

    def __iter__(self):
        random.shuffle(self.order)
        return (self.order[int(treadle.randint(ROWS, ()))] for _ in range(ROWS))


class Noisy:
    def __init__(self):
        self.noise, self.level, self.reads = random.Random(0), 1.0, 0

    def __len__(self):
        return ROWS

    def __getitem__(self, index):
        self.reads += 1
        return X[index] + np.float32(self.level * self.noise.random() + self.reads / 100)


class AtEpochStart(Callback):
    def __init__(self, action):
        self.action, self.calls = action, 0

    def on_epoch_start(self, trainer):
        self.calls += 1
        self.action(trainer, self.calls)

    def state_dict(self):
        return {"calls": self.calls}


class Drawing(Callback):
    def __init__(self, draw):
        self.draw = draw

    def on_step_end(self, trainer):
        self.draw()


def plain_loss(model, x):
    return (model(x) - 1).square().mean()


def buffered(name):
    draw = DRAWS[name]
    return lambda _: {"loader": DataLoader(Buffered(draw), BATCH), "callbacks": [Drawing(draw)]}


def stateful_loss(_):
    norm, centre, steps = nn.BatchNorm1d(2), treadle.zeros(2), 0

    def loss(model, x):
        nonlocal steps
        steps += 1
        norm(output := model(x))
        centre.lerp_(output.detach().mean(0), 0.5)
        return (output - centre - norm.running_var.clone() / steps).square().mean()

    return {"loss": loss}


def unfreezing(model):
    def thaw(trainer, calls):
        if calls == 2:
            model[0].requires_grad_(True)
            trainer.optimizer.add_param_group({"params": model[0].parameters(), "lr": 0.01})

    model[0].requires_grad_(False)
    return {"callbacks": [AtEpochStart(thaw)], "parameters": model[2].parameters()}


def annealing(model):
    def anneal(trainer):
        model[1].p *= 0.5
        dataset.level *= 0.5

    return {"loader": DataLoader(dataset := Noisy(), BATCH), "callbacks": [anneal]}


def hooked(model):
    def decay(trainer, calls):
        trainer.optimizer.param_groups[0]["lr"] *= 0.5
        model[2].bias.data.add_(treadle.randn(2))
        rows[:] = X * calls + np.random.rand()

    rows = X.copy()
    return {"loader": DataLoader(rows, BATCH), "callbacks": [AtEpochStart(decay)]}


CASES = {
    **{f"shuffle buffer, {name}": buffered(name) for name in DRAWS},
    "shuffled in place": lambda _: {"loader": DataLoader(Reshuffled(), BATCH)},
    "sampler": lambda _: {"loader": DataLoader(X, BATCH, sampler=Sampler(), collate_fn=np.stack)},
    "persistent workers": lambda _: {
        "loader": DataLoader(Noisy(), BATCH, num_workers=1, persistent_workers=True)
    },
    "stateful loss": stateful_loss,
    "unfreezing": unfreezing,
    "annealing": annealing,
    "hook": hooked,
}


def fit(case, directory=None, stop=0, epochs=EPOCHS, steps=None):
    treadle.manual_seed(0), random.seed(0), np.random.seed(0)
    model = nn.Sequential(nn.Linear(3, 4), nn.Dropout(0.4), nn.Linear(4, 2))
    parts = CASES[case](model)
    optimizer = optim.SGD(parts.get("parameters", model.parameters()), 0.05, momentum=0.5)
    interrupt = job.AtStep(stop, lambda: signal.raise_signal(signal.SIGINT))
    options = {"callbacks": [*parts.get("callbacks", []), interrupt], "directory": directory}
    trainer = Trainer(model, optimizer, parts.get("loss", plain_loss), compile=False, **options)
    loader = parts.get("loader", DataLoader(X, BATCH, shuffle=True))
    with pytest.raises(KeyboardInterrupt) if stop else contextlib.nullcontext():
        trainer.fit(loader, epochs, steps, resume=directory is not None)
    return job.outcome(trainer)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("steps", [None, 5])
def test_a_run_that_is_often_stopped_equals_an_unbroken_one(case, steps, tmp_path):
    fit(case, tmp_path, stop=2, steps=steps)
    fit(case, tmp_path, epochs=1, steps=steps)
    for stop in 7, 8, 11:
        fit(case, tmp_path, stop, steps=steps)
    assert fit(case, tmp_path, steps=steps) == fit(case, steps=steps)


def fit_on(loader, directory, epochs):
    treadle.manual_seed(0), random.seed(0)
    model = nn.Linear(3, 2)
    trainer = Trainer(model, optim.SGD(model.parameters()), plain_loss, directory=directory)
    return trainer.fit(loader, epochs, resume=True).losses


def test_a_stream_that_the_run_has_already_read_is_not_replayed(tmp_path):
    fit_on(loader := DataLoader(Reshuffled(), BATCH), tmp_path / "broken", 2)
    expected = fit_on(DataLoader(Reshuffled(), BATCH), tmp_path / "whole", 4)
    assert fit_on(loader, tmp_path / "broken", 4) == expected


def test_passes_that_change_nothing_are_not_replayed(tmp_path, capsys):
    class Announced(IterableDataset):
        def __iter__(self):
            print("a pass begins")
            return iter(X)

    for epochs in 5, 6:
        capsys.readouterr()
        fit_on(DataLoader(Announced(), BATCH), tmp_path, epochs)
    assert capsys.readouterr().out.count("a pass begins") == 2  # One is for the first batch alone.


def test_constant_data_stays_out_of_the_checkpoint(tmp_path):
    model, table = nn.Linear(3, 2), treadle.randn(100_000)

    def loss(model, batch):
        return plain_loss(model, batch[0]) * table[0]

    trainer = Trainer(model, optim.SGD(model.parameters()), loss, directory=tmp_path, compile=False)
    trainer.fit(DataLoader(TensorDataset(X), BATCH))
    assert (tmp_path / "checkpoint.safetensors").stat().st_size < 100_000
