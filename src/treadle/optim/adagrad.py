"""Adagrad: each step is divided by the root of the sum of all squared gradients so far."""

from __future__ import annotations

from typing import Any

from treadle.core.optimizers import Buffers, Rule
from treadle.core.sparse import SparseRows
from treadle.core.tensor import Tensor
from treadle.optim.elementwise import (
    ElementwiseOptimizer,
    buffer,
    counter,
    penalized,
    update_rows,
)
from treadle.optim.optimizer import Group, Params, State


def adagrad(
    parameter: Tensor,
    grad: Tensor,
    squares: Tensor,
    *,
    step: Tensor,
    lr: float,
    lr_decay: float,
    weight_decay: float,
    eps: float,
    maximize: bool,
) -> None:
    """Updates one parameter and its state in place, by the rule that `Adagrad` states."""
    size = lr / (1 + step * lr_decay)
    step.add_(1)
    grad = penalized(grad, parameter, weight_decay, maximize)
    squares.add_(grad * grad)
    parameter.sub_(size * grad / (squares.sqrt() + eps))


def _squares(parameter: Tensor, state: State, group: Group) -> Tensor:
    return buffer(state, "sum", parameter, group["initial_accumulator_value"])


def _buffers(parameter: Tensor, state: State, group: Group) -> Buffers:
    return _squares(parameter, state, group), counter(state, parameter)


def _update(parameter: Tensor, grad: Any, squares: Tensor, step: Tensor, **options: Any) -> None:
    if not isinstance(grad, SparseRows):
        adagrad(parameter, grad, squares, step=step, **options)
    elif options["weight_decay"] == 0:
        update_rows(adagrad, parameter, grad, squares, step=step, **options)
    else:  # Rows without a gradient move too.
        adagrad(parameter, grad.to_dense(), squares, step=step, **options)


class Adagrad(ElementwiseOptimizer):
    """Divides each step by the root of the sum of all squared gradients so far.

    With the gradient `g`, to which `weight_decay * parameter` is added first, after `t` steps:

        total += g**2
        parameter -= lr / (1 + t * lr_decay) * g / (sqrt(total) + eps)

    `total` starts at `initial_accumulator_value`. Sparse gradients are accepted.
    """

    _rule = Rule(
        _buffers, _update, ("lr", "lr_decay", "weight_decay", "eps", "maximize"), takes="both"
    )

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
    ) -> None:
        defaults = {
            "lr": lr,
            "lr_decay": lr_decay,
            "weight_decay": weight_decay,
            "initial_accumulator_value": initial_accumulator_value,
            "eps": eps,
            "maximize": maximize,
            "differentiable": differentiable,
        }
        super().__init__(params, defaults)

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        for parameter in param_group["params"]:
            _squares(parameter, self.state[parameter], param_group)
