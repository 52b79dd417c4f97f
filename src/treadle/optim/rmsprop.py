"""RMSprop: each step is divided by the root of a running mean of squared gradients."""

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


def rmsprop(
    parameter: Tensor,
    grad: Tensor,
    mean_square: Tensor,
    mean: Tensor | None,
    velocity: Tensor | None,
    step: Tensor,
    *,
    lr: float,
    alpha: float,
    eps: float,
    weight_decay: float,
    momentum: float,
    maximize: bool,
) -> None:
    """Updates one parameter and its state in place, by the rule that `RMSprop` states."""
    step.add_(1)
    grad = penalized(grad, parameter, weight_decay, maximize)
    spread = store(mean_square, alpha * mean_square + (1 - alpha) * grad * grad)
    if mean is not None:
        spread = spread - store(mean, alpha * mean + (1 - alpha) * grad).square()
    direction = grad / (spread.sqrt() + eps)
    if velocity is not None:
        direction = store(velocity, momentum * velocity + direction)
    parameter.sub_(lr * direction)


def _buffers(parameter: Tensor, state: State, group: Group) -> Buffers:
    return (
        buffer(state, "square_avg", parameter),
        buffer(state, "grad_avg", parameter) if group["centered"] else None,
        buffer(state, "momentum_buffer", parameter) if group["momentum"] != 0 else None,
        counter(state, parameter),
    )


class RMSprop(ElementwiseOptimizer):
    """Divides each step by the root of a running mean of squared gradients.

    With the gradient `g`, to which `weight_decay * parameter` is added first:

        v = alpha * v + (1 - alpha) * g**2
        velocity = momentum * velocity + g / (sqrt(v) + eps)
        parameter -= lr * velocity

    `centered` subtracts the square of the gradient's running mean from `v` under the root.
    """

    _rule = Rule(
        _buffers,
        rmsprop,
        ("lr", "alpha", "eps", "weight_decay", "momentum", "maximize"),
    )

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
    ) -> None:
        defaults = {
            "lr": lr,
            "alpha": alpha,
            "eps": eps,
            "weight_decay": weight_decay,
            "momentum": momentum,
            "centered": centered,
            "maximize": maximize,
            "differentiable": differentiable,
        }
        super().__init__(params, defaults)
