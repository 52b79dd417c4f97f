"""Python's operators from the functions behind them."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from treadle.core import short
from treadle.core.execution import context
from treadle.core.functions.creation import as_tensor
from treadle.core.functions.promotion import NUMBER_TYPES
from treadle.core.kinds import FLOAT_KINDS
from treadle.core.mutation import in_place
from treadle.core.recording import Entry, unrecorded
from treadle.core.routines import by_routine
from treadle.core.state import TensorState

if TYPE_CHECKING:
    from treadle.core.tensor import Tensor

Binary: TypeAlias = "Callable[[Any, Any], Tensor]"
Operator: TypeAlias = "Callable[[Tensor, Any], Tensor]"


def _operator(function: Binary, ufunc: np.ufunc | None, is_reflected: bool) -> Operator:
    """The special method for a binary function, such as `__add__` for `add`.

    It takes NumPy arrays too, and leaves types that it does not know to Python. `ufunc`, if there
    is one, is its short path.
    """
    entry = getattr(function, "entry", None) or Entry(function)
    function = unrecorded(function)
    has_short_path = ufunc is not None and not entry.writes

    def operator(x: Tensor, other: Any) -> Tensor:
        has_gradient = x._requires_grad
        if type(other) in short.NUMPY_NUMBERS:
            other = other.item()
        if isinstance(other, TensorState):
            has_gradient = has_gradient or other._requires_grad
        elif not isinstance(other, NUMBER_TYPES):
            if not isinstance(other, np.ndarray):
                return NotImplemented
            other = as_tensor(other)
        elif type(other) is int and ufunc is not None and x._data.dtype.kind in FLOAT_KINDS:
            # As a float, a count that changes from step to step can be an input of one program.
            other = float(other) if abs(other) < short.EXACT_IN_FLOAT else other
        recorder = context.recorder
        operands = (other, x) if is_reflected else (x, other)
        if not (has_gradient or x._stretch.is_open or (recorder and recorder.records_all)):
            result = short.arithmetic(ufunc, x, other, is_reflected) if has_short_path else None
            if result is not None:
                return result
            if recorder and (result := by_routine(entry, operands, None)) is not NotImplemented:
                return result
        return function(*operands) if recorder is None else recorder.call(entry, operands, None)

    return operator


def forward(function: Binary, ufunc: np.ufunc | None = None) -> Operator:
    """`x + other`."""
    return _operator(function, ufunc, is_reflected=False)


def reflected(function: Binary, ufunc: np.ufunc | None = None) -> Operator:
    """`other + x`."""
    return _operator(function, ufunc, is_reflected=True)


def all_forms(
    function: Binary, ufunc: np.ufunc | None = None
) -> tuple[Operator, Operator, Operator]:
    """`x + other`, `other + x` and `x += other`."""
    return forward(function, ufunc), reflected(function, ufunc), forward(in_place(function), ufunc)
