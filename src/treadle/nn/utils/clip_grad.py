"""Limiting gradients in place, between the backward pass and the optimizer's step."""

from __future__ import annotations

from collections.abc import Iterable

import treadle
from treadle import Tensor, no_grad
from treadle.core.functions.checks import require
from treadle.core.recording import recorded
from treadle.core.sparse import Gradient, SparseRows

_NORM_EPSILON = 1e-6  # Added to the norm, as PyTorch does, so that zero gradients divide safely.


def _listed(tensors: Tensor | Iterable[Tensor]) -> list[Tensor]:
    return [tensors] if isinstance(tensors, Tensor) else list(tensors)


def _gradients(parameters: Tensor | Iterable[Tensor]) -> list[Tensor]:
    """The tensors that hold the gradients' values, each value once."""
    gradients = []
    for parameter in _listed(parameters):
        grad: Gradient | None = parameter.grad
        if isinstance(grad, SparseRows):
            grad = grad.coalesce()
            parameter.grad = grad  # type: ignore[assignment]
            gradients.append(grad.rows)
        elif grad is not None:
            gradients.append(grad)
    return gradients


def get_total_norm(
    tensors: Tensor | Iterable[Tensor],
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """The norm of all the tensors' elements, as one vector. `foreach` changes nothing."""
    return _total_norm(_listed(tensors), float(norm_type), error_if_nonfinite)


@recorded(is_long=True)
@no_grad()
def _total_norm(tensors: list[Tensor], order: float, error_if_nonfinite: bool) -> Tensor:
    norms = [tensor.norm(order) for tensor in tensors if tensor.numel()]
    total = treadle.stack(norms).norm(order) if norms else treadle.zeros(())
    if error_if_nonfinite:
        message = f"the total norm of order {order} is non-finite, so it cannot be clipped"
        require(total.isfinite(), RuntimeError, message)
    return total


def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """Scales the gradients in place, so that their norm as one vector is at most `max_norm`.

    Returns the norm from before. With `error_if_nonfinite`, a NaN or infinite norm raises.

    Examples:
        >>> weight = nn.Parameter(treadle.zeros(2))
        >>> weight.grad = treadle.tensor([3.0, 4.0])
        >>> nn.utils.clip_grad_norm_([weight], max_norm=1.0)
        tensor(5.)
        >>> weight.grad
        tensor([0.6000, 0.8000])
    """
    return _clip_norm(_gradients(parameters), max_norm, float(norm_type), error_if_nonfinite)


@recorded(is_long=True, may_lead=True, writes=True)
@no_grad()
def _clip_norm(
    gradients: list[Tensor], max_norm: float, order: float, error_if_nonfinite: bool
) -> Tensor:
    total = _total_norm(gradients, order, error_if_nonfinite)
    factor = (max_norm / (total + _NORM_EPSILON)).clamp(max=1)
    for grad in gradients:
        grad.mul_(factor)
    return total


@no_grad()
def clip_grad_value_(
    parameters: Tensor | Iterable[Tensor], clip_value: float, foreach: bool | None = None
) -> None:
    """Clamps each element of the gradients to within `clip_value` of zero, in place."""
    for grad in _gradients(parameters):
        grad.clamp_(-clip_value, clip_value)
