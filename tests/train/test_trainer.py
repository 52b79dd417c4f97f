"""The trainer against the loop that it stands for."""

import csv
import io
import math
import re
import sys
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score

import treadle
from tests.train import job
from treadle import nn, optim
from treadle.nn import functional as F
from treadle.train import Callback, EarlyStopping, Trainer, WholeSetMetric, feed
from treadle.utils.data import DataLoader, Shared, TensorDataset

rng = np.random.default_rng(0)
X, Y = rng.normal(size=(22, 3)).astype("f4"), rng.normal(size=(22, 1)).astype("f4")


def line(library=treadle, lr=0.1):
    model = library.nn.Linear(3, 1)
    model.load_state_dict({"weight": library.ones(1, 3), "bias": library.zeros(1)})
    return model, library.optim.SGD(model.parameters(), lr, momentum=0.5)


def error(model, batch):
    return F.mse_loss(model(batch[0]), batch[1])


@pytest.mark.parametrize(
    ("accumulate", "interval", "compiled"),
    [(1, "epoch", True), (1, "step", True), (2, "step", True), (3, "epoch", False)],
)
def test_like_a_pytorch_loop(accumulate, interval, compiled):
    model, optimizer = line(torch)
    scheduler, losses = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8), []
    for _ in range(3):
        for x, y in zip(*(torch.from_numpy(x).split(6 * accumulate) for x in (X, Y))):
            optimizer.zero_grad()
            (loss := torch.nn.functional.mse_loss(model(x), y)).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.5)
            optimizer.step()
            losses.append(loss.item())
            if interval == "step":
                scheduler.step()
        if interval == "epoch":
            scheduler.step()
    absolute = abs(model(torch.from_numpy(X)).detach().numpy() - Y)

    model, optimizer = line()
    trainer = Trainer(
        model,
        optimizer,
        error,
        scheduler=optim.lr_scheduler.ExponentialLR(optimizer, 0.8),
        scheduler_interval=interval,
        metrics={"absolute": lambda model, batch: F.l1_loss(model(batch[0]), batch[1])},
        accumulate=accumulate,
        max_grad_norm=1.5,
        compile=compiled,
    )
    loader = DataLoader(TensorDataset(X, Y), 6)
    history = trainer.fit(loader, 3, validation=loader)
    assert history.losses == pytest.approx(losses, rel=1e-5)
    expected = {"loss": (absolute**2).mean(), "absolute": absolute.mean()}
    assert trainer.evaluate(loader) == pytest.approx(expected, rel=1e-5)
    assert history.epochs[-1]["validation_loss"] == pytest.approx(expected["loss"], rel=1e-5)


def test_fixed_epochs_go_on_through_a_stream():
    def echo(model, batch):
        return model.weight.sum() * 0 + batch["number"]

    batches = [{"number": float(number)} for number in range(5)]
    history = Trainer(*line(), echo).fit(batches, 3, steps_per_epoch=4)
    assert history.losses == [number % 5 for number in range(12)]
    assert [record["step"] for record in history.epochs] == [4, 8, 12]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "ignored", [{}, {"wide": np.ones((22, 99))}, {"name": [f"row {i}" for i in range(22)]}]
)
def test_dicts_with_shared_and_ignored_entries_do_not_keep_retracing(ignored):
    def loss(model, batch):
        return F.mse_loss(model(batch["x"] * batch["scale"]), batch["y"])

    dataset = TensorDataset(scale=Shared(np.full(3, 2, "f4")), x=X, y=Y, spare=X, **ignored)
    found = Trainer(*line(lr=0.01), loss).fit(DataLoader(dataset, 2), 2)
    expected = Trainer(*line(lr=0.01), error).fit(DataLoader(TensorDataset(2 * X, Y), 2), 2)
    assert found.losses == pytest.approx(expected.losses, rel=1e-5)


def test_a_loss_that_reads_text_is_refused_unless_eager():
    def loss(model, batch):
        return error(model, batch) * len(batch[2][0])

    loader = DataLoader(TensorDataset(X, Y, ["a"] * 22), 11)
    with pytest.raises(TypeError, match="compile=False"):
        Trainer(*line(), loss).fit(loader)
    assert len(Trainer(*line(), loss, compile=False).fit(loader).losses) == 2


def test_validation_is_in_evaluation_mode_and_keeps_frozen_layers():
    trainer, loader, validation = job.build()
    trainer.model[1].eval()
    record = trainer.fit(loader, 2, validation=validation).epochs[-1]
    assert not any(layer.training for layer in trainer.model.modules())
    expected = job.loss(trainer.model, next(iter(validation))).item()
    assert record["validation_loss"] == pytest.approx(expected, rel=1e-5)
    modes = []
    note = job.AtStep(1, lambda: modes.extend(layer.training for layer in trainer.model[1:3]))
    Trainer(trainer.model, trainer.optimizer, job.loss, callbacks=[note]).fit(loader)
    assert modes == [False, True] and not trainer.model[1].running_mean.any()


def test_a_callback_that_leaves_evaluation_mode_on_does_not_end_dropout():
    def losses(*callbacks):
        trainer, loader, _ = job.build(callbacks=callbacks)
        return trainer.fit(loader, 2).losses

    assert losses(lambda trainer: trainer.model.eval()) == losses()


def test_early_stopping_and_plateaus_survive_a_resume(tmp_path):
    def fit(epochs):
        model, optimizer = line(lr=0.05)
        plateau = optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
        options = {"scheduler": plateau, "callbacks": [EarlyStopping(3)], "directory": tmp_path}
        trainer = Trainer(model, optimizer, error, **options)
        # The weights pass through what suits the validation data, on their way from 1 to 0.
        halfway = [(X, X.sum(1, keepdims=True) * 0.6)]
        history = trainer.fit([(X, 0 * Y)], epochs, validation=halfway, resume=True)
        return history.epochs, trainer.evaluate(halfway)["loss"]

    fit(4)
    epochs, final = fit(50)
    losses = [record["validation_loss"] for record in epochs]
    assert final == min(losses) == losses[-4]
    assert [record["lr"] for record in epochs[-3:]] == [0.05, 0.025, 0.0125]
    assert fit(50) == (epochs, final)


@pytest.mark.parametrize(
    ("poison", "message"),
    [
        (lambda x: x * math.nan, "the loss is not finite at step 6, in epoch 2"),
        (lambda x: (x - x.detach()).sqrt(), "the weights are not finite after step 6, in epoch 2"),
    ],
)
def test_a_run_that_diverges_keeps_its_checkpoint(poison, message, tmp_path):
    def loss(model, is_bad):
        return poison(model.bias) if is_bad else model.bias**2

    trainer = Trainer(*line(), loss, directory=tmp_path, compile=False)
    with pytest.raises(FloatingPointError, match=f"{message}; .*checkpoint.safetensors holds"):
        trainer.fit([False] * 5 + [True], 3, steps_per_epoch=3)
    saved = treadle.load(tmp_path / "checkpoint.safetensors")
    assert len(saved["losses"]) == 3 and saved["model"]["bias"].isfinite().all()


@pytest.mark.parametrize("compiled", [True, False])
@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_step_whose_loss_is_not_finite_changes_no_weight(compiled, accumulate):
    def weights(batches, outcome):
        trainer = Trainer(*line(), error, compile=compiled, accumulate=accumulate)
        with outcome:
            trainer.fit(batches)
        return trainer.model.weight.tolist()

    failure = pytest.raises(FloatingPointError, match=f"at step {2 // accumulate + 1},")
    good = [(X, Y)] * 2
    assert weights([*good, (X, Y * np.inf), (X, Y)], failure) == weights(good, nullcontext())


def test_a_loader_that_overrides_its_iteration_is_obeyed(tmp_path):
    class Doubling(DataLoader):
        def __iter__(self):
            return ((2 * x, y) for x, y in super().__iter__())

    def fit(loader, epochs, directory=None):
        treadle.manual_seed(0)
        trainer = Trainer(*line(lr=0.01), error, directory=directory)
        return trainer.fit(loader, epochs, 3, resume=bool(directory)).losses

    expected = fit(DataLoader(TensorDataset(2 * X, Y), 5, shuffle=True), 3)
    for epochs in 1, 3:
        found = fit(Doubling(TensorDataset(X, Y), 5, shuffle=True), epochs, tmp_path)
    assert found == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[:, 1:],
        lambda x: x[::2, :, 1],
        lambda x: x[:, 1, 1],
        lambda x: x[::-1],
        lambda x: x.T,
        lambda x: np.lib.stride_tricks.sliding_window_view(x.ravel(), 5),
    ],
)
def test_a_step_gathers_from_any_view(view, monkeypatch):
    monkeypatch.setattr(feed, "FEW_BYTES", 0)
    rows = view(np.arange(54, dtype="f4").reshape(6, 3, 3))
    weights = treadle.randn(rows.shape[1:])
    trainer = Trainer(*line(), lambda model, x: 0 * model.bias + (x[0] * weights).sum())
    expected = (rows * weights.numpy()).reshape(len(rows), -1).sum(1)
    found = trainer.fit(DataLoader(TensorDataset(rows))).losses
    assert found == pytest.approx(expected.tolist(), rel=1e-5, abs=1e-4)


def test_a_callback_may_change_the_rows_to_come(monkeypatch):
    monkeypatch.setattr(feed, "FEW_BYTES", 0)
    labels = np.zeros(6, "f4")

    class Relabel(Callback):
        def on_step_end(self, trainer):
            labels[:] += 1

    trainer = Trainer(*line(), lambda m, x: 0 * m.bias + x[0].mean(), callbacks=[Relabel()])
    assert trainer.fit(DataLoader(TensorDataset(labels))).losses == list(range(6))


@pytest.mark.parametrize("wrap", [list, lambda batches: DataLoader(batches, None)])
def test_a_shared_entry_is_not_taken_for_rows(wrap):
    batches = [{"grid": Shared(X), "y": Y[rows]} for rows in (slice(2), slice(2, None))]
    trainer = Trainer(*line(), lambda _, batch: batch["y"].mean() + 0 * batch["grid"].sum())
    assert trainer.evaluate(wrap(batches))["loss"] == pytest.approx(Y.mean())


@pytest.mark.parametrize(
    ("source", "kind", "message"),
    [
        ([], ValueError, "no batches in pass 1"),
        (DataLoader(TensorDataset(X, Y), 99, drop_last=True), ValueError, "no batches"),
        (iter([(X, Y)]), ValueError, "no batches in pass 2"),
        (TensorDataset(X, Y), TypeError, "use a DataLoader"),
        ({"x": X}, TypeError, "use a DataLoader"),
    ],
)
def test_a_source_without_batches_never_hangs(source, kind, message):
    with pytest.raises(kind, match=message):
        Trainer(*line(), error).fit(source, 1, steps_per_epoch=5)


def test_mistakes_are_named():
    with pytest.raises(TypeError, match=r"loss_fn must return .* shape \[22, 1\]"):
        Trainer(*line(), lambda model, batch: model(batch[0])).fit([(X, Y)])
    with pytest.raises(TypeError, match="loss_fn takes the model and a batch"):
        Trainer(*line(), nn.MSELoss())
    with pytest.raises(ValueError, match="needs a trainer with a directory"):
        Trainer(*line(), error).fit([(X, Y)], resume=True)
    with pytest.raises(ValueError, match="'validation_loss' is not among"):
        Trainer(*line(), error, callbacks=[EarlyStopping()]).fit([(X, Y)])
    for options in {"accumulate": 0}, {"scheduler_interval": "batch"}, {"metrics": {"lr": error}}:
        with pytest.raises(ValueError, match="Trainer: "):
            Trainer(*line(), error, **options)


def test_reports(tmp_path, capsys):
    def note(trainer):
        trainer.history.epochs[-1]["cost, $_$"] = 7

    trainer, loader, validation = job.build(tmp_path, callbacks=[note])
    history = trainer.fit(loader, 3, validation=validation)
    number = r"[\d.,]+"
    pattern = rf"epoch 2/3  loss {number}  validation loss {number}  accuracy {number} .*"
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) == 3 and re.fullmatch(rf"{pattern} samples/s  \d:\d\d:\d\d left", lines[1])
    rows = csv.DictReader((tmp_path / "log.csv").read_text().splitlines())
    assert [{key: float(x) for key, x in row.items()} for row in rows] == history.epochs
    history.plot(tmp_path / "curves.svg")
    assert "validation" in (tmp_path / "curves.svg").read_text()


def test_a_terminal_gets_a_bar(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(treadle.train.progress, "BAR_SECONDS", 0)
    monkeypatch.setattr(sys, "stdout", terminal := Terminal())
    Trainer(*line(), error).fit([(X, Y)] * 4, 2)
    assert re.search(r"epoch 1/2 .*[━-].* loss .* samples/s .* left", terminal.getvalue())


def test_parameters_outside_the_model_are_resumed(tmp_path):
    def fit(epochs):
        outside = nn.Parameter(treadle.ones(()))
        trainer = Trainer(nn.ReLU(), optim.SGD([outside], 0.25), lambda *_: outside * 1, **where)
        return trainer.fit([0], epochs, resume=True).losses

    where = {"directory": tmp_path}
    assert fit(1) == [1] and fit(3) == [1, 0.75, 0.5]


@pytest.mark.parametrize("compiled", [True, False])
def test_a_whole_set_metric_sees_every_row_at_once(compiled):
    labels = (Y > 0).astype("f4")
    auc = WholeSetMetric(roc_auc_score, lambda model, batch: (batch[1], model(batch[0])))
    metrics = {"auc": auc, "error": error, "rows": WholeSetMetric(len, lambda _, batch: batch[0])}
    trainer = Trainer(*line(), error, metrics=metrics, compile=compiled)
    loader = DataLoader(TensorDataset(X, labels), 5)
    record = trainer.fit(loader, validation=loader).epochs[-1]
    expected = roc_auc_score(labels, trainer.model(treadle.tensor(X)).detach().numpy())
    assert record["auc"] == pytest.approx(expected) and record["rows"] == 22
    assert trainer.history.metrics == list(metrics) and record["error"] == record["validation_loss"]


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.dropout = nn.Linear(3, 1), nn.Dropout()

    def forward(self, left, right, scale=2):
        return {"sum": self.dropout(self.layer(left + right)) * scale, "both": (left, right)}


@pytest.mark.parametrize("compiled", [True, False])
@pytest.mark.parametrize(
    "dataset", [TensorDataset(X, -2 * X, Y), TensorDataset(y=Y, right=-2 * X, left=X)]
)
def test_predict_gives_every_row_in_order(dataset, compiled):
    model = Pair()
    trainer = Trainer(model, optim.SGD(model.parameters()), error, compile=compiled)
    found = trainer.predict(DataLoader(dataset, 5))
    assert model.training and not found["sum"].requires_grad
    expected = 2 * model.layer(treadle.tensor(-X)).detach().numpy()
    np.testing.assert_allclose(found["sum"].numpy(), expected, atol=1e-6)
    assert found["both"][0].tolist() == X.tolist()


def test_predict_takes_bare_batches_and_a_function():
    trainer = Trainer(*line(), error)
    np.testing.assert_allclose(trainer.predict([X[:4], X[4:]])[:, 0].numpy(), X.sum(1), atol=1e-6)
    found = trainer.predict([(Y, X)], lambda model, batch: model(batch[1]) > 0)
    assert found[:, 0].tolist() == (X.sum(1) > 0).tolist()


def test_two_optimizers_step_and_resume_like_a_pytorch_loop(tmp_path):
    batches, weights = [np.array([0, 2, 2]), np.array([1, 2, 4])], {}

    def build(library):
        model = library.nn.Sequential(library.nn.Embedding(22, 3, sparse=True), line(library)[0])
        model[0].load_state_dict({"weight": library.tensor(X)})
        sparse = library.optim.SparseAdam(list(model[0].parameters()), 0.1)
        dense = library.optim.Adam(model[1].parameters(), 0.05)
        weights[library] = model[0].weight
        return model, [sparse, dense], library.optim.lr_scheduler.ExponentialLR(dense, 0.5)

    def loss(model, batch):
        return model(batch).square().mean()

    model, optimizers, scheduler = build(torch)
    for _ in range(3):
        for batch in batches:
            model.zero_grad()
            loss(model, torch.tensor(batch)).backward()
            for optimizer in optimizers:
                optimizer.step()
        scheduler.step()
    for epochs in 1, 3:
        model, optimizers, scheduler = build(treadle)
        trainer = Trainer(model, optimizers, loss, scheduler=[scheduler], directory=tmp_path)
        trainer.fit(batches, epochs, resume=True)
    np.testing.assert_allclose(*(x.detach().numpy() for x in weights.values()), atol=1e-5)
    with pytest.raises(ValueError, match="not the trainer's"):
        Trainer(model, optimizers[0], loss, scheduler=scheduler)


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_early_stopping_does_not_take_a_bad_validation_loss_for_convergence(bad):
    trainer = Trainer(*line(), error, callbacks=[EarlyStopping(2)], compile=False)
    with pytest.raises(FloatingPointError, match=f"validation_loss is {bad} in epoch 1"):
        trainer.fit([(X, Y)], 9, validation=[(X, Y + np.float32(bad))])


def test_the_plot_shows_inline_and_marks_the_epoch_that_was_kept():
    trainer = Trainer(*line(lr=0.05), error, callbacks=[EarlyStopping(2)], compile=False)
    history = trainer.fit([(X, 0 * Y)] * 2, 20, validation=[(X, X.sum(1, keepdims=True) * 0.4)])
    best = min(history.epochs, key=lambda record: record["validation_loss"])
    figure = history.plot()
    (mark,) = (x for x in figure.axes[0].lines if x.get_label() == f"kept: epoch {best['epoch']}")
    assert mark.get_xdata()[0] == best["step"] and figure._repr_png_().startswith(b"\x89PNG")
