"""Code that a trainer runs between steps and between epochs."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from treadle.train.trainer import Trainer


class Callback:
    """Code that a `Trainer` calls during a run. Override any of the methods.

    They run on every rank, and `trainer.rank` says which.
    """

    # Set this to False, and a GPU's next batch may be loaded before `on_step_end`, during the step.
    changes_data = True

    def on_run_start(self, trainer: Trainer) -> None:
        """Called when `fit` starts, before any checkpoint is loaded."""

    def on_epoch_start(self, trainer: Trainer) -> None:
        """Called before each epoch.

        It is also called on resuming in the middle of one. Any changes that it then makes to
        checkpointed state are undone, since the checkpoint already has them.
        """

    def on_step_end(self, trainer: Trainer) -> None:
        """Called after each step, whose loss is `trainer.history.losses[-1]`."""

    def on_epoch_end(self, trainer: Trainer) -> None:
        """Called after each epoch, before its checkpoint. Its record is the history's last."""

    def on_run_end(self, trainer: Trainer) -> None:
        """Called after the last epoch's checkpoint, unless the run was interrupted or failed."""

    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint keeps of this callback: tensors and plain values."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restores what `state_dict` gave. By default each entry becomes an attribute."""
        vars(self).update(state)


class EachEpoch(Callback):
    """Wraps a plain function that was given as a callback, and calls it after each epoch."""

    def __init__(self, function: Callable[[Trainer], object]) -> None:
        if not callable(function):
            raise TypeError(f"Trainer: a callback is a Callback or a function, not {function!r}")
        self._function = function

    def on_epoch_end(self, trainer: Trainer) -> None:
        self._function(trainer)


class EarlyStopping(Callback):
    """Stops after `patience` epochs in which `monitor` has not beaten its best by `min_delta`.

    With `restore_best`, the model ends the run with the weights of the best epoch.
    """

    def __init__(
        self,
        patience: int = 5,
        monitor: str = "validation_loss",
        *,
        mode: str = "min",
        min_delta: float = 0.0,
        restore_best: bool = True,
    ) -> None:
        if mode not in ("min", "max"):
            raise ValueError(f"EarlyStopping: mode must be 'min' or 'max', got {mode!r}")
        if patience < 1 or min_delta < 0:
            raise ValueError("EarlyStopping: patience must be at least 1, and min_delta at least 0")
        self.patience, self.monitor, self.mode = patience, monitor, mode
        self.min_delta, self.restore_best = min_delta, restore_best

    def on_run_start(self, trainer: Trainer) -> None:
        self.best = math.inf if self.mode == "min" else -math.inf
        self.best_epoch = 0
        self.best_weights: dict[str, Any] = {}

    def on_epoch_start(self, trainer: Trainer) -> None:
        if len(trainer.history.epochs) - self.best_epoch >= self.patience:
            trainer.stop()

    def on_epoch_end(self, trainer: Trainer) -> None:
        record = trainer.history.epochs[-1]
        if self.monitor not in record:
            raise ValueError(f"EarlyStopping: {self.monitor!r} is not among {', '.join(record)}")
        value = record[self.monitor]
        if math.isnan(value) or value == (math.inf if self.mode == "min" else -math.inf):
            raise FloatingPointError(
                f"EarlyStopping: {self.monitor} is {value} in epoch {record['epoch']}, so epochs "
                "cannot be compared; look for missing or extreme values in the validation data"
            )
        if (self.best - value if self.mode == "min" else value - self.best) > self.min_delta:
            self.best, self.best_epoch = value, record["epoch"]
            if self.restore_best:
                weights = trainer.model.state_dict()
                self.best_weights = {name: tensor.clone() for name, tensor in weights.items()}

    def on_run_end(self, trainer: Trainer) -> None:
        if self.restore_best and self.best_weights:
            trainer.model.load_state_dict(self.best_weights)
            trainer.history.kept_epoch = self.best_epoch

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("best", "best_epoch", "best_weights")}
