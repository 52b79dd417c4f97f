"""Schedules whose rate rises as well as falls."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from treadle.optim.lr_scheduler.base import (
    LRScheduler,
    blend,
    check_choice,
    check_count,
    check_fraction,
    half_cosine,
    per_group,
)
from treadle.optim.optimizer import Optimizer

PerGroup = float | Sequence[float]


class CosineAnnealingWarmRestarts(LRScheduler):
    """Lowers the rate to `eta_min` along a cosine, and then restarts from the initial rate.

    The first descent takes `T_0` epochs, and each later one is `T_mult` times as long as the last.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        T_0: int,
        T_mult: int = 1,
        eta_min: float = 0.0,
        last_epoch: int = -1,
    ) -> None:
        check_count("T_0", T_0)
        check_count("T_mult", T_mult)
        self.T_0, self.T_mult, self.eta_min = T_0, T_mult, eta_min
        self.T_cur: float = last_epoch  # Epochs since the last restart.
        self.T_i = T_0  # The length of this descent.
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        height = half_cosine(self.T_cur / self.T_i)
        return [blend(self.eta_min, base, height) for base in self.base_lrs]

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        if "T_cur" not in state_dict:  # The first release saved only `last_epoch`.
            self._jump_to(self.last_epoch)

    def _move(self, epoch: float | None) -> None:
        if epoch is None and self.last_epoch >= 0:
            epoch, self.T_cur = self.last_epoch + 1, self.T_cur + 1
            if self.T_cur >= self.T_i:
                self.T_cur, self.T_i = self.T_cur % self.T_i, self.T_i * self.T_mult
        else:
            self._jump_to(epoch := epoch or 0)
        self.last_epoch = math.floor(epoch)
        self._set_rates(self.get_lr())

    def _jump_to(self, epoch: float) -> None:
        elapsed, length = epoch, self.T_0
        if elapsed < 0:
            raise ValueError(f"the epoch must not be negative, got {elapsed}")
        while self.T_mult > 1 and elapsed >= length:
            elapsed, length = elapsed - length, length * self.T_mult
        self.T_cur, self.T_i = elapsed % length, length


class MomentumCycle(LRScheduler):
    """Moves the momentum, or Adam's first beta, down as the rate goes up."""

    def __init__(
        self,
        optimizer: Optimizer,
        cycle_momentum: bool,
        base_momentum: PerGroup,
        max_momentum: PerGroup,
        last_epoch: int,
    ) -> None:
        self.cycle_momentum = cycle_momentum
        self.base_momentums = per_group("base_momentum", base_momentum, optimizer)
        self.max_momentums = per_group("max_momentum", max_momentum, optimizer)
        if cycle_momentum and not optimizer.defaults.keys() & {"momentum", "betas"}:
            raise ValueError("cycle_momentum needs an optimizer with momentum or betas")
        super().__init__(optimizer, last_epoch)

    def _rise(self) -> float:
        """How far the rate is from its base towards its peak, where that is 1."""
        raise NotImplementedError

    def _set_rates(self, rates: list[float]) -> None:
        super()._set_rates(rates)
        if not self.cycle_momentum:
            return
        rise = self._rise()
        groups = self.optimizer.param_groups
        for group, high, low in zip(groups, self.max_momentums, self.base_momentums):
            if "betas" in self.optimizer.defaults:
                group["betas"] = (blend(high, low, rise), *group["betas"][1:])
            else:
                group["momentum"] = blend(high, low, rise)


class CyclicLR(MomentumCycle):
    """Moves the rate from `base_lr` up to `max_lr` and back, in straight lines, again and again.

    `mode="triangular2"` halves the height after each cycle, and `"exp_range"` multiplies it by
    `gamma` at each step. `scale_fn` replaces `mode`: it gives the height from the number of the
    cycle, or with `scale_mode="iterations"` that of the step. With `cycle_momentum`, the momentum
    falls as the rate rises. Call `step` after each batch.
    """

    _function_lists = ("scale_fns",)

    def __init__(
        self,
        optimizer: Optimizer,
        base_lr: PerGroup,
        max_lr: PerGroup,
        step_size_up: int = 2000,
        step_size_down: int | None = None,
        mode: str = "triangular",
        gamma: float = 1.0,
        scale_fn: Callable[[float], float] | None = None,
        scale_mode: str = "cycle",
        cycle_momentum: bool = True,
        base_momentum: PerGroup = 0.8,
        max_momentum: PerGroup = 0.9,
        last_epoch: int = -1,
    ) -> None:
        if scale_fn is None:
            check_choice("mode", mode, "triangular", "triangular2", "exp_range")
        check_choice("scale_mode", scale_mode, "cycle", "iterations")
        self.min_lrs = per_group("base_lr", base_lr, optimizer)
        self.max_lrs = per_group("max_lr", max_lr, optimizer)
        self.step_size_up = step_size_up
        self.step_size_down = step_size_up if step_size_down is None else step_size_down
        if self.step_size_up <= 0 or self.step_size_down < 0:
            raise ValueError("step_size_up must be positive, and step_size_down at least 0")
        self.mode, self.gamma, self.scale_mode = mode, gamma, scale_mode
        self.scale_fns = [] if scale_fn is None else [scale_fn]
        for group, rate in zip(optimizer.param_groups, self.min_lrs):
            group["initial_lr"] = rate
        super().__init__(optimizer, cycle_momentum, base_momentum, max_momentum, last_epoch)

    def get_lr(self) -> list[float]:
        rise = self._rise()
        return [blend(low, high, rise) for low, high in zip(self.min_lrs, self.max_lrs)]

    def _rise(self) -> float:
        epoch, up, down = self.last_epoch, self.step_size_up, self.step_size_down
        cycles, elapsed = divmod(epoch, up + down)
        triangle = elapsed / up if elapsed <= up else 1 - (elapsed - up) / down
        if self.scale_fns:
            return triangle * self.scale_fns[0](cycles + 1 if self.scale_mode == "cycle" else epoch)
        if self.mode == "exp_range":
            return triangle * self.gamma**epoch
        return triangle * 0.5**cycles if self.mode == "triangular2" else triangle


class OneCycleLR(MomentumCycle):
    """Raises the rate to `max_lr` and then lowers it to almost nothing, once in the whole run.

    The run has `total_steps` steps, or `epochs * steps_per_epoch`, and the rise takes the fraction
    `pct_start` of them. The rate starts at `max_lr / div_factor`, and ends `final_div_factor` times
    lower than that. `three_phase` first falls back to the initial rate as quickly as it rose. With
    `cycle_momentum`, the momentum falls as the rate rises. Call `step` after each batch.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        max_lr: PerGroup,
        total_steps: int | None = None,
        epochs: int | None = None,
        steps_per_epoch: int | None = None,
        pct_start: float = 0.3,
        anneal_strategy: str = "cos",
        cycle_momentum: bool = True,
        base_momentum: PerGroup = 0.85,
        max_momentum: PerGroup = 0.95,
        div_factor: float = 25.0,
        final_div_factor: float = 1e4,
        three_phase: bool = False,
        last_epoch: int = -1,
    ) -> None:
        if total_steps is None:
            if epochs is None or steps_per_epoch is None:
                raise ValueError("OneCycleLR needs total_steps, or epochs and steps_per_epoch")
            check_count("epochs", epochs)
            total_steps = epochs * steps_per_epoch
        check_count("total_steps", total_steps)
        check_fraction("pct_start", pct_start)
        check_choice("anneal_strategy", anneal_strategy, "cos", "linear")
        self.total_steps, self.anneal_strategy = total_steps, anneal_strategy
        # Each corner of the schedule: its step, the group's setting for its rate, and its rise.
        peak = pct_start * total_steps - 1
        self.corners: list[tuple[float, str, float]] = [
            (0, "initial_lr", 0),
            (peak, "max_lr", 1),
            *([(2 * peak, "initial_lr", 0)] if three_phase else []),
            (total_steps - 1, "min_lr", 0),
        ]
        max_lrs = per_group("max_lr", max_lr, optimizer)
        if last_epoch == -1:
            for group, rate in zip(optimizer.param_groups, max_lrs):
                first = rate / div_factor
                group.update(initial_lr=first, max_lr=rate, min_lr=first / final_div_factor)
        super().__init__(optimizer, cycle_momentum, base_momentum, max_momentum, last_epoch)

    def get_lr(self) -> list[float]:
        if self.last_epoch > self.total_steps:
            raise ValueError(f"OneCycleLR has {self.total_steps} steps, and all have been taken")
        phase, weight = self._place()
        start, end = self.corners[phase][1], self.corners[phase + 1][1]
        return [blend(group[start], group[end], weight) for group in self.optimizer.param_groups]

    def _rise(self) -> float:
        phase, weight = self._place()
        return blend(self.corners[phase][2], self.corners[phase + 1][2], weight)

    def _place(self) -> tuple[int, float]:
        """The corner last passed, and how far the schedule has gone towards the next."""
        phase = sum(self.last_epoch > step for step, _, _ in self.corners[1:-1])
        start, end = self.corners[phase][0], self.corners[phase + 1][0]
        progress = (self.last_epoch - start) / (end - start) if end != start else 1
        return phase, progress if self.anneal_strategy == "linear" else 1 - half_cosine(progress)
