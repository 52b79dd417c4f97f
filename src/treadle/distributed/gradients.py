"""The ranks' gradients become their mean, by one all-reduce of one flat buffer."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import treadle
from treadle import Tensor, no_grad
from treadle.core.functions.checks import require
from treadle.core.recording import is_compiling
from treadle.core.sparse import SparseRows
from treadle.distributed.collectives import summed


@no_grad()
def average_gradients(
    parameters: Sequence[Tensor], weight: float = 1.0, extras: Sequence[Tensor] = ()
) -> list[Tensor]:
    """Replaces each parameter's gradient with its mean over the ranks, weighted by `weight`.

    It also sums the scalars `extras` over the ranks, and returns them. A rank that has no gradient
    for a parameter counts as zero, and if no rank has one, none gets one.
    """
    like = parameters[0]
    grads: list[Any] = [parameter.grad for parameter in parameters]
    parts = [
        like.new_tensor(weight),
        like.new_tensor([grad is not None for grad in grads]),
        *(extra.to(like) for extra in extras),
    ]
    for parameter, grad in zip(parameters, grads):
        if isinstance(grad, SparseRows):  # It travels dense, with a count for each row.
            ones = grad.rows.new_ones(len(grad.indices))
            parts += [grad.to_dense() * weight, grad._replace(rows=ones).to_dense()]
        else:
            parts.append(treadle.zeros_like(parameter) if grad is None else grad * weight)

    sums = iter(summed(parts))
    scale, holders = 1 / next(sums), next(sums)
    extras = [next(sums) for _ in extras]
    for i, (parameter, grad) in enumerate(zip(parameters, grads)):
        mean: Any = next(sums) * scale
        if isinstance(grad, SparseRows):
            rows = treadle.arange(grad.height, device=mean.device)
            mean = SparseRows(rows.masked_fill(next(sums) == 0, -1), mean, grad.height)
        if grad is not None or _is_held_elsewhere(holders[i]):
            parameter.grad = mean
    return list(extras)


def _is_held_elsewhere(holders: Tensor) -> bool:
    if not is_compiling():
        return bool(holders)
    message = "a parameter has a gradient on {} of the ranks only, which compiled code cannot mend"
    require(holders == 0, RuntimeError, f"{message}; run the step eagerly", holders)
    return False
