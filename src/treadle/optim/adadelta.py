"""Adadelta: gradients are scaled by the ratio of recent steps' size to recent gradients'."""

from __future__ import annotations

from treadle.core.optimizers import Buffers, Rule
from treadle.core.tensor import Tensor
from treadle.optim.elementwise import (
    ElementwiseOptimizer,
    buffer,
    counter,
    penalized,
    store,
)
from treadle.optim.optimizer import Group, Params, State


def adadelta(
    parameter: Tensor,
    grad: Tensor,
    mean_square: Tensor,
    mean_square_change: Tensor,
    step: Tensor,
    *,
    lr: float,
    rho: float,
    eps: float,
    weight_decay: float,
    maximize: bool,
) -> None:
    """Updates one parameter and its state in place, by the rule that `Adadelta` states."""
    step.add_(1)
    grad = penalized(grad, parameter, weight_decay, maximize)
    store(mean_square, rho * mean_square + (1 - rho) * grad * grad)
    change = grad * ((mean_square_change + eps) / (mean_square + eps)).sqrt()
    store(mean_square_change, rho * mean_square_change + (1 - rho) * change * change)
    parameter.sub_(lr * change)


def _buffers(parameter: Tensor, state: State, group: Group) -> Buffers:
    squares = buffer(state, "square_avg", parameter), buffer(state, "acc_delta", parameter)
    return *squares, counter(state, parameter)


class Adadelta(ElementwiseOptimizer):
    """Scales each gradient by the ratio of recent steps' size to recent gradients' size.

    With the gradient `g`, to which `weight_decay * parameter` is added first:

        v = rho * v + (1 - rho) * g**2
        change = g * sqrt((u + eps) / (v + eps))
        u = rho * u + (1 - rho) * change**2
        parameter -= lr * change
    """

    _rule = Rule(_buffers, adadelta, ("lr", "rho", "eps", "weight_decay", "maximize"))

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
    ) -> None:
        defaults = {
            "lr": lr,
            "rho": rho,
            "eps": eps,
            "weight_decay": weight_decay,
            "maximize": maximize,
            "differentiable": differentiable,
        }
        super().__init__(params, defaults)

    def _check_settings(self, group: Group) -> None:
        super()._check_settings(group)
        if not 0 <= group["rho"] <= 1:
            raise ValueError(f"Adadelta: rho must be between 0 and 1, got {group['rho']}")
