"""The batching rule of a composite with its own gradient: the gradient is batched with it."""

from __future__ import annotations

import types
from collections.abc import Callable, Sequence
from typing import Any

from treadle.core.dispatch import CustomEntry, record
from treadle.core.execution import context
from treadle.core.grad_mode import recording
from treadle.core.primitives import Pullback, Pullbacks
from treadle.core.sparse import SparseRows
from treadle.core.state import is_tensor, saved_by
from treadle.core.tensor import Tensor
from treadle.func.batched import Level, hide_axes, is_batched, show_axis, spread, unwrapped

Within = Callable[..., Any]  # Calls a function where batched tensors work.


def call_composite(
    entry: CustomEntry, operands: Sequence[Tensor], options: dict[str, Any], within: Within
) -> Tensor:
    """The result, whose history is one node between the ordinary tensors."""
    wholes, own_levels = zip(*map(unwrapped, operands))
    levels = sorted(set().union(*own_levels))
    with recording(False):
        result = spread(entry.forward(*operands, **options), levels)

    def vjp(saved: Tensor, *tensors: Tensor) -> Pullbacks:
        examples = list(map(hide_axes, tensors, own_levels))
        pullbacks = within(lambda: entry.vjp(hide_axes(saved, levels), *examples, **options))
        return [
            pullback and _BatchedPullback(pullback, levels, x, within)
            for pullback, x in zip(pullbacks, examples)
        ]

    if context.grad_enabled and result.is_floating_point():
        record(entry.forward, vjp, unwrapped(result)[0], wholes)
    return result


class _BatchedPullback:
    """A pullback between ordinary tensors, from one between examples."""

    def __init__(
        self, pullback: Pullback, levels: Sequence[Level], operand: Tensor, within: Within
    ) -> None:
        self.pullback, self.levels, self.within = pullback, levels, within
        self.shape = operand.shape
        self.is_shared = [not is_batched(operand, level) for level in levels]
        # Autograd looks here for the tensors that a pullback needs.
        self.__closure__ = [types.CellType(unwrapped(x)[0]) for x in saved_by(pullback)]

    def __call__(self, grad: Tensor) -> Tensor:
        return self.within(self._pull, grad)

    def _pull(self, grad: Tensor) -> Tensor:
        pulled: Any = self.pullback(hide_axes(grad, self.levels))
        if isinstance(pulled, SparseRows):
            pulled = pulled.to_dense()
        assert is_tensor(pulled)
        if pulled.shape != self.shape:
            pulled = pulled.sum_to_size(self.shape)
        for level, is_shared in reversed(list(zip(self.levels, self.is_shared))):
            pulled = show_axis(pulled, level)
            pulled = pulled.sum(0) if is_shared else pulled
        return pulled
