"""What all schedules share: a count of epochs, the rates they began from, and state to save."""

from __future__ import annotations

import copy
import inspect
import math
from typing import Any, ClassVar

from treadle.core.tensor import Tensor
from treadle.optim.optimizer import Optimizer


class LRScheduler:
    """The base class of schedules, which set an optimizer's learning rates as training goes on.

    Call `step` after the optimizer's. An "epoch" is one such call, whether you make it for each
    batch or for each pass over the data. A subclass defines `get_lr`, from the count `last_epoch`
    and the initial rates `base_lrs`.
    """

    _function_lists: ClassVar[tuple[str, ...]] = ()  # Attributes that hold the user's callables.
    _is_initial = False

    def __init__(self, optimizer: Optimizer, last_epoch: int = -1) -> None:
        self.optimizer = checked_optimizer(optimizer)
        for group, rate in zip(optimizer.param_groups, self._rates()):
            if last_epoch == -1:
                group.setdefault("initial_lr", rate)
            elif "initial_lr" not in group:
                raise KeyError(f"resuming at last_epoch={last_epoch} needs each group's initial_lr")
        self.base_lrs = self._rates("initial_lr")
        self._start(last_epoch)

    def get_lr(self) -> list[float]:
        """The rate of each group for `last_epoch`."""
        raise NotImplementedError

    def get_last_lr(self) -> list[float]:
        """The rates that this schedule set last."""
        return self._last_lr

    def step(self, epoch: float | None = None) -> None:
        """Moves to the next epoch, or jumps to `epoch`."""
        self._step_count += 1
        self._move(epoch)

    def state_dict(self) -> dict[str, Any]:
        """The schedule's state as plain values, without the optimizer.

        A function that it was given is left out. Of a callable object, the attributes are kept.
        """
        state = {name: value for name, value in vars(self).items() if name != "optimizer"}
        for name in self._function_lists:
            state[name] = [
                None if inspect.isroutine(function) else dict(getattr(function, "__dict__", {}))
                for function in state[name]
            ]
        return state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restores what `state_dict` gave. Load the optimizer's own state too."""
        state = copy.deepcopy(state_dict)
        for name in self._function_lists:
            for function, attributes in zip(getattr(self, name), state.pop(name)):
                if attributes:
                    vars(function).update(attributes)
        vars(self).update(state)

    def _start(self, last_epoch: int = -1) -> None:
        self.last_epoch: Any = last_epoch
        self._step_count = 0
        self._is_initial = True
        self.step()
        self._is_initial = False

    def _move(self, epoch: float | None) -> None:
        self.last_epoch = self.last_epoch + 1 if epoch is None else epoch
        self._set_rates(self.get_lr() if epoch is None else self._get_closed_form_lr())

    def _get_closed_form_lr(self) -> list[float]:
        """The rates for `last_epoch`, whatever they were before."""
        return self.get_lr()

    def _rates(self, name: str = "lr") -> list[float]:
        return [float(group[name]) for group in self.optimizer.param_groups]

    def _set_rates(self, rates: list[float]) -> None:
        for group, rate in zip(self.optimizer.param_groups, rates, strict=True):
            if isinstance(group["lr"], Tensor):
                group["lr"].fill_(rate)
            else:
                group["lr"] = float(rate)
        self._last_lr = self._rates()


def checked_optimizer(optimizer: Optimizer) -> Optimizer:
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"{type(optimizer).__name__} is not an Optimizer")
    return optimizer


def per_group(name: str, value: Any, optimizer: Optimizer) -> list[Any]:
    """A setting that was given once for all groups, or once for each."""
    count = len(checked_optimizer(optimizer).param_groups)
    if not isinstance(value, list | tuple):
        return [value] * count
    if len(value) != count:
        raise ValueError(f"{name} has {len(value)} values for {count} parameter groups")
    return list(value)


def check_choice(name: str, value: str, *choices: str) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}; got {value!r}")


def check_count(name: str, value: Any) -> None:
    if value is None or value < 1 or value % 1:
        raise ValueError(f"{name} must be a positive integer, got {value}")


def check_fraction(name: str, value: float) -> None:
    if not 0 <= value <= 1:
        raise ValueError(f"{name} must be between 0 and 1, got {value}")


def half_cosine(progress: float) -> float:
    """Falls smoothly from 1 to 0 as `progress` goes from 0 to 1."""
    return (1 + math.cos(math.pi * progress)) / 2


def blend(start: float, end: float, weight: float) -> float:
    return start + (end - start) * weight
