"""One backward pass through many runs of the same stretch, such as the steps of an episode.

Their autograd nodes lead to the same leaves. So one program can add each node's gradients to the
totals in turn, with no call recorded and no tensor made for any of them.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from treadle.compiler.capture.running import Runner
from treadle.compiler.capture.trace import extract
from treadle.compiler.capture.tracer import Tracer
from treadle.compiler.graph import Node
from treadle.compiler.program import packed
from treadle.core.execution import NotDeferrable, executed_by
from treadle.core.primitives import Add, TensorType
from treadle.core.state import is_tensor, wrap
from treadle.core.stretch import finish_changes

if TYPE_CHECKING:
    from treadle.core.tensor import Tensor

FEWEST_SUMMED = 4  # Fewer nodes are quicker as calls of the stretch around them.

Operands = Sequence["Tensor | None"]


class Summation:
    """Adds up what `function` gives for each of many lists of operands of the same types.

    `function` returns gradients, and one more value that is the same for all lists.
    """

    def __init__(
        self, function: Callable[[Operands], tuple[list[Any], Any]], like: Operands
    ) -> None:
        """Traces `function` on operands with the types of `like`.

        It raises `NotDeferrable` if the function does more than compute dense tensors.
        """
        tracer = Tracer()
        operands = [None if x is None else wrap(tracer.input(_type_of(x))) for x in like]
        grads, self.extra = executed_by(tracer, function, operands)
        if tracer.checks or tracer.effects or not all(x is None or is_tensor(x) for x in grads):
            raise NotDeferrable("a sparse gradient, a check or a collective")
        self._types = [None if x is None else _type_of(x) for x in grads]
        terms = [tracer.node(grad) for grad in grads if grad is not None]
        stores = {(total := tracer.input(x.type)): Node(Add(), (total, x)) for x in terms}
        inputs = [x._data for x in operands if x is not None]
        self._runner = Runner(extract([*inputs, *stores], [], stores, ()))

    def __call__(self, lists: Sequence[Operands]) -> list[Tensor | None]:
        totals = [None if type is None else np.zeros(*type) for type in self._types]
        present = [total for total in totals if total is not None]
        for operands in lists:
            for x in operands:
                if x is not None and x._storage.stretch.is_deferred:
                    finish_changes(x, "a backward pass through many stretches")
        for operands in lists:
            self._runner([packed(x._data) for x in operands if x is not None] + present)
        return [None if total is None else wrap(total) for total in totals]


def _type_of(tensor: Tensor) -> TensorType:
    return TensorType(tensor._data.shape, tensor._data.dtype)
