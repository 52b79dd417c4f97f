"""A checkpoint of other data or another model is refused, and any other is not."""

import numpy as np
import pytest

import treadle
from treadle import nn, optim
from treadle.nn import functional as F
from treadle.train import Callback, Trainer
from treadle.utils.data import DataLoader, Subset, TensorDataset

rng = np.random.default_rng(0)
X, Y = rng.normal(size=(60, 3)).astype("f4"), rng.normal(size=(60, 1)).astype("f4")


class Stream:
    def __init__(self, x, y, noise=0):
        self.x, self.y, self.noise = x, y, noise

    def __iter__(self):
        noise = np.float32(self.noise * np.random.default_rng().random())
        return zip(self.x + noise, self.y)


SOURCES = {
    "arrays": lambda x, y: DataLoader(TensorDataset(x, y), 10, shuffle=True),
    "samples": lambda x, y: DataLoader(list(zip(x, y)), 10, shuffle=True),
    "stream": lambda x, y: DataLoader(Stream(x, y), 10),
    "batches": lambda x, y: [(x[:30], y[:30]), (x[30:], y[30:])],
}


def build(directory, activation=nn.ReLU, criterion=F.mse_loss, **options):
    model = nn.Sequential(nn.Linear(3, 8), activation(), nn.Dropout(0.1), nn.Linear(8, 1))

    def loss(model, batch):
        return criterion(model(batch[0]), batch[1])

    options |= {"directory": directory, "compile": False, "progress": False}
    return Trainer(model, optim.Adam(model.parameters()), loss, **options)


@pytest.mark.parametrize("source", SOURCES.values(), ids=SOURCES)
@pytest.mark.parametrize(
    ("data", "options"),
    [
        ((X, -Y), {}),
        ((X[::-1], Y[::-1]), {}),
        ((X, Y), {"activation": nn.Tanh}),
        ((X, Y), {"criterion": F.l1_loss}),
    ],
)
def test_another_run_is_refused_unless_meant(source, data, options, tmp_path):
    build(tmp_path).fit(source(X, Y), 2)
    saved, trainer = (tmp_path / "checkpoint.safetensors").read_bytes(), build(tmp_path, **options)
    weights = trainer.model[0].weight.tolist()
    with pytest.raises(RuntimeError, match=r"safetensors is from another run.*strict=False"):
        trainer.fit(source(*data), 2, resume=True)
    assert (tmp_path / "checkpoint.safetensors").read_bytes() == saved
    assert trainer.model[0].weight.tolist() == weights
    assert len(trainer.fit(source(*data), 3, resume=True, strict=False).epochs) == 3
    assert len(build(tmp_path, **options).fit(source(*data), 4, resume=True).epochs) == 4


@pytest.mark.parametrize("rows", [range(59), [*range(30), *range(31, 60), 29]])
def test_one_row_more_or_less_is_noticed(rows, tmp_path):
    build(tmp_path).fit(DataLoader(TensorDataset(X, Y), 10))
    with pytest.raises(RuntimeError, match="its data had"):
        build(tmp_path).fit(DataLoader(Subset(TensorDataset(X, Y), rows), 10), resume=True)


@pytest.mark.parametrize("source", SOURCES.values(), ids=SOURCES)
def test_rounding_is_no_difference_and_resuming_says_so(source, tmp_path, capsys):
    build(tmp_path).fit(source(X, Y), 2)
    build(tmp_path).fit(source(np.nextafter(X, np.float32(9)), Y), 2, resume=True)
    said = capsys.readouterr().err
    assert f"resumed from {tmp_path}" in said and "no epoch is left" in said


@pytest.mark.parametrize("dataset", [TensorDataset(X, Y), list(zip(X, Y)), Stream(X, Y, noise=1)])
@pytest.mark.parametrize("batch_size", [10, 7])
def test_a_new_batch_size_or_unseeded_noise_is_no_difference(dataset, batch_size, tmp_path):
    build(tmp_path).fit(DataLoader(dataset, 10))
    assert len(build(tmp_path).fit(DataLoader(dataset, batch_size), 2, resume=True).epochs) == 2


def test_data_that_a_callback_makes_is_no_difference(tmp_path):
    class Refill(Callback):
        def on_epoch_start(self, trainer):
            samples[:] = zip(treadle.randn(99, 3), treadle.randn(99, 1))

    for epochs in 1, 2:
        samples = list(zip(treadle.zeros(99, 3), treadle.zeros(99, 1)))
        trainer = build(tmp_path, callbacks=[Refill()])
        assert len(trainer.fit(DataLoader(samples, 33), epochs, resume=True).epochs) == epochs


@pytest.mark.parametrize("takes_from_iterator", [False, True])
def test_taking_the_fingerprint_changes_nothing(takes_from_iterator, tmp_path):
    def fit(directory):
        treadle.manual_seed(0)
        seen, scales = [], iter(range(1, 99)) if takes_from_iterator else None

        def criterion(output, target):
            seen.append(np.random.default_rng(len(seen)).random())
            return F.mse_loss(output, target) * (next(scales) if scales else treadle.rand(()))

        return build(directory, criterion=criterion).fit(SOURCES["arrays"](X, Y), 3).losses, seen

    assert fit(tmp_path) == fit(None)
