"""The batching rule of a composite with its own gradient: the gradient is batched with it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from treadle.core.dispatch import CustomEntry, record
from treadle.core.execution import context
from treadle.core.grad_mode import recording
from treadle.core.primitives import Pullback, Pullbacks, Saving, Shape
from treadle.core.sparse import SparseRows
from treadle.core.state import saved_by
from treadle.core.tensor import Tensor
from treadle.func.batched import Level, hide_axes, show_axis, spread, unwrapped

Within = Callable[..., Any]  # Calls a function where batched tensors work.


def call_composite(
    entry: CustomEntry, operands: Sequence[Tensor], options: dict[str, Any], within: Within
) -> Tensor:
    """Calls a composite on batched operands, and records one autograd node for it.

    The node links the physical tensors, and its pullbacks are the composite's own, batched.
    """
    physicals, own_levels = zip(*map(unwrapped, operands))
    levels = sorted(set().union(*own_levels))
    with recording(False):
        result = spread(entry.forward(*operands, **options), levels)

    def vjp(saved: Tensor, *tensors: Tensor) -> Pullbacks:
        examples = list(map(hide_axes, tensors, own_levels))
        pullbacks = within(lambda: entry.vjp(hide_axes(saved, levels), *examples, **options))
        return [
            pullback and _batched(pullback, levels, x, within)
            for pullback, x in zip(pullbacks, examples)
        ]

    if context.grad_enabled and result.is_floating_point():
        record(entry.forward, vjp, unwrapped(result)[0], physicals)
    return result


def _batched(
    pullback: Pullback, levels: Sequence[Level], operand: Tensor, within: Within
) -> Pullback:
    """A pullback between physical tensors, from one between examples."""
    shape, own = operand.shape, unwrapped(operand)[1]

    def pull(grad: Tensor) -> Tensor:
        pulled: Any = pullback(hide_axes(grad, levels))
        if isinstance(pulled, SparseRows):
            pulled = pulled.to_dense()
        return physical_gradient(pulled, shape, own, levels)

    return Saving([unwrapped(x)[0] for x in saved_by(pullback)], lambda grad: within(pull, grad))


def physical_gradient(
    grad: Tensor, shape: Shape, own: Sequence[Level], levels: Sequence[Level]
) -> Tensor:
    """Turns the per-example gradient of an operand into the gradient of its physical tensor.

    The operand has `shape` and is batched at the levels `own`. The call was batched at `levels`,
    and the gradient is summed over those that the operand lacks.
    """
    if grad.shape != shape:
        grad = grad.sum_to_size(shape)
    for level in reversed(levels):
        grad = show_axis(grad, level)
        grad = grad if level in own else grad.sum(0)
    return grad
