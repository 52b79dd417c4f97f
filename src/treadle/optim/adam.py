"""Adam, AdamW, and the variant that leaves idle rows of a table alone."""

from __future__ import annotations

from typing import Any

from treadle.core.optimizers import Buffers, Rule
from treadle.core.recording import with_routines
from treadle.core.tensor import Tensor
from treadle.optim.elementwise import (
    ElementwiseOptimizer,
    buffer,
    counter,
    penalized,
    store,
    update_rows,
)
from treadle.optim.optimizer import Group, Params, State

Pair = tuple[float, float]


def moments(state: State, parameter: Tensor) -> tuple[Tensor, Tensor]:
    """The running means of the gradient and of its square, which start as zeros."""
    return buffer(state, "exp_avg", parameter), buffer(state, "exp_avg_sq", parameter)


def update_moments(grad: Tensor, mean: Tensor, mean_square: Tensor, betas: Pair) -> None:
    store(mean, betas[0] * mean + (1 - betas[0]) * grad)
    store(mean_square, betas[1] * mean_square + (1 - betas[1]) * grad * grad)


@with_routines
def corrections(step: Tensor, betas: Pair) -> tuple[Tensor, Tensor]:
    """The bias corrections of the mean and of the root mean square, after `step` steps.

    Both running means start at zero, so they are too small by these factors.
    """
    return 1 - betas[0] ** step, (1 - betas[1] ** step).sqrt()


def descend(
    parameter: Tensor, change: Tensor, decay: Tensor | float | None, clip: Pair | None = None
) -> None:
    """Shrinks the parameter by the fraction `decay`, subtracts `change`, and clamps it."""
    moved = (parameter if decay is None else parameter * (1 - decay)) - change
    parameter.copy_(moved if clip is None else moved.clamp(*clip))


def adam(
    parameter: Tensor,
    grad: Tensor,
    mean: Tensor,
    mean_square: Tensor,
    peak_square: Tensor | None,
    step: Tensor,
    *,
    lr: float,
    betas: Pair,
    eps: float,
    weight_decay: float,
    decoupled_weight_decay: bool,
    maximize: bool,
    bias_correction: bool,
    clip: Pair | None,
) -> None:
    """Updates one parameter and its state in place, by the rule that `Adam` states."""
    step.add_(1)
    grad = penalized(grad, parameter, 0 if decoupled_weight_decay else weight_decay, maximize)
    update_moments(grad, mean, mean_square, betas)
    if peak_square is not None:
        mean_square = peak_square.copy_(peak_square.maximum(mean_square))
    # The corrections go into the scalars, which leaves one root and one division per element.
    first, second = corrections(step, betas) if bias_correction else (1, 1)
    change = (lr * second / first) * mean / (mean_square.sqrt() + eps * second)
    descend(parameter, change, lr * weight_decay if decoupled_weight_decay else None, clip)


def sparse_adam(
    rows: Tensor,
    grad: Tensor,
    mean: Tensor,
    mean_square: Tensor,
    *,
    step: Tensor,
    lr: float,
    betas: Pair,
    eps: float,
    maximize: bool,
) -> None:
    """Updates some rows of a table, and their moments, in place.

    As in PyTorch, `eps` is added to the root before its bias correction here, and after it in
    `adam`.
    """
    update_moments(-grad if maximize else grad, mean, mean_square, betas)
    first, second = corrections(step.add_(1), betas)
    rows.sub_((lr * second / first) * mean / (mean_square.sqrt() + eps))


def _adam_buffers(parameter: Tensor, state: State, group: Group) -> Buffers:
    mean, mean_square = moments(state, parameter)
    peak_square = buffer(state, "max_exp_avg_sq", parameter) if group["amsgrad"] else None
    return mean, mean_square, peak_square, counter(state, parameter)


class Adam(ElementwiseOptimizer):
    """Steps along a running mean of the gradient, divided by its running root mean square.

    With the gradient `g` at step `t`, and `betas = (b1, b2)`:

        m = b1 * m + (1 - b1) * g
        v = b2 * v + (1 - b2) * g**2
        parameter -= lr * (m / (1 - b1**t)) / (sqrt(v / (1 - b2**t)) + eps)

    - `weight_decay` adds that multiple of the parameter to `g`. With `decoupled_weight_decay` it
      acts as in `AdamW`.
    - `amsgrad` divides by the largest `v` so far.
    - `bias_correction=False` leaves out the divisions by `1 - b**t`. PyTorch lacks this option.
    - `clip=(low, high)` clamps the weights after each update. PyTorch lacks this one too.

    Examples:
        >>> weight = nn.Parameter(treadle.ones(2))
        >>> optimizer = optim.Adam([weight], lr=0.1)
        >>> (weight * treadle.tensor([5.0, -0.5])).sum().backward()
        >>> optimizer.step()
        >>> weight.detach()  # The first step has size lr, whatever the gradient's size.
        tensor([0.9000, 1.1000])
    """

    _rule = Rule(
        _adam_buffers,
        adam,
        (
            "lr",
            "betas",
            "eps",
            "weight_decay",
            "decoupled_weight_decay",
            "maximize",
            "bias_correction",
            "clip",
        ),
    )

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        betas: Pair = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
        bias_correction: bool = True,
        clip: Pair | None = None,
    ) -> None:
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "amsgrad": amsgrad,
            "maximize": maximize,
            "differentiable": differentiable,
            "decoupled_weight_decay": decoupled_weight_decay,
            "bias_correction": bias_correction,
            "clip": clip,
        }
        super().__init__(params, defaults)


class AdamW(Adam):
    """`Adam` whose weight decay shrinks the weights directly, and not through the gradient.

    Each step first multiplies the parameter by `1 - lr * weight_decay`.
    """

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        betas: Pair = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
        bias_correction: bool = True,
        clip: Pair | None = None,
    ) -> None:
        super().__init__(
            params,
            lr,
            betas,
            eps,
            weight_decay,
            amsgrad,
            maximize=maximize,
            differentiable=differentiable,
            decoupled_weight_decay=True,
            bias_correction=bias_correction,
            clip=clip,
        )

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        for group in self.param_groups:
            group["decoupled_weight_decay"] = True  # Even if it was Adam that saved the state.


def moments_and_counter(parameter: Tensor, state: State, group: Group) -> Buffers:
    return *moments(state, parameter), counter(state, parameter)


def _update_sparse(
    parameter: Tensor, grad: Any, mean: Tensor, mean_square: Tensor, step: Tensor, **options: Any
) -> None:
    update_rows(sparse_adam, parameter, grad, mean, mean_square, step=step, **options)


class SparseAdam(ElementwiseOptimizer):
    """Adam for embedding tables with `sparse=True`.

    A row and its moments change only in the steps that look it up, so a step's cost does not grow
    with the table. The results differ from those of `Adam`, where momentum keeps every row moving.
    """

    _rule = Rule(
        moments_and_counter, _update_sparse, ("lr", "betas", "eps", "maximize"), takes="sparse"
    )

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        betas: Pair = (0.9, 0.999),
        eps: float = 1e-8,
        maximize: bool = False,
    ) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "maximize": maximize})
