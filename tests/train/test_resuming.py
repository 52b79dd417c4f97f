"""However a run is stopped, it resumes as the same run."""

import csv
import errno
import itertools
import os
import random
import re
import signal
import subprocess
import sys
import time

import pytest

import treadle
from tests.train import job
from treadle import nn, optim
from treadle.optim import lr_scheduler as schedules
from treadle.train import Trainer
from treadle.train.checkpoint import VERSION
from treadle.train.engine import Engine
from treadle.train.feed import Feed

CHECKPOINT = "checkpoint.safetensors"


def fit(directory, epochs, steps=None, **options):
    trainer, loader, validation = job.build(directory, **options)
    trainer.fit(loader, epochs, steps, validation, resume=directory is not None)
    return job.outcome(trainer)


def test_killed_at_random_moments(tmp_path):
    """An epoch is four tiny steps, so most of the time goes into saving."""
    moments, epochs, kills = random.Random(0), 150, 0
    command = [sys.executable, job.__file__, tmp_path, f"epochs={epochs}"]
    for _ in range(4):
        with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
            while (line := process.stdout.readline()).startswith(b"resumed"):
                assert CHECKPOINT.encode() in line
            time.sleep(moments.uniform(0, 0.03))
            process.kill()
        kills += process.returncode == (1 if sys.platform == "win32" else -signal.SIGKILL)
    subprocess.run(command, check=True, capture_output=True)
    assert kills and treadle.load(tmp_path / "outcome0") == fit(None, epochs)
    assert sorted(path.name for path in tmp_path.iterdir()) == [CHECKPOINT, "log.csv", "outcome0"]


@pytest.mark.parametrize("options", [{}, {"steps": 3}, {"accumulate": 3}])
def test_interrupted_at_every_step(options, tmp_path, capsys):
    expected = fit(None, 3, **options)
    for step in range(1, 6):
        number, error = (
            (signal.SIGINT, KeyboardInterrupt) if step % 2 else (signal.SIGTERM, SystemExit)
        )
        stop = job.AtStep(step, lambda number=number: signal.raise_signal(number))
        with pytest.raises(error):
            fit(tmp_path, 3, callbacks=[stop], **options)
        assert f"interrupted after step {step}; saved" in capsys.readouterr().out
    assert fit(tmp_path, 3, **options) == expected
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_interrupted_while_the_next_batch_is_taken_early(tmp_path, monkeypatch):
    """As on a GPU, where that happens between a step's call and the reading of its loss."""
    expected, take_early, calls = fit(None, 3, 5), Feed.take_early, itertools.count(1)

    def interrupted(*arguments):
        take_early(*arguments)
        if next(calls) == 2:
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(Engine, "is_queued", True)
    monkeypatch.setattr(Feed, "take_early", interrupted)
    with pytest.raises(KeyboardInterrupt):
        fit(tmp_path, 3, 5)
    assert fit(tmp_path, 3, 5) == expected == fit(None, 3, 5)


def test_a_full_disk_leaves_the_last_checkpoint(tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    fit(tmp_path, 1)
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(os, "fsync", full)
        fit(tmp_path, 2)
    assert fit(tmp_path, 2) == fit(None, 2)


def descend(directory, lr, schedule=None):
    model = nn.ParameterList([nn.Parameter(treadle.ones(()))])
    optimizer = optim.SGD(model.parameters(), lr, momentum=0.9)
    options = {"directory": directory, "scheduler": schedule and schedule(optimizer)}
    return Trainer(model, optimizer, lambda model, _: model[0] * 1, **options)


def weight_after(trainer, epochs):
    trainer.fit([0], epochs, resume=True)
    return trainer.model[0].item()


def halving(optimizer):
    return schedules.LambdaLR(optimizer, lambda epoch: 0.5**epoch)


@pytest.mark.parametrize(
    ("lr", "schedule", "expected"),
    [(0.1, None, 0.71), (0.2, None, 0.52), (0.1, halving, 0.805), (0.4, halving, 0.52)],
)
def test_momentum_is_kept_and_a_new_rate_applies(lr, schedule, expected, tmp_path):
    assert weight_after(descend(tmp_path, 0.1, schedule), 1) == pytest.approx(0.9)
    assert weight_after(descend(tmp_path, lr, schedule), 2) == pytest.approx(expected)


def test_one_trainer_resumes_itself(tmp_path):
    trainer = descend(tmp_path, 0.1)
    weight_after(trainer, 1)
    trainer.optimizer.param_groups[0]["lr"] = 0.2
    assert weight_after(trainer, 2) == pytest.approx(0.52)


def test_an_earlier_run_is_not_overwritten(tmp_path):
    weight_after(descend(tmp_path, 0.1), 1)
    with pytest.raises(FileExistsError, match="resume=True"):
        descend(tmp_path, 0.1).fit([0])


@pytest.mark.parametrize(
    "spoil",
    [
        lambda path: path.write_bytes(path.read_bytes()[:-3]),
        lambda path: path.write_bytes(b""),
        lambda path: path.write_bytes(b"\xff" * 7 + b"\x7f{}"),
        lambda path: treadle.save({"weight": treadle.ones(2)}, path),
        lambda path: treadle.save({**treadle.load(path), "checkpoint_version": 99}, path),
        lambda path: treadle.save({**treadle.load(path), "model": {"0": treadle.ones(2)}}, path),
        lambda path: treadle.save({**treadle.load(path), "optimizer_class": "Adam"}, path),
        lambda path: treadle.save({"checkpoint_version": VERSION}, path),
    ],
)
def test_a_bad_checkpoint_is_named_and_left_alone(spoil, tmp_path):
    weight_after(descend(tmp_path, 0.1), 1)
    spoil(path := tmp_path / CHECKPOINT)
    spoiled, trainer = path.read_bytes(), descend(tmp_path, 0.1)
    with pytest.raises(RuntimeError, match=re.escape(str(path))):
        weight_after(trainer, 2)
    assert path.read_bytes() == spoiled and trainer.model[0].item() == 1


@pytest.mark.parametrize(
    "schedule",
    [
        lambda optimizer: schedules.MultiStepLR(optimizer, [1, 3]),
        lambda optimizer: schedules.OneCycleLR(optimizer, 0.1, total_steps=9),
        lambda optimizer: schedules.CyclicLR(optimizer, 0.01, 0.1, 2, scale_fn=lambda x: 1 / x),
        lambda optimizer: schedules.SequentialLR(
            optimizer, [schedules.LinearLR(optimizer), halving(optimizer)], [3]
        ),
    ],
)
def test_schedules_resume(schedule, tmp_path):
    weight_after(descend(tmp_path / "broken", 0.1, schedule), 2)
    broken, whole = (descend(tmp_path / name, 0.1, schedule) for name in ("broken", "whole"))
    assert weight_after(broken, 6) == weight_after(whole, 6)


def test_one_loader_can_also_validate(tmp_path):
    def losses(directory, epochs):
        trainer, loader, _ = job.build(directory)
        return trainer.fit(loader, epochs, 3, validation=loader, resume=True).losses

    losses(tmp_path / "broken", 1)
    assert losses(tmp_path / "broken", 3) == losses(tmp_path / "whole", 3)


def test_an_eager_run_resumes_exactly(tmp_path):
    fit(tmp_path, 1, 60, compile=False)
    assert fit(tmp_path, 2, 60, compile=False) == fit(None, 2, 60, compile=False)


def test_a_generator_that_the_loss_holds_is_resumed(tmp_path):
    def losses(directory, epochs):
        trainer, noise = descend(directory, 0.1), treadle.Generator().manual_seed(1)

        def loss(model, _):
            return model[0] * treadle.rand((), generator=noise)

        trainer = Trainer(trainer.model, trainer.optimizer, loss, directory=directory)
        return trainer.fit([0], epochs, resume=True).losses

    losses(tmp_path / "broken", 1)
    assert losses(tmp_path / "broken", 3) == losses(tmp_path / "whole", 3)


def test_the_log_has_each_epoch_once(tmp_path):
    def note(trainer):
        if len(trainer.history.epochs) == 4:
            trainer.history.epochs[-1]["note"] = treadle.tensor(1.5)

    fit(tmp_path, 2)
    with (tmp_path / "log.csv").open("a") as log:
        log.write("3,12,0.")  # As a kill before the checkpoint leaves it.
    fit(tmp_path, 5, callbacks=[note])
    rows = csv.DictReader((tmp_path / "log.csv").read_text().splitlines())
    assert [(x["epoch"], x["note"]) for x in rows] == list(zip("12345", ["", "", "", "1.5", ""]))


def test_any_flipped_bit_is_found(tmp_path):
    weight_after(descend(tmp_path, 0.1), 1)
    whole, places = (path := tmp_path / CHECKPOINT).read_bytes(), random.Random(0)
    version = whole.index(b"3", whole.index(b"checkpoint_version"))
    for place in version, len(whole) - 1, *range(0, 200, 5), *places.sample(range(len(whole)), 40):
        damaged = bytearray(whole)
        damaged[place] ^= 1 if place == version else 1 << places.randrange(8)
        path.write_bytes(damaged)
        with pytest.raises(RuntimeError, match=CHECKPOINT):
            weight_after(descend(tmp_path, 0.1), 2)
