"""Runs a `Step` on this rank's batches, and combines what the ranks find."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

import treadle
from treadle import Tensor
from treadle.nn.parallel import DistributedDataParallel
from treadle.nn.utils.inspection import evaluating
from treadle.train.feed import Feed
from treadle.train.staging import Staging
from treadle.train.step import RankShare, Step
from treadle.train.team import Team
from treadle.utils.data.recipe import Loaded


class Engine:
    def __init__(self, step: Step, team: Team, is_compiled: bool) -> None:
        self._step, self._team = step, team
        self._staging = Staging(self.parameters()[0], is_compiled)
        self._train = treadle.compile(step.train) if is_compiled else step.train
        self._validate = treadle.compile(step.validate) if is_compiled else step.validate

    def feed(self, name: str, source: Iterable[Any]) -> Feed:
        return Feed(name, source, self._team, self._staging)

    def parameters(self) -> list[Tensor]:
        """The model's, and then any others of the optimizer."""
        groups = self._step.optimizer.param_groups
        trained = (parameter for group in groups for parameter in group["params"])
        return list({id(x): x for x in (*self._step.model.parameters(), *trained)}.values())

    def count_non_finite(self) -> int:
        arrays = (parameter.detach().cpu().numpy() for parameter in self.parameters())
        return sum(int(np.count_nonzero(~np.isfinite(array))) for array in arrays)

    @contextlib.contextmanager
    def training(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(treadle.enable_grad())
            if isinstance(model := self._step.model, DistributedDataParallel):
                # The step does the averaging itself, since it knows how many rows each rank has.
                stack.enter_context(model.no_sync())
            if not self._staging.is_compiled:
                # A resumed run would compile its hot operations later, and so round differently.
                stack.callback(treadle.set_hot_threshold, treadle.get_hot_threshold())
                treadle.set_hot_threshold(math.inf)
            yield

    def begin_epoch(self) -> None:
        """A layer that alone is in evaluation mode has been frozen, and stays so."""
        if not self._step.model.training:
            self._step.model.train()

    @property
    def is_queued(self) -> bool:
        """Whether a step's call returns before its work is done, as on a GPU."""
        return self.parameters()[0].is_cuda

    def run(
        self, batches: list[Loaded], number: int, signal: int, meanwhile: Callable[[], None] | None
    ) -> tuple[float, int, bool]:
        """Takes step `number`. Returns its loss, its rows, and if a team's rank has a `signal`."""
        team, count = self._team, len(batches)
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

    def evaluate(self, feed: Feed) -> dict[str, float]:
        model, names = self._step.model, ["loss", *self._step.metrics]
        sums = np.zeros(1 + len(names))  # The rows come first.
        with evaluating(model):
            feed.begin_pass()
            while taken := feed.take(1):
                ((batch, rows),) = taken
                if rows:
                    sums += rows * np.array([1, *self._validate(batch).tolist()])
        sums = np.sum(self._team.from_all(sums), axis=0)
        return dict(zip(names, (sums[1:] / sums[0]).tolist()))


def _scalar(number: float) -> Tensor:
    """In 64 bits, so that nothing is rounded before the step casts it."""
    return treadle.from_numpy(np.array(number))
