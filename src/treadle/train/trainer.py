"""The trainer, and one call of its `fit`."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from treadle import nn
from treadle.nn.parallel import DistributedDataParallel
from treadle.optim import Optimizer
from treadle.optim.lr_scheduler import LRScheduler
from treadle.train.callbacks import Callback, EachEpoch
from treadle.train.checkpoint import Folder
from treadle.train.engine import Engine
from treadle.train.history import RECORDED, History
from treadle.train.metrics import WholeSetMetric
from treadle.train.modes import begin_training, end_training
from treadle.train.prediction import forward_for, joined
from treadle.train.progress import Progress
from treadle.train.saving import Saver
from treadle.train.schedule import schedules_for
from treadle.train.signals import Signals, end_by
from treadle.train.step import Forward, Measure, Step
from treadle.train.team import Team
from treadle.utils.data.sampler import check_count


class Trainer:
    """Trains `model` to lower `loss_fn(model, batch)`, which is a mean over the batch's rows.

    `optimizer` and `scheduler` may be lists; each optimizer takes a step in turn.
    A step adds up the gradients of `accumulate` batches. `metrics` are called like `loss_fn`, on
    the validation batches. With a `directory`, every epoch is checkpointed and logged there.
    With `precision="bfloat16"` the model, the loss and the metrics run under `autocast`.
    Under `mpiexec` each rank takes a part of every batch, and rank 0 alone prints and saves.

    Examples:
        >>> from treadle.train import Trainer
        >>> model = nn.Linear(1, 1)
        >>> def loss(model, batch):
        ...     return F.mse_loss(model(batch[0]), batch[1])
        >>> trainer = Trainer(model, optim.SGD(model.parameters(), lr=0.1), loss, progress=False)
        >>> history = trainer.fit([(treadle.ones(4, 1), treadle.zeros(4, 1))], epochs=3)
        >>> history.losses[-1] < history.losses[0]
        True
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | Sequence[Optimizer],
        loss_fn: Measure,
        *,
        scheduler: LRScheduler | Sequence[LRScheduler] | None = None,
        directory: str | os.PathLike[str] | None = None,
        scheduler_interval: str = "epoch",
        metrics: Mapping[str, Measure | WholeSetMetric] | None = None,
        accumulate: int = 1,
        max_grad_norm: float | None = None,
        callbacks: Iterable[Callback | Callable[[Trainer], object]] = (),
        progress: bool = True,
        compile: bool = True,
        precision: str = "float32",
    ) -> None:
        if precision not in ("float32", "bfloat16"):
            raise ValueError(f"Trainer: precision is 'float32' or 'bfloat16', not {precision!r}")
        is_mixed = precision == "bfloat16"
        if is_mixed and any(parameter.is_cuda for parameter in model.parameters()):
            raise NotImplementedError("Trainer: treadle has no bfloat16 on a GPU; use float32")
        check_count("Trainer", "accumulate", accumulate)
        if max_grad_norm is not None and not max_grad_norm > 0:
            raise ValueError(f"Trainer: max_grad_norm must be above 0, got {max_grad_norm}")
        if str(getattr(loss_fn, "__module__", "")).startswith("treadle.nn"):
            raise TypeError(
                "Trainer: loss_fn takes the model and a batch, as in "
                "lambda model, batch: criterion(model(batch[0]), batch[1])"
            )
        metrics = dict(metrics or {})
        if taken := metrics.keys() & RECORDED:
            raise ValueError(f"Trainer: a metric cannot be named {taken.pop()!r}")
        self.model = model.module if isinstance(model, DistributedDataParallel) else model
        self.optimizers = _listed(optimizer)
        self.optimizer: Any = optimizer
        self.scheduler: Any = scheduler
        self.callbacks = [x if isinstance(x, Callback) else EachEpoch(x) for x in callbacks]
        self.history = History()
        self._team = Team()
        self.rank, self.world_size = self._team.rank, self._team.size
        self._schedules = schedules_for(self.optimizers, _listed(scheduler), scheduler_interval)
        step = Step(model, self.optimizers, loss_fn, metrics, max_grad_norm, is_mixed)
        self._forward = forward_for(self.model)
        self._engine = Engine(step, self._team, compile)
        self._folder = None if directory is None else Folder(directory)
        self._accumulate, self._is_shown = accumulate, progress and self.rank == 0
        self._is_stopped = False
        self._saver: Saver | None = None

    def fit(
        self,
        loader: Iterable[Any],
        epochs: int = 1,
        steps_per_epoch: int | None = None,
        validation: Iterable[Any] | None = None,
        resume: bool = False,
        *,
        strict: bool = True,
    ) -> History:
        """Trains until the run has had `epochs`: passes of `loader`, or `steps_per_epoch` each.

        It starts a new run from the model's present weights. With `resume` it goes on from the
        directory's checkpoint, if there is one. A checkpoint of other data or another model raises,
        unless `strict` is False. The model ends in evaluation mode.
        """
        check_count("fit", "epochs", epochs, least=0)
        if steps_per_epoch is not None:
            check_count("fit", "steps_per_epoch", steps_per_epoch)
        if resume and self._folder is None:
            raise ValueError("fit: resume=True needs a trainer with a directory")
        is_saved = self._folder is not None
        self._feeds = {"loader": self._engine.feed("loader", loader, is_saved)}
        if validation is not None:
            self._feeds["validation"] = self._engine.feed("validation", validation, is_saved)
        with contextlib.ExitStack() as stack:
            for feed in self._feeds.values():
                stack.callback(feed.close)
            stack.enter_context(self._engine.training())
            self._begin(resume, strict, epochs)
            for schedule in self._schedules:
                stack.callback(schedule.end)
            batches = self._feeds["loader"].batches_in_pass()
            steps = steps_per_epoch or (batches and math.ceil(batches / self._accumulate))
            progress = Progress(self.history, epochs, steps and steps * epochs, self._is_shown)
            self._progress = stack.enter_context(progress)
            self._signals = stack.enter_context(Signals())
            while len(self.history.epochs) < epochs and self._start_epoch():
                self._run_epoch(steps_per_epoch)
        self._tell("on_run_end")
        end_training(self._engine.step.model)
        return self.history

    def evaluate(self, loader: Iterable[Any]) -> dict[str, float]:
        """The `loss` and each metric over all the rows, with the model in evaluation mode."""
        with contextlib.closing(self._engine.feed("loader", loader)) as feed:
            return self._engine.evaluate(feed)

    def predict(self, loader: Iterable[Any], forward: Forward | None = None) -> Any:
        """The model's outputs for all rows, in evaluation mode and without gradients.

        The model gets as many of a batch's first entries as its `forward` requires, or those of a
        dict that it names, or else the whole batch. `forward(model, batch)` overrides that.
        """
        return joined(self._engine.predict(loader, forward or self._forward))

    def stop(self) -> None:
        """Ends the run before the next epoch. Call it from a callback."""
        self._is_stopped = True

    def _tell(self, event: str) -> None:
        for callback in self.callbacks:
            getattr(callback, event)(self)

    # Epochs.

    def _start_epoch(self) -> bool:
        """Whether there is one to run. One that was resumed in the middle has started already."""
        if len(self.history.losses) > self.history.epoch_start:
            return True
        if self._saver:
            self._saver.note_epoch_start()
        self._tell("on_epoch_start")
        return not any(self._team.from_all(self._is_stopped))

    def _run_epoch(self, steps: int | None) -> None:
        history, started = self.history, time.perf_counter()
        begin_training(self._engine.step.model)
        self._engine.begin_epoch(len(history.epochs), self._feeds.values())
        self._run_steps(steps)
        self._team.follow_leader(list(self.model.buffers()))
        record = {
            "epoch": len(history.epochs) + 1,
            "step": len(history.losses),
            "loss": statistics.fmean(history.losses[history.epoch_start :]),
        }
        if "validation" in self._feeds:
            measured = self._engine.evaluate(self._feeds["validation"], is_of_the_run=True)
            record |= {"validation_loss": measured.pop("loss"), **measured}
        self._check_weights()
        rate = float(self.optimizers[0].param_groups[0]["lr"])
        history.epochs.append(record | {"lr": rate, "seconds": time.perf_counter() - started})
        for schedule in self._schedules:
            schedule.end_epoch(record)
        self._tell("on_epoch_end")
        for name, value in (record := history.epochs[-1]).items():
            record[name] = value.tolist() if hasattr(value, "tolist") else value
        if self._saver:
            self._saver.save()
        self._progress.end_epoch()
        if any(self._team.from_all(self._signals.received)):
            self._interrupt()

    def _run_steps(self, steps: int | None) -> None:
        feed, losses, signals = self._feeds["loader"], self.history.losses, self._signals
        done = len(losses) - self.history.epoch_start
        if steps is None and not (done and feed.has_begun):
            feed.begin_pass()
        run, update = self._engine.run, self._progress.update
        scheduled = [x.each_step for x in self._schedules if x.each_step is not None]
        # A step can take a few microseconds, so only the callbacks that want each one are called.
        listeners = [x for x in self.callbacks if type(x).on_step_end is not Callback.on_step_end]
        take_early = None
        if self._engine.is_queued and not any(x.changes_data for x in listeners):
            take_early = functools.partial(feed.take_early, self._accumulate, steps is not None)
        for number in itertools.count(1) if steps is None else range(done + 1, steps + 1):
            if not (batches := feed.take(self._accumulate, steps is not None)):
                return
            meanwhile = None if number == steps or signals.received else take_early
            try:
                loss, rows, is_signalled = run(batches, len(losses), signals.received, meanwhile)
            except FloatingPointError as error:
                raise self._diverged(f"{error} at", len(losses) + 1) from None
            losses.append(loss)
            for each_step in scheduled:
                each_step()
            for listener in listeners:
                listener.on_step_end(self)
            update(rows)
            # Ranks must stop after the same step, so they go by what its all-reduce told them.
            if is_signalled or (signals.received and self.world_size == 1 and feed.early is None):
                self._check_weights()
                if self._saver:
                    self._saver.save(self._is_stopped)
                self._interrupt()

    # Ending early.

    def _check_weights(self) -> None:
        """A step with a finite loss can still ruin the weights, and those must not be saved."""
        if self._engine.count_non_finite() > self._non_finite:
            raise self._diverged("the weights are not finite after", len(self.history.losses))

    def _diverged(self, what: str, step: int) -> FloatingPointError:
        message = f"fit: {what} step {step}, in epoch {len(self.history.epochs) + 1}"
        if self._folder is not None and self._folder.checkpoint.exists():
            message += f"; {self._folder.checkpoint} holds the last good state"
        return FloatingPointError(message)

    def _interrupt(self) -> None:
        saved = f"; saved {self._folder.checkpoint}" if self._folder else ""
        self._progress.say(f"interrupted after step {len(self.history.losses):,}{saved}")
        received = self._team.from_all(self._signals.received)  # This waits for the save.
        end_by(max(received), is_alone=self.world_size == 1)

    # Checkpoints.

    def _begin(self, resume: bool, strict: bool, epochs: int) -> None:
        self.history, self._is_stopped, self._saver = History(), False, None
        for schedule in self._schedules:
            schedule.begin()
        begin_training(self._engine.step.model)
        self._engine.begin_run(self._folder is not None)
        self._tell("on_run_start")
        if folder := self._folder:
            self._saver = Saver(self, folder, self._engine, self._schedules, self._feeds)
            if self._saver.restore(resume, strict) and self.rank == 0:
                done, steps = len(self.history.epochs), len(self.history.losses)
                line = f"resumed from {folder.checkpoint} at step {steps:,}, after epoch {done}"
                line += "; no epoch is left to train" if done >= epochs else ""
                print(line, file=sys.stdout if self._is_shown else sys.stderr, flush=True)
        self._team.start_alike([*self._engine.parameters(), *self.model.buffers()])
        self._non_finite = self._engine.count_non_finite()


def _listed(given: Any) -> list[Any]:
    if given is None:
        return []
    return list(given) if isinstance(given, Sequence) else [given]
