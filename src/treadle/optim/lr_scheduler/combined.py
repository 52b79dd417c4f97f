"""Schedules made of others, in turn or all at once."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Sequence
from typing import Any

from treadle.optim.lr_scheduler.base import LRScheduler
from treadle.optim.lr_scheduler.plateau import ReduceLROnPlateau
from treadle.optim.optimizer import Optimizer


class Combination(LRScheduler):
    def __init__(self, schedulers: Sequence[LRScheduler], optimizer: Optimizer | None) -> None:
        name = type(self).__name__
        if not schedulers:
            raise ValueError(f"{name} needs at least one scheduler")
        self.optimizer = optimizer or schedulers[0].optimizer
        for scheduler in schedulers:
            if isinstance(scheduler, ReduceLROnPlateau):
                raise ValueError(f"{name} cannot hold ReduceLROnPlateau, which needs a metric")
            if scheduler.optimizer is not self.optimizer:
                raise ValueError(f"{name}: all schedulers must belong to the same optimizer")
        self._schedulers = list(schedulers)
        self._last_lr = self._rates()
        self._step_count = self.last_epoch = 0

    def state_dict(self) -> dict[str, Any]:
        parts = [scheduler.state_dict() for scheduler in self._schedulers]
        return {**super().state_dict(), "_schedulers": parts}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        own = dict(state_dict)
        for scheduler, part in list(zip(self._schedulers, own.pop("_schedulers"), strict=True)):
            scheduler.load_state_dict(part)
        super().load_state_dict(own)


class SequentialLR(Combination):
    """Follows one schedule after another. At each milestone the next starts from its epoch 0."""

    def __init__(
        self,
        optimizer: Optimizer,
        schedulers: Sequence[LRScheduler],
        milestones: Sequence[int],
        last_epoch: int = -1,
    ) -> None:
        super().__init__(schedulers, optimizer)
        if len(milestones) != len(schedulers) - 1:
            raise ValueError(
                f"SequentialLR: {len(schedulers)} schedulers need {len(schedulers) - 1} "
                f"milestones, got {len(milestones)}"
            )
        self._milestones = list(milestones)
        self._set_rates(self._rates("initial_lr"))  # Each part changed them when it was made.
        for scheduler in schedulers:
            scheduler.last_epoch -= 1  # And took a first step.
        self._start(last_epoch)

    def _move(self, epoch: float | None) -> None:
        self.last_epoch = self.last_epoch + 1 if epoch is None else epoch
        turn = bisect_right(self._milestones, self.last_epoch)
        current = self._schedulers[turn]
        elapsed = self.last_epoch - (self._milestones[turn - 1] if turn else 0)
        if self._is_initial and self.last_epoch == 0:
            current._start()
        elif self._is_initial or epoch is not None or elapsed == 0:
            current._move(elapsed)
        else:
            current.step()
        self._last_lr = self._rates()


class ChainedScheduler(Combination):
    """Steps every schedule each epoch, so that their factors multiply."""

    def __init__(
        self, schedulers: Sequence[LRScheduler], optimizer: Optimizer | None = None
    ) -> None:
        super().__init__(schedulers, optimizer)

    def _move(self, epoch: float | None) -> None:
        if epoch:
            raise NotImplementedError("ChainedScheduler cannot jump to an epoch; call step()")
        self.last_epoch = self.last_epoch + 1 if epoch is None else 0
        if self.last_epoch == 0:
            self._set_rates(self._rates("initial_lr"))
        for scheduler in self._schedulers:
            if self.last_epoch == 0:
                scheduler._start()
            else:
                scheduler.step()
        self._last_lr = self._rates()
