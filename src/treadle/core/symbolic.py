"""Python floats that a compiled program takes as inputs."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from treadle.core.tensor import Tensor


class SymbolicFloat:
    """Stands in for a float that varies, such as a learning rate, while a recorded call is traced.

    Only the library's own functions ever see one. It supports a float's arithmetic and
    comparisons. Tensor functions accept it wherever they accept a float.
    """

    __slots__ = ()

    def as_tensor(self) -> Tensor:
        """The value, as a float64 tensor without axes."""
        raise NotImplementedError

    def __float__(self) -> float:
        """The value. Asking for it ties the trace to that one value."""
        raise NotImplementedError
