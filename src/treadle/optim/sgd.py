"""Stochastic gradient descent, with momentum."""

from __future__ import annotations

from typing import Any

from treadle.core.mutation import scatter_into
from treadle.core.optimizers import Buffers, Rule
from treadle.core.primitives import Combine, Scatter
from treadle.core.sparse import SparseRows
from treadle.core.tensor import Tensor
from treadle.optim.elementwise import (
    ElementwiseOptimizer,
    buffer,
    counter,
    penalized,
    store,
)
from treadle.optim.optimizer import Group, Params, State


def sgd(
    parameter: Tensor,
    grad: Tensor,
    velocity: Tensor | None = None,
    step: Tensor | None = None,
    *,
    lr: float,
    momentum: float,
    dampening: float,
    weight_decay: float,
    nesterov: bool,
    maximize: bool,
) -> None:
    """Updates one parameter and its state in place, by the rule that `SGD` states.

    `step` is needed only for dampening, which does not apply to the first gradient.
    """
    grad = penalized(grad, parameter, weight_decay, maximize)
    direction = grad
    if velocity is not None:
        push = grad if step is None else (1 - dampening * (step.add_(1) > 1).double()) * grad
        store(velocity, momentum * velocity + push)
        direction = grad + momentum * velocity if nesterov else velocity
    parameter.sub_(lr * direction)


def _buffers(parameter: Tensor, state: State, group: Group) -> Buffers:
    if group["momentum"] == 0:
        return None, None
    step = None
    if group["dampening"] != 0:
        # State from PyTorch has no count, but its buffer shows that a step was taken.
        step = counter(state, parameter, initial=state.get("momentum_buffer") is not None)
    return buffer(state, "momentum_buffer", parameter), step


def _update(
    parameter: Tensor, grad: Any, velocity: Tensor | None, step: Tensor | None, **options: Any
) -> None:
    if not isinstance(grad, SparseRows):
        sgd(parameter, grad, velocity, step, **options)
    elif velocity is None and options["weight_decay"] == 0:
        # The step is linear, so rows that repeat need not be sorted and added up first.
        change = grad.rows * (options["lr"] if options["maximize"] else -options["lr"])
        scatter_into(Scatter(Combine.ADD), parameter, grad.indices, change)
    else:  # Rows without a gradient move too.
        sgd(parameter, grad.to_dense(), velocity, step, **options)


class SGD(ElementwiseOptimizer):
    """Stochastic gradient descent, with optional momentum.

    With the gradient `g`, to which `weight_decay * parameter` is added first:

        velocity = momentum * velocity + (1 - dampening) * g
        parameter -= lr * velocity

    The first velocity is `g` itself, and without momentum so is every one. With `nesterov` the step
    is along `g + momentum * velocity`. Sparse gradients are accepted.

    Examples:
        >>> weight = nn.Parameter(treadle.tensor([1.0, 2.0]))
        >>> optimizer = optim.SGD([weight], lr=0.25)
        >>> weight.square().sum().backward()
        >>> optimizer.step()
        >>> weight.detach()
        tensor([0.5000, 1.0000])
    """

    _rule = Rule(
        _buffers,
        _update,
        ("lr", "momentum", "dampening", "weight_decay", "nesterov", "maximize"),
        takes="both",
    )

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
    ) -> None:
        defaults = {
            "lr": lr,
            "momentum": momentum,
            "dampening": dampening,
            "weight_decay": weight_decay,
            "nesterov": nesterov,
            "maximize": maximize,
            "differentiable": differentiable,
        }
        super().__init__(params, defaults)

    def _check_settings(self, group: Group) -> None:
        super()._check_settings(group)
        if group["nesterov"] and (group["momentum"] <= 0 or group["dampening"] != 0):
            raise ValueError("SGD: Nesterov momentum requires a momentum and zero dampening")
