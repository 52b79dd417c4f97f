"""Runs a `Step` on this rank's batches, and combines what the ranks find."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

import treadle
from treadle import Tensor
from treadle.compiler.reproducible import Reproducible
from treadle.nn.parallel import DistributedDataParallel
from treadle.nn.utils.inspection import evaluating
from treadle.train.feed import Feed
from treadle.train.fingerprint import copied
from treadle.train.metrics import WholeSetMetric
from treadle.train.staging import Staging
from treadle.train.step import Forward, RankShare, Step
from treadle.train.team import Team
from treadle.utils.data.recipe import Loaded


class Engine:
    def __init__(self, step: Step, team: Team, is_compiled: bool) -> None:
        self.step, self.team = step, team
        self._staging = Staging(self.parameters()[0], is_compiled)
        self._train: Callable[..., Any] = Reproducible(step.train) if is_compiled else step.train
        self._validate: Callable[..., Any] = (
            Reproducible(step.validate) if is_compiled else step.validate
        )
        # These two are no part of a run, so their programs may depend on earlier calls.
        prepare = treadle.compile(disable=not is_compiled)
        self._evaluate, self._predict = prepare(step.validate), prepare(step.predict)

    def _of_the_run(self) -> list[Reproducible]:
        return [x for x in (self._train, self._validate) if isinstance(x, Reproducible)]

    def usual_shapes(self) -> list[Any]:
        """Those of the run's first batches, on each rank. They decide which programs it uses."""
        return self.team.from_all([function.usual for function in self._of_the_run()])

    def begin_run(self, is_saved: bool, usual_shapes: list[Any] | None = None) -> None:
        """A resumed run passes what `usual_shapes` gave."""
        fits = usual_shapes is not None and len(usual_shapes) == self.team.size
        own = usual_shapes[self.team.rank] if usual_shapes and fits else []
        for function, usual in itertools.zip_longest(self._of_the_run(), own):
            if function is not None:
                function.begin_run(usual, is_saved)

    def begin_epoch(self, number: int, feeds: Iterable[Feed]) -> None:
        """The feeds are those for training and, if there is one, for validation."""
        for function, feed in zip(self._of_the_run(), feeds):
            function.passes, function.batch_size = number, feed.batch_size

    def feed(self, name: str, source: Iterable[Any], is_saved: bool = False) -> Feed:
        return Feed(name, source, self.team, self._staging, is_saved)

    def parameters(self) -> list[Tensor]:
        """The model's, and then any others of the optimizers."""
        parameters = *self.step.model.parameters(), *self.step.optimised()
        return list({id(x): x for x in parameters}.values())

    def count_non_finite(self) -> int:
        arrays = (parameter.detach().cpu().numpy() for parameter in self.parameters())
        return sum(int(np.count_nonzero(~np.isfinite(array))) for array in arrays)

    @contextlib.contextmanager
    def training(self, is_compiled: bool = True) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(treadle.enable_grad())
            if isinstance(model := self.step.model, DistributedDataParallel):
                # The step does the averaging itself, since it knows how many rows each rank has.
                stack.enter_context(model.no_sync())
            if not (is_compiled and self._staging.is_compiled):
                # A resumed run would become hot later, and so round differently.
                stack.callback(treadle.set_hot_threshold, treadle.get_hot_threshold())
                treadle.set_hot_threshold(math.inf)
            yield

    @property
    def is_queued(self) -> bool:
        """Whether a step's call returns before its work is done, as on a GPU."""
        return self.parameters()[0].is_cuda

    def run(
        self, batches: list[Loaded], number: int, signal: int, meanwhile: Callable[[], None] | None
    ) -> tuple[float, int, bool]:
        """Takes step `number`. Returns its loss, its rows, and if a team's rank has a `signal`."""
        team, count = self.team, len(batches)
        if count == team.size == 1:
            ((batch, rows),) = batches
            queued = self._train(batch)
            if meanwhile:
                meanwhile()
            return queued.item(), rows, False
        total = sum(rows for _, rows in batches)
        result: Any = None
        for i, (batch, rows) in enumerate(batches):
            share, rank = _scalar(rows / max(total, 1)) if count > 1 else None, None
            if team.size > 1:
                serial = (number * count + i) * team.size + team.rank + 1
                rank = RankShare(_scalar(float(total)), _scalar(float(signal)), _scalar(serial))
            result = self._train(batch, share, result, i == count - 1, rank)
        if team.size == 1:
            return result.item(), total, False
        loss, all_rows, signals = result.tolist()
        return loss, round(all_rows), signals != 0

    def evaluate(self, feed: Feed, is_of_the_run: bool = False) -> dict[str, float]:
        validate = self._validate if is_of_the_run else self._evaluate
        metrics = self.step.metrics
        whole = {name: x for name, x in metrics.items() if isinstance(x, WholeSetMetric)}
        averaged = ["loss", *(name for name in metrics if name not in whole)]
        sums = np.zeros(1 + len(averaged))  # The rows come first.
        batches = []  # For each, the columns of each metric.
        with evaluating(self.step.model):
            for batch, rows in feed.whole_pass():
                if rows:
                    means, columns = validate(batch)
                    sums += rows * np.array([1, *means.tolist()])
                    batches.append([[_rows_of(x) for x in metric] for metric in columns])
        sums = np.sum(self.team.from_all(sums), axis=0)
        found = dict(zip(averaged, (sums[1:] / sums[0]).tolist()))
        if whole:
            batches = [batch for part in self.team.from_all(batches) for batch in part]
            for (name, metric), parts in zip(whole.items(), zip(*batches)):
                found[name] = float(metric.score(*map(np.concatenate, zip(*parts))))
        return {name: found[name] for name in ("loss", *metrics)}

    def predict(self, source: Iterable[Any], forward: Forward) -> list[Any]:
        """The outputs for each batch. Every rank computes them all, which keeps their order."""
        feed = Feed("loader", source, Team(is_alone=True), self._staging)
        with contextlib.closing(feed), evaluating(self.step.model), treadle.no_grad():
            # An output may be a view of its batch, which the source may refill.
            return [copied(self._predict(forward, batch)) for batch, _ in feed.whole_pass()]

    def measure_eagerly(self, batch: Any) -> float:
        """The loss in evaluation mode, with nothing compiled and no autocast."""
        for stage in Staging(self.parameters()[0], is_compiled=False).plan(batch):
            batch = stage(batch)
        with self.training(is_compiled=False), evaluating(self.step.model):
            return dataclasses.replace(self.step, is_mixed=False).loss(batch).item()


def _rows_of(column: Tensor) -> np.ndarray:
    return np.array(column.numpy(force=True), ndmin=1)


def _scalar(number: float) -> Tensor:
    """In 64 bits, so that nothing is rounded before the step casts it."""
    return treadle.from_numpy(np.array(number))
