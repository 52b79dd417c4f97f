"""An optimizer's settings over a run: as the program gave them, and as a scheduler moves them."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator, Sequence
from typing import Any

from treadle import Tensor
from treadle.optim import Optimizer
from treadle.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau
from treadle.train.history import History


class Schedule:
    def __init__(self, optimizer: Optimizer, scheduler: LRScheduler | None, interval: str) -> None:
        if interval not in ("epoch", "step"):
            raise ValueError(f"Trainer: scheduler_interval is 'epoch' or 'step', not {interval!r}")
        if interval == "step" and isinstance(scheduler, ReduceLROnPlateau):
            raise ValueError("Trainer: ReduceLROnPlateau watches epochs, so it cannot step faster")
        self._optimizer, self._scheduler = optimizer, scheduler
        self.each_step = scheduler.step if scheduler and interval == "step" else None
        self._given: dict[str, Any] | None = None  # As they were before the first step.
        self._left: dict[str, Any] | None = None  # As this trainer's last `fit` left them.

    def end_epoch(self, record: dict[str, Any]) -> None:
        if isinstance(self._scheduler, ReduceLROnPlateau):
            self._scheduler.step(record.get("validation_loss", record["loss"]))
        elif self._scheduler is not None and self.each_step is None:
            self._scheduler.step()

    def begin(self) -> None:
        self._given = self._given or self._settings()

    def end(self) -> None:
        self._left = self._settings()

    @contextlib.contextmanager
    def preserved(self, count: int | None) -> Iterator[None]:
        """Undoes what the block does to the optimizer and the scheduler.

        The block sees only the first `count` groups, since it may add the others again.
        """
        holders = [x for x in (self._optimizer, self._scheduler) if x is not None]
        states = [copy.deepcopy(holder.state_dict()) for holder in holders]
        groups = list(self._optimizer.param_groups)
        self._optimizer.param_groups[:] = groups[:count]
        yield
        self._optimizer.param_groups[:] = groups
        for holder, state in zip(holders, states):
            holder.load_state_dict(state)

    def state_dict(self, parameters: Sequence[Tensor]) -> dict[str, Any]:
        """Its `groups` name the parameters by their places in `parameters`."""
        places = {id(parameter): i for i, parameter in enumerate(parameters)}
        groups = self._optimizer.param_groups
        return {
            "groups": [[places[id(x)] for x in group["params"]] for group in groups],
            "optimizer": self._optimizer.state_dict(),
            "optimizer_class": type(self._optimizer).__name__,
            "scheduler": self._scheduler and self._scheduler.state_dict(),
            "given": self._given,
        }

    def check_fits(self, state: dict[str, Any]) -> None:
        if (saved := state["optimizer_class"]) != (own := type(self._optimizer).__name__):
            raise ValueError(f"its optimizer is {saved}, and this one is {own}")

    def load_state_dict(
        self, state: dict[str, Any], history: History, parameters: Sequence[Tensor]
    ) -> None:
        """Settings that the program has changed since the checkpoint was made stay changed."""
        now, before = self._settings(), self._left or state["given"]
        groups = self._optimizer.param_groups
        mine = [{**group} for group in groups]
        for places in state["groups"][len(groups) :]:  # A callback added these during the run.
            self._optimizer.add_param_group({"params": [parameters[i] for i in places]})
        self._optimizer.load_state_dict(state["optimizer"])
        # A schedule's state derives from its settings, so a new one is run up to this point.
        is_new = self._left is None and self._scheduler is not None and now != before
        for group, own, new, old in zip(groups, mine, now["groups"], before["groups"]):
            group.update({key: own[key] for key in new if is_new or new[key] != old.get(key)})
        if is_new:
            for record in history.epochs:
                self.end_epoch(record)
            for _ in history.losses if self.each_step else ():
                self._scheduler.step()  # type: ignore[union-attr]
        elif self._scheduler is not None:
            self._scheduler.load_state_dict(state["scheduler"])

    def _settings(self) -> dict[str, Any]:
        groups = [
            {key: value for key, value in group.items() if key != "params"}
            for group in self._optimizer.param_groups
        ]
        scheduler = self._scheduler and [
            type(self._scheduler).__name__,
            self.each_step is None,
            self._scheduler.state_dict(),
        ]
        return _plain({"groups": groups, "scheduler": scheduler})


def _plain(value: Any) -> Any:
    """A copy that compares equal to itself after a trip through a file."""
    if isinstance(value, dict):
        return {key: _plain(entry) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return value.tolist() if isinstance(value, Tensor) else copy.copy(value)


def schedules_for(
    optimizers: Sequence[Optimizer], schedulers: Sequence[LRScheduler], interval: str
) -> list[Schedule]:
    """One for each optimizer, with the scheduler that was made for it, if one was."""
    if not optimizers:
        raise ValueError("Trainer: the list of optimizers is empty")
    found = [[x for x in schedulers if x.optimizer is optimizer] for optimizer in optimizers]
    if sum(map(len, found)) != len(schedulers):
        raise ValueError("Trainer: a scheduler was made for an optimizer that is not the trainer's")
    if any(len(own) > 1 for own in found):
        raise ValueError("Trainer: an optimizer has two schedulers; join them by ChainedScheduler")
    return [Schedule(x, own[0] if own else None, interval) for x, own in zip(optimizers, found)]
