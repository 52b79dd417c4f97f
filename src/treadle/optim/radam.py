"""Rectified Adam, and Ranger, which adds a slow copy of the weights to it.

Early on, the mean square rests on too few gradients to divide by. Until it can be trusted these
take plain momentum steps, and after that Adam's, scaled down by how uncertain it still is.
"""

from __future__ import annotations

from treadle.core.optimizers import Buffers, Rule
from treadle.core.tensor import Tensor
from treadle.optim.adam import (
    Pair,
    corrections,
    descend,
    moments,
    moments_and_counter,
    update_moments,
)
from treadle.optim.elementwise import ElementwiseOptimizer, buffer, counter, penalized
from treadle.optim.optimizer import Group, Params, State

_TRUSTED_LENGTH = 5  # The mean square is used once it averages over more gradients than this.


def rectify(step: Tensor, betas: Pair) -> tuple[Tensor, Tensor]:
    """Whether to divide by the root mean square yet, and the factor on the learning rate."""
    first, second = corrections(step, betas)
    # The lengths of the plain averages that the exponential one matches, in the limit and now.
    limit = 2 / (1 - betas[1]) - 1
    length = limit - 2 * step * betas[1] ** step / second.square()
    trusted = length > _TRUSTED_LENGTH
    variance = (length - 4) * (length - 2) * limit / ((limit - 4) * (limit - 2) * length)
    return trusted, (variance.sqrt() * second).where(trusted, 1) / first


def radam(
    parameter: Tensor,
    grad: Tensor,
    mean: Tensor,
    mean_square: Tensor,
    step: Tensor,
    *,
    lr: float,
    betas: Pair,
    eps: float,
    weight_decay: float,
    decoupled_weight_decay: bool,
    maximize: bool,
) -> None:
    grad = penalized(grad, parameter, 0 if decoupled_weight_decay else weight_decay, maximize)
    update_moments(grad, mean, mean_square, betas)
    trusted, factor = rectify(step.add_(1), betas)
    change = (lr * factor) * mean / (mean_square.sqrt() + eps).where(trusted, 1)
    descend(parameter, change, lr * weight_decay if decoupled_weight_decay else None)


def ranger(
    parameter: Tensor,
    grad: Tensor,
    mean: Tensor,
    mean_square: Tensor,
    slow: Tensor,
    step: Tensor,
    *,
    lr: float,
    betas: Pair,
    eps: float,
    weight_decay: float,
    alpha: float,
    k: int,
    clip: Pair | None,
) -> None:
    update_moments(grad, mean, mean_square, betas)
    trusted, factor = rectify(step.add_(1), betas)
    size = lr * factor
    change = size * mean / (mean_square.sqrt() + eps).where(trusted, 1)
    descend(parameter, change, size * weight_decay, clip)
    meets = step.fmod(k) == 0
    slow.copy_(((1 - alpha) * slow + alpha * parameter).where(meets, slow))
    parameter.copy_(slow.where(meets, parameter))


class RAdam(ElementwiseOptimizer):
    """Rectified Adam, which needs no warm-up of the learning rate.

    The first few steps use momentum alone, since the mean square of the gradient rests on too few
    samples to divide by. Later steps are those of `Adam`, times a factor that rises towards 1. The
    arguments mean what they do in `Adam`.
    """

    _rule = Rule(
        moments_and_counter,
        radam,
        ("lr", "betas", "eps", "weight_decay", "decoupled_weight_decay", "maximize"),
    )

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        betas: Pair = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        decoupled_weight_decay: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
    ) -> None:
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "decoupled_weight_decay": decoupled_weight_decay,
            "maximize": maximize,
            "differentiable": differentiable,
        }
        super().__init__(params, defaults)


def _ranger_buffers(parameter: Tensor, state: State, group: Group) -> Buffers:
    slow = buffer(state, "slow_buffer", parameter)
    return *moments(state, parameter), slow, counter(state, parameter)


class Ranger(ElementwiseOptimizer):
    """`RAdam` with lookahead, by the rules of the chess trainer bullet. PyTorch lacks it.

    Every `k` steps, a slow copy of the weights moves `alpha` of the way to the weights, and
    replaces them. As in bullet, the slow copy starts at zero, so step `k` scales the weights by
    `alpha`, and weight decay is multiplied by the rectified step size and not by `lr`.
    `clip=(low, high)` clamps the weights after each update: bullet uses `(-1.98, 1.98)`.
    """

    _rule = Rule(
        _ranger_buffers,
        ranger,
        ("lr", "betas", "eps", "weight_decay", "alpha", "k", "clip"),
    )

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        betas: Pair = (0.99, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        *,
        alpha: float = 0.5,
        k: int = 6,
        clip: Pair | None = None,
    ) -> None:
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "alpha": alpha,
            "k": k,
            "clip": clip,
        }
        super().__init__(params, defaults)

    def _check_settings(self, group: Group) -> None:
        super()._check_settings(group)
        if group["alpha"] > 1:
            raise ValueError(f"Ranger: alpha must be at most 1, got {group['alpha']}")
        if group["k"] < 1 or group["k"] % 1:
            raise ValueError(f"Ranger: k must be a positive integer, got {group['k']}")
