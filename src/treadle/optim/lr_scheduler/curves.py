"""Schedules that multiply the first rate by a function of the epoch."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import ClassVar

from treadle.optim.lr_scheduler.base import (
    LRScheduler,
    blend,
    check_count,
    check_fraction,
    half_cosine,
    per_group,
)
from treadle.optim.optimizer import Optimizer

Factor = Callable[[int], float]


class Curve(LRScheduler):
    """A schedule whose rate is the initial one times `_height(epoch)`.

    Each step scales the current rate by the change in height, so other changes to the rate are
    kept.
    """

    eta_min = 0.0  # The rate at height zero.
    _scales_on_resuming: ClassVar[bool] = False  # PyTorch's staircases do, and its slopes do not.

    def _height(self, epoch: float) -> float:
        raise NotImplementedError

    def get_lr(self) -> list[float]:
        epoch, rates = self.last_epoch, self._rates()
        now, before = self._height(epoch), self._height(epoch - 1) if epoch > 0 else 1
        if now == before or (self._is_initial and epoch > 0 and not self._scales_on_resuming):
            return rates
        if before == 0:
            return [rate + (base - self.eta_min) * now for rate, base in zip(rates, self.base_lrs)]
        return [blend(self.eta_min, rate, now / before) for rate in rates]

    def _get_closed_form_lr(self) -> list[float]:
        return [blend(self.eta_min, base, self._height(self.last_epoch)) for base in self.base_lrs]


class StepLR(Curve):
    """Multiplies the rate by `gamma` every `step_size` epochs.

    Examples:
        >>> optimizer = optim.SGD(nn.Linear(1, 1).parameters(), lr=1.0)
        >>> schedule = optim.lr_scheduler.StepLR(optimizer, step_size=2, gamma=0.5)
        >>> for epoch in range(3):
        ...     print(schedule.get_last_lr())
        ...     optimizer.step()
        ...     schedule.step()
        [1.0]
        [1.0]
        [0.5]
    """

    _scales_on_resuming = True

    def __init__(
        self, optimizer: Optimizer, step_size: int, gamma: float = 0.1, last_epoch: int = -1
    ) -> None:
        check_count("step_size", step_size)
        self.step_size, self.gamma = step_size, gamma
        super().__init__(optimizer, last_epoch)

    def _height(self, epoch: float) -> float:
        return self.gamma ** (epoch // self.step_size)


class MultiStepLR(Curve):
    """Multiplies the rate by `gamma` at each milestone."""

    _scales_on_resuming = True

    def __init__(
        self,
        optimizer: Optimizer,
        milestones: Iterable[int],
        gamma: float = 0.1,
        last_epoch: int = -1,
    ) -> None:
        self.milestones, self.gamma = list(milestones), gamma
        super().__init__(optimizer, last_epoch)

    def _height(self, epoch: float) -> float:
        return self.gamma ** sum(milestone <= epoch for milestone in self.milestones)


class ConstantLR(Curve):
    """Multiplies the rate by `factor` for the first `total_iters` epochs."""

    _scales_on_resuming = True

    def __init__(
        self,
        optimizer: Optimizer,
        factor: float = 1 / 3,
        total_iters: int = 5,
        last_epoch: int = -1,
    ) -> None:
        check_fraction("factor", factor)
        self.factor, self.total_iters = factor, total_iters
        super().__init__(optimizer, last_epoch)

    def _height(self, epoch: float) -> float:
        return self.factor if epoch < self.total_iters else 1


class LinearLR(Curve):
    """Scales the rate by a factor that moves evenly from `start_factor` to `end_factor`.

    That takes `total_iters` epochs, and the factor then stays.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        start_factor: float = 1 / 3,
        end_factor: float = 1.0,
        total_iters: int = 5,
        last_epoch: int = -1,
    ) -> None:
        check_fraction("start_factor", start_factor)
        check_fraction("end_factor", end_factor)
        self.start_factor, self.end_factor, self.total_iters = start_factor, end_factor, total_iters
        super().__init__(optimizer, last_epoch)

    def _height(self, epoch: float) -> float:
        return blend(self.start_factor, self.end_factor, _progress(epoch, self.total_iters))


class ExponentialLR(Curve):
    """Multiplies the rate by `gamma` every epoch."""

    def __init__(self, optimizer: Optimizer, gamma: float, last_epoch: int = -1) -> None:
        self.gamma = gamma
        super().__init__(optimizer, last_epoch)

    def _height(self, epoch: float) -> float:
        return self.gamma**epoch


class PolynomialLR(Curve):
    """Lowers the rate to zero: it is `initial_lr * (1 - epoch / total_iters) ** power`."""

    def __init__(
        self, optimizer: Optimizer, total_iters: int = 5, power: float = 1.0, last_epoch: int = -1
    ) -> None:
        self.total_iters, self.power = total_iters, power
        super().__init__(optimizer, last_epoch)

    def _height(self, epoch: float) -> float:
        return (1 - _progress(epoch, self.total_iters)) ** self.power


class CosineAnnealingLR(Curve):
    """Lowers the rate to `eta_min` in `T_max` epochs along a cosine, which then rises again.

    ```
    lr = eta_min + (initial_lr - eta_min) * (1 + cos(pi * epoch / T_max)) / 2
    ```
    """

    def __init__(
        self, optimizer: Optimizer, T_max: int, eta_min: float = 0.0, last_epoch: int = -1
    ) -> None:
        if T_max <= 0:
            raise ValueError(f"T_max must be positive, got {T_max}")
        self.T_max, self.eta_min = T_max, eta_min
        super().__init__(optimizer, last_epoch)

    def _height(self, epoch: float) -> float:
        return half_cosine(epoch / self.T_max)


class LambdaLR(LRScheduler):
    """Sets the rate to `initial_lr * lr_lambda(epoch)`.

    Give one function, or one for each group.
    """

    _function_lists = ("lr_lambdas",)

    def __init__(
        self, optimizer: Optimizer, lr_lambda: Factor | Sequence[Factor], last_epoch: int = -1
    ) -> None:
        self.lr_lambdas: list[Factor] = per_group("lr_lambda", lr_lambda, optimizer)
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        return self._scaled(self.base_lrs)

    def _scaled(self, rates: list[float]) -> list[float]:
        return [rate * factor(self.last_epoch) for rate, factor in zip(rates, self.lr_lambdas)]


class MultiplicativeLR(LambdaLR):
    """Multiplies the current rate by `lr_lambda(epoch)` every epoch."""

    def get_lr(self) -> list[float]:
        return self._rates() if self._is_initial else self._scaled(self._rates())


def _progress(epoch: float, total: int) -> float:
    return min(epoch / total, 1) if total else 0
