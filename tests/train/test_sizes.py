"""A trainer chooses its programs from each batch's sizes, and never from earlier batches."""

import numpy as np
import pytest

import treadle
import treadle.nn.functional as F
from treadle import nn, optim
from treadle.compiler.cpu.program import Program
from treadle.compiler.guards.replay import Writer
from treadle.train import Trainer
from treadle.utils.data import DataLoader, TensorDataset


@pytest.fixture
def builds(monkeypatch):
    built, build = [], Program.__init__
    monkeypatch.setattr(Program, "__init__", lambda *args, **kw: built.append(build(*args, **kw)))
    return built


def next_token_loss(model, tokens):
    inputs, targets = tokens[:, :-1], tokens[:, 1:]
    rows, length = inputs.shape
    x = model["tokens"](inputs) + model["positions"](treadle.arange(length))
    logits = model["head"](x.cumsum(1).tanh())
    return F.cross_entropy(logits.view(rows * length, -1), targets.reshape(-1))


def fit_texts(directory, epochs, **options):
    treadle.manual_seed(0)
    texts = [treadle.randint(11, (5, length)) for length in range(18, 31)]
    layers = nn.Embedding(11, 7), nn.Embedding(40, 7), nn.Linear(7, 11)
    model = nn.ModuleDict(zip(("tokens", "positions", "head"), layers))
    optimizer = optim.SGD(model.parameters(), 0.1)
    options |= {"directory": directory, "progress": False}
    trainer = Trainer(model, optimizer, next_token_loss, **options)
    loader = DataLoader(texts, batch_size=None, shuffle=True)
    return trainer.fit(loader, epochs, resume=directory is not None).losses


def test_batches_of_many_lengths_share_programs_and_resume_exactly(builds, tmp_path):
    unbroken = fit_texts(None, 3)
    assert len(builds) <= 6  # The usual length and two capacities, and their checks.
    np.testing.assert_allclose(unbroken, fit_texts(None, 3, compile=False), rtol=1e-5)
    fit_texts(tmp_path, 1)
    assert fit_texts(tmp_path, 3) == unbroken


def fit_rows(rows, rate, epochs, directory=None):
    treadle.manual_seed(0)
    model = nn.Sequential(nn.Linear(13, 5), nn.Dropout(rate), nn.Linear(5, 1))
    data = TensorDataset(treadle.randn(rows, 13), treadle.randn(rows, 1))

    def loss(model, batch):
        return F.mse_loss(model(batch[0]), batch[1])

    optimizer = optim.SGD(model.parameters(), 0.01)
    trainer = Trainer(model, optimizer, loss, directory=directory, progress=False)
    return trainer.fit(DataLoader(data, 8), epochs, resume=directory is not None).losses


def test_a_short_last_batch_a_new_row_count_and_a_new_dropout_rate_build_nothing(builds):
    for rows, rate in [(21, 0.1), (22, 0.1), (29, 0.3), (17, 0.25)]:
        fit_rows(rows, rate, epochs=5)
    assert len(builds) == 1


def test_a_short_last_batch_turns_native_at_the_same_epoch_after_resuming(builds, tmp_path):
    unbroken = fit_rows(13, 0.1, epochs=90)
    assert builds
    fit_rows(13, 0.1, 30, tmp_path)
    assert fit_rows(13, 0.1, 90, tmp_path) == unbroken


def test_a_later_fit_of_the_same_shapes_is_not_proved_again(monkeypatch):
    proofs, finish = [], Writer.finish
    monkeypatch.setattr(Writer, "finish", lambda *args: proofs.append(1) or finish(*args))
    model = nn.Linear(3, 1)
    trainer = Trainer(model, optim.SGD(model.parameters(), 0.1), lambda net, x: net(x).mean())
    counts = []
    for rows in 4, 4, 5:
        trainer.fit([treadle.ones(rows, 3)] * 3)
        counts.append(len(proofs))
    assert 0 < counts[0] == counts[1] < counts[2]


def test_sizes_that_the_loss_computes_stop_being_compiled_one_by_one(builds):
    treadle.manual_seed(0)
    model, batches = nn.Linear(3, 1), [treadle.randn(200, 3) for _ in range(40)]
    optimizer = optim.SGD(model.parameters(), 0.1)
    trainer = Trainer(
        model, optimizer, lambda m, x: m(x[: int((x[:, 0] > 0).sum())]).square().mean()
    )
    assert trainer.fit(batches, epochs=2).losses[-1] < 1e-4
    assert len(builds) < 16


def masked_loss(model, batch):
    x, _ = batch
    return model["head"](model["head"](x)[x[..., 0] > 0]).square().mean()


def packed_loss(model, batch):
    x, lengths = batch
    packed = nn.utils.rnn.pack_padded_sequence(model["head"](x), lengths, True, False)
    return model["rnn"](packed)[0].data.square().mean()


@pytest.mark.parametrize("loss", [masked_loss, packed_loss])
def test_sizes_that_values_decide_share_programs_and_resume_exactly(loss, builds, tmp_path):
    def fit(directory, epochs, **options):
        treadle.manual_seed(0)
        batches = [(treadle.randn(6, 37, 3), treadle.randint(17, 21, (6,))) for _ in range(16)]
        model = nn.ModuleDict({"head": nn.Linear(3, 3), "rnn": nn.RNN(3, 2)})
        optimizer = optim.SGD(model.parameters(), 0.1)
        trainer = Trainer(model, optimizer, loss, directory=directory, progress=False, **options)
        loader = DataLoader(batches, batch_size=None, shuffle=True)
        return trainer.fit(loader, epochs, resume=True).losses

    unbroken = fit(tmp_path / "unbroken", 2)
    assert len(builds) <= 10
    np.testing.assert_allclose(unbroken, fit(tmp_path / "eager", 2, compile=False), rtol=1e-5)
    fit(tmp_path / "broken", 1)
    assert fit(tmp_path / "broken", 2) == unbroken
