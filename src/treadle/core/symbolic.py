"""Python floats whose values a compiled function receives on each call."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from treadle.core.tensor import Tensor


class SymbolicFloat(ABC):
    """Stands in for a learning rate or a float argument while a function is traced.

    It supports a float's arithmetic and comparisons. Tensor functions accept it wherever they
    accept a float, and must not call `float()` on it, which ties the trace to one value.
    """

    @abstractmethod
    def as_tensor(self) -> Tensor:
        """The value, as a float64 tensor without axes."""
