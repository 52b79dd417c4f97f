"""Gives a result the order in memory that PyTorch's would have.

treadle's results are contiguous, while an elementwise one of PyTorch's is transposed if its operand
is. That decides which `view` is allowed, and the order of dropout's draws.
"""

from __future__ import annotations

from treadle.core.recording import recorded
from treadle.core.tensor import Tensor


def in_order_of(operand: Tensor, result: Tensor) -> Tensor:
    """`result`, which is new and contiguous, with its axes in memory as the operand's are."""
    shape = operand._data.shape
    if len(shape) < 2 or shape != result._data.shape or result._storage is operand._storage:
        return result
    strides = operand.stride()
    steps = [step for step, size in zip(strides, shape) if size > 1]
    if steps == sorted(steps, reverse=True) or min(steps) <= 0:
        return result
    return _stored_as(result, *sorted(range(len(shape)), key=strides.__getitem__, reverse=True))


@recorded()
def _stored_as(input: Tensor, *order: int) -> Tensor:
    return input.permute(order).contiguous().permute([*map(order.index, range(len(order)))])
