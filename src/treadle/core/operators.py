"""Python's operators from the functions behind them."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from treadle.core.functions.creation import as_tensor
from treadle.core.functions.promotion import NUMBER_TYPES
from treadle.core.mutation import in_place
from treadle.core.state import TensorState

if TYPE_CHECKING:
    from treadle.core.tensor import Tensor

Operator: TypeAlias = "Callable[[Tensor, Any], Tensor]"

_OPERAND_TYPES = (TensorState, *NUMBER_TYPES)


def forward(function: Callable[[Any, Any], Tensor]) -> Operator:
    """`x + other`. It takes NumPy arrays too, and leaves types that it does not know to Python."""

    def operator(x: Tensor, other: Any) -> Tensor:
        if isinstance(other, _OPERAND_TYPES):
            return function(x, other)
        return function(x, as_tensor(other)) if isinstance(other, np.ndarray) else NotImplemented

    return operator


def reflected(function: Callable[[Any, Any], Tensor]) -> Operator:
    """`other + x`."""
    return forward(lambda x, other: function(other, x))


def all_forms(function: Callable[[Any, Any], Tensor]) -> tuple[Operator, Operator, Operator]:
    """`x + other`, `other + x` and `x += other`."""
    return forward(function), reflected(function), forward(in_place(function))
